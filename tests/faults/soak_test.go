package faults

import (
	"flag"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/waitroom"
)

var soak = flag.Duration("soak", 4*time.Second, "how long TestSoak runs its mixed load")

// usage is the resources that a process retains between two rounds of load.
type usage struct{ Goroutines, HeapKiB, Connections int }

func measureUsage(t *testing.T, server *testredis.Server) usage {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // empties the pools
	runtime.ReadMemStats(&stats)
	connections := strings.Count(mustGet(server.Admin.ClientList(t.Context()).Result()), "\n")
	return usage{runtime.NumGoroutine(), int(stats.HeapAlloc >> 10), connections}
}

// Not parallel: it inspects the whole process. Each round has new names, and its history is checked and dropped.
func TestSoak(t *testing.T) {
	server, ctx := testredis.Start(t), t.Context()
	clients := []*loader.Client{server.Client(), server.Client()}
	mustGet(mustGet(waitroom.NewOperator(clients[0], "operated")).SetCapacity(ctx, 7))

	const round = time.Second
	var first, last usage
	calls, rounds := 0, max(2, int(*soak/round))
	for number := range rounds {
		ends := time.Now().Add(round)
		load := loadConfig{clients: clients, name: fmt.Sprint("round", number), deadline: longTimeout}.start(t)
		time.Sleep(time.Until(ends))
		load.finishWithoutFailures()
		calls += len(load.calls)
		if last = measureUsage(t, server); number == 0 {
			first = last
		}
		if number%60 == 0 || number == rounds-1 {
			t.Logf("after %d calls: %+v, %d keys", calls, last, server.Admin.DBSize(ctx).Val())
		}
	}
	// The pools of senders and connections may still fill after the first round. A connection has 64 KiB of buffers.
	if last.Goroutines > first.Goroutines+32 || last.Connections > first.Connections+40 ||
		last.HeapKiB > first.HeapKiB+100*(last.Connections-first.Connections)+2048 {
		t.Errorf("grew from %+v to %+v", first, last)
	}

	settings := mustGet(waitroom.Keys(loader.DefaultPrefix, "operated"))[0]
	for _, key := range mustGet(server.Admin.Keys(ctx, "*").Result()) {
		maxTTL := maxKeyTTL
		if isRoomKey(key) {
			maxTTL += roomExtraTTL
		}
		if left := mustGet(server.Admin.PTTL(ctx, key).Result()); (left == -1) != (key == settings) || left > maxTTL {
			t.Errorf("%s has a time to live of %v", key, left)
		}
	}
	if *soak > maxKeyTTL {
		time.Sleep(maxKeyTTL)
		if left := slices.DeleteFunc(mustGet(server.Admin.Keys(ctx, "*").Result()), isRoomKey); len(left) > 0 {
			t.Errorf("not expired: %q", left)
		}
	}
}

// The load's keys live for maxKeyTTL at most, but a room keeps its queue for one more hour, to outlast an outage.
const maxKeyTTL, roomExtraTTL = 80 * time.Second, time.Hour

func isRoomKey(key string) bool { return strings.HasPrefix(key, loader.DefaultPrefix+":room:") }
