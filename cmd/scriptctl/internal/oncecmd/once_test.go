//go:build unix

package oncecmd

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/clitest"
	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/sluicetest"
)

var scriptctl = clitest.NewRunner(NewCommands)

func TestOnceRunsOnOneOfManyHosts(t *testing.T) {
	url := testredis.Start(t).URL()
	var hosts sync.WaitGroup
	var statuses [4]atomic.Int64
	for range 8 {
		hosts.Go(func() { statuses[scriptctl.Run(t, url, "once report --every 366d -- true").Status].Add(1) })
	}
	hosts.Wait()
	if ran, refused := statuses[0].Load(), statuses[cli.ExitRefused].Load(); ran != 1 || refused != 7 {
		t.Errorf("%d ran and %d were refused", ran, refused)
	}
}

func TestOnceFollowsTheServersClock(t *testing.T) {
	server := sluicetest.New(t)
	midnight := server.Now().Truncate(24 * time.Hour).Add(48 * time.Hour).UTC()
	server.Advance(midnight.Add(5 * time.Hour).Sub(server.Now()))
	const line = "once report --every 1D --offset 3h"
	tick := midnight.Add(3 * time.Hour).Format(time.RFC3339)

	scriptctl.Run(t, server.URL(), line+" -- ./no-such-command").Expect(cli.ExitNotFound)
	scriptctl.Run(t, server.URL(), line+" -- sh -c", "echo $SLUICE_TICK; exit 7").Expect(7, tick)
	scriptctl.Run(t, server.URL(), line+" -- echo again").Expect(cli.ExitRefused, tick, "22h").ExpectAbsent("again")
	scriptctl.Run(t, server.URL(), line+" --json -- true").Expect(cli.ExitRefused, `"next_ms": 79200000`, `"ran": false`)
	scriptctl.Run(t, server.URL(), line+" --skip-ok -- false").Expect(0).ExpectAbsent("tick")
	server.Advance(22 * time.Hour)
	scriptctl.Run(t, server.URL(), line+" -- echo again").Expect(0, "again")
}

func TestOnceFollowsTheZone(t *testing.T) {
	server := sluicetest.NewAt(t, time.Date(2024, time.March, 31, 12, 0, 0, 0, time.UTC))
	const line = "once report --every 1d --zone Europe/Berlin"
	scriptctl.Run(t, server.URL(), line+" -- sh -c", "echo $SLUICE_TICK").Expect(0, "2024-03-31T00:00:00+01:00")
	scriptctl.Run(t, server.URL(), line+" -- true").Expect(cli.ExitRefused, "10h0m0s")
}

func TestBoundaryWarningNeedsDaylightSavingAndADailyTick(t *testing.T) {
	const day = 24 * time.Hour
	for _, c := range []struct {
		zone        string
		every, next time.Duration
		expected    bool
	}{
		{"Europe/Berlin", day, day - 30*time.Minute, true},
		{"Europe/Berlin", day, 30 * time.Minute, true},
		{"Australia/Sydney", 7 * day, time.Hour, true},
		{"Europe/Berlin", day, 12 * time.Hour, false},
		{"Europe/Berlin", time.Hour, time.Hour, false},
		{"Asia/Tokyo", day, day, false},
	} {
		zone, err := time.LoadLocation(c.zone)
		tick := dedupe.Tick{Start: time.Date(2024, time.January, 4, 0, 0, 0, 0, time.UTC), Next: c.next}
		if err != nil || isNearBoundary(tick, c.every, zone) != c.expected {
			t.Errorf("%+v: got the opposite, or the error %v", c, err)
		}
	}
}

func TestOnceMisuse(t *testing.T) {
	url := sluicetest.New(t).URL()
	for line, cause := range map[string]string{
		"once job -- true":                         "usage",
		"once job --every 1h true":                 "usage",
		"once job --every 1h --":                   "usage",
		"once job --every hourly -- true":          "such as 30s",
		"once job --every 1d --zone Mars -- true":  "such as UTC",
		"once job --every 1d --zone Local -- true": "such as UTC",
		"once job --every 0s -- true":              "from 1ms",
		"once job --every 400d -- true":            "366 days",
		"once job --every 1h --offset -1h -- true": "--offset",
	} {
		scriptctl.Run(t, url, line).Expect(cli.ExitUsage, cause)
	}
}
