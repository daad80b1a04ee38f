package lock

import (
	"fmt"
	"time"

	"github.com/sluice/sluice/loader"
)

// DefaultLease is how long a lock outlives a holder that dies, unless Lease or FixedLease says otherwise.
const DefaultLease = 10 * time.Second

const (
	minLease       = 10 * time.Millisecond
	maxLease       = 366 * 24 * time.Hour
	maxLabelLength = 128

	minHeartbeat = 100 * time.Millisecond
	maxHeartbeat = time.Hour
)

type settings struct {
	leaseDuration time.Duration
	isFixed       bool
	maxWait       time.Duration
	hasMaxWait    bool
	heartbeat     time.Duration
	ack           loader.Ack
	label         string
}

// Option configures a lock.
type Option func(*settings)

// Lease sets how long the lock outlives a holder that dies: from 10 ms to 366 days. While the holder lives, the
// lease is renewed each time that a third of it has passed.
func Lease(d time.Duration) Option {
	return func(s *settings) { s.leaseDuration, s.isFixed = d, false }
}

// FixedLease is Lease without renewals: a hold ends after d, unless Held.Renew or Resume extends it.
func FixedLease(d time.Duration) Option {
	return func(s *settings) { s.leaseDuration, s.isFixed = d, true }
}

// MaxWait makes a wait end with ErrHeld after d. It does not bound the work under the lock. With 0 or less,
// Lock is TryLock.
func MaxWait(d time.Duration) Option {
	return func(s *settings) { s.maxWait, s.hasMaxWait = max(d, 0), true }
}

// Heartbeat sets how long a waiter that dies keeps its queue position, and so can delay those behind it: from 100 ms to
// an hour. A waiter calls Redis three times in that period. The default is the lease, kept within 1 to 5 s.
func Heartbeat(timeout time.Duration) Option {
	return func(s *settings) { s.heartbeat = timeout }
}

// Replicas makes a grant or a renewal count only once n replicas have it. If they do not confirm a grant within
// timeout, it is undone, and the error is loader.ErrNotReplicated. The timeout must be below the go-redis
// client's read timeout.
func Replicas(n int, timeout time.Duration) Option {
	return func(s *settings) { s.ack = loader.Ack{Replicas: n, Timeout: timeout} }
}

// Label adds up to 128 bytes of text to the host and process id that Inspect shows of a holder or waiter.
func Label(text string) Option {
	return func(s *settings) { s.label = text }
}

func (s *settings) applyOptions(options []Option) error {
	s.leaseDuration = DefaultLease
	for _, option := range options {
		option(s)
	}
	if s.heartbeat == 0 {
		s.heartbeat = min(max(s.leaseDuration, time.Second), 5*time.Second)
	}
	switch {
	case s.leaseDuration < minLease || s.leaseDuration > maxLease:
		return fmt.Errorf("the lease must be from %v to 366 days, not %v", minLease, s.leaseDuration)
	case s.heartbeat < minHeartbeat || s.heartbeat > maxHeartbeat:
		return fmt.Errorf("the heartbeat must be from %v to an hour, not %v", minHeartbeat, s.heartbeat)
	case s.ack.Replicas < 0:
		return fmt.Errorf("the number of replicas must not be negative, and is %d", s.ack.Replicas)
	case s.ack.Replicas > 0 && s.ack.Timeout < time.Millisecond:
		return fmt.Errorf("the wait for replicas must be at least 1ms, not %v", s.ack.Timeout)
	case len(s.label) > maxLabelLength:
		return fmt.Errorf("the label is %d bytes long, and the maximum is %d", len(s.label), maxLabelLength)
	}
	if s.ack.Replicas == 0 {
		s.ack = loader.Ack{}
	}
	s.leaseDuration, s.heartbeat = s.leaseDuration.Truncate(time.Millisecond), s.heartbeat.Truncate(time.Millisecond)
	return nil
}
