package dedupe_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/sluicetest"
)

func TestCloseDuringDoStillSettlesTheClaim(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	for expected, workErr := range map[string]error{"first": nil, "second": errors.New("failed")} {
		client := server.Client()
		_, err := newGuard(t, client).Do(t.Context(), expected, nil, func(context.Context) ([]byte, error) {
			requireNoError(t, client.Close())
			return []byte("first"), workErr
		})
		assertErrorIs(t, err, workErr)
		result, err := newGuard(t, server.Client()).Do(t.Context(), expected, nil, newWork("second"))
		requireNoError(t, err)
		assertEqual(t, "value", string(result.Value), expected)
	}
}

func TestClaimIsRenewedAfterClose(t *testing.T) {
	t.Parallel()
	server := sluicetest.New(t)
	claim, err := newGuard(t, server.Client).Claim(t.Context(), "a", nil)
	requireNoError(t, err)
	requireNoError(t, server.Client.Close())
	for range 6 {
		server.Advance(11 * time.Second)
	}
	requireNoError(t, claim.Context().Err())
	requireNoError(t, claim.Complete(t.Context(), nil))
}

func TestCloseEndsTheWaitOfADuplicate(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	claim, err := newGuard(t, server.Client()).Claim(t.Context(), "a", nil)
	requireNoError(t, err)
	client := server.Client()
	time.AfterFunc(50*time.Millisecond, func() { _ = client.Close() })
	_, err = newGuard(t, client, dedupe.Wait(time.Hour)).Claim(t.Context(), "a", nil)
	assertErrorIs(t, err, loader.ErrClosed)
	requireNoError(t, claim.Release(t.Context()))
}

func TestCompleteAndReleaseReturnByTheirDeadline(t *testing.T) {
	t.Parallel()
	for expected, endClaim := range map[string]func(*dedupe.Claim, context.Context) error{
		"first":  func(claim *dedupe.Claim, ctx context.Context) error { return claim.Complete(ctx, []byte("first")) },
		"second": (*dedupe.Claim).Release,
	} {
		server := testredis.Start(t)
		guard := newGuard(t, server.Client(), dedupe.Lease(time.Hour), dedupe.Wait(30*time.Second))
		claim, err := guard.Claim(t.Context(), "a", nil)
		requireNoError(t, err)

		server.Pause()
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		startedAt := time.Now()
		assertErrorIs(t, endClaim(claim, ctx), context.DeadlineExceeded)
		assertEqual(t, "returned before the socket's read timeout", time.Since(startedAt) < 2500*time.Millisecond, true)
		cancel()
		server.Resume()

		result, err := guard.Do(t.Context(), "a", nil, newWork("second"))
		requireNoError(t, err)
		assertEqual(t, "value", string(result.Value), expected)
	}
}
