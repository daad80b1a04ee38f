package lock_test

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

func TestLostReplyToAnAcquire(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	proxy, client := connectThroughProxy(t, server)
	proxy.LoseReply("ACQUIRE")
	held := must(lock.NewMutex(client, "m", noTimeouts...).TryLock(ctx))(t)
	if status := readStatus(t, client, "m"); status.HolderCount != 1 || status.Holders[0].Fence != held.Fence() {
		t.Fatalf("fence %d, but %+v", held.Fence(), status)
	}
	expectError(t, held.Unlock(ctx), nil)
	must(lock.NewMutex(client, "m").TryLock(ctx))(t)
}

func TestLostReplyToARelease(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	other := lock.NewMutex(server.Client(), "m")
	for _, holdersInBetween := range []int{0, 1, 20} {
		var attempts atomic.Int64
		client := connectWithHook(t, server, "RELEASE", func(send func() error) error {
			if err := send(); err != nil || attempts.Add(1) > 1 {
				return err
			}
			for range holdersInBetween {
				if err := other.Do(ctx, func(context.Context) error { return nil }); err != nil {
					t.Error(err)
				}
			}
			return net.ErrClosed
		})
		expectError(t, must(lock.NewMutex(client, "m").Lock(ctx))(t).Unlock(ctx), nil)
		if attempts.Load() != 2 {
			t.Fatalf("the release was sent %d times", attempts.Load())
		}
	}
}

func TestResendDoesNotHideALostLock(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	proxy, client := connectThroughProxy(t, server)
	held := must(lock.NewMutex(client, "m", noTimeouts...).Lock(ctx))(t)
	server.Admin.FlushAll(ctx)
	proxy.LoseReply("RELEASE")
	expectError(t, held.Unlock(ctx), lock.ErrLost)
}

func TestContextEndsWhileTheServerGrants(t *testing.T) {
	server := startServer(t)
	ctx, cancel := context.WithCancel(t.Context())
	client := connectWithHook(t, server, "ACQUIRE", func(send func() error) error {
		defer func() { <-t.Context().Done() }()
		defer cancel()
		return send()
	})
	expectError(t, getError(lock.NewMutex(client, "m", noTimeouts...).Lock(ctx)), context.Canceled)
	waitForCounts(t, server.Client(), "m", 0, 0)
}

func TestCleanUpOvertakesItsAcquire(t *testing.T) {
	server, proceed := startServer(t), make(chan struct{})
	ctx, cancel := context.WithCancel(t.Context())
	client := connectWithWriteHook(t, server, func(request string) {
		if strings.Contains(request, "\nACQUIRE\r") {
			cancel()
			<-proceed
		}
	})
	expectError(t, getError(lock.NewMutex(client, "m", noTimeouts...).Lock(ctx)), context.Canceled)
	testredis.WaitUntil(t, "the clean-up has arrived", func() bool { return server.Admin.Exists(t.Context(), buildKey("m")).Val() == 1 })
	server.Admin.ConfigResetStat(t.Context())
	close(proceed)
	testredis.WaitUntil(t, "the acquire has arrived", func() bool {
		return strings.Contains(server.Admin.Info(t.Context(), "commandstats").Val(), "cmdstat_evalsha")
	})
	must(lock.NewMutex(server.Client(), "m").TryLock(t.Context()))(t)
}

func TestLeasesAndQueueEntriesSurviveAFullQueue(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	rdb, flooding := redis.NewClient(server.Options()), make(chan struct{})
	rdb.AddHook(scriptHook{"TAKE", func(send func() error) error {
		<-flooding
		return send()
	}})
	client := testredis.Wrap(t, rdb, loader.MaxQueue(1))
	mu := lock.NewMutex(client, "m", lock.Lease(2*time.Second))
	held := must(mu.Lock(ctx))(t)
	waiter := enqueueWaiter(t, server.Client(), "m", mu.Lock)
	later := enqueueWaiter(t, server.Client(), "m", lock.NewMutex(server.Client(), "m", noTimeouts...).Lock)

	var flood sync.WaitGroup
	defer flood.Wait()
	defer close(flooding)
	var refused atomic.Int64
	for end := time.Now().Add(2500 * time.Millisecond); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
		flood.Go(func() {
			if _, err := client.Call(ctx, "token_bucket", []string{"k"}, "TAKE", 1, 1000); err != nil {
				refused.Add(1)
			}
		})
	}
	if refused.Load() == 0 {
		t.Fatal("the queue never filled")
	}
	expectError(t, held.Unlock(ctx), nil)
	expectError(t, waiter.expectHeld(t).Unlock(ctx), nil)
	later.expectHeld(t)
}

func TestOneRenewalThatHangsLosesNothing(t *testing.T) {
	server := startServer(t)
	var stuck atomic.Bool
	client := connectWithHook(t, server, "RENEW", func(send func() error) error {
		if !stuck.Swap(true) {
			<-t.Context().Done()
		}
		return send()
	})
	held := must(lock.NewMutex(client, "m", lock.Lease(3*time.Second)).Lock(t.Context()))(t)
	time.Sleep(3200 * time.Millisecond)
	expectError(t, held.Unlock(t.Context()), nil)
}

func TestPartitionedHolderStopsFirst(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	proxy, client := connectThroughProxy(t, server)
	held := must(lock.NewMutex(client, "m", lock.Lease(time.Second)).Lock(ctx))(t)
	proxy.Freeze()
	acquireAsync(ctx, lock.NewMutex(server.Client(), "m", noTimeouts...).Lock).expectHeld(t)
	expectError(t, held.Err(), lock.ErrLost)
	expectLost(held.Context(), t)
	expectError(t, held.Unlock(ctx), lock.ErrLost)
}

func TestReleaseBeforeTheSubscription(t *testing.T) {
	server, ctx, proceed := startServer(t), t.Context(), make(chan struct{})
	client := connectWithWriteHook(t, server, func(request string) {
		if strings.Contains(request, "\nsubscribe\r") {
			<-proceed
		}
	})
	defer close(proceed)
	held := must(lock.NewMutex(server.Client(), "m", noTimeouts...).Lock(ctx))(t)
	waiter := enqueueWaiter(t, client, "m", lock.NewMutex(client, "m", noTimeouts...).Lock)
	expectError(t, held.Unlock(ctx), nil)
	waiter.expectHeld(t)
}

func TestReleaseDuringAReconnect(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	proxy, client := connectThroughProxy(t, server)
	direct := server.Client()
	held := must(lock.NewMutex(direct, "m", noTimeouts...).Lock(ctx))(t)
	waiter := enqueueWaiter(t, direct, "m", lock.NewMutex(client, "m", noTimeouts...).Lock)
	waitForSubscribers(t, server, 2)
	proxy.Freeze()
	expectError(t, held.Unlock(ctx), nil)
	proxy.Disconnect()
	proxy.Thaw()
	waiter.expectHeld(t)
}

func TestUserWithoutChannelsPolls(t *testing.T) {
	server, ctx := startServer(t, "user mute on >secret ~* resetchannels +@all"), t.Context()
	options := server.Options()
	options.Username, options.Password = "mute", "secret"
	client := testredis.Wrap(t, redis.NewClient(options), loader.Logger(slog.New(slog.DiscardHandler)))
	mu := lock.NewMutex(client, "m", noTimeouts...)
	held := must(mu.Lock(ctx))(t)
	waiter := enqueueWaiter(t, client, "m", mu.Lock)
	expectError(t, held.Unlock(ctx), nil)
	waiter.expectHeld(t)
}

func TestPrefixTooLongForAChannelPolls(t *testing.T) {
	client, ctx := warmUpClient(t, startServer(t).Client(loader.Prefix(strings.Repeat("p", 250)))), t.Context()
	mu := lock.NewMutex(client, "m", noTimeouts...)
	held := must(mu.Lock(ctx))(t)
	waiter := enqueueWaiter(t, client, "m", mu.Lock)
	expectError(t, held.Unlock(ctx), nil)
	waiter.expectHeld(t)
}

func TestServerComesBackEmpty(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	client := server.Client()
	mu := lock.NewMutex(client, "m", noTimeouts...)
	held := must(mu.Lock(ctx))(t)
	fixed := must(lock.NewMutex(client, "seat", lock.FixedLease(time.Hour)).Lock(ctx))(t)
	waiter := enqueueWaiter(t, client, "m", mu.Lock)
	server.Restart()
	if next := waiter.expectHeld(t); next.Fence() <= held.Fence() {
		t.Fatalf("fence %d follows %d", next.Fence(), held.Fence())
	}
	expectLost(held.Context(), t)
	expectLost(fixed.Context(), t)
}

func TestReplicasMustConfirm(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	replica, client := server.StartReplica(), server.Client()
	mu := lock.NewMutex(client, "m", lock.Replicas(1, 2*time.Second), lock.Lease(time.Minute))
	first := must(mu.Lock(ctx))(t)
	if replica.Admin.Exists(ctx, buildKey("m")).Val() != 1 {
		t.Fatal("the replica lacks the lock")
	}
	waiter := enqueueWaiter(t, client, "m", mu.Lock)
	expectError(t, first.Unlock(ctx), nil)
	second := waiter.expectHeld(t)

	replica.Pause()
	defer replica.Resume()
	shortAck := lock.NewMutex(client, "m", lock.Replicas(1, 20*time.Millisecond))
	expectError(t, getError(shortAck.TryLock(ctx)), lock.ErrHeld)
	waiter = enqueueWaiter(t, client, "m", shortAck.Lock)
	expectError(t, second.Renew(ctx), loader.ErrNotReplicated)
	expectError(t, second.Unlock(ctx), nil)
	expectError(t, waiter.waitForError(t), loader.ErrNotReplicated)
	waitForCounts(t, client, "m", 0, 0)
	expectError(t, getError(shortAck.Lock(ctx)), loader.ErrNotReplicated)
	waitForCounts(t, client, "m", 0, 0)
}

func TestReplicatedLockSurvivesAFailover(t *testing.T) {
	t.Parallel()
	servers, ctx := testredis.StartFailover(t), t.Context()
	client := servers.Client()
	mu := lock.NewMutex(client, "m", append([]lock.Option{lock.Replicas(1, 2*time.Second)}, noTimeouts...)...)
	held := must(mu.Lock(ctx))(t)
	servers.Master.Kill()
	successor := lock.NewMutex(servers.Client(), "m", noTimeouts...)
	testredis.WaitUntil(t, "the new master refuses the lock", func() bool {
		_, err := successor.TryLock(ctx)
		if err == nil {
			t.Fatal("the lock was granted twice")
		}
		return errors.Is(err, lock.ErrHeld)
	})
	waiter := enqueueWaiter(t, client, "m", successor.Lock)
	expectError(t, held.Unlock(ctx), nil)
	waiter.expectHeld(t)
}

func TestOverMaxmemoryOnlyNewLocksFail(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	client := server.Client()
	alone := must(lock.NewMutex(client, "alone", noTimeouts...).Lock(ctx))(t)
	mu := lock.NewMutex(client, "m", noTimeouts...)
	held := must(mu.Lock(ctx))(t)
	waiter := enqueueWaiter(t, client, "m", mu.Lock)
	must(server.Admin.ConfigSet(ctx, "maxmemory", "1").Result())(t)

	for _, name := range []string{"new", "m"} {
		if _, err := lock.NewMutex(client, name).Lock(ctx); err == nil || !strings.Contains(err.Error(), "OOM") {
			t.Fatalf("locking %s: %v", name, err)
		}
	}
	waitForCounts(t, client, "new", 0, 0)
	waitForCounts(t, client, "m", 1, 1)
	expectError(t, mu.Release(ctx, "unknown"), lock.ErrLost)
	for _, h := range []*lock.Held{alone, held} {
		expectError(t, h.Renew(ctx), nil)
		expectError(t, h.Unlock(ctx), nil)
	}
	expectError(t, waiter.expectHeld(t).Unlock(ctx), nil)
}
