package waitroom

import (
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/core"
)

const (
	// passLifetime is how long Redis reserves the slot of a pass after each check.
	passLifetime = 5 * time.Second
	// maxClockSkew is the difference between web servers' clocks that a pass tolerates.
	maxClockSkew = time.Second
)

// A revocationList holds what this process knows about sessions that have ended early. It decides alone while Redis
// is unreachable.
type revocationList struct {
	opening      atomic.Int64 // the latest that Redis has reported
	subscribedMs atomic.Int64 // when the latest subscription was confirmed, or 0

	mu sync.RWMutex
	// The time of each visitor's revocation, in Unix milliseconds. The previous generation is dropped once every
	// session that it could concern has ended.
	current, previous map[string]int64
	rotateAt          time.Time
	session           time.Duration
	client            *core.Client // nil until Middleware issues passes
}

// subscribe starts recording revocations, including those that the script publishes on channel for other processes.
func (l *revocationList) subscribe(client *core.Client, channel string, session time.Duration) {
	l.mu.Lock()
	isSubscribed := l.client != nil
	l.client, l.session = client, session
	l.mu.Unlock()
	if isSubscribed {
		return
	}
	client.GetSubscriber().Subscribe(channel, core.ChannelHandler{
		OnMessage: l.handleMessage,
		OnStateChange: func(isLive bool) {
			if isLive {
				l.subscribedMs.Store(client.GetClock().Now().UnixMilli())
			}
		},
	})
}

func (l *revocationList) handleMessage(payload string) {
	switch kind, argument, _ := strings.Cut(payload, " "); kind {
	case "LEAVE":
		l.revokeVisitor(argument)
	case "OPENING":
		opening, _ := strconv.ParseInt(argument, 10, 64) // recordOpening ignores 0
		l.recordOpening(opening)
	}
}

func (l *revocationList) recordOpening(opening int64) {
	if opening > 0 && opening != l.opening.Load() {
		l.opening.Store(opening)
	}
}

func (l *revocationList) revokeVisitor(visitor string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.client == nil {
		return
	}
	now := l.client.GetClock().Now()
	if now.After(l.rotateAt) {
		l.previous, l.current, l.rotateAt = l.current, map[string]int64{}, now.Add(l.session+passLifetime)
	}
	l.current[visitor] = now.UnixMilli()
}

func (l *revocationList) restoreVisitor(visitor string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.current, visitor)
	delete(l.previous, visitor)
}

// isActive reports whether c is a pass whose session has neither expired nor been revoked.
func (l *revocationList) isActive(c credential, now time.Time) bool {
	if c.Stage != stageAdmitted || now.UnixMilli() >= c.SessionEndMs || c.Opening < l.opening.Load() {
		return false
	}
	l.mu.RLock()
	defer l.mu.RUnlock()
	// A pass that was issued after the revocation belongs to a later session.
	return c.IssuedMs-maxClockSkew.Milliseconds() > max(l.current[c.visitor], l.previous[c.visitor])
}

// isValidOffline reports whether c admits a request while Redis is unreachable. A pass from before the subscription
// does not, because its revocation may have been missed.
func (l *revocationList) isValidOffline(c credential, now time.Time) bool {
	return c.IssuedMs+maxClockSkew.Milliseconds() >= l.subscribedMs.Load() && l.isActive(c, now)
}

// isFresh reports whether Redis is certain to be still reserving the slot of this pass.
func (c credential) isFresh(now time.Time) bool {
	issued, latest := time.UnixMilli(c.IssuedMs), now.Add(maxClockSkew)
	return !latest.Before(issued) && latest.Before(issued.Add(passLifetime)) && latest.UnixMilli() < c.SessionEndMs
}
