package faults

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/waitroom"
)

var algorithms = []func(int64, time.Duration, ...ratelimit.RuleOption) ratelimit.Rule{
	ratelimit.TokenBucket, ratelimit.LeakyBucket, ratelimit.FixedWindow, ratelimit.SlidingLog, ratelimit.SlidingCounter,
}

// A meteredLimiter refills nothing during a test, so that it counts the charges to one subject.
type meteredLimiter struct {
	*ratelimit.Limiter
	subject string
}

func (l *load) findSubject(limiter *ratelimit.Limiter, baseName string) string {
	return l.findName(baseName, func(subject string) string { return mustGet(limiter.Key(subject)) })
}

func (l *load) startLimiterWorkers(client *loader.Client) {
	for i, algorithm := range algorithms {
		limiter := mustGet(ratelimit.New(client, fmt.Sprint("meter", i), algorithm(50_000, 366*24*time.Hour)))
		m := meteredLimiter{limiter, l.findSubject(limiter, "subject")}
		l.meteredLimiters = append(l.meteredLimiters, m)
		l.startWorkers(1, func() {
			l.recordTake(m, func(ctx context.Context) (ratelimit.Result, error) { return m.Allow(ctx, m.subject) })
			l.recordTake(m, func(ctx context.Context) (ratelimit.Result, error) {
				verdict, err := ratelimit.AllowAll(ctx, m.Charge(m.subject, 1))
				return verdict.Result, err
			})
			// These keys expire during the test.
			shortLived := limiter.WithRule(algorithm(5, 100*time.Millisecond))
			l.runCall("ratelimit", func(ctx context.Context) error {
				_, err := shortLived.Allow(ctx, l.findSubject(shortLived, time.Now().Format("04:05")))
				return err
			})
			sleepRandomDuration()
		})
	}
}

func (l *load) recordTake(m meteredLimiter, allow func(context.Context) (ratelimit.Result, error)) {
	var result ratelimit.Result
	c := l.runCall("ratelimit", func(ctx context.Context) (err error) {
		result, err = allow(ctx)
		return err
	})
	l.record(func() {
		if result.Allowed {
			l.counts[m.Name()] = append(l.counts[m.Name()], sequenceSample{c.interval, m.Rule().Capacity() - result.Remaining})
		} else if errors.Is(c.err, loader.ErrUnknownOutcome) {
			l.unknown[m.Name()]++
		}
	})
}

func (l *load) startLockWorkers(client *loader.Client) {
	const size = 3
	mutex := lock.NewMutex(client, l.findName("mutex", buildLockKey), lock.Lease(lease))
	shared := lock.NewRWMutex(client, l.findName("rwlock", buildLockKey), lock.Lease(lease))
	semaphore := lock.NewSemaphore(client, l.findName("semaphore", buildLockKey), size, lock.Lease(lease))
	l.locks = append(l.locks, mutex.Name(), shared.Name(), semaphore.Name())

	l.startWorkers(1, func() { l.holdLock(mutex.Name(), 1, 1, mutex.Lock) })
	l.startWorkers(1, func() {
		l.holdLock(shared.Name(), 1, 100, shared.RLock)
		l.holdLock(shared.Name(), 100, 100, shared.Lock)
	})
	for permits := 1; permits < size; permits++ {
		l.startWorkers(1, func() {
			l.holdLock(semaphore.Name(), permits, size, func(ctx context.Context) (*lock.Held, error) { return semaphore.Acquire(ctx, permits) })
		})
	}
}

func (l *load) holdLock(name string, weight, capacity int, acquire func(context.Context) (*lock.Held, error)) {
	var held *lock.Held
	c := l.runCall("lock", func(ctx context.Context) (err error) {
		held, err = acquire(ctx)
		return err
	})
	if c.err != nil {
		return
	}
	l.record(func() { l.fences[name] = append(l.fences[name], sequenceSample{c.interval, held.Fence()}) })
	l.recordHold(name, c.from, weight, capacity, func() bool { return held.Err() == nil })
	l.cleanUp("lock", held.Unlock)
}

// startDedupeWorkers has all workers race for the same piece of work, which is a new one every 50 ms.
func (l *load) startDedupeWorkers(client *loader.Client) {
	const remember = 3 * lease
	options := []dedupe.Option{dedupe.Lease(lease), dedupe.Remember(remember)}
	if l.deadline > 0 {
		options = append(options, dedupe.Timeout(l.deadline)) // which bounds Complete
	}
	guard := mustGet(dedupe.New(client, "jobs", options...))
	l.startWorkers(2, func() {
		id := l.findName(fmt.Sprint("job", time.Now().UnixMilli()/50), func(id string) string { return dedupe.Key(loader.DefaultPrefix, "jobs", id) })
		var claim *dedupe.Claim
		c := l.runCall("dedupe", func(ctx context.Context) (err error) {
			claim, err = guard.Claim(ctx, id, nil)
			if done, ok := errors.AsType[*dedupe.DoneError](err); ok && string(done.Result) != id {
				l.t.Errorf("the result of %s is %q", id, done.Result)
			}
			if errors.Is(err, dedupe.ErrDone) || errors.Is(err, dedupe.ErrInProgress) {
				return nil
			}
			return err
		})
		if claim == nil {
			return
		}
		l.recordHold(id, c.from, 1, 1, func() bool { return claim.Context().Err() == nil })
		if c = l.cleanUp("dedupe", func(ctx context.Context) error { return claim.Complete(ctx, []byte(id)) }); c.err == nil {
			l.record(func() { l.finished[id] = c.to })
		}
	})
}

func (l *load) startRoomWorkers(client *loader.Client) {
	const capacity = 2
	name := l.findName("room", func(name string) string { return mustGet(waitroom.Keys(loader.DefaultPrefix, name))[0] })
	room := mustGet(waitroom.New(client, name, waitroom.Config{Capacity: capacity, Session: lease, ClaimWindow: lease / 4, MaxAway: lease}))
	l.startWorkers(2, func() {
		visitor := rand.Text()
		for l.running.Err() == nil {
			var ticket waitroom.Ticket
			c := l.runCall("waitroom", func(ctx context.Context) (err error) {
				ticket, err = room.Join(ctx, visitor)
				return err
			})
			if ticket.State == waitroom.Admitted {
				l.recordHold(name, c.from, 1, capacity, func() bool { return time.Since(c.from) < ticket.SessionLeft-time.Millisecond })
				break
			}
			sleepRandomDuration()
		}
		l.cleanUp("waitroom", func(ctx context.Context) error { return room.Leave(ctx, visitor) })
	})
}
