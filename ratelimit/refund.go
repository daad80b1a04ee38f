package ratelimit

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/loader"
)

// A receipt is shared by all copies of a Result, so that together they return no more than was taken.
type receipt struct {
	limiter    *Limiter
	key        string
	takenAt    int64
	isZeroCost bool
	refundable atomic.Int64
	grantUse   *grantUse   // nil unless the subject had a grant
	cacheEntry *cacheEntry // nil without LocalCache
}

func (l *Limiter) newReceipt(key string, units, takenAt int64) *receipt {
	r := &receipt{limiter: l, key: key, takenAt: takenAt, isZeroCost: units == 0}
	r.refundable.Store(units)
	return r
}

// Refund returns the units that an allowed result took, as far as they still count: a later window gains
// nothing. It works on a cancelled context, and returns the subject's new state.
//
// On a token bucket that other requests have drawn from since, it returns what the bucket's state proves to be due,
// which may be less. Reserve and Settle return the exact amount.
func (l *Limiter) Refund(ctx context.Context, taken Result) (Result, error) {
	units := int64(1)
	if r := taken.receipt; r != nil && (r.isZeroCost || r.refundable.Load() > 0) {
		units = r.refundable.Load()
	}
	return l.RefundN(ctx, taken, units)
}

// RefundN is Refund for n of the units.
func (l *Limiter) RefundN(ctx context.Context, taken Result, n int64) (Result, error) {
	r := taken.receipt
	switch {
	case n < 0:
		return Result{}, fmt.Errorf("%w: %d is negative", ErrInvalidCost, n)
	case taken.Allowed && taken.Remaining == Unlimited().capacity:
		return taken, nil
	case l.rule.algorithm == leakyBucket && r == nil, r != nil && r.limiter.rule.algorithm == leakyBucket && n > 0:
		return Result{}, fmt.Errorf("%w: in a leaky bucket, two callers would then leave together", ErrNotRefundable)
	case r == nil || r.limiter.name != l.name:
		return Result{}, fmt.Errorf("%w: the result took nothing from %q", ErrNotRefundable, l.name)
	case r.limiter.rule.holdsSlots():
		return Result{}, fmt.Errorf("%w: an InFlight slot is released by Result.Done", ErrNotRefundable)
	}
	unrefunded := r.refundable.Add(-n) + n
	if unrefunded < n && n > 0 {
		return Result{}, fmt.Errorf("%w: %d units are left of that take, not %d", ErrNotRefundable, r.refundable.Add(n), n)
	}
	if r.cacheEntry != nil {
		if result, isRefunded := r.refundToLease(n); isRefunded {
			return result, nil
		}
		defer r.cacheEntry.lockAndDiscardRefusal()
	}
	return core.RunDetached(ctx, func(ctx context.Context) (Result, error) {
		if r.grantUse != nil {
			return r.refundWithGrant(ctx, n, unrefunded)
		}
		return r.refundToRule(ctx, n, unrefunded)
	})
}

// refundToRule returns n of the unrefunded units, which the caller has subtracted from r.refundable.
func (r *receipt) refundToRule(ctx context.Context, n, unrefunded int64) (Result, error) {
	if n == 0 {
		result, _, err := r.limiter.callScript(ctx, r.key, "PEEK", 0)
		return result, err
	}
	options := []any{"AT", r.takenAt}
	if r.limiter.rule.algorithm == tokenBucket && unrefunded > n {
		options = append(options, "TAKEN", unrefunded)
	}
	result, _, err := r.limiter.callScript(ctx, r.key, "REFUND", n, options...)
	if err != nil && !errors.Is(err, loader.ErrUnknownOutcome) {
		r.refundable.Add(n)
	}
	return result, err
}
