package ratelimit

import (
	"context"
	"fmt"
	"time"

	"github.com/sluice/sluice/internal/clock"
)

// slotPollInterval is how often a waiter asks for an InFlight slot, since nobody knows when one will be released.
const slotPollInterval = 20 * time.Millisecond

// Wait blocks until one unit is taken and may be used.
func (l *Limiter) Wait(ctx context.Context, subject string) (Result, error) {
	return l.WaitN(ctx, subject, 1)
}

// WaitN blocks until n units are taken and may be used. If that cannot happen before the deadline of ctx, it
// returns ErrWaitTooLong without waiting for it.
//
// The waiters of one client are served in order of arrival. A waiter of another client can overtake only those that
// arrived about 100 ms before it, or later. Allow does not wait, and so does not queue. A cancelled waiter has taken
// nothing, or gives its turn in a leaky bucket back if no request is queued behind it.
func (l *Limiter) WaitN(ctx context.Context, subject string, n int64) (Result, error) {
	l, err := l.resolveRule(ctx, subject)
	if err == nil {
		_, err = l.validateCost(subject, n)
	}
	switch {
	case err != nil:
		return Result{}, err
	case l.rule.algorithm == blocked:
		return l.rule.getStaticResult(), fmt.Errorf("%w: %q allows nothing", ErrExceedsCapacity, l.name)
	case !l.rule.isStored():
		return l.AllowN(ctx, subject, n)
	}
	queue := l.openWaitQueue(subject)
	defer queue.releaseQueue()
	for {
		result, err := l.ignoreRefusals().takeInTurn(ctx, queue, subject, n)
		if err != nil || result.Delay == 0 {
			return result, err
		}
		pause := time.Duration(0)
		if err = clock.Sleep(ctx, queue.client.GetClock(), result.Delay); err == nil {
			pause, err = queue.getPause(ctx)
		}
		if err != nil {
			queue.cancelTurn(ctx, result, n)
			return Result{}, err
		}
		// Turns that come during a pause are taken again, so that they do not all leave when it ends.
		if pause == 0 {
			result.Delay = 0
			return result, nil
		}
	}
}

// takeInTurn waits in the queue until the units are taken.
func (l *Limiter) takeInTurn(ctx context.Context, queue *waitQueue, subject string, n int64) (result Result, err error) {
	w, minWait := queue.addWaiter(n, &l.rule)
	defer func() { queue.removeWaiter(ctx, w, result) }()
	for {
		if minWait >= getTimeLeft(ctx) && !l.rule.holdsSlots() {
			result.RetryAfter = max(result.RetryAfter, minWait)
			return result, fmt.Errorf("%w: %q has no room in time", ErrWaitTooLong, l.name)
		}
		if err := queue.awaitAttempt(ctx, w); err != nil {
			return result, err
		}
		var delay time.Duration
		if minWait, delay, err = queue.getPrecedence(ctx, w); err != nil {
			return result, err
		}
		if delay == 0 {
			if result, err = l.takeUnits(ctx, subject, n, getTimeLeft(ctx)); err != nil || result.Allowed {
				return result, err
			}
			minWait, delay = result.RetryAfter, result.RetryAfter
			switch {
			case result.RetryAfter == Forever:
				return result, fmt.Errorf("%w: %q allows nothing", ErrExceedsCapacity, l.name)
			case l.rule.holdsSlots() && !result.Banned:
				delay = slotPollInterval
			case l.rule.algorithm == leakyBucket:
				minWait = max(minWait, result.ResetAfter) // its turn comes when the queue has drained
			}
		}
		queue.deferWaiter(w, delay)
	}
}

func getTimeLeft(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return min(max(time.Nanosecond, time.Until(deadline)), maxRefillTime)
	}
	return Forever
}
