// Package lock_test checks package lock from outside, on real servers.
package lock_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

// testTimeout bounds a wait for something that should happen at once.
const testTimeout = 20 * time.Second

// noTimeouts makes leases and heartbeats so long that whatever happens within testTimeout was not brought about by a
// timer or a poll.
var noTimeouts = []lock.Option{lock.Lease(time.Hour), lock.Heartbeat(time.Hour)}

func startServer(t *testing.T, config ...string) *testredis.Server {
	t.Helper()
	t.Parallel()
	return testredis.Start(t, config...)
}

func buildKey(name string) string { return lock.Key(loader.DefaultPrefix, name) }

// must is used as must(mu.Lock(ctx))(t).
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		expectError(t, err, nil)
		return value
	}
}

func getError[T any](_ T, err error) error { return err }

func expectError(t *testing.T, actual, expected error) {
	t.Helper()
	if !errors.Is(actual, expected) {
		t.Fatalf("got error %v, expected %v", actual, expected)
	}
}

func receiveValue[T any](t *testing.T, from <-chan T) T {
	t.Helper()
	select {
	case value := <-from:
		return value
	case <-time.After(testTimeout):
		t.Fatal("timed out waiting for a value")
		panic("unreachable")
	}
}

// expectLost waits for a hold's context to end as lost.
func expectLost(ctx context.Context, t *testing.T) {
	t.Helper()
	receiveValue(t, ctx.Done())
	expectError(t, context.Cause(ctx), lock.ErrLost)
}

type acquireFunc = func(context.Context) (*lock.Held, error)

// A pendingLock is an acquire on another goroutine.
type pendingLock chan func() (*lock.Held, error)

func acquireAsync(ctx context.Context, acquire acquireFunc) pendingLock {
	p := make(pendingLock, 1)
	go func() {
		held, err := acquire(ctx)
		p <- func() (*lock.Held, error) { return held, err }
	}()
	return p
}

func (p pendingLock) expectHeld(t *testing.T) *lock.Held {
	t.Helper()
	return must(receiveValue(t, p)())(t)
}

func (p pendingLock) waitForError(t *testing.T) error {
	t.Helper()
	return getError(receiveValue(t, p)())
}

func bindPermits(s *lock.Semaphore, n int) acquireFunc {
	return func(ctx context.Context) (*lock.Held, error) { return s.Acquire(ctx, n) }
}

func readStatus(t *testing.T, client *loader.Client, name string) lock.Status {
	t.Helper()
	return must(lock.Inspect(t.Context(), client, name))(t)
}

func waitForCounts(t *testing.T, client *loader.Client, name string, holders, waiters int) {
	t.Helper()
	testredis.WaitUntil(t, "the lock has its holders and waiters", func() bool {
		status := readStatus(t, client, name)
		return status.HolderCount == holders && status.WaiterCount == waiters
	})
}

// enqueueWaiter starts an acquire, and returns once it is last in the queue.
func enqueueWaiter(t *testing.T, client *loader.Client, name string, acquire acquireFunc) pendingLock {
	t.Helper()
	before := readStatus(t, client, name)
	p := acquireAsync(t.Context(), acquire)
	waitForCounts(t, client, name, before.HolderCount, before.WaiterCount+1)
	return p
}

// waitForSubscribers waits until this many clients hear their messages.
func waitForSubscribers(t *testing.T, server *testredis.Server, count int) {
	t.Helper()
	testredis.WaitUntil(t, "the clients have subscribed", func() bool {
		return len(server.Admin.PubSubChannels(t.Context(), "*:wake:*").Val()) == count
	})
}
