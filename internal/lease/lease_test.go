package lease_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice/internal/clock"
	"github.com/sluice/sluice/internal/lease"
)

var errLost, errStopped = errors.New("lost"), errors.New("stopped")

const duration = 9 * time.Second

func TestWhenALeaseEnds(t *testing.T) {
	const s, forever = time.Second, time.Minute
	blockUntilCancelled := func(ctx context.Context) (bool, error) {
		<-ctx.Done()
		return false, ctx.Err()
	}
	for name, c := range map[string]struct {
		initialDuration, sentAgo time.Duration
		// renew gets the number of the renewal, from 1.
		renew func(ctx context.Context, number int64) (bool, error)
		// The lease must end within 200 ms before this, unless it is forever.
		endsBy time.Duration
		reason string
	}{
		"fixed":            {endsBy: 9 * s, reason: "lease expired"},
		"slow grant":       {sentAgo: 4 * s, endsBy: 5 * s, reason: "lease expired"},
		"overdue grant":    {sentAgo: 9 * s, endsBy: 0, reason: "before the grant"},
		"renewed":          {renew: func(context.Context, int64) (bool, error) { return true, nil }, endsBy: forever},
		"short at first":   {initialDuration: s, renew: func(context.Context, int64) (bool, error) { return true, nil }, endsBy: forever},
		"short, unrenewed": {initialDuration: s, renew: func(ctx context.Context, _ int64) (bool, error) { return blockUntilCancelled(ctx) }, endsBy: s},
		"not found":        {renew: func(context.Context, int64) (bool, error) { return false, nil }, endsBy: 3 * s, reason: "no longer"},
		"failing": {
			renew:  func(context.Context, int64) (bool, error) { return false, errors.New("refused") },
			endsBy: 9 * s, reason: "refused",
		},
		"silent": {renew: func(ctx context.Context, _ int64) (bool, error) { return blockUntilCancelled(ctx) }, endsBy: 9 * s, reason: "no reply"},
		"one renewal hangs": {endsBy: forever, renew: func(ctx context.Context, number int64) (bool, error) {
			if number == 1 {
				return blockUntilCancelled(ctx)
			}
			return true, nil
		}},
		"a slow renewal counts from its call": {endsBy: 11900 * time.Millisecond, renew: func(ctx context.Context, number int64) (bool, error) {
			if number > 1 {
				return blockUntilCancelled(ctx)
			}
			time.Sleep(5 * s)
			return true, nil
		}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var renewals, lostCount atomic.Int64
				config := lease.Config{Clock: clock.Real{}, Duration: duration, InitialDuration: c.initialDuration, ErrLost: errLost, OnLost: func(error) { lostCount.Add(1) }}
				if c.renew != nil {
					config.Renew = func(ctx context.Context) (bool, error) { return c.renew(ctx, renewals.Add(1)) }
				}
				startedAt := time.Now()
				l := lease.Start(t.Context(), startedAt.Add(-c.sentAgo), config)
				select {
				case <-l.Context().Done():
				case <-time.After(forever):
				}
				elapsed, err := time.Since(startedAt), l.Stop(errStopped)
				synctest.Wait()
				if c.endsBy == forever {
					if err != nil || lostCount.Load() != 0 || !errors.Is(l.Err(), errStopped) {
						t.Fatalf("ended after %v: %v", elapsed, err)
					}
				} else if elapsed > c.endsBy || elapsed < c.endsBy-200*time.Millisecond ||
					!errors.Is(err, errLost) || !strings.Contains(err.Error(), c.reason) || lostCount.Load() != 1 {
					t.Fatalf("ended after %v, and OnLost was called %d times: %v", elapsed, lostCount.Load(), err)
				}
			})
		})
	}
}

// pausedClock is that of a process that has just woken: the time has moved, and no timer has fired.
type pausedClock struct {
	clock.Real
	skipped *atomic.Int64
}

func (c pausedClock) Now() time.Time { return time.Now().Add(time.Duration(c.skipped.Load())) }

func TestErrNoticesAPauseAndNothingRevivesALease(t *testing.T) {
	paused := pausedClock{skipped: new(atomic.Int64)}
	l := lease.Start(t.Context(), paused.Now(), lease.Config{Clock: paused, Duration: time.Hour, ErrLost: errLost})
	paused.skipped.Store(int64(time.Hour))
	if !errors.Is(l.Err(), errLost) {
		t.Fatalf("after the pause: %v", l.Err())
	}
	l.RecordRenewal(paused.Now())
	if !errors.Is(l.Err(), errLost) || l.Context().Err() == nil {
		t.Fatalf("after a late renewal: %v", l.Err())
	}
}
