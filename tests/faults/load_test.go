package faults

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

const (
	// lease is that of every lock, claim and session.
	lease = time.Second
	// Faults last longer than shortTimeout. Only a hang exceeds longTimeout.
	shortTimeout, longTimeout = 400 * time.Millisecond, 20 * time.Second
)

var families = []string{"ratelimit", "lock", "dedupe", "waitroom"}

// A loadConfig describes a load.
type loadConfig struct {
	// clients simulate processes. Each runs workers of every family, on the same names.
	clients []*loader.Client
	name    string
	// deadline is that of each call, or 0 for none.
	deadline time.Duration
	// master is which third of a cluster's slots all keys are in.
	master int
	// isBurst replaces the workers of every family with bursts of concurrent takes, which merge across slots.
	isBurst bool
}

// A load is workers of every family, and their history.
type load struct {
	loadConfig
	*history
	t       *testing.T
	running context.Context
	stop    func()
	workers *sync.WaitGroup

	meteredLimiters []meteredLimiter
	locks           []string
}

// start returns once every family has been served.
func (p loadConfig) start(t *testing.T) *load {
	t.Helper()
	running, cancel := context.WithCancel(t.Context())
	workers := new(sync.WaitGroup)
	// The test keeps stop to its end. If that referred to the load, TestSoak would see the heap grow.
	stop := func() { cancel(); workers.Wait() }
	l := &load{loadConfig: p, history: newHistory(), t: t, running: running, stop: stop, workers: workers}
	t.Cleanup(stop)
	startedAt := time.Now()
	for _, client := range p.clients {
		l.meteredLimiters, l.locks = nil, nil // every client has the same
		if p.isBurst {
			l.startBurstWorker(client)
			continue
		}
		l.startLimiterWorkers(client)
		l.startLockWorkers(client)
		l.startDedupeWorkers(client)
		l.startRoomWorkers(client)
	}
	l.waitUntilServed(startedAt)
	return l
}

// startWorkers starts workers that call work in a loop.
func (l *load) startWorkers(workers int, work func()) {
	for range workers {
		l.workers.Go(func() {
			for l.running.Err() == nil {
				work()
				sleepRandomDuration()
			}
		})
	}
}

func sleepRandomDuration() { time.Sleep(rand.N(20 * time.Millisecond)) }

// runCall makes and records one call.
func (l *load) runCall(family string, do func(context.Context) error) call {
	return l.recordCall(call{family: family}, do)
}

// cleanUp is runCall for a call that ends admitted work.
func (l *load) cleanUp(family string, do func(context.Context) error) call {
	return l.recordCall(call{family: family, isCleanup: true}, do)
}

func (l *load) recordCall(c call, do func(context.Context) error) call {
	ctx := context.Background()
	if l.deadline > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, l.deadline)
		defer cancel()
	}
	c.from = time.Now()
	c.err = do(ctx)
	l.record(func() {
		c.to = time.Now()
		l.calls = append(l.calls, c)
	})
	return c
}

// recordHold holds for about 12 ms, and records the interval in which isHeld returned true.
func (l *load) recordHold(name string, requestedAt time.Time, weight, capacity int, isHeld func() bool) {
	h := hold{requestedAt: requestedAt, weight: weight, capacity: capacity}
	h.from = time.Now()
	for range 3 {
		now := time.Now()
		if !isHeld() {
			break
		}
		h.to = now
		time.Sleep(4 * time.Millisecond)
	}
	if !h.to.IsZero() {
		l.record(func() { l.holds[name] = append(l.holds[name], h) })
	}
}

// findName returns a name whose key is on the configured master.
func (p loadConfig) findName(baseName string, key func(name string) string) string {
	for i := 0; ; i++ {
		if name := fmt.Sprint(p.name, baseName, "-", i); getMasterIndex(key(name)) == p.master {
			return name
		}
	}
}

// getMasterIndex says which master of a new testredis.Cluster has the key.
func getMasterIndex(key string) int { return (3*keyname.GetSlot(key) + 2) / 16384 }

func buildLockKey(name string) string { return lock.Key(loader.DefaultPrefix, name) }

// waitUntilServed waits until every family has had a success after since, and returns how long each took.
func (l *load) waitUntilServed(since time.Time) (elapsed map[string]time.Duration) {
	l.t.Helper()
	testredis.WaitUntil(l.t, "every family is served", func() bool {
		time.Sleep(20 * time.Millisecond)
		elapsed = l.getFirstSuccessDelays(since)
		return len(elapsed) == len(families) || l.isBurst && len(elapsed) > 0
	})
	return elapsed
}

// finish lets the load run on a server that has recovered, stops it, and checks its history and what it left.
func (l *load) finish() {
	l.t.Helper()
	l.waitUntilServed(time.Now())
	l.stop()
	l.checkCalls(l.t, l.deadline)
	for _, violation := range l.findViolations() {
		l.t.Error(violation)
	}
	l.checkCharges()
	l.checkLocksAreFreed()
}

// finishWithoutFailures is finish for a load that must not have noticed the fault.
func (l *load) finishWithoutFailures() {
	l.t.Helper()
	l.finish()
	if failed := l.listFailures(); len(failed) > 0 {
		l.t.Errorf("%d of %d calls failed, first in %s: %v", len(failed), len(l.calls), failed[0].family, failed[0].err)
	}
}

// checkCharges compares each limiter's count with the takes that it allowed, and resets it.
func (l *load) checkCharges() {
	l.t.Helper()
	for _, m := range l.meteredLimiters {
		var used int64
		testredis.WaitUntil(l.t, "a limiter can be read", func() bool {
			state, err := m.Peek(l.t.Context(), m.subject)
			used = m.Rule().Capacity() - state.Remaining
			return err == nil && m.Reset(l.t.Context(), m.subject) == nil
		})
		allowed := int64(len(l.counts[m.Name()]))
		if used > allowed+l.unknown[m.Name()] || used < allowed && l.dataLoss == nil {
			l.t.Errorf("%s charged %d, for %d allowed and %d unknown", m.Name(), used, allowed, l.unknown[m.Name()])
		}
	}
}

// checkLocksAreFreed expects that each remaining holder expires within one lease, and that nothing renews it.
func (l *load) checkLocksAreFreed() {
	l.t.Helper()
	for _, name := range l.locks {
		testredis.WaitUntil(l.t, name+" is free", func() bool {
			status, err := lock.Inspect(l.t.Context(), l.clients[0], name)
			for _, holder := range status.Holders {
				if left := holder.Until.Sub(status.Now); left > lease {
					l.t.Fatalf("%s stays held for %v", name, left)
				}
			}
			return err == nil && status.HolderCount == 0
		})
	}
}
