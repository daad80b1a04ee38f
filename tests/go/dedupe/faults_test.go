package dedupe_test

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/observe"
	"github.com/sluice/sluice/sluicetest"
)

func TestLostRepliesChangeNothing(t *testing.T) {
	t.Parallel()
	proxy := testredis.Start(t).StartProxy()
	guard := newGuard(t, proxy.Client())
	_, err := guard.Do(t.Context(), "loads the script", nil, newWork(""))
	requireNoError(t, err)
	for _, operation := range []string{"CLAIM", "COMPLETE"} {
		proxy.LoseReply(operation)
		for _, duplicate := range []bool{false, true} {
			result, err := guard.Do(t.Context(), strings.ToLower(operation), nil, newWork("value"))
			requireNoError(t, err)
			assertEqual(t, "duplicate after a lost "+operation, result.Duplicate, duplicate)
		}
	}
	proxy.LoseReply("TICK")
	tick, err := guard.Once(t.Context(), 8760*time.Hour, func(context.Context, time.Time) error { return nil })
	requireNoError(t, err)
	assertEqual(t, "ran after a lost TICK", tick.Ran, true)
}

// doUntilGranted is Do under a short lease, which on a loaded machine can expire before its grant arrives.
func doUntilGranted(t *testing.T, guard *dedupe.Guard, work func(context.Context) ([]byte, error)) (err error) {
	t.Helper()
	started := false
	testredis.WaitUntil(t, "the work starts", func() bool {
		_, err = guard.Do(t.Context(), "a", nil, func(ctx context.Context) ([]byte, error) {
			started = true
			return work(ctx)
		})
		return started
	})
	return err
}

// It is not parallel, so that the other tests cannot starve its renewals.
func TestSlowWorkKeepsItsClaim(t *testing.T) {
	const lease = 3 * time.Second
	guard := newGuard(t, testredis.Start(t).Client(), dedupe.Lease(lease))
	err := doUntilGranted(t, guard, func(ctx context.Context) ([]byte, error) {
		time.Sleep(lease * 9 / 8)
		_, err := guard.Claim(ctx, "a", nil)
		assertErrorIs(t, err, dedupe.ErrInProgress)
		return nil, ctx.Err()
	})
	requireNoError(t, err)
}

func TestOwnerThatIsPartitionedIsStoppedAndCannotOverwrite(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	proxy := server.StartProxy()
	successor := newGuard(t, server.Client(), dedupe.Wait(time.Minute))
	err := doUntilGranted(t, newGuard(t, proxy.Client(), dedupe.Lease(time.Second)), func(ctx context.Context) ([]byte, error) {
		proxy.Freeze()
		defer proxy.Thaw()
		_, err := successor.Do(t.Context(), "a", nil, newWork("successor"))
		<-ctx.Done()
		assertErrorIs(t, context.Cause(ctx), dedupe.ErrLost)
		return []byte("late"), err
	})
	assertErrorIs(t, err, dedupe.ErrLost)
	assertErrorIs(t, err, dedupe.ErrNotRecorded)
	result, err := successor.Do(t.Context(), "a", nil, newWork("third"))
	requireNoError(t, err)
	assertEqual(t, "value", string(result.Value), "successor")
}

func TestWorkFinishedDuringAnOutageIsRecordedAfterIt(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), testredis.Start(t)
	guard := newGuard(t, server.Client())
	claim, err := guard.Claim(ctx, "a", []byte("payload"))
	requireNoError(t, err)
	server.Kill()
	assertErrorIs(t, claim.Complete(ctx, []byte("paid")), dedupe.ErrNotRecorded)
	server.Restart()
	testredis.WaitUntil(t, "the record arrives", func() bool { return server.Admin.DBSize(ctx).Val() == 1 })
	result, err := guard.Do(ctx, "a", []byte("payload"), newWork("again"))
	requireNoError(t, err)
	assertEqual(t, "value", string(result.Value), "paid")
}

func TestFullServerRefusesClaimsAndAcceptsCompletions(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), testredis.Start(t)
	guard := newGuard(t, server.Client())
	finishing, err := guard.Claim(ctx, "finishing", nil)
	requireNoError(t, err)
	failing, err := guard.Claim(ctx, "failing", nil)
	requireNoError(t, err)
	requireNoError(t, server.Admin.ConfigSet(ctx, "maxmemory", "1").Err())

	if _, err := guard.Claim(ctx, "new", nil); err == nil || !strings.Contains(err.Error(), "OOM") {
		t.Errorf("got %v, expected OOM", err)
	}
	requireNoError(t, finishing.Complete(ctx, []byte("paid")))
	requireNoError(t, failing.Release(ctx))
	result, err := guard.Do(ctx, "finishing", nil, newWork("again"))
	requireNoError(t, err)
	assertEqual(t, "value", string(result.Value), "paid")
	assertEqual(t, "keys", server.Admin.DBSize(ctx).Val(), 1)
}

func TestClaimThatNoReplicaHasIsReleased(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), testredis.Start(t)
	guard := newGuard(t, server.Client(), dedupe.Lease(time.Hour), dedupe.Replicas(1, 10*time.Millisecond))
	_, err := guard.Do(ctx, "a", nil, func(context.Context) ([]byte, error) { return nil, errors.New("it ran") })
	assertErrorIs(t, err, loader.ErrNotReplicated)
	testredis.WaitUntil(t, "the claim is gone", func() bool { return server.Admin.DBSize(ctx).Val() == 0 })
}

func TestClaimThatArrivesAfterItsCallerGaveUpIsReleased(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	proxy := server.StartProxy()
	guard := newGuard(t, proxy.Client(), dedupe.Lease(time.Hour))
	_, err := guard.Do(t.Context(), "opens a connection", nil, newWork(""))
	requireNoError(t, err)

	proxy.Freeze()
	shortTimeout, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	_, err = guard.Claim(shortTimeout, "a", nil)
	assertErrorIs(t, err, context.DeadlineExceeded)
	proxy.Thaw()
	_, err = newGuard(t, proxy.Client(), dedupe.Wait(30*time.Second)).Do(t.Context(), "a", nil, newWork(""))
	requireNoError(t, err)
}

func TestWorkThatStopsForALostClaimSaysSo(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	err := doUntilGranted(t, newGuard(t, server.Client(), dedupe.Lease(time.Second)), func(ctx context.Context) ([]byte, error) {
		requireNoError(t, server.Admin.FlushAll(t.Context()).Err())
		<-ctx.Done()
		return nil, ctx.Err()
	})
	assertErrorIs(t, err, dedupe.ErrLost)
}

func TestRecordIsOnTheReplicaWhenDoReturns(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	replica := server.StartReplica()
	guard := newGuard(t, server.Client(), dedupe.Replicas(1, 2500*time.Millisecond))
	_, err := guard.Do(t.Context(), "a", nil, newWork("paid"))
	requireNoError(t, err)
	server.Kill()
	requireNoError(t, replica.Admin.Do(t.Context(), "replicaof", "no", "one").Err())
	result, err := newGuard(t, replica.Client()).Do(t.Context(), "a", nil, newWork("again"))
	requireNoError(t, err)
	assertEqual(t, "value", string(result.Value), "paid")
}

func TestPanickingCallbackLeaksNoClaim(t *testing.T) {
	t.Parallel()
	newOneTimePanic := func() func() {
		var hasPanicked atomic.Bool
		return func() {
			if !hasPanicked.Swap(true) {
				panic("a mistake")
			}
		}
	}
	t.Run("Observer", func(t *testing.T) {
		fail := newOneTimePanic()
		s := newTestServer(t, dedupe.Idempotency, sluicetest.New(t, discardLogs, loader.Observer(func(event observe.Event) {
			if event.Kind == observe.Decision {
				fail()
			}
		})).Client)
		assertEqual(t, "first", s.send(testRequest{key: "k"}).String(), "201 run 1: ")
		assertEqual(t, "retry", s.send(testRequest{key: "k"}).String(), "201 run 1: ")
	})
	t.Run("Retryable", func(t *testing.T) {
		fail := newOneTimePanic()
		client := testredis.Start(t).Client(discardLogs)
		s := newTestServer(t, dedupe.Idempotency, client, dedupe.Lease(500*time.Millisecond), dedupe.Retryable(func(int, http.Header) bool {
			fail()
			return false
		}))
		testredis.WaitUntil(t, "a retry runs", func() bool { return s.send(testRequest{key: "k"}).status == 201 })
	})
}
