package lock

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/observe"
)

// minCallTimeout applies to every call during a wait, so that a short MaxWait still acquires a free lock.
const minCallTimeout = time.Second

// errTokenRejected means that an attempt ended without a result, and that one with a new token may succeed.
var errTokenRejected = errors.New("sluice: the token is neither holding nor queued")

func (r *resource) acquireLock(ctx context.Context, req request) (*Held, error) {
	if err := r.validateRequest(ctx, req); err != nil {
		return nil, err
	}
	var startedAt time.Time
	if r.hasMaxWait || r.client.HasObserver() {
		startedAt = r.client.GetClock().Now()
	}
	return r.acquireSince(ctx, req, startedAt)
}

func (r *resource) validateRequest(ctx context.Context, req request) error {
	switch {
	case r.configErr != nil:
		return r.configErr
	case req.mode == Permits && req.permits < 1:
		return fmt.Errorf("%w: the number of permits must be at least 1, not %d", core.ErrBadArgument, req.permits)
	}
	for h := getInnermostHold(ctx); h != nil; h = h.outer {
		if h.resource.client == r.client && h.resource.name == r.name && h.Err() == nil {
			return r.wrapError(ErrReentry)
		}
	}
	return nil
}

func (r *resource) newPermitsError(permits, size int) error {
	return fmt.Errorf("%w: %d of %q, whose size is %d", ErrTooManyPermits, permits, r.name, size)
}

// acquireSince counts MaxWait from startedAt.
func (r *resource) acquireSince(ctx context.Context, req request, startedAt time.Time) (held *Held, err error) {
	for err = errTokenRejected; errors.Is(err, errTokenRejected); {
		a := attempt{resource: r, request: req, held: r.newHeld(ctx, rand.Text()), waitDeadline: startedAt.Add(r.maxWait)}
		a.held.isShared = req.mode == Read || req.mode == Permits
		a.isTry = req.isTry || r.hasMaxWait && a.getRemainingWait() <= 0
		if err = a.acquireToken(ctx); err == nil {
			held = a.held
		} else {
			a.removeToken(ctx)
		}
	}
	if r.client.HasObserver() {
		r.emitWaitEvent(ctx, startedAt, err)
	}
	return held, err
}

func (r *resource) emitWaitEvent(ctx context.Context, startedAt time.Time, err error) {
	event := observe.Event{Kind: observe.LockWait, Family: familyName, Name: r.name, Outcome: observe.Allowed}
	if errors.Is(err, ErrHeld) {
		event.Outcome = observe.Refused
	} else if err != nil {
		event.Outcome, event.Err = observe.Failed, err
	}
	event.Duration = r.client.GetClock().Now().Sub(startedAt)
	r.client.EmitEvent(ctx, event)
}

// An attempt is the state of one token until it holds the lock.
type attempt struct {
	*resource
	request
	held         *Held
	waitDeadline time.Time // if hasMaxWait
	// mayHaveEntry is set while Redis may have an entry for the token.
	mayHaveEntry bool
}

func (a *attempt) getRemainingWait() time.Duration {
	return a.waitDeadline.Sub(a.client.GetClock().Now())
}

func (a *attempt) acquireToken(ctx context.Context) error {
	callCtx := ctx
	if a.hasMaxWait {
		var cancel context.CancelFunc
		callCtx, cancel = context.WithTimeout(ctx, max(a.getRemainingWait(), minCallTimeout+a.ack.Timeout))
		defer cancel()
	}
	state, err := a.sendAcquire(callCtx, a.held.token, a.request, nil)
	a.held.needsCancel = state.wasResent || errors.Is(err, core.ErrUnknownOutcome) || errors.Is(err, core.ErrNotReplicated)
	a.mayHaveEntry = a.held.needsCancel || state.isHeld || state.position > 0
	switch {
	case err != nil:
		return err
	case state.position > 0:
		return a.waitInQueue(ctx, state)
	case !state.isHeld && a.isTry && state.retryDelay > 0 && !a.exceedsSize(state):
		return a.wrapError(ErrHeld)
	}
	return a.handleUnqueued(ctx, state)
}

func (a *attempt) exceedsSize(state tokenState) bool { return state.size > 0 && a.permits > state.size }

// handleUnqueued acts on a reply in which the token has no queue position.
func (a *attempt) handleUnqueued(ctx context.Context, state tokenState) error {
	if state.isHeld {
		return a.held.startLease(ctx, state.fence, state.sentAt, a.leaseDuration)
	}
	a.mayHaveEntry = a.held.needsCancel
	if a.exceedsSize(state) {
		return a.newPermitsError(a.permits, state.size)
	}
	return errTokenRejected
}

// removeToken cleans up after a failed attempt.
func (a *attempt) removeToken(ctx context.Context) {
	a.held.removeListener()
	if a.mayHaveEntry {
		_ = a.held.newRelease().sendDetached(ctx, cleanupWait) // if this fails too, the entry expires
	}
}
