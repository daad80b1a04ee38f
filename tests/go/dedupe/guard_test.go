package dedupe_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/observe"
)

func assertErrorIs(t *testing.T, err, expected error) {
	t.Helper()
	if !errors.Is(err, expected) {
		t.Errorf("got the error %v, expected %v", err, expected)
	}
}

func runConcurrentAttempts(t *testing.T, connect func(...loader.Option) *loader.Client) {
	var runs [20]atomic.Int64
	var workers sync.WaitGroup
	for range 4 {
		guard := newGuard(t, connect(), dedupe.Wait(time.Minute))
		for workerIndex := range 60 {
			workers.Go(func() {
				id := workerIndex % len(runs)
				result, err := guard.Do(t.Context(), fmt.Sprint("{same}", id), nil, func(context.Context) ([]byte, error) {
					return fmt.Appendf(nil, "%d/%d", id, runs[id].Add(1)), nil
				})
				assertErrorIs(t, err, nil)
				assertEqual(t, "value", string(result.Value), fmt.Sprintf("%d/1", id))
			})
		}
	}
	workers.Wait()
	for id := range runs {
		assertEqual(t, "runs", runs[id].Load(), 1)
	}
}

func TestConcurrentAttemptsRunEachPieceOnce(t *testing.T) {
	t.Parallel()
	t.Run("one server", func(t *testing.T) { runConcurrentAttempts(t, testredis.Start(t).Client) })
	t.Run("cluster", func(t *testing.T) { runConcurrentAttempts(t, testredis.StartCluster(t, false).Client) })
}

func TestOutcomes(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), testredis.Start(t)
	var outcomes []string
	guard := newGuard(t, server.Client(loader.Observer(func(event observe.Event) {
		if event.Kind == observe.Decision {
			outcomes = append(outcomes, event.Outcome)
		}
	})))

	claim, err := guard.Claim(ctx, "a{1}", []byte("x"))
	requireNoError(t, err)
	_, err = guard.Do(ctx, "a{1}", []byte("x"), newWork("second"))
	assertErrorIs(t, err, dedupe.ErrInProgress)
	requireNoError(t, claim.Complete(ctx, []byte("first")))
	requireNoError(t, claim.Release(ctx))
	assertErrorIs(t, claim.Complete(ctx, nil), loader.ErrBadArgument)
	assertErrorIs(t, claim.Context().Err(), context.Canceled)

	result, err := guard.Do(ctx, "a{1}", []byte("x"), newWork("third"))
	requireNoError(t, err)
	assertEqual(t, "result", fmt.Sprintf("%s %t", result.Value, result.Duplicate), "first true")
	_, err = guard.Claim(ctx, "a{1}", []byte("y"))
	assertErrorIs(t, err, dedupe.ErrMismatch)

	assertEqual(t, "outcomes", strings.Join(outcomes, " "), "allowed refused done mismatch")
	assertEqual(t, "keys", fmt.Sprint(server.Admin.Keys(ctx, "*").Val()), "[sluice:dedupe:jobs:a%7B1%7D]")
	assertEqual(t, "Key", dedupe.Key("sluice", "jobs", "a{1}"), "sluice:dedupe:jobs:a%7B1%7D")
}

func TestWorkThatFailsRunsAgain(t *testing.T) {
	t.Parallel()
	guard := newGuard(t, testredis.Start(t).Client())
	ctx, cancel := context.WithCancel(t.Context())
	_, err := guard.Do(ctx, "a", nil, func(ctx context.Context) ([]byte, error) {
		cancel()
		return nil, ctx.Err()
	})
	assertErrorIs(t, err, context.Canceled)
	func() {
		defer func() { assertEqual(t, "panic", recover(), any("boom")) }()
		_, _ = guard.Do(t.Context(), "a", nil, func(context.Context) ([]byte, error) { panic("boom") })
	}()

	ctx, cancel = context.WithCancel(t.Context())
	_, err = guard.Do(ctx, "a", nil, func(context.Context) ([]byte, error) {
		cancel()
		return nil, nil
	})
	requireNoError(t, err)
	_, err = guard.Claim(t.Context(), "a", nil)
	assertErrorIs(t, err, dedupe.ErrDone)
}

func TestResultAtAndOverTheLimit(t *testing.T) {
	t.Parallel()
	guard := newGuard(t, testredis.Start(t).Client())
	largest := strings.Repeat("x", dedupe.MaxResult)
	for _, duplicate := range []bool{false, true} {
		result, err := guard.Do(t.Context(), "fits", nil, newWork(largest))
		requireNoError(t, err)
		assertEqual(t, "length", len(result.Value), dedupe.MaxResult)
		result, err = guard.Do(t.Context(), "over", nil, newWork(largest+"x"))
		assertErrorIs(t, err, dedupe.ErrTooLarge)
		assertEqual(t, "duplicate", result.Duplicate, duplicate)
	}
}

func TestWaiterRunsWhenTheFirstFailsAndGivesUpInTime(t *testing.T) {
	t.Parallel()
	ctx, client := t.Context(), testredis.Start(t).Client()
	guard := newGuard(t, client, dedupe.Wait(time.Hour))
	first, err := guard.Claim(ctx, "a", nil)
	requireNoError(t, err)

	_, err = newGuard(t, client, dedupe.Wait(30*time.Millisecond)).Claim(ctx, "a", nil)
	assertErrorIs(t, err, dedupe.ErrInProgress)
	short, cancel := context.WithTimeout(ctx, 30*time.Millisecond)
	defer cancel()
	_, err = guard.Claim(short, "a", nil)
	assertErrorIs(t, err, context.DeadlineExceeded)

	time.AfterFunc(20*time.Millisecond, func() { assertErrorIs(t, first.Release(ctx), nil) })
	result, err := guard.Do(ctx, "a", nil, newWork("second"))
	requireNoError(t, err)
	assertEqual(t, "duplicate", result.Duplicate, false)
}

func TestMisuse(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	client := server.Client()
	ring := testredis.Wrap(t, redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": server.Addr}}))
	getError := func(_ any, err error) error { return err }
	for cause, err := range map[string]error{
		"Ring":                         getError(dedupe.New(ring, "a")),
		"client is nil":                getError(dedupe.New(nil, "a")),
		"name is empty":                getError(dedupe.New(client, "")),
		"Lease needs":                  getError(dedupe.New(client, "a", dedupe.Lease(30))),
		"FailOpen does not apply":      getError(dedupe.New(client, "a", dedupe.FailOpen())),
		"user is nil":                  getError(dedupe.DoubleClick(client, "a", nil)),
		"is reserved":                  getError(newGuard(t, client).Do(t.Context(), "every:3600000", nil, newWork(""))),
		"Zone needs":                   getError(dedupe.New(client, "a", dedupe.Zone(time.Local))),
		"at most 365 days":             getError(newGuard(t, client, dedupe.Zone(time.UTC)).Once(t.Context(), 366*24*time.Hour, nil)),
		"id is empty":                  getError(newGuard(t, client).Claim(t.Context(), "", nil)),
		"id is 513 bytes":              getError(newGuard(t, client).Claim(t.Context(), strings.Repeat("x", 513), nil)),
		"must be whole milliseconds":   getError(newGuard(t, client).Once(t.Context(), 0, nil)),
		"from 1ms to 366 days, not -1": newGuard(t, client).Every(t.Context(), -time.Second, nil),
	} {
		if !errors.Is(err, loader.ErrBadArgument) || !strings.Contains(err.Error(), cause) {
			t.Errorf("got %v, expected a bad argument that says %q", err, cause)
		}
	}
	assertEqual(t, "keys", server.Admin.DBSize(t.Context()).Val(), 0)
}
