package ratelimit

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/loader"
)

const (
	// fleetStateTTL is how long a reply of the script wait_queue is used.
	fleetStateTTL = 50 * time.Millisecond
	// claimInterval is how often a sleeping waiter repeats its claim, which lasts 3 s.
	claimInterval = time.Second
	// arrivalTolerance is by how much another client's waiter must be older to go first. Without it, clients would
	// take turns one grant at a time, and a high limit could not be reached.
	arrivalTolerance = 100 * time.Millisecond
	minYieldDelay    = 20 * time.Millisecond
)

// fleetState is what Redis last said about the other clients.
type fleetState struct {
	readAt, pausedUntil time.Time
	// The oldest waiter of another client, if hasOther is set.
	otherArrivedAt, otherRetryAt time.Time
	hasOther                     bool
	hasClaim                     bool // this client may be recorded as having the oldest waiter
}

// syncFleet returns the fleet's state. If that is stale or isForced is set, it asks Redis, and reports the oldest waiter
// if the queue is blocked.
func (q *waitQueue) syncFleet(ctx context.Context, isForced bool) (fleetState, error) {
	now := q.client.GetClock().Now()
	q.mu.Lock()
	state, args := q.fleet, []any{"CHECK", q.owner.token}
	isFresh := !isForced && !state.readAt.IsZero() && now.Sub(state.readAt) < fleetStateTTL
	if oldest := q.waiters.Front(); oldest != nil && q.isBlocked && !isFresh {
		age, retryAfter := now.Sub(oldest.Value.(*waiter).arrivedAt), max(0, q.retryAt.Sub(now))
		args, q.fleet.hasClaim = []any{"CLAIM", q.owner.token, max(0, age.Milliseconds()), retryAfter.Milliseconds()}, true
	}
	q.mu.Unlock()
	if isFresh {
		return state, nil
	}
	return q.callWaitQueue(ctx, args...)
}

func (q *waitQueue) callWaitQueue(ctx context.Context, args ...any) (fleetState, error) {
	sentAt := q.client.GetClock().Now()
	reply, err := q.client.Call(ctx, "wait_queue", []string{q.key}, args...)
	if err != nil {
		return fleetState{}, err
	}
	now := q.client.GetClock().Now()
	q.mu.Lock()
	defer q.mu.Unlock()
	if pause := convertMilliseconds(reply.Int(field.PrecedencePauseMs)); pause > 0 {
		q.fleet.pausedUntil = now.Add(pause)
	} else if !sentAt.Before(q.fleet.readAt) { // an earlier call's reply may predate the pause
		q.fleet.pausedUntil = time.Time{}
	}
	q.fleet.readAt, q.fleet.hasOther = now, reply.Int(field.PrecedenceOther) == 1
	q.fleet.otherArrivedAt = now.Add(-convertMilliseconds(reply.Int(field.PrecedenceAgeMs)))
	q.fleet.otherRetryAt = now.Add(convertMilliseconds(reply.Int(field.PrecedenceRetryMs)))
	return q.fleet, nil
}

// getPrecedence returns a lower bound for how long other clients or a pause keep w waiting, and when to ask again.
// Both are 0 if it may try now.
func (q *waitQueue) getPrecedence(ctx context.Context, w *waiter) (minWait, delay time.Duration, err error) {
	state, err := q.syncFleet(ctx, false)
	now := q.client.GetClock().Now()
	if pause := state.pausedUntil.Sub(now); pause > 0 {
		return pause, pause, nil
	}
	if state.hasOther && w.arrivedAt.Sub(state.otherArrivedAt) > arrivalTolerance {
		minWait = max(0, state.otherRetryAt.Sub(now))
		return minWait, min(max(minWait, minYieldDelay), claimInterval), nil
	}
	return 0, 0, err
}

func (q *waitQueue) getPause(ctx context.Context) (time.Duration, error) {
	state, err := q.syncFleet(ctx, false)
	return max(0, state.pausedUntil.Sub(q.client.GetClock().Now())), err
}

// yieldClaim is called with the mutex held. If it fails, the claim expires.
func (q *waitQueue) yieldClaim(ctx context.Context) {
	if q.fleet.hasClaim {
		q.fleet.hasClaim = false
		go runCleanup(ctx, func(ctx context.Context) (fleetState, error) { return q.callWaitQueue(ctx, "YIELD", q.owner.token) })
	}
}

// pauseWaiters makes every client's Wait for the subject block for duration.
func (l *Limiter) pauseWaiters(ctx context.Context, subject string, duration time.Duration) error {
	l, err := l.resolveRule(ctx, subject)
	if err != nil || !l.rule.isStored() {
		return err
	}
	queue := l.openWaitQueue(subject)
	defer queue.releaseQueue()
	_, err = core.RunDetached(ctx, func(ctx context.Context) (fleetState, error) {
		return queue.callWaitQueue(ctx, "PAUSE", max(1, duration.Milliseconds()))
	})
	return err
}

// A cancelledTurn is a request in a leaky bucket's queue that nobody waits for.
type cancelledTurn struct {
	receipt   *receipt
	units     int64
	drainedAt int64 // by Redis's clock, when the queue is empty if this request is the last
}

// cancelTurn gives a leaky bucket's turn back, in the background. Redis takes only the newest request out of its
// queue, so a turn that has others behind it is kept until those have been cancelled too.
func (q *waitQueue) cancelTurn(ctx context.Context, taken Result, units int64) {
	if taken.receipt == nil {
		return
	}
	turn := cancelledTurn{taken.receipt, units, taken.receipt.takenAt + taken.ResetAfter.Milliseconds()}
	go func() {
		q.cancelMu.Lock()
		defer q.cancelMu.Unlock()
		// Turns that had drained when this one was taken can no longer be freed.
		turns := slices.DeleteFunc(q.cancelledTurns, func(other cancelledTurn) bool { return other.drainedAt < turn.receipt.takenAt })
		index, _ := slices.BinarySearchFunc(turns, turn, func(a, b cancelledTurn) int { return cmp.Compare(a.drainedAt, b.drainedAt) })
		turns = slices.Insert(turns, index, turn)
		for isNewest := index == len(turns)-1; isNewest && len(turns) > 0; {
			newest := turns[len(turns)-1]
			reply, err := core.RunDetached(core.Detach(ctx), func(ctx context.Context) (loader.Reply, error) {
				rule := &newest.receipt.limiter.rule
				return q.client.Call(ctx, leakyBucket, []string{newest.receipt.key},
					"CANCEL", rule.limit, rule.period.Milliseconds(), newest.drainedAt, "COST", newest.units, "QUEUE", rule.capacity-1)
			})
			// After an error it may have been freed, and must not be freed twice.
			if isNewest = err != nil || reply.Int(field.DecisionAllowed) == 1; isNewest {
				turns = turns[:len(turns)-1]
			}
		}
		q.cancelledTurns = turns
	}()
}

// runCleanup runs a call whose failure needs no handling.
func runCleanup[T any](ctx context.Context, call func(context.Context) (T, error)) {
	_, _ = core.RunDetached(core.Detach(ctx), call)
}
