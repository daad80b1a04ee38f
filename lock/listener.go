package lock

import (
	"sync"

	"github.com/sluice/sluice/internal/core"
)

const reasonEnded = "it was broken, or released by another process"

// A listener records the messages about one token from before its first call, so that none is lost between a reply
// and the wait or the lease that follows.
type listener struct {
	mu               sync.Mutex
	grantedFence     int64
	hasEnded         bool
	hasPendingWakeUp bool
	wakeUps          chan struct{} // nil unless the token was queued
	held             *Held         // nil until the token holds the lock
}

// HandleMessage implements core.Listener.
func (l *listener) HandleMessage(message core.Message) {
	l.mu.Lock()
	switch message.Kind {
	case core.MessageGranted:
		l.grantedFence = message.FencingToken
	case core.MessageEnded:
		l.grantedFence, l.hasEnded = 0, true
	}
	held := l.held
	l.mu.Unlock()
	switch {
	case held == nil:
		l.wakeWaiter()
	case message.Kind == core.MessageEnded:
		held.lease.MarkLost(reasonEnded)
	case message.Kind == core.MessageRetry:
		go held.verifyLease()
	}
}

// wakeWaiter wakes the waiter, now or as soon as there is one.
func (l *listener) wakeWaiter() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.hasPendingWakeUp = true
	select {
	case l.wakeUps <- struct{}{}:
	default:
	}
}

func (l *listener) createWakeUpChannel() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.wakeUps = make(chan struct{}, 1)
	if l.hasPendingWakeUp {
		l.wakeUps <- struct{}{}
	}
	return l.wakeUps
}

// takeState returns the fencing token of a GRANTED message once, and 0 otherwise.
func (l *listener) takeState() (grantedFence int64, hasEnded bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	grantedFence, l.grantedFence = l.grantedFence, 0
	return grantedFence, l.hasEnded
}

// attachHold makes an ENDED message, past or future, end held.
func (l *listener) attachHold(held *Held) {
	l.mu.Lock()
	l.held = held
	hasEnded := l.hasEnded
	l.mu.Unlock()
	if hasEnded {
		held.lease.MarkLost(reasonEnded)
	}
}
