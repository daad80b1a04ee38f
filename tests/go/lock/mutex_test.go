package lock_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
	"github.com/sluice/sluice/observe"
)

func TestWaitersAreServedInOrder(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	clients := []*loader.Client{server.Client(), server.Client(), server.Client()}
	mu := lock.NewMutex(clients[0], "m", noTimeouts...)
	held := must(mu.Lock(ctx))(t)
	var queue []pendingLock
	for i := range 12 {
		queue = append(queue, enqueueWaiter(t, clients[0], "m", lock.NewMutex(clients[i%3], "m", noTimeouts...).Lock))
	}
	for _, next := range queue {
		expectError(t, held.Unlock(ctx), nil)
		expectError(t, getError(mu.TryLock(ctx)), lock.ErrHeld)
		previous := held.Fence()
		if held = next.expectHeld(t); held.Fence() <= previous {
			t.Fatalf("fence %d follows %d", held.Fence(), previous)
		}
	}
	expectError(t, held.Unlock(ctx), nil)
	must(mu.TryLock(ctx))(t)
}

func TestContextOfAHold(t *testing.T) {
	type valueKey struct{}
	mu := lock.NewMutex(startServer(t).Client(), "m")
	ctx, cancel := context.WithTimeout(context.WithValue(t.Context(), valueKey{}, 7), time.Minute)
	held := must(mu.Lock(ctx))(t)
	cancel()
	if _, has := held.Context().Deadline(); has || held.Context().Err() != nil || held.Context().Value(valueKey{}) != 7 {
		t.Fatal("the hold's context must have the caller's values, and nothing else of it")
	}
	expectError(t, held.Unlock(ctx), nil)
	expectError(t, context.Cause(held.Context()), lock.ErrUnlocked)
	next := must(mu.TryLock(t.Context()))(t)
	expectError(t, held.Unlock(t.Context()), nil)
	expectError(t, next.Renew(t.Context()), nil)
	expectError(t, next.Unlock(next.Context()), nil)
}

func TestLeaseIsRenewedAlsoAfterAHandOff(t *testing.T) {
	client, ctx := startServer(t).Client(), t.Context()
	mu := lock.NewMutex(client, "m", lock.Lease(2*time.Second))
	first := must(mu.Lock(ctx))(t)
	waiter := enqueueWaiter(t, client, "m", mu.Lock)
	time.Sleep(2200 * time.Millisecond)
	expectError(t, first.Unlock(ctx), nil)
	second := waiter.expectHeld(t)
	time.Sleep(2200 * time.Millisecond)
	expectError(t, second.Unlock(ctx), nil)
}

func TestHandOffSoonHasTheFullLease(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	client := server.Client()
	mu := lock.NewMutex(client, "m", lock.Lease(24*time.Hour), lock.Heartbeat(time.Hour))
	first := must(mu.Lock(ctx))(t)
	waiter := enqueueWaiter(t, client, "m", mu.Lock)
	waitForSubscribers(t, server, 1)
	expectError(t, first.Unlock(ctx), nil)
	waiter.expectHeld(t)
	testredis.WaitUntil(t, "the lease is claimed", func() bool {
		status := readStatus(t, client, "m")
		return status.Holders[0].Until.Sub(status.Now) > 23*time.Hour
	})
}

func TestFixedLeaseExpires(t *testing.T) {
	client, ctx := startServer(t).Client(), t.Context()
	first := must(lock.NewMutex(client, "m", lock.FixedLease(time.Second)).Lock(ctx))(t)
	second := acquireAsync(ctx, lock.NewMutex(client, "m", noTimeouts...).Lock).expectHeld(t)
	expectError(t, first.Err(), lock.ErrLost)
	expectError(t, first.Unlock(ctx), lock.ErrLost)
	expectError(t, second.Unlock(ctx), nil)
}

func TestWaitIsBounded(t *testing.T) {
	client, ctx := startServer(t).Client(), t.Context()
	shortWait := lock.NewMutex(client, "m", lock.MaxWait(50*time.Millisecond))
	held := must(shortWait.Lock(ctx))(t)
	expectError(t, getError(shortWait.Lock(ctx)), lock.ErrHeld)
	expectError(t, getError(lock.NewMutex(client, "m", lock.MaxWait(0)).Lock(ctx)), lock.ErrHeld)
	short, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
	defer cancel()
	expectError(t, getError(lock.NewMutex(client, "m", noTimeouts...).Lock(short)), context.DeadlineExceeded)
	waitForCounts(t, client, "m", 1, 0)
	expectError(t, held.Unlock(ctx), nil)
}

func TestDo(t *testing.T) {
	client, ctx := startServer(t).Client(), t.Context()
	mu, failed := lock.NewMutex(client, "m"), errors.New("the work failed")
	expectError(t, mu.Do(ctx, func(ctx context.Context) error {
		if actual, expected := lock.Fence(ctx, "m"), readStatus(t, client, "m").Holders[0].Fence; actual != expected {
			t.Errorf("fence %d, expected %d", actual, expected)
		}
		return failed
	}), failed)

	func() {
		defer func() { _ = recover() }()
		_ = mu.Do(ctx, func(context.Context) error { panic(failed) })
	}()
	expectError(t, must(mu.TryLock(ctx))(t).Unlock(ctx), nil)

	caller, cancel := context.WithCancel(ctx)
	expectError(t, mu.Do(caller, func(work context.Context) error {
		cancel()
		expectError(t, getError(mu.TryLock(ctx)), lock.ErrHeld)
		return work.Err()
	}), context.Canceled)

	expectError(t, mu.Do(ctx, func(work context.Context) error {
		must(lock.Break(ctx, client, "m"))(t)
		expectLost(work, t)
		return nil
	}), lock.ErrLost)
}

func TestReentryIsAnError(t *testing.T) {
	client := startServer(t).Client()
	outer := must(lock.NewMutex(client, "a").Lock(t.Context()))(t)
	inner := must(lock.NewRWMutex(client, "b").RLock(outer.Context()))(t)
	ctx := inner.Context()
	expectError(t, getError(lock.NewMutex(client, "a").Lock(ctx)), lock.ErrReentry)
	expectError(t, getError(lock.NewRWMutex(client, "b").Lock(ctx)), lock.ErrReentry)
	expectError(t, getError(lock.NewMultiMutex(client, []string{"0", "a"}).Lock(ctx)), lock.ErrReentry)
	expectError(t, outer.Unlock(ctx), nil)
	expectError(t, lock.NewMutex(client, "a").Do(ctx, func(ctx context.Context) error {
		return getError(lock.NewMutex(client, "a").Lock(ctx))
	}), lock.ErrReentry)
	must(lock.NewMutex(client, "a").TryLock(ctx))(t)
}

func TestHoldMovesToAnotherClient(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	here := lock.NewMutex(server.Client(), "seat", lock.FixedLease(time.Minute))
	there := lock.NewMutex(server.Client(), "seat", lock.FixedLease(time.Hour))
	first := must(here.Lock(ctx))(t)
	token := first.Detach()
	expectError(t, first.Unlock(ctx), nil)

	expectError(t, getError(there.Resume(ctx, "another token")), lock.ErrLost)
	expectError(t, there.Release(ctx, "another token"), lock.ErrLost)
	resumed := must(there.Resume(ctx, token))(t)
	if status := readStatus(t, server.Client(), "seat"); resumed.Fence() != first.Fence() || status.Holders[0].Until.Sub(status.Now) < 59*time.Minute {
		t.Fatalf("resumed with fence %d: %+v", resumed.Fence(), status)
	}
	expectError(t, resumed.Unlock(ctx), nil)

	second := must(here.TryLock(ctx))(t)
	waitForSubscribers(t, server, 2)
	expectError(t, there.Release(ctx, second.Token()), nil)
	expectLost(second.Context(), t)
}

func TestResumeLeavesTheFirstHandleInformed(t *testing.T) {
	client, ctx := warmUpClient(t, startServer(t).Client()), t.Context()
	seat := lock.NewMutex(client, "seat", lock.FixedLease(time.Hour))
	first := must(seat.Lock(ctx))(t)
	must(seat.Resume(ctx, first.Token()))(t).Detach()
	second, third := must(seat.Resume(ctx, first.Token()))(t), must(seat.Resume(ctx, first.Token()))(t)
	expectError(t, third.Unlock(ctx), nil)
	expectLost(first.Context(), t)
	expectLost(second.Context(), t)
}

func TestBreakNotifiesEveryHolder(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	client := server.Client()
	rw := lock.NewRWMutex(client, "m", noTimeouts...)
	var readers []*lock.Held
	for range 150 {
		readers = append(readers, must(rw.RLock(ctx))(t))
	}
	writer := enqueueWaiter(t, client, "m", rw.Lock)
	waitForSubscribers(t, server, 1)
	if broken := must(lock.Break(ctx, server.Client(), "m"))(t); broken != len(readers) {
		t.Fatalf("broke %d holds", broken)
	}
	for _, reader := range readers {
		expectLost(reader.Context(), t)
	}
	expectError(t, readers[0].Unlock(ctx), lock.ErrLost)
	expectError(t, writer.expectHeld(t).Unlock(ctx), nil)
}

func TestInspectNamesTheProcess(t *testing.T) {
	client := startServer(t).Client()
	held := must(lock.NewMutex(client, "m", lock.Label("nightly export")).Lock(t.Context()))(t)
	status, host := readStatus(t, client, "m"), must(os.Hostname())(t)
	actual := status.Holders[0]
	expected := lock.Party{
		Mode: lock.Write, Fence: held.Fence(), Host: host, PID: os.Getpid(), Label: "nightly export",
		Since: actual.Since, Until: actual.Since.Add(lock.DefaultLease),
	}
	if actual != expected || status.Now.Sub(actual.Since).Abs() > testTimeout {
		t.Fatalf("got %+v, expected %+v", actual, expected)
	}
}

func TestEventsAreObserved(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	var mu sync.Mutex
	var seen []string
	client := server.Client(loader.Observer(func(event observe.Event) {
		mu.Lock()
		defer mu.Unlock()
		if event.Family == "lock" {
			seen = append(seen, fmt.Sprint(event.Kind, " ", event.Name, " ", event.Outcome))
		}
	}))
	held := must(lock.NewMutex(client, "m", noTimeouts...).Lock(ctx))(t)
	expectError(t, getError(lock.NewMutex(client, "m").TryLock(ctx)), lock.ErrHeld)
	server.Admin.FlushAll(ctx)
	expectError(t, held.Unlock(ctx), lock.ErrLost)
	expectError(t, held.Unlock(ctx), lock.ErrLost)
	testredis.WaitUntil(t, "the loss is reported", func() bool {
		mu.Lock()
		defer mu.Unlock()
		return len(seen) >= 3
	})
	mu.Lock()
	defer mu.Unlock()
	if actual, expected := strings.Join(seen, ", "), "lock_wait m allowed, lock_wait m refused, lock_lost m "; actual != expected {
		t.Fatalf("got %q, expected %q", actual, expected)
	}
}

func TestObserverPanicIsRecovered(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	client := server.Client(loader.Logger(slog.New(slog.DiscardHandler)), loader.Observer(func(observe.Event) { panic("the observer failed") }))
	mu := lock.NewMutex(client, "m")
	held := must(mu.Lock(ctx))(t)
	must(lock.Break(ctx, client, "m"))(t)
	expectLost(held.Context(), t)
	expectError(t, must(mu.Lock(ctx))(t).Unlock(ctx), nil)
}

func TestBadInputChangesNothing(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	client := server.Client()
	ring := testredis.Wrap(t, redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": server.Addr}}))
	with := func(option lock.Option) error { return getError(lock.NewMutex(client, "m", option).Lock(ctx)) }
	for cause, err := range map[string]error{
		"client is nil":      getError(lock.NewMutex(nil, "m").Lock(ctx)),
		"is nil":             getError(lock.NewMultiMutex(nil, []string{"m"}).Lock(ctx)),
		"the client is":      getError(lock.List(ctx, nil, "")),
		"the client":         getError(lock.NewElection(nil, "e").Leader(ctx)),
		"name is empty":      getError(lock.NewMutex(client, "").Lock(ctx)),
		"513 bytes":          getError(lock.Inspect(ctx, client, strings.Repeat("n", 513))),
		"366 days, not 0s":   with(lock.Lease(0)),
		"366 days, not 9600": with(lock.FixedLease(400 * 24 * time.Hour)),
		"heartbeat":          with(lock.Heartbeat(-1)),
		"replicas must not":  with(lock.Replicas(-1, time.Second)),
		"wait for replicas":  with(lock.Replicas(1, 0)),
		"label":              with(lock.Label(strings.Repeat("l", 129))),
		"whose size is 3":    getError(lock.NewSemaphore(client, "s", 3).Acquire(ctx, 4)),
		"at least 1, not 0":  getError(lock.NewSemaphore(client, "s", 3).Acquire(ctx, 0)),
		"0, not 0":           getError(lock.NewSemaphore(client, "s", 0).Acquire(ctx, 1)),
		"0, not -1":          lock.NewSemaphore(client, "s", 3).Resize(ctx, -1),
		"names, not 0":       getError(lock.NewMultiMutex(client, nil).Lock(ctx)),
		"is empty":           getError(lock.NewMultiMutex(client, []string{"a", ""}).Lock(ctx)),
		"token must be":      lock.NewMutex(client, "m").Release(ctx, ""),
		"Ring, which moves":  getError(lock.NewMutex(ring, "m").Lock(ctx)),
	} {
		if !errors.Is(err, loader.ErrBadArgument) || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, expected a bad argument that says %q", err, cause)
		}
	}
	if keys := server.Admin.Keys(ctx, "*").Val(); len(keys) > 0 {
		t.Fatalf("keys were written: %q", keys)
	}
}

func TestBadStateFailsOnlyItsOwnCaller(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	client := server.Client()
	server.Admin.HSet(ctx, buildKey("0"), "field", "value")
	var callers []pendingLock
	for i := range 50 {
		callers = append(callers, acquireAsync(ctx, lock.NewMutex(client, fmt.Sprint(i)).Lock))
	}
	expectError(t, callers[0].waitForError(t), loader.ErrBadState)
	for _, caller := range callers[1:] {
		expectError(t, caller.expectHeld(t).Unlock(ctx), nil)
	}
	if actual := server.Admin.HGet(ctx, buildKey("0"), "field").Val(); actual != "value" {
		t.Fatalf("the hash now holds %q", actual)
	}
}
