package lock

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/lease"
	"github.com/sluice/sluice/observe"
)

// confirmationDelay is the time that the work gets to stop after Redis has lost its lease, unless Unlock comes sooner.
// Then the waiters are told that they need not wait for the lease to expire.
const confirmationDelay = 500 * time.Millisecond

// Held is one hold on a lock. It is safe for concurrent use.
type Held struct {
	resource *resource
	token    string
	fence    int64
	isShared bool
	// isResumed means that the messages about the token may go to another client.
	isResumed bool
	// needsCancel is set if an ACQUIRE of this token may still be in flight, or another process may use the token.
	needsCancel bool
	// needsConfirmation is set from when the unexpired lease is found missing until LOST is sent.
	needsConfirmation atomic.Bool
	listener          listener
	lease             lease.Lease
	// outer is the hold under whose context this one was acquired, if any.
	outer *Held
	// unlockResult is set once Unlock has nothing more to do.
	unlockResult atomic.Pointer[error]
}

func (r *resource) newHeld(ctx context.Context, token string) *Held {
	h := &Held{resource: r, token: token, outer: getInnermostHold(ctx)}
	r.client.GetSubscriber().AddListener(token, &h.listener)
	return h
}

func (h *Held) removeListener() {
	h.resource.client.GetSubscriber().RemoveListener(h.token, &h.listener)
}

// startLease tracks a grant that lasts for duration from a call sent at sentAt. It fails if that has passed.
func (h *Held) startLease(ctx context.Context, fence int64, sentAt time.Time, duration time.Duration) error {
	r := h.resource
	config := lease.Config{Clock: r.client.GetClock(), Duration: r.leaseDuration, InitialDuration: duration, ErrLost: ErrLost}
	lease.PrepareRenewals(ctx, r.client)
	ctx = withHold(ctx, h)
	config.OnLost = func(cause error) { h.handleLoss(ctx, cause) }
	if !r.isFixed {
		config.Renew = h.renewLease
	}
	h.fence = fence
	h.lease.Start(ctx, sentAt, config)
	h.listener.attachHold(h)
	return h.lease.Err()
}

func (h *Held) renewLease(ctx context.Context) (isHeld bool, err error) {
	state, err := h.resource.sendRenewal(ctx, h.token)
	if err == nil && !state.isHeld {
		h.handleMissingLease()
	}
	return state.isHeld, err
}

// verifyLease asks Redis whether the token still holds the lock, after a message may have been lost.
func (h *Held) verifyLease() {
	// RENEW never shortens a claimed lease, so 1 ms leaves a fixed one as it is.
	leaseMs := h.resource.leaseDuration.Milliseconds()
	if h.lease.IsFixed() {
		leaseMs = 1
	}
	_ = h.resource.client.Retry(h.Context(), maxOutage, func(ctx context.Context) error {
		state, err := h.resource.sendTokenCall(ctx, "RENEW", h.token, leaseMs)
		if err == nil && !state.isHeld {
			h.handleMissingLease()
		}
		return err
	}) // otherwise a renewal or Unlock detects the loss
}

// handleMissingLease ends a hold for which Redis has no lease.
func (h *Held) handleMissingLease() {
	if h.lease.Err() != nil {
		return
	}
	h.needsConfirmation.Store(true)
	h.lease.MarkLost(lease.ReasonNotFound)
	h.resource.client.GetClock().AfterFunc(confirmationDelay, func() { h.confirmStop(h.lease.Context()) })
}

// confirmStop sends LOST at most once. A resumed hold never does, because it may have missed the message that another
// holder has succeeded it.
func (h *Held) confirmStop(ctx context.Context) (wasSent bool) {
	if !h.needsConfirmation.Swap(false) || h.isResumed {
		return false
	}
	confirmation := h.newRelease()
	if confirmation.lostMode = "EXCLUSIVE"; h.isShared {
		confirmation.lostMode = "SHARED"
	}
	_ = confirmation.sendDetached(ctx, cleanupWait) // if this fails, the waiters wait for the lease to expire
	return true
}

func (h *Held) handleLoss(ctx context.Context, cause error) {
	h.removeListener()
	event := observe.Event{Kind: observe.LockLost, Family: familyName, Name: h.resource.name, Err: cause}
	h.resource.client.EmitEvent(context.WithoutCancel(ctx), event)
}

func (h *Held) newRelease() release {
	return release{resource: h.resource, token: h.token, rejectsToken: h.needsCancel}
}

// Context is cancelled when the hold ends, and before its lease can expire on the server. Its cause is then ErrLost or
// ErrUnlocked. It has the values of the context that acquired the lock, but is not cancelled with that.
func (h *Held) Context() context.Context { return h.lease.Context() }

// Err returns nil while the hold lasts, and then the cause of its context. It reads the clock, so it is also correct
// in a process that has just resumed from a pause.
func (h *Held) Err() error { return h.lease.Err() }

// Fence returns the fencing token: a number above that of every earlier grant of this name. A store that refuses a
// write with a lower one than it has seen is safe from holders that have not yet detected the loss of the lock.
func (h *Held) Fence() int64 { return h.fence }

// Token identifies this hold to Resume and Release, in any process. Whoever has it can end the hold.
func (h *Held) Token() string { return h.token }

// Renew extends the hold to a full lease from now. Only a FixedLease needs it.
func (h *Held) Renew(ctx context.Context) error {
	if err := h.Err(); err != nil {
		return err
	}
	sentAt := h.resource.client.GetClock().Now()
	isHeld, err := h.renewLease(ctx)
	if err != nil {
		return err
	} else if isHeld {
		h.lease.RecordRenewal(sentAt)
	}
	return h.Err()
}

// Unlock cancels the hold's context, and then releases the lock. It returns ErrLost if the hold had already ended.
// It works under a context that has ended and after the client is closed, and a second call repeats the result of the
// first. After any other error it can be called again; otherwise the lease expires.
func (h *Held) Unlock(ctx context.Context) error {
	if result := h.unlockResult.Load(); result != nil {
		return *result
	}
	err, release := h.stopLease(), h.newRelease()
	release.wasResent = errors.Is(err, ErrUnlocked)
	if errors.Is(err, ErrLost) {
		if !h.confirmStop(ctx) {
			_ = release.sendDetached(ctx, cleanupWait) // Redis keeps a lease slightly longer than the holder trusts it
		}
	} else if err = release.sendUntilDone(ctx); errors.Is(err, ErrLost) {
		h.handleLoss(ctx, err)
		h.needsConfirmation.Store(!release.wasResent)
		h.confirmStop(ctx)
	} else if err != nil {
		return err
	}
	h.unlockResult.CompareAndSwap(nil, &err)
	return *h.unlockResult.Load()
}

// Detach ends the hold in this process only, and returns its token. The lock stays held for the rest of the lease, for
// Resume or Release. Unlock does nothing afterwards.
func (h *Held) Detach() (token string) {
	if h.stopLease() == nil {
		h.unlockResult.CompareAndSwap(nil, new(error))
	}
	return h.token
}

func (h *Held) stopLease() (earlierCause error) {
	h.removeListener()
	return h.lease.Stop(ErrUnlocked)
}

// Resume takes over the hold that has this token, and extends it to a full lease from now. It returns ErrLost if
// the token holds no lease.
func (r *resource) Resume(ctx context.Context, token string) (*Held, error) {
	if r.configErr != nil {
		return nil, r.configErr
	}
	state, err := r.sendRenewal(ctx, token)
	if err != nil {
		return nil, err
	}
	if !state.isHeld {
		return nil, r.wrapError(ErrLost)
	}
	h := r.newHeld(ctx, token)
	h.isResumed, h.needsCancel = true, true
	if err := h.startLease(ctx, state.fence, state.sentAt, r.leaseDuration); err != nil {
		return nil, err
	}
	return h, nil
}

// Release ends the hold that has this token, in whichever process it is. It returns ErrLost if the token holds no
// lease.
func (r *resource) Release(ctx context.Context, token string) error {
	if r.configErr != nil {
		return r.configErr
	}
	return release{resource: r, token: token, rejectsToken: true}.sendUntilDone(ctx)
}
