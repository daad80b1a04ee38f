package lock_test

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

func formatExactKeyUser(user, commands string) string {
	return fmt.Sprintf("user %s on >secret ~%s &* %s", user, buildKey("m"), commands)
}

func expectHandOff(t *testing.T, client *loader.Client, mu *lock.Mutex, held *lock.Held) {
	t.Helper()
	waiter := enqueueWaiter(t, client, mu.Name(), mu.Lock)
	expectError(t, held.Unlock(t.Context()), nil)
	expectError(t, waiter.expectHeld(t).Unlock(t.Context()), nil)
}

func TestExactKeyACLOnOneServer(t *testing.T) {
	server := startServer(t, formatExactKeyUser("exact", "+@all -cluster +cluster|slots"))
	options := server.Options()
	options.Username, options.Password = "exact", "secret"
	client := testredis.Wrap(t, redis.NewClient(options))
	mu := lock.NewMutex(client, "m", noTimeouts...)
	expectHandOff(t, client, mu, must(mu.Lock(t.Context()))(t))
}

func TestLocksOnACluster(t *testing.T) {
	t.Parallel()
	cluster := testredis.StartCluster(t, false, "cluster-node-timeout 15000",
		formatExactKeyUser("exact", "+@all"), formatExactKeyUser("restricted", "+@all -cluster +cluster|slots"))
	slot := keyname.GetSlot(buildKey("m"))
	source, target := cluster.Masters[slot*3/16384], cluster.Masters[(slot*3/16384+1)%3]
	connectAs := func(user string) *loader.Client {
		options := cluster.Options()
		options.Username, options.Password = user, "secret"
		return testredis.Wrap(t, redis.NewClusterClient(options))
	}

	t.Run("a hand-off is not broadcast", func(t *testing.T) {
		client, ctx := cluster.Client(), t.Context()
		readStatus(t, client, "m")
		mu := lock.NewMutex(client, "m", noTimeouts...)
		held, command := must(mu.Lock(ctx))(t), "publish"
		if source.Has("spublish") {
			command = "spublish"
			testredis.WaitUntil(t, "the client has subscribed", func() bool { return len(source.Admin.PubSubShardChannels(ctx, "*").Val()) == 1 })
		}
		expectHandOff(t, client, mu, held)
		stats := source.Admin.Info(ctx, "commandstats").Val()
		if !strings.Contains(stats, "cmdstat_"+command+":") || strings.Count(stats, "publish:") != 1 {
			t.Fatalf("expected only %s: %s", command, stats)
		}
	})

	t.Run("List covers every master", func(t *testing.T) {
		client, ctx := cluster.Client(), t.Context()
		expected := []string{"x*:0", "x*:1", "x*:2", "x*:3", "x*:4", "x*:5", "x*:{6}"}
		for _, name := range append(expected, "xy") {
			must(lock.NewMutex(client, name, noTimeouts...).Lock(ctx))(t)
		}
		expectError(t, must(lock.NewMutex(client, "x*:released").Lock(ctx))(t).Unlock(ctx), nil)
		var names []string
		for _, listed := range must(lock.List(ctx, client, "x*:"))(t) {
			names = append(names, listed.Name)
		}
		if !slices.Equal(names, expected) {
			t.Fatalf("listed %q, expected %q", names, expected)
		}
	})

	t.Run("a migration under an exact-key ACL keeps the holder", func(t *testing.T) {
		client, ctx := connectAs("exact"), t.Context()
		mu := lock.NewMutex(client, "m", noTimeouts...)
		expectHandOff(t, client, mu, must(mu.Lock(ctx))(t))
		held := must(mu.Lock(ctx))(t)
		setSlot := func(node *testredis.Server, state string, other *testredis.Server) {
			expectError(t, node.Admin.Do(ctx, "cluster", "setslot", slot, state, other.NodeID()).Err(), nil)
		}
		setSlot(target, "importing", source)
		setSlot(source, "migrating", target)
		for user, cause := range map[string]string{"exact": "TRYAGAIN", "restricted": "+cluster|nodes"} {
			if _, err := lock.NewMutex(connectAs(user), "m").Lock(ctx); err == nil || !strings.Contains(err.Error(), cause) {
				t.Fatalf("user %s got error %v, expected %s", user, err, cause)
			}
		}
		host, port, _ := net.SplitHostPort(target.Addr)
		expectError(t, source.Admin.Migrate(ctx, host, port, buildKey("m"), 0, testTimeout).Err(), nil)
		setSlot(target, "node", target)
		setSlot(source, "node", target)
		expectError(t, getError(mu.TryLock(ctx)), lock.ErrHeld)
		expectHandOff(t, client, mu, held)
	})
}

// Each step runs with the other version of the script than the step before, as in a rolling upgrade.
func TestFormatVersion1StateIsShared(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	client := server.Client()
	callVersion1 := func(script string, args ...any) []int64 {
		return must(server.Admin.Eval(ctx, testredis.ReadVersion1Script(t, script), []string{buildKey(script)}, args...).Int64Slice())(t)
	}
	mutex, rwMutex := lock.NewMutex(client, "mutex", noTimeouts...), lock.NewRWMutex(client, "rwlock", noTimeouts...)
	semaphore := lock.NewSemaphore(client, "semaphore", 3, noTimeouts...)
	hourMs := time.Hour.Milliseconds()
	for script, c := range map[string]struct {
		request []any
		acquire acquireFunc
		resume  func(context.Context, string) (*lock.Held, error)
	}{
		"mutex":     {nil, mutex.Lock, mutex.Resume},
		"rwlock":    {[]any{"WRITE"}, rwMutex.RLock, rwMutex.Resume},
		"semaphore": {[]any{3, "PERMITS", 2}, bindPermits(semaphore, 2), semaphore.Resume},
	} {
		acquireVersion1 := func(token string) []int64 {
			return callVersion1(script, slices.Concat([]any{"ACQUIRE", token, hourMs}, c.request, []any{"WAIT", hourMs, "INFO", token})...)
		}
		fence := acquireVersion1("first")[1]
		must(c.resume(ctx, "first"))(t).Detach()
		acquireVersion1("second")
		waiter := enqueueWaiter(t, client, script, c.acquire)
		first := must(c.resume(ctx, "first"))(t)
		if status := readStatus(t, client, script); first.Fence() != fence || status.Waiters[0].Label != "second" {
			t.Fatalf("%s: fencing token %d, expected %d, in %+v", script, first.Fence(), fence, status)
		}
		expectError(t, first.Unlock(ctx), nil)
		if reply := callVersion1(script, "RELEASE", "second"); reply[0] != 1 {
			t.Fatalf("%s: the version 1 waiter was not admitted: %v", script, reply)
		}
		last := waiter.expectHeld(t)
		expectError(t, last.Unlock(ctx), nil)
		if reply := acquireVersion1("third"); reply[0] != 1 || reply[1] <= last.Fence() {
			t.Fatalf("%s: reply %v after fencing token %d", script, reply, last.Fence())
		}
	}
}
