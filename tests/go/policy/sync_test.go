package policy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

var discardLogs = loader.Logger(slog.New(slog.DiscardHandler))

func TestOneHundredThousandOverridesReachOldAndNewProcesses(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t), t.Context()
	running, policy := newAPILimiter(t, server.Client()), newAPIPolicy(t, server.Client())
	expectLimit(t, running, "user:0", 10)
	_, err := policy.Import(ctx, buildOverrides(100_000), ratelimit.ImportOptions{})
	requireNoError(t, err)

	started := newAPILimiter(t, server.Client())
	requireNoError(t, running.SyncPolicy(ctx))
	for i := 0; i < 100_000; i += 997 {
		expectLimit(t, started, fmt.Sprint("user:", i), int64(100+i%50))
		expectLimit(t, running, fmt.Sprint("user:", i), int64(100+i%50))
	}
	scanCount := func() string { return server.Admin.InfoMap(ctx, "commandstats").Item("Commandstats", "cmdstat_hscan") }
	requireNoError(t, policy.SetOverride(ctx, "user:5", buildDailyRule(5), 0))
	before := scanCount()
	waitForLimit(t, running, "user:5", 5)
	if after := scanCount(); before == "" || after != before {
		t.Errorf("one change caused a reload: HSCAN went from %q to %q", before, after)
	}
}

func TestAProcessThatFellBehindTheLogReloads(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t), t.Context()
	proxy, policy := server.StartProxy(), newAPIPolicy(t, server.Client())
	requireNoError(t, policy.SetOverride(ctx, "ada", ratelimit.Unlimited(), 0))
	limiter := newAPILimiter(t, proxy.Client(discardLogs))
	requireNoError(t, limiter.SyncPolicy(ctx))
	proxy.Freeze()
	_, err := policy.ClearOverride(ctx, "ada")
	requireNoError(t, err)
	_, err = policy.Import(ctx, buildOverrides(5000), ratelimit.ImportOptions{})
	requireNoError(t, err)
	proxy.Disconnect()
	proxy.Thaw()
	waitForLimit(t, limiter, "ada", 10)
	expectLimit(t, limiter, "user:1", 101)
}

func TestPolicyArrivesWithoutPubSub(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t), t.Context()
	requireNoError(t, server.Admin.Do(ctx, "ACL", "SETUSER", "nopubsub", "on", ">secret", "~*", "+@all", "-subscribe", "-publish").Err())
	options := server.Options()
	options.Username, options.Password = "nopubsub", "secret"
	limiter := newAPILimiter(t, testredis.Wrap(t, redis.NewClient(options), discardLogs))
	policy := newAPIPolicy(t, testredis.Wrap(t, redis.NewClient(options)))
	expectLimit(t, limiter, "ada", 10)
	// The fastest of several attempts shows the delay of the poll, and not that of a loaded machine.
	minDelay := time.Hour
	for limit := int64(1); limit <= 5 && minDelay > time.Second; limit++ {
		requireNoError(t, policy.SetOverride(ctx, "ada", buildDailyRule(limit), 0))
		writtenAt := time.Now()
		waitForLimit(t, limiter, "ada", limit)
		minDelay = min(minDelay, time.Since(writtenAt))
	}
	if minDelay > time.Second {
		t.Errorf("a change took %v to arrive", minDelay)
	}
}

func TestPolicyHoldsThroughAnOutageAndARestart(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t, "appendonly yes", "appendfsync always"), t.Context()
	limiter, policy := newAPILimiter(t, server.Client(discardLogs)), newAPIPolicy(t, server.Client())
	requireNoError(t, policy.SetOverride(ctx, "abuser", ratelimit.Blocked(), 0))
	requireNoError(t, policy.SetOverride(ctx, "ada", buildDailyRule(20), 0))
	requireNoError(t, limiter.SyncPolicy(ctx))

	server.Kill()
	if limiter.SyncPolicy(ctx) == nil {
		t.Fatal("SyncPolicy succeeded without a server")
	}
	expectDecision(t, limiter, "abuser", 1, false, 0)
	// A process that has never read the policy must not assume that it is empty.
	unloaded := newLimiter(t, server.Client(discardLogs), "api", "unlimited", ratelimit.StoredPolicy())
	if result, err := unloaded.Allow(ctx, "abuser"); err == nil {
		t.Errorf("got %+v, expected an error", result)
	}

	server.Restart()
	waitForLimit(t, unloaded, "ada", 20)
	testredis.WaitUntil(t, "a write succeeds", func() bool { return policy.SetOverride(ctx, "bob", buildDailyRule(30), 0) == nil })
	waitForLimit(t, limiter, "bob", 30)
	expectLimit(t, limiter, "ada", 20)
}

func TestAFailoverThatLosesWritesLeavesNoStaleEntry(t *testing.T) {
	t.Parallel()
	nodes, ctx := testredis.StartFailover(t), t.Context()
	limiter, policy := newAPILimiter(t, nodes.Client(discardLogs)), newAPIPolicy(t, nodes.Client())
	requireNoError(t, policy.SetOverride(ctx, "replicated", buildDailyRule(20), 0))
	requireNoError(t, limiter.SyncPolicy(ctx))
	testredis.WaitUntil(t, "the replica has the policy", func() bool {
		return nodes.Replica.Admin.HExists(ctx, "sluice:policy:api", "override:replicated").Val()
	})

	nodes.Replica.Pause()
	requireNoError(t, nodes.Master.Admin.ClientKillByFilter(ctx, "TYPE", "replica").Err())
	requireNoError(t, policy.SetOverride(ctx, "lost", buildDailyRule(30), 0))
	waitForLimit(t, limiter, "lost", 30)
	nodes.Master.Kill()
	nodes.Replica.Resume()

	testredis.WaitUntil(t, "the replica is promoted", func() bool { return policy.SetOverride(ctx, "new", buildDailyRule(40), 0) == nil })
	waitForLimit(t, limiter, "new", 40)
	expectLimit(t, limiter, "replicated", 20)
	expectLimit(t, limiter, "lost", 10)
}

func TestARingKeepsThePolicyWhileItsShardIsDown(t *testing.T) {
	t.Parallel()
	servers, ctx := map[string]*testredis.Server{}, t.Context()
	addresses := map[string]string{}
	for _, name := range []string{"a", "b"} {
		servers[name] = testredis.Start(t)
		addresses[name] = servers[name].Addr
	}
	client := testredis.Wrap(t, redis.NewRing(&redis.RingOptions{Addrs: addresses, HeartbeatFrequency: 20 * time.Millisecond}), discardLogs)
	limiter := newAPILimiter(t, client)
	requireNoError(t, newAPIPolicy(t, client).SetOverride(ctx, "ada", buildDailyRule(20), 0))
	for _, server := range servers {
		if server.Admin.Exists(ctx, "sluice:policy:api").Val() == 1 {
			server.Kill()
		}
	}
	testredis.WaitUntil(t, "the ring has moved the key", func() bool {
		entries, err := newAPIPolicy(t, client).Export(ctx)
		return err == nil && len(entries) == 0
	})
	_ = limiter.SyncPolicy(ctx)
	waitForLimit(t, limiter, "ada", 20)
}

func TestAnUnparsableRuleIsSkippedAndCloseStopsTheFollower(t *testing.T) {
	t.Parallel()
	client, ctx := testredis.Start(t).Client(discardLogs), t.Context()
	_, err := client.Call(ctx, "policy", []string{"sluice:policy:api"}, "SET",
		"ENTRY", "override:ada", "VALUE", "often", "ENTRY", "override:bob", "VALUE", "fixed window 3/day")
	requireNoError(t, err)
	limiter := newAPILimiter(t, client)
	expectLimit(t, limiter, "ada", 10)
	expectLimit(t, limiter, "bob", 3)
	if _, err := newAPIPolicy(t, client).Export(ctx); !errors.Is(err, loader.ErrBadState) {
		t.Errorf("Export: %v", err)
	}
	requireNoError(t, client.Close())
	if err := limiter.SyncPolicy(context.Background()); !errors.Is(err, loader.ErrClosed) {
		t.Errorf("SyncPolicy after Close: %v", err)
	}
}
