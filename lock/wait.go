package lock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sluice/sluice/internal/clock"
	"github.com/sluice/sluice/internal/core"
)

const (
	// A waiter keeps polling through an outage of its heartbeat plus maxOutage, such as a failover.
	maxOutage        = 15 * time.Second
	outageRetryDelay = 100 * time.Millisecond
	// Without a subscription, a waiter's poll interval is this times its queue position.
	pollIntervalPerPosition = 50 * time.Millisecond
)

// A waiter is an attempt whose token is queued.
type waiter struct {
	attempt
	// queued is the latest reply that confirmed the queue entry.
	queued tokenState
	// isEntryMissing is set from the reply that found no entry until ACQUIRE has added one again.
	isEntryMissing bool
	pollErr        error // of the latest poll
}

// waitInQueue keeps the token's queue entry until the lock is granted.
func (a *attempt) waitInQueue(ctx context.Context, queued tokenState) error {
	w := waiter{attempt: *a, queued: queued}
	defer func() { a.mayHaveEntry = w.mayHaveEntry }()
	source, listener, waitCtx := w.client.GetClock(), &w.held.listener, ctx
	if w.hasMaxWait {
		var cancel context.CancelFunc
		waitCtx, cancel = context.WithCancel(ctx)
		defer cancel()
		defer source.AfterFunc(w.getRemainingWait(), cancel).Stop()
	}
	wakeUps := listener.createWakeUpChannel()
	timer := source.AfterFunc(w.getPollDelay(), listener.wakeWaiter)
	defer timer.Stop()
	for {
		select {
		case <-wakeUps:
		case <-w.client.GetClosedChannel():
			return core.ErrClosed
		case <-waitCtx.Done():
			return w.endWait(ctx)
		}
		grantedFence, hasEnded := listener.takeState()
		if hasEnded {
			return w.handleUnqueued(ctx, tokenState{})
		} else if grantedFence > 0 && w.canStartUnclaimed() {
			return w.held.startLease(ctx, grantedFence, w.queued.sentAt, w.heartbeat)
		}
		state, err := w.pollState(waitCtx, max(w.heartbeat/3, minCallTimeout))
		if waitCtx.Err() == nil || err == nil {
			w.pollErr = err
		}
		switch {
		case err == nil && state.position > 0:
			w.queued, w.isEntryMissing = state, false
			timer.Reset(w.getPollDelay())
		case err == nil && (state.isHeld || w.isEntryMissing || w.exceedsSize(state)):
			return w.handleUnqueued(ctx, state)
		case err == nil:
			// The token is reused, so a late GRANTED message may be about its former entry.
			w.isEntryMissing, w.held.needsCancel = true, true
			listener.wakeWaiter()
		case waitCtx.Err() == nil && !w.canRetry(err):
			return err
		default:
			timer.Reset(outageRetryDelay)
		}
	}
}

// pollState sends a heartbeat, or recovers the lock if the entry is missing. The timeout abandons a stalled connection
// while another can still keep the entry.
func (w *waiter) pollState(ctx context.Context, timeout time.Duration) (tokenState, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout+w.ack.Timeout)
	defer cancel()
	if w.isEntryMissing {
		return w.sendAcquire(ctx, w.held.token, w.request, &w.queued.recovery)
	}
	return w.sendTokenCall(ctx, "RENEW", w.held.token, w.leaseDuration.Milliseconds(), "WITHRECOVERY")
}

// endWait returns ErrHeld only if Redis is reachable when MaxWait ends. Otherwise the outage is the cause.
func (w *waiter) endWait(ctx context.Context) error {
	if ctx.Err() != nil {
		return ctx.Err()
	} else if w.pollErr != nil {
		return w.pollErr
	}
	state, err := w.pollState(ctx, minCallTimeout)
	switch {
	case err != nil:
		return err
	case state.isHeld:
		return w.handleUnqueued(ctx, state)
	}
	return fmt.Errorf("%w, after a wait of %v", w.wrapError(ErrHeld), w.maxWait)
}

func (w *waiter) canRetry(err error) bool {
	return core.IsRetryable(err) && !errors.Is(err, core.ErrNotReplicated) &&
		w.client.GetClock().Now().Sub(w.queued.sentAt) <= w.heartbeat+maxOutage
}

func (w *waiter) getPollDelay() time.Duration {
	interval, subscriber := w.queued.retryDelay, w.client.GetSubscriber()
	if !subscriber.IsLiveForKey(w.keys[0]) || len(subscriber.GetChannel(w.keys[0])) > maxChannelLength {
		interval = min(interval, time.Duration(w.queued.position)*pollIntervalPerPosition)
	}
	return w.queued.sentAt.Add(interval).Sub(w.client.GetClock().Now())
}

// canStartUnclaimed reports whether a GRANTED message is sufficient proof. The grant lasts until the waiter's
// heartbeat expires, so the work can start a round trip sooner, and the first renewal claims the lease. That is wrong
// if the lease must be exact or replicated, if the message may concern another ACQUIRE of this token, or on a clock
// that can jump past that renewal.
func (w *waiter) canStartUnclaimed() bool {
	source := w.client.GetClock()
	_, isContinuous := source.(clock.Real)
	return isContinuous && !w.isFixed && w.ack.Replicas == 0 && !w.held.needsCancel && w.leaseDuration >= w.heartbeat &&
		source.Now().Sub(w.queued.sentAt) < w.heartbeat/2
}
