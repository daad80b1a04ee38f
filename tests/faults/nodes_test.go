package faults

import (
	"net"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

// Not parallel: it inspects the whole process.
func TestANodeJoinsAndLeavesNothingBehind(t *testing.T) {
	cluster, ctx := testredis.StartCluster(t, false, "cluster-node-timeout 15000"), t.Context()
	limiter := mustGet(ratelimit.New(cluster.Client(), "joining", ratelimit.FixedWindow(10, time.Hour)))
	subject := loadConfig{}.findName("subject", func(subject string) string { return mustGet(limiter.Key(subject)) })
	recordTake := func(remaining int64) {
		t.Helper()
		if result, err := limiter.Allow(ctx, subject); err != nil || result.Remaining != remaining {
			t.Fatalf("%d remain, not %d: %v", result.Remaining, remaining, err)
		}
	}
	recordTake(9)

	// The client does not know this node, which has no scripts and, for now, no slot.
	old, newNode := cluster.Masters[0], testredis.Start(t, "cluster-enabled yes")
	host, port, _ := net.SplitHostPort(newNode.Addr)
	for _, master := range cluster.Masters {
		requireNoError(t, master.Admin.ClusterMeet(ctx, host, port).Err())
	}
	testredis.WaitUntil(t, "the node has joined", func() bool {
		return strings.Contains(newNode.Admin.ClusterInfo(ctx).Val(), "cluster_state:ok") &&
			strings.Contains(old.Admin.ClusterNodes(ctx).Val(), newNode.NodeID())
	})
	m := beginMigration(t, keyname.GetSlot(mustGet(limiter.Key(subject))), old, newNode)
	m.moveKeys()
	recordTake(8)
	m.end()
	recordTake(7)

	testredis.WaitUntil(t, "the goroutines of nodes that are no longer called have ended", func() bool {
		time.Sleep(100 * time.Millisecond)
		stacks := make([]byte, 1<<20)
		all := string(stacks[:runtime.Stack(stacks, true)])
		return !strings.Contains(all, "sluice/internal/core")
	})
	recordTake(6)
}

// A managed service turns its master into a replica, and only then moves the address.
func TestADemotedMasterFailsNoCallIfItIsBrief(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	load := loadConfig{clients: []*loader.Client{server.Client(), server.Client()}, deadline: longTimeout}.start(t)
	pausedServer := testredis.Start(t)
	pausedServer.Pause() // so that the server keeps its data
	host, port, _ := net.SplitHostPort(pausedServer.Addr)
	requireNoError(t, server.Admin.Do(t.Context(), "replicaof", host, port).Err())
	demoted := time.Now()
	time.Sleep(100 * time.Millisecond)
	requireNoError(t, server.Admin.Do(t.Context(), "replicaof", "no", "one").Err())
	demotedFor := time.Since(demoted)
	load.finish()
	for _, c := range load.listFailures() {
		// On a stalled machine it may not have been brief, but a call is still tried again for a second.
		if c.to.Sub(c.from) < time.Second && strings.Contains(c.err.Error(), "READONLY") {
			t.Errorf("%s gave up early on a master that was a replica for %v: %v", c.family, demotedFor, c.err)
		}
	}
}
