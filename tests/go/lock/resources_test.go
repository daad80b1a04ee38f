package lock_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime/pprof"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

func TestManyNamesShareConnectionsAndLeaveNothing(t *testing.T) {
	const names = 1000
	server := startServer(t)
	// Goroutines inherit the label, which tells this test's from those of the others that run.
	pprof.Do(t.Context(), pprof.Labels("test", "leaves-nothing"), func(ctx context.Context) {
		options := server.Options()
		options.PoolSize = 2 * names
		rdb := redis.NewClient(options)
		client := testredis.Wrap(t, rdb)
		holds, waiters := make([]*lock.Held, names), make([]pendingLock, names)
		for i := range names {
			waiters[i] = acquireAsync(ctx, lock.NewMutex(client, fmt.Sprint(i), noTimeouts...).Lock)
		}
		for i := range names {
			holds[i], waiters[i] = waiters[i].expectHeld(t), acquireAsync(ctx, lock.NewMutex(client, fmt.Sprint(i), noTimeouts...).Lock)
		}
		testredis.WaitUntil(t, "every name has a waiter", func() bool {
			contendedKeys, _ := server.Admin.ScanType(ctx, 0, "*", 10*names, "zset").Val()
			return len(contendedKeys) == names
		})
		if connections := strings.Count(server.Admin.ClientList(ctx).Val(), "\n"); connections > 20 {
			t.Errorf("%d connections are open", connections)
		}
		unlocked := make(chan error)
		for i, held := range holds {
			go func() { unlocked <- held.Unlock(ctx) }()
			go func() {
				next, err := (<-waiters[i])()
				if err == nil {
					err = next.Unlock(ctx)
				}
				unlocked <- err
			}()
		}
		for range 2 * names {
			expectError(t, receiveValue(t, unlocked), nil)
		}
		testredis.WaitUntil(t, "every key has expired", func() bool { return len(server.Admin.Keys(ctx, "*").Val()) == 0 })

		mu := lock.NewMutex(client, "999", noTimeouts...)
		again := must(mu.Lock(ctx))(t)
		if again.Fence() <= holds[999].Fence() {
			t.Errorf("fence %d follows %d", again.Fence(), holds[999].Fence())
		}
		waiter := enqueueWaiter(t, client, "999", mu.Lock)
		expectError(t, client.Close(), nil)
		expectError(t, waiter.waitForError(t), loader.ErrClosed)
		waitForSubscribers(t, server, 0)
		expectError(t, rdb.Close(), nil)
	})
	testredis.WaitUntil(t, "the client's goroutines have ended", func() bool {
		var stacks strings.Builder
		return pprof.Lookup("goroutine").WriteTo(&stacks, 1) == nil && !strings.Contains(stacks.String(), `"leaves-nothing"`)
	})
}

func TestCorruptStateIsRefusedOrServed(t *testing.T) {
	server, ctx, random := startServer(t), t.Context(), rand.New(rand.NewPCG(3, 3))
	client, now := server.Client(), int64(1_800_000_000_000)
	call := func(args ...any) error {
		return getError(client.Call(ctx, "semaphore", []string{"k"}, append(args, "NOW", now)...))
	}
	corruptBytes := func(text string) string {
		if random.IntN(3) == 0 {
			return text[:random.IntN(len(text))]
		}
		bytes := []byte(text)
		bytes[random.IntN(len(bytes))] = byte(random.IntN(256))
		return string(bytes)
	}
	operations := [][]any{
		{"ACQUIRE", "e", 1000, 2, "WAIT", 500}, {"ACQUIRE", "f", 1000, 2}, {"RENEW", "a", 1000}, {"RENEW", "c", 1000},
		{"RELEASE", "a"}, {"CANCEL", "b"}, {"RESIZE", 1}, {"BREAK"}, {"SHOW"},
	}
	refused := 0
	for round := range 120 {
		server.Admin.Del(ctx, "k")
		for _, token := range []string{"a", "b", "c", "d"}[:1+3*min(1, round%4)] {
			expectError(t, call("ACQUIRE", token, 1000, 2, "WAIT", 2000, "CHANNEL", "wake", "INFO", "who"), nil)
		}
		if text, err := server.Admin.Get(ctx, "k").Result(); err == nil {
			server.Admin.Set(ctx, "k", corruptBytes(text), 0)
		} else {
			members := server.Admin.ZRange(ctx, "k", 0, -1).Val()
			member := members[random.IntN(len(members))]
			server.Admin.ZRem(ctx, "k", member)
			server.Admin.ZAdd(ctx, "k", redis.Z{Member: corruptBytes(member)})
		}
		for _, i := range random.Perm(len(operations)) {
			now += random.Int64N(500)
			if err := call(operations[i]...); errors.Is(err, loader.ErrBadState) {
				refused++
			} else if err != nil {
				t.Fatalf("round %d, %v: %v", round, operations[i], err)
			}
		}
	}
	if refused == 0 {
		t.Fatal("no corruption was detected")
	}
}

func TestCallsEndWithTheirContextOnASilentServer(t *testing.T) {
	server := startServer(t)
	options := server.Options()
	options.ReadTimeout = time.Hour
	client := testredis.Wrap(t, redis.NewClient(options))
	held := must(lock.NewMutex(client, "m", noTimeouts...).Lock(t.Context()))(t)
	server.Pause()
	for _, call := range []func(context.Context) error{
		func(ctx context.Context) error { return getError(lock.NewMutex(client, "other").Lock(ctx)) },
		func(context.Context) error {
			return getError(lock.NewMutex(client, "other", lock.MaxWait(1)).Lock(t.Context()))
		},
		held.Unlock,
	} {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		expectError(t, call(ctx), context.DeadlineExceeded)
		cancel()
	}
	server.Resume()
	waitForCounts(t, client, "m", 0, 0)
	waitForCounts(t, client, "other", 0, 0)
}
