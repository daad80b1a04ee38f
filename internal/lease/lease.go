// Package lease tracks a lease in Redis from the holder's side. It renews the lease, and cancels a context before
// the lease can expire on the server.
package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/clock"
)

// ReasonNotFound is the reason for MarkLost when Redis reports that the token holds no lease.
const ReasonNotFound = "Redis no longer has it"

// earlyRenewalDelay is when a lease with a short InitialDuration is first renewed. A briefer hold needs no renewal.
const earlyRenewalDelay = 20 * time.Millisecond

var errNoReply = errors.New("no reply from Redis")

// Config describes a lease.
type Config struct {
	Clock    clock.Clock
	Duration time.Duration
	// InitialDuration, if set, replaces Duration until the first renewal, which then comes early.
	InitialDuration time.Duration
	// Renew extends the lease by Duration, or reports that it is no longer held. Nil makes the lease fixed.
	Renew func(ctx context.Context) (held bool, err error)
	// ErrLost is wrapped by the context's cause when the lease is lost.
	ErrLost error
	// OnLost, if set, is called once with that cause.
	OnLost func(cause error)
}

// Lease is the holder's view of one lease. It is safe for concurrent use.
type Lease struct {
	config Config
	parent context.Context

	mu sync.Mutex
	// ctx is created on first use, since a short hold often never asks for it.
	ctx             context.Context
	cancel          context.CancelCauseFunc
	cause           error // why the lease has ended, or nil
	timer           clock.Timer
	duration        time.Duration // of the latest grant or renewal
	deadline        time.Time
	isFixed         bool
	pendingRenewals int
	renewalErr      error // of the latest renewal that failed
}

// Start tracks a lease that was granted by a call sent at sentAt. The server counts from the call's arrival,
// which is later. The lease's context has the values of parent, but is not cancelled with it.
func Start(parent context.Context, sentAt time.Time, config Config) *Lease {
	l := new(Lease)
	l.Start(parent, sentAt, config)
	return l
}

// Start is the function Start for a zero Lease that is part of another struct, which config's callbacks may then use.
func (l *Lease) Start(parent context.Context, sentAt time.Time, config Config) {
	l.config, l.parent, l.duration, l.isFixed = config, parent, cmp.Or(config.InitialDuration, config.Duration), config.Renew == nil
	l.deadline = computeDeadline(sentAt, l.duration)
	now := config.Clock.Now()
	isExpired, delay := !now.Before(l.deadline), l.computeTimerDelay(now)
	if isExpired {
		delay = config.Duration // a timer that is due at once could end the lease first, with a less specific reason
	} else if l.duration < config.Duration {
		delay = min(delay, earlyRenewalDelay)
	}
	l.mu.Lock()
	l.timer = config.Clock.AfterFunc(delay, l.handleTimer)
	l.mu.Unlock()
	if isExpired {
		l.MarkLost("its lease expired before the grant arrived")
	}
}

// Context returns a context that is cancelled when the lease is lost or stopped.
func (l *Lease) Context() context.Context {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx == nil {
		l.ctx, l.cancel = context.WithCancelCause(context.WithoutCancel(l.parent))
		if l.cause != nil {
			l.cancel(l.cause)
		}
	}
	return l.ctx
}

// Err returns why the lease has ended, or nil. It reads the clock, so it is also correct in a process that has just
// resumed from a pause, before any timer has fired.
func (l *Lease) Err() error {
	l.mu.Lock()
	cause, renewalErr, isExpired := l.cause, l.renewalErr, !l.config.Clock.Now().Before(l.deadline)
	l.mu.Unlock()
	switch {
	case cause != nil || !isExpired:
		return cause
	case renewalErr != nil:
		l.MarkLost(fmt.Sprintf("its lease could not be renewed in time (%v)", renewalErr))
	default:
		l.MarkLost("its lease expired")
	}
	return l.Err()
}

// Stop stops the renewals and cancels the context with cause. If the lease had already ended, it returns the
// earlier cause.
func (l *Lease) Stop(cause error) (earlierCause error) {
	if err := l.Err(); err != nil {
		return err
	}
	return l.setCause(cause)
}

// MarkLost ends the lease with a cause that wraps Config.ErrLost and states reason.
func (l *Lease) MarkLost(reason string) {
	cause := fmt.Errorf("%w: %s", l.config.ErrLost, reason)
	if l.setCause(cause) == nil && l.config.OnLost != nil {
		l.config.OnLost(cause)
	}
}

// RecordRenewal extends the lease after a successful renewal by a call sent at sentAt.
func (l *Lease) RecordRenewal(sentAt time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if deadline := computeDeadline(sentAt, l.config.Duration); deadline.After(l.deadline) && l.cause == nil {
		l.duration, l.deadline, l.renewalErr = l.config.Duration, deadline, nil
		l.timer.Reset(l.computeTimerDelay(l.config.Clock.Now()))
	}
}

// DisableRenewal makes the lease fixed.
func (l *Lease) DisableRenewal() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.isFixed = true
}

// IsFixed reports whether the lease has no automatic renewals.
func (l *Lease) IsFixed() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.isFixed
}

func (l *Lease) setCause(cause error) (earlierCause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cause != nil {
		return l.cause
	}
	l.cause = cause
	l.timer.Stop()
	if l.cancel != nil {
		l.cancel(cause)
	}
	return nil
}

// computeDeadline subtracts a margin for clock drift, a late timer, and the server's rounding to milliseconds.
func computeDeadline(sentAt time.Time, duration time.Duration) time.Time {
	return sentAt.Add(duration - duration/100 - min(duration/10, 50*time.Millisecond) - time.Millisecond)
}

// computeTimerDelay schedules a renewal after a third of the duration, and a retry after each further ninth.
func (l *Lease) computeTimerDelay(now time.Time) time.Duration {
	remaining := l.deadline.Sub(now)
	if l.isFixed {
		return remaining
	}
	return min(remaining, max(remaining-l.duration*2/3, l.duration/9))
}

// handleTimer renews in the timer's own goroutine, so that sluicetest's Advance waits for the renewal.
func (l *Lease) handleTimer() {
	if l.Err() == nil && l.resetTimer() {
		l.renewOnce()
	}
}

// resetTimer runs before the renewal, so that one that is blocked on a dead connection does not delay the next.
func (l *Lease) resetTimer() (shouldRenew bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.cause != nil {
		return false
	}
	l.timer.Reset(l.computeTimerDelay(l.config.Clock.Now()))
	if l.isFixed {
		return false
	}
	if l.pendingRenewals++; l.pendingRenewals > 1 && l.renewalErr == nil {
		l.renewalErr = errNoReply
	}
	return true
}

func (l *Lease) renewOnce() {
	sentAt := l.config.Clock.Now()
	held, err := l.config.Renew(l.Context())
	l.mu.Lock()
	l.pendingRenewals--
	if err != nil {
		l.renewalErr = err
	}
	l.mu.Unlock()
	if err == nil && held {
		l.RecordRenewal(sentAt)
	} else if err == nil {
		l.MarkLost(ReasonNotFound)
	}
}
