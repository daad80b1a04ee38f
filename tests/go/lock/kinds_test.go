package lock_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/lock"
)

func TestReadersShareAndWritersDoNotStarve(t *testing.T) {
	client, ctx := startServer(t).Client(), t.Context()
	rw := lock.NewRWMutex(client, "m", noTimeouts...)
	first, second := must(rw.RLock(ctx))(t), must(rw.TryRLock(ctx))(t)
	expectError(t, getError(rw.TryLock(ctx)), lock.ErrHeld)
	writer := enqueueWaiter(t, client, "m", rw.Lock)
	expectError(t, getError(rw.TryRLock(ctx)), lock.ErrHeld)

	// More readers than one script call admits.
	var readers []pendingLock
	for range 250 {
		readers = append(readers, acquireAsync(ctx, rw.RLock))
	}
	waitForCounts(t, client, "m", 2, 251)
	expectError(t, errors.Join(first.Unlock(ctx), second.Unlock(ctx)), nil)
	expectError(t, writer.expectHeld(t).Unlock(ctx), nil)
	for _, reader := range readers {
		reader.expectHeld(t)
	}
	waitForCounts(t, client, "m", 250, 0)
}

func TestSemaphoreIsResizedInUse(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	client := server.Client()
	sem, operator := lock.NewSemaphore(client, "s", 4, noTimeouts...), lock.NewSemaphore(server.Client(), "s", 4)
	three := must(sem.Acquire(ctx, 3))(t)
	waiter := enqueueWaiter(t, client, "s", bindPermits(sem, 2))
	expectError(t, getError(sem.TryAcquire(ctx, 1)), lock.ErrHeld)

	expectError(t, operator.Resize(ctx, 5), nil)
	two := waiter.expectHeld(t)
	heavy, light := enqueueWaiter(t, client, "s", bindPermits(sem, 4)), enqueueWaiter(t, client, "s", bindPermits(sem, 1))

	expectError(t, operator.Resize(ctx, 3), nil)
	expectError(t, heavy.waitForError(t), lock.ErrTooManyPermits)
	expectError(t, getError(sem.TryAcquire(ctx, 4)), lock.ErrTooManyPermits)
	expectError(t, two.Unlock(ctx), nil)
	waitForCounts(t, client, "s", 1, 1)
	expectError(t, three.Unlock(ctx), nil)
	expectError(t, light.expectHeld(t).Unlock(ctx), nil)

	expectError(t, operator.Unpin(ctx), nil)
	must(sem.TryAcquire(ctx, 4))(t)
}

func TestResizeHoldsForEveryValueAndOnlyUntilUnpin(t *testing.T) {
	client, ctx := startServer(t).Client(), t.Context()
	resizer, other := lock.NewSemaphore(client, "s", 2), lock.NewSemaphore(client, "s", 2)
	expectError(t, resizer.Resize(ctx, 5), nil)
	for _, sem := range []*lock.Semaphore{resizer, other} {
		expectError(t, must(sem.TryAcquire(ctx, 5))(t).Unlock(ctx), nil)
		expectError(t, getError(sem.Acquire(ctx, 6)), lock.ErrTooManyPermits)
	}
	expectError(t, other.Unpin(ctx), nil)
	expectError(t, getError(resizer.Acquire(ctx, 3)), lock.ErrTooManyPermits)
	must(resizer.TryAcquire(ctx, 2))(t)
	expectError(t, getError(resizer.TryAcquire(ctx, 1)), lock.ErrHeld)
}

func TestSeveralNamesNeverDeadlockOnACluster(t *testing.T) {
	t.Parallel()
	cluster, names := testredis.StartCluster(t, false), []string{"a", "b", "c", "d", "{e}", "f:1"}
	inside, fences := map[string]*atomic.Int64{}, map[string]*atomic.Int64{}
	for _, name := range names {
		inside[name], fences[name] = new(atomic.Int64), new(atomic.Int64)
	}
	var workers sync.WaitGroup
	for worker := range uint64(6) {
		client, random := cluster.Client(), rand.New(rand.NewPCG(worker, 1))
		workers.Go(func() {
			for range 25 {
				order := random.Perm(len(names))
				mine := []string{names[order[0]], names[order[1]], names[order[2]]}
				options := append([]lock.Option{lock.MaxWait(testTimeout)}, noTimeouts...)
				err := lock.NewMultiMutex(client, append(mine, mine[0]), options...).Do(t.Context(), func(ctx context.Context) error {
					for _, name := range mine {
						defer inside[name].Add(-1)
						if fence := lock.Fence(ctx, name); inside[name].Add(1) != 1 || fences[name].Swap(fence) >= fence {
							t.Errorf("%s is held twice, or its fence did not rise", name)
						}
					}
					time.Sleep(200 * time.Microsecond)
					return nil
				})
				if err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	workers.Wait()
}

func TestSeveralNamesAreAllOrNothing(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	client := server.Client()
	both := lock.NewMultiMutex(client, []string{"b", "a"}, noTimeouts...)
	blocker := must(lock.NewMutex(client, "b", noTimeouts...).Lock(ctx))(t)
	expectError(t, getError(both.TryLock(ctx)), lock.ErrHeld)
	waitForCounts(t, client, "a", 0, 0)
	waitForSubscribers(t, server, 1)

	failed := make(chan error)
	go func() { failed <- getError(both.Lock(ctx)) }()
	waitForCounts(t, client, "b", 1, 1)
	must(lock.Break(ctx, client, "a"))(t)
	expectError(t, receiveValue(t, failed), lock.ErrLost)
	waitForCounts(t, client, "b", 1, 0)

	expectError(t, blocker.Unlock(ctx), nil)
	set := must(both.TryLock(ctx))(t)
	must(lock.Break(ctx, client, "a"))(t)
	expectLost(set.Context(), t)
	expectError(t, set.Unlock(ctx), lock.ErrLost)
	waitForCounts(t, client, "b", 0, 0)
}

func TestFixedLeaseOfSeveralNamesStartsWithTheLast(t *testing.T) {
	client, ctx := startServer(t).Client(), t.Context()
	must(lock.NewMutex(client, "b", lock.FixedLease(2500*time.Millisecond)).Lock(ctx))(t)
	set := must(lock.NewMultiMutex(client, []string{"a", "b"}, lock.FixedLease(2*time.Second)).Lock(ctx))(t)
	if holders := readStatus(t, client, "a").Holders; len(holders) != 1 || holders[0].Fence != set.Fence("a") {
		t.Fatalf("the first name is held by %+v", holders)
	}
	expectLost(set.Context(), t)
}
