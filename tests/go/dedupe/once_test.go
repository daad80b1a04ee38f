package dedupe_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/sluicetest"
)

func TestHostsRunAShortJobOncePerTick(t *testing.T) {
	t.Parallel()
	const every = 50 * time.Millisecond
	server := testredis.Start(t)
	ctx, stop := context.WithCancel(t.Context())
	var hosts sync.WaitGroup
	var seen sync.Map
	var runs atomic.Int64
	for range 4 {
		guard := newGuard(t, server.Client(discardLogs))
		hosts.Go(func() {
			assertErrorIs(t, guard.Every(ctx, every, func(_ context.Context, tick time.Time) error {
				if _, again := seen.LoadOrStore(tick, true); again || tick.UnixMilli()%every.Milliseconds() != 0 {
					t.Errorf("the tick %v is repeated or out of step", tick)
				}
				if runs.Add(1) == 10 {
					stop()
				}
				return errors.New("a failure stops nothing")
			}), context.Canceled)
		})
	}
	hosts.Wait()
	stop()
}

func TestTicksFollowTheServersClock(t *testing.T) {
	t.Parallel()
	server := sluicetest.New(t)
	// The server's clock is now far from this host's.
	server.Advance(server.Now().Truncate(24 * time.Hour).Add(100*24*time.Hour + 4*time.Hour).Sub(server.Now()))
	guard := newGuard(t, testredis.Wrap(t, server.Redis), dedupe.Offset(3*time.Hour))
	failure := errors.New("failed")
	job := func(context.Context, time.Time) error { return failure }

	tick, err := guard.Once(t.Context(), 24*time.Hour, job)
	assertErrorIs(t, err, failure)
	assertEqual(t, "tick", tick, dedupe.Tick{Start: server.Now().Add(-time.Hour).UTC(), Ran: true, Next: 23 * time.Hour})
	server.Advance(23*time.Hour - time.Millisecond)
	tick, err = guard.Once(t.Context(), 24*time.Hour, job)
	requireNoError(t, err)
	assertEqual(t, "ran in the same tick", tick.Ran, false)
	server.Advance(time.Millisecond)
	_, err = guard.Once(t.Context(), 24*time.Hour, job)
	assertErrorIs(t, err, failure)
}

func TestEarlyHostWaitsForTheNextTick(t *testing.T) {
	t.Parallel()
	guard := newGuard(t, testredis.Start(t).Client(), dedupe.Wait(time.Second))
	var last time.Time
	for range 3 {
		tick, err := guard.Once(t.Context(), 100*time.Millisecond, func(context.Context, time.Time) error { return nil })
		if err != nil || !tick.Ran || !tick.Start.After(last) {
			t.Errorf("got %+v, %v after %v", tick, err, last)
		}
		last = tick.Start
	}
}

func TestEveryEndsWithTheClient(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	err := newGuard(t, client).Every(t.Context(), time.Hour, func(context.Context, time.Time) error { return client.Close() })
	assertErrorIs(t, err, loader.ErrClosed)
}

func TestLocalTimeJobRunsOnceEachCalendarDay(t *testing.T) {
	t.Parallel()
	zone, err := time.LoadLocation("Europe/Berlin")
	requireNoError(t, err)
	// 01:30 in Berlin is after midnight UTC in winter, and before it in summer.
	server := sluicetest.NewAt(t, time.Date(2024, time.March, 1, 0, 0, 0, 0, zone))
	// The clock of the second host is years ahead of the server's.
	hosts := []*dedupe.Guard{newGuard(t, server.Client, dedupe.Zone(zone)), newGuard(t, testredis.Wrap(t, server.Redis), dedupe.Zone(zone))}
	for _, dayOfMarch := range []int{29, 30, 31, 32, 33, 239, 240, 241, 242, 243} {
		server.AdvanceTo(time.Date(2024, time.March, dayOfMarch, 1, 30, 0, 0, zone))
		var starts []string
		for index := range hosts {
			_, err := hosts[(dayOfMarch+index)%2].Once(t.Context(), 24*time.Hour, func(_ context.Context, start time.Time) error {
				starts = append(starts, start.Format(time.DateTime))
				return nil
			})
			requireNoError(t, err)
		}
		assertEqual(t, "runs", strings.Join(starts, ", "), server.Now().Format(time.DateOnly)+" 00:00:00")
	}
}

func TestHourlyTicksContinueThroughARepeatedHour(t *testing.T) {
	t.Parallel()
	zone, err := time.LoadLocation("Australia/Adelaide") // UTC+10:30, and UTC+9:30 from 16:30 UTC
	requireNoError(t, err)
	server := sluicetest.NewAt(t, time.Date(2024, time.April, 6, 14, 30, 0, 0, time.UTC))
	guard := newGuard(t, server.Client, dedupe.Zone(zone))
	for _, expected := range []string{"01:00", "02:00", "02:00", "03:00"} {
		tick, err := guard.Once(t.Context(), time.Hour, func(context.Context, time.Time) error { return nil })
		if err != nil || !tick.Ran || tick.Start.Format("15:04") != expected {
			t.Errorf("got %+v, %v; expected a run at %s", tick, err, expected)
		}
		server.Advance(time.Hour)
	}
}
