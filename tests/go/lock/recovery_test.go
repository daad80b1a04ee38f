package lock_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

// acquireAfter returns an acquire function that fails if the context of a former holder is still live at the grant.
func acquireAfter(acquire acquireFunc, formers ...*lock.Held) acquireFunc {
	return func(ctx context.Context) (*lock.Held, error) {
		held, err := acquire(ctx)
		for _, former := range formers {
			if err == nil && former.Err() == nil {
				err = errors.New("the lock was granted before its former holder's context ended")
			}
		}
		return held, err
	}
}

func waitForPlaceholder(t *testing.T, client *loader.Client, name string) {
	t.Helper()
	testredis.WaitUntil(t, "the placeholder holds the lock", func() bool {
		status := readStatus(t, client, name)
		return status.HolderCount == 1 && status.Holders[0].Mode == lock.Recovery
	})
}

func TestWaiterOutlastsTheHolderOfAnEvictedKey(t *testing.T) {
	t.Parallel()
	for name, option := range map[string]lock.Option{"renewed": lock.Lease(3 * time.Second), "fixed": lock.FixedLease(3 * time.Second)} {
		t.Run(name, func(t *testing.T) {
			server, ctx := startServer(t), t.Context()
			client := server.Client()
			held := must(lock.NewMutex(warmUpClient(t, server.Client()), "m", option).Lock(ctx))(t)
			next := lock.NewMutex(client, "m", lock.Lease(time.Hour), lock.Heartbeat(time.Second))
			waiter := enqueueWaiter(t, client, "m", acquireAfter(next.Lock, held))
			expectError(t, held.Renew(ctx), nil)
			server.Admin.Del(ctx, buildKey("m"))
			waiter.expectHeld(t)
		})
	}
}

func TestUnlockOrBreakEndsTheRecovery(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	client := warmUpClient(t, server.Client())
	pool := lock.NewSemaphore(client, "pool", 2, lock.FixedLease(time.Hour), lock.Heartbeat(2*time.Second))
	first, second := must(pool.Acquire(ctx, 1))(t), must(pool.Acquire(ctx, 1))(t)
	poolWaiter := enqueueWaiter(t, client, "pool", acquireAfter(bindPermits(pool, 2), first, second))
	seat := lock.NewMutex(client, "seat", lock.FixedLease(time.Hour), lock.Heartbeat(2*time.Second))
	must(seat.Lock(ctx))(t).Detach()
	seatWaiter := enqueueWaiter(t, client, "seat", seat.Lock)

	server.Admin.FlushAll(ctx)
	waitForPlaceholder(t, client, "pool")
	expectError(t, getError(pool.TryAcquire(ctx, 1)), lock.ErrHeld)
	expectError(t, first.Unlock(ctx), lock.ErrLost)
	waitForPlaceholder(t, client, "pool")
	expectError(t, second.Unlock(ctx), lock.ErrLost)
	poolWaiter.expectHeld(t)

	waitForPlaceholder(t, client, "seat")
	must(lock.Break(ctx, client, "seat"))(t)
	seatWaiter.expectHeld(t)
}

func TestWaiterOutlastsAnUnreachableHolderAfterARestart(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	proxy, partitioned := connectThroughProxy(t, server)
	client := server.Client()
	held := must(lock.NewMutex(partitioned, "m", lock.Lease(3*time.Second)).Lock(ctx))(t)
	waiter := enqueueWaiter(t, client, "m", acquireAfter(lock.NewMutex(client, "m", noTimeouts...).Lock, held))
	proxy.Freeze()
	server.Restart()
	waiter.expectHeld(t)
}

func TestWaiterOutlastsTheHolderAfterAFailoverThatLosesTheLock(t *testing.T) {
	t.Parallel()
	servers, ctx := testredis.StartFailover(t), t.Context()
	client := servers.Client()
	servers.Replica.Pause()
	must(servers.Master.Admin.ClientKillByFilter(ctx, "type", "replica").Result())(t)
	mu := lock.NewMutex(client, "m", lock.FixedLease(time.Hour))
	held := must(lock.NewMutex(servers.Client(), "m", lock.FixedLease(time.Hour)).Lock(ctx))(t)
	waiter := enqueueWaiter(t, client, "m", acquireAfter(mu.Lock, held))
	servers.Master.Kill()
	servers.Replica.Resume()
	waiter.expectHeld(t)
}

// A firewall is a dialer that can close and refuse the connections to chosen addresses.
type firewall struct {
	mu          sync.Mutex
	isBlocked   map[string]bool
	connections map[string][]net.Conn
}

func (f *firewall) dial(ctx context.Context, network, address string) (net.Conn, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.isBlocked[address] {
		return nil, errors.New("the test's firewall blocks " + address)
	}
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err == nil {
		f.connections[address] = append(f.connections[address], conn)
	}
	return conn, err
}

func (f *firewall) blockServer(server *testredis.Server) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.isBlocked[server.Addr] = true
	for _, conn := range f.connections[server.Addr] {
		_ = conn.Close()
	}
}

func TestRenewalsOnASentinelDeployment(t *testing.T) {
	t.Parallel()
	const lease = 3 * time.Second
	for name, c := range map[string]struct {
		injectFault func(*testing.T, *testredis.Failover, *firewall)
		isLost      bool
	}{
		"the replica stops":  {injectFault: func(_ *testing.T, servers *testredis.Failover, _ *firewall) { servers.Replica.Pause() }},
		"the Sentinel stops": {injectFault: func(_ *testing.T, servers *testredis.Failover, _ *firewall) { servers.Sentinel.Kill() }},
		"the master is replaced": {isLost: true, injectFault: func(t *testing.T, servers *testredis.Failover, f *firewall) {
			f.blockServer(servers.Sentinel)
			f.blockServer(servers.Replica)
			expectError(t, servers.Sentinel.Admin.Do(t.Context(), "sentinel", "failover", testredis.MasterName).Err(), nil)
			testredis.WaitUntil(t, "the replica is promoted", func() bool {
				return strings.Contains(servers.Replica.Admin.Info(t.Context(), "replication").Val(), "role:master")
			})
			servers.Sentinel.Kill() // so that the old master is never demoted, as in a partition
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			servers, f := testredis.StartFailover(t), &firewall{isBlocked: map[string]bool{}, connections: map[string][]net.Conn{}}
			client := testredis.Wrap(t, redis.NewFailoverClient(&redis.FailoverOptions{
				MasterName: testredis.MasterName, SentinelAddrs: []string{servers.Sentinel.Addr}, Dialer: f.dial,
			}))
			held := must(lock.NewMutex(client, "m", lock.Lease(lease)).Lock(t.Context()))(t)
			c.injectFault(t, servers, f)
			time.Sleep(lease)
			if err := held.Err(); errors.Is(err, lock.ErrLost) != c.isLost {
				t.Fatalf("one lease after the fault, the hold's error is %v", err)
			}
		})
	}
}

func TestMaxWaitReportsAnOutage(t *testing.T) {
	t.Parallel()
	for name, stopServer := range map[string]func(*testredis.Server){"killed": (*testredis.Server).Kill, "paused": (*testredis.Server).Pause} {
		t.Run(name, func(t *testing.T) {
			server := startServer(t)
			client := server.Client()
			must(lock.NewMutex(client, "m", noTimeouts...).Lock(t.Context()))(t)
			waiter := enqueueWaiter(t, client, "m", lock.NewMutex(client, "m", lock.MaxWait(2*time.Second)).Lock)
			stopServer(server)
			if err := waiter.waitForError(t); err == nil || errors.Is(err, lock.ErrHeld) {
				t.Fatalf("the error is %v, expected that of the outage", err)
			}
		})
	}
}

func TestCloseDuringDoStillRenewsAndReleases(t *testing.T) {
	server := startServer(t)
	client := server.Client()
	expectError(t, lock.NewMutex(client, "m", lock.Lease(2*time.Second)).Do(t.Context(), func(ctx context.Context) error {
		expectError(t, client.Close(), nil)
		time.Sleep(2100 * time.Millisecond)
		return context.Cause(ctx)
	}), nil)
	must(lock.NewMutex(server.Client(), "m").TryLock(t.Context()))(t)
}

func TestClosingGoRedisEndsAWait(t *testing.T) {
	server := startServer(t)
	rdb, other := redis.NewClient(server.Options()), server.Client()
	client := warmUpClient(t, testredis.Wrap(t, rdb))
	must(lock.NewMutex(other, "m", noTimeouts...).Lock(t.Context()))(t)
	waiter := enqueueWaiter(t, other, "m", lock.NewMutex(client, "m", noTimeouts...).Lock)
	expectError(t, rdb.Close(), nil)
	expectError(t, waiter.waitForError(t), redis.ErrClosed)
}
