// Package sluicetest runs Sluice's real scripts on an embedded server, for tests and demonstrations.
//
// The server is miniredis: it needs nothing installed, and it is slow. Never take a figure from it.
package sluicetest

import (
	"slices"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/loader"
)

// Server is an embedded server and a client on it.
type Server struct {
	// Client goes to ratelimit.New, lock.NewMutex and the like.
	Client *loader.Client
	// Redis is the connection behind Client.
	Redis *redis.Client

	embedded *miniredis.Miniredis
	clock    *manualClock // nil where time runs by itself
	stop     chan struct{}
}

// New starts a server that closes when the test ends. Its clock, and the client's, stand still until
// Advance moves them.
func New(t testing.TB, options ...loader.Option) *Server {
	t.Helper()
	return NewAt(t, time.Now().Truncate(time.Second), options...)
}

// NewAt is New with the clock set to start, which may be in the past or the future. Use it to test calendar quotas
// and scheduled jobs on a given date.
func NewAt(t testing.TB, start time.Time, options ...loader.Option) *Server {
	t.Helper()
	if start.Year() < 1971 || start.Year() > 2250 {
		t.Fatalf("sluicetest: start must be in the years 1971 to 2250, not %v", start)
	}
	clock := newManualClock(start)
	s, err := startServer(append(slices.Clip(options), func(config *core.Config) {
		// miniredis is slow, and a loaded machine must not send a test's requests to the fallback.
		config.Clock, config.DecisionTimeout = clock, time.Minute
	}))
	if err != nil {
		t.Fatalf("sluicetest: %v", err)
	}
	s.clock = clock
	s.embedded.SetTime(s.clock.Now())
	t.Cleanup(s.Close)
	return s
}

// Start starts a server whose clock follows the real one. Close it when done.
func Start(options ...loader.Option) (*Server, error) {
	s, err := startServer(options)
	if err != nil {
		return nil, err
	}
	// miniredis can only expire keys by a clock that is set from outside.
	s.embedded.SetTime(time.Now())
	go func() {
		ticker := time.NewTicker(time.Millisecond)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				s.embedded.SetTime(time.Now())
			case <-s.stop:
				return
			}
		}
	}()
	return s, nil
}

func startServer(options []loader.Option) (*Server, error) {
	embedded, err := miniredis.Run()
	if err != nil {
		return nil, err
	}
	embedded.ClockTTL(true)
	rdb := redis.NewClient(&redis.Options{Addr: embedded.Addr()})
	return &Server{Client: loader.New(rdb, options...), Redis: rdb, embedded: embedded, stop: make(chan struct{})}, nil
}

// URL returns the server's address, for other clients and for scriptctl --url.
func (s *Server) URL() string { return "redis://" + s.Redis.Options().Addr }

// Now returns the server's time.
func (s *Server) Now() time.Time { return (*core.Client)(s.Client).GetClock().Now() }

// Advance moves the clock of a server from New forward, in one jump. Limits refill, keys expire, and waits
// that are due end. To a lock's holder it is like a pause of its process: a jump past the lease loses the lock.
func (s *Server) Advance(d time.Duration) {
	if s.clock == nil || d < 0 {
		panic("sluicetest: Advance needs a server from New, and goes only forward")
	}
	s.clock.advance(d, s.embedded.SetTime)
}

// AdvanceTo is Advance to a given time, which must not be before Now.
func (s *Server) AdvanceTo(t time.Time) { s.Advance(t.Sub(s.Now())) }

// Close stops the server and its client.
func (s *Server) Close() {
	select {
	case <-s.stop:
		return
	default:
	}
	close(s.stop)
	_ = s.Client.Close()
	_ = s.Redis.Close()
	s.embedded.Close()
}
