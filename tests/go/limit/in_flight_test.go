package limit_test

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/sluicetest"
)

func TestInFlightNeverExceedsItsLimit(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	var running, admitted atomic.Int64
	var callers sync.WaitGroup
	for range 3 {
		limiter := newLimiter(t, server.Client(), "slots", ratelimit.InFlight(4))
		for range 8 {
			callers.Go(func() {
				for range 40 {
					result, err := limiter.Allow(t.Context(), "org")
					if result.Allowed {
						admitted.Add(1)
						if count := running.Add(1); count > 4 {
							t.Errorf("%d requests run at once", count)
						}
						_, _ = limiter.Peek(t.Context(), "org") // a round trip, so that requests overlap
						running.Add(-1)
					}
					if err = errors.Join(err, result.Done(t.Context())); err != nil {
						t.Error(err)
					}
				}
			})
		}
	}
	callers.Wait()
	if keyCount := server.Admin.DBSize(t.Context()).Val(); admitted.Load() <= 4 || keyCount != 0 {
		t.Errorf("%d requests were admitted, and %d keys are left", admitted.Load(), keyCount)
	}
}

func TestInFlightIsAtomicWithRateRules(t *testing.T) {
	t.Parallel()
	client, ctx := testredis.Start(t).Client(), t.Context()
	slots := newLimiter(t, client, "slots", ratelimit.InFlight(1))
	tokens := newLimiter(t, client, "tokens", ratelimit.FixedWindow(100, time.Hour))
	reserve := func(units int64) (ratelimit.Reservation, error) {
		return ratelimit.Reserve(ctx, slots.Charge("org", 1), tokens.Charge("org", units))
	}
	first, err := reserve(60)
	expectResult(t, true, 0)(first.Result, err)
	if second, err := reserve(10); err != nil || second.RefusedBy != "slots" || second.Each[1].Used != 60 {
		t.Fatalf("with the slot held: %+v, %v", second, err)
	}
	if err := ratelimit.Settle(ctx, first.ID, slots.Charge("org", 1), tokens.Charge("org", 50)); err != nil {
		t.Fatal(err)
	}
	if third, err := reserve(51); err != nil || third.RefusedBy != "tokens" || third.Each[0].Used != 0 {
		t.Fatalf("with too few tokens: %+v, %v", third, err)
	}
	verdict, err := ratelimit.AllowAll(ctx, slots.Charge("org", 1), tokens.Charge("org", 50))
	expectResult(t, true, 0)(verdict.Result, errors.Join(err, verdict.Done(ctx), verdict.Done(ctx)))
	expectResult(t, true, 1)(slots.Peek(ctx, "org"))
}

func TestSlotIsRenewedWhileItsRequestRuns(t *testing.T) {
	t.Parallel()
	server, ctx := sluicetest.New(t), t.Context()
	slots := newLimiter(t, server.Client, "slots", ratelimit.InFlight(1, ratelimit.SlotLease(3*time.Second)))
	expectResult(t, true, 0)(slots.Allow(ctx, "org"))
	for range 10 {
		server.Advance(time.Second)
		expectResult(t, false, 0)(slots.Allow(ctx, "org"))
	}
	server.Advance(3 * time.Second) // to the holder, a pause of its process for a whole lease
	expectResult(t, true, 0)(slots.Allow(ctx, "org"))
	if err := slots.Reset(ctx, "org"); err != nil {
		t.Fatal(err)
	}
	expectResult(t, true, 1)(slots.Peek(ctx, "org"))
}
