package sluicetest

import (
	"sync"
	"time"

	"github.com/sluice/sluice/internal/clock"
)

// manualClock moves only when told to.
type manualClock struct {
	mu  sync.Mutex
	now time.Time
	due map[*manualTimer]time.Time
}

type manualTimer struct {
	clock *manualClock
	run   func()
}

func newManualClock(now time.Time) *manualClock {
	return &manualClock{now: now, due: map[*manualTimer]time.Time{}}
}

func (c *manualClock) Now() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.now
}

func (c *manualClock) AfterFunc(d time.Duration, f func()) clock.Timer {
	timer := &manualTimer{c, f}
	timer.Reset(d)
	return timer
}

// advance tells the server the new time, then runs the timers that are due and waits for them, so that
// a test sees their effect at once.
func (c *manualClock) advance(d time.Duration, setServerTime func(time.Time)) {
	var fired sync.WaitGroup
	defer fired.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.now = c.now.Add(d)
	setServerTime(c.now)
	for timer, due := range c.due {
		if !due.After(c.now) {
			delete(c.due, timer)
			fired.Go(timer.run)
		}
	}
}

func (t *manualTimer) Stop() bool {
	t.clock.mu.Lock()
	defer t.clock.mu.Unlock()
	_, pending := t.clock.due[t]
	delete(t.clock.due, t)
	return pending
}

func (t *manualTimer) Reset(d time.Duration) bool {
	pending := t.Stop()
	if d <= 0 {
		go t.run()
		return pending
	}
	t.clock.mu.Lock()
	defer t.clock.mu.Unlock()
	t.clock.due[t] = t.clock.now.Add(d)
	return pending
}
