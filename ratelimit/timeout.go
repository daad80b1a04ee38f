package ratelimit

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const ticksPerTimeout = 16

// A timeoutSource provides the contexts that bound the wait for Redis. Requests within one tick share a
// context, which saves each a timer.
//
// A context ends after timeout of time during which this process was responsive. A tick that the scheduler
// delays counts only its nominal length, so CPU starvation or a paused process is not taken for a Redis failure.
type timeoutSource struct {
	timeout time.Duration
	current atomic.Pointer[sharedTimeout] // nil until a request arrives in this tick

	mutex      sync.Mutex
	pending    []*sharedTimeout // oldest first; a tick is scheduled whenever there is one
	lastTickAt time.Time
}

type sharedTimeout struct {
	context.Context
	cancel  context.CancelFunc
	elapsed time.Duration
}

func (t *sharedTimeout) Err() error {
	if t.Context.Err() != nil {
		return context.DeadlineExceeded
	}
	return nil
}

// getContext returns a context that has between 15/16 of the timeout and all of it left.
func (s *timeoutSource) getContext() context.Context {
	if current := s.current.Load(); current != nil {
		return current
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.current.Load() == nil {
		if len(s.pending) == 0 {
			s.scheduleTick(time.Now())
		}
		created := new(sharedTimeout)
		created.Context, created.cancel = context.WithCancel(context.Background())
		s.pending = append(s.pending, created)
		s.current.Store(created)
	}
	return s.current.Load()
}

func (s *timeoutSource) getTickInterval() time.Duration {
	return max(time.Millisecond, s.timeout/ticksPerTimeout)
}

func (s *timeoutSource) scheduleTick(now time.Time) {
	s.lastTickAt = now
	time.AfterFunc(s.getTickInterval(), s.runTick)
}

func (s *timeoutSource) runTick() {
	// A timer's goroutine runs ahead of the run queue, in which the goroutines that serve Redis have to wait.
	runtime.Gosched()
	s.mutex.Lock()
	defer s.mutex.Unlock()
	now := time.Now()
	elapsed := now.Sub(s.lastTickAt)
	if interval := s.getTickInterval(); elapsed > 2*interval {
		elapsed = interval
	}
	s.current.Store(nil)
	for _, pending := range s.pending {
		pending.elapsed += elapsed
	}
	for len(s.pending) > 0 && s.pending[0].elapsed >= s.timeout {
		s.pending[0].cancel()
		s.pending = s.pending[1:]
	}
	if len(s.pending) > 0 {
		s.scheduleTick(now)
	}
}
