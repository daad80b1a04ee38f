package ratelimit

import (
	"context"
	"time"

	"github.com/sluice/sluice/internal/clock"
)

// maxRefusalReportDelay bounds how late a cached refusal counts toward a ban.
const maxRefusalReportDelay = 100 * time.Millisecond

// A cacheEntry is the state of one subject under one rule. Its methods require the shard's mutex, unless they take it.
type cacheEntry struct {
	cache   *localCache
	shard   *cacheShard
	subject string

	lastUsedAt time.Duration
	isEvicted  bool
	// version increases whenever units are freed or the policy changes. A reply to an older call is not cached.
	version uint64

	demand demandMeter
	lease  *unitLease
	fetch  *leaseFetch
	// lastRemaining is the Remaining of Redis's latest reply.
	lastRemaining int64

	refusal cachedRefusal
	// pendingRefusalCount is the cached refusals that have not been reported to reportLimiter.
	pendingRefusalCount int64
	reportLimiter       *Limiter
	reportTimer         clock.Timer
}

// A cachedRefusal is a refusal by Redis of a request for cost units.
type cachedRefusal struct {
	result                Result
	cost                  int64
	receivedAt, expiresAt time.Duration
}

func (e *cacheEntry) isIdle() bool { return e.lease == nil && e.fetch == nil && e.reportTimer == nil }

// canStore is false once the cache no longer reaches the entry, so that nothing would invalidate or refund its state.
func (e *cacheEntry) canStore() bool { return !e.isEvicted && !e.cache.isClosed.Load() }

func (e *cacheEntry) discardRefusal() {
	e.refusal = cachedRefusal{}
	e.version++
}

func (e *cacheEntry) invalidateState() {
	e.discardRefusal()
	if e.fetch != nil {
		e.fetch.isCancelled = true
	}
	e.endLease()
}

// findRefusal returns the cached refusal if it implies that a request for n units is refused with the same wait.
func (e *cacheEntry) findRefusal(rule *Rule, n int64, now time.Duration) (result Result, isFound bool) {
	refusal := &e.refusal
	isSameWait := n == refusal.cost || refusal.result.Banned || rule.algorithm == fixedWindow && n > refusal.result.Remaining
	if now >= refusal.expiresAt || refusal.cost == 0 || !isSameWait {
		return Result{}, false
	}
	result = refusal.result
	age := max(0, now-refusal.receivedAt).Truncate(time.Millisecond)
	result.RetryAfter, result.ResetAfter = result.RetryAfter-age, max(0, result.ResetAfter-age)
	return result, true
}

// storeRefusal caches the reply to a call that was sent at sentAt. The expiry counts from then, and allows for Redis's
// truncated millisecond, so that the cache never refuses after the wait has ended.
func (e *cacheEntry) storeRefusal(result Result, cost int64, sentAt, now time.Duration) {
	lifetime := min(e.cache.maxStaleness, result.RetryAfter-time.Millisecond)
	if result.Banned {
		e.invalidateState()
	}
	e.refusal = cachedRefusal{result: result, cost: cost, receivedAt: now, expiresAt: sentAt + lifetime}
}

// countRefusal counts a cached refusal toward the ban and the statistics of l. Refusals are reported in batches.
func (e *cacheEntry) countRefusal(l *Limiter, isBanned bool) {
	switch {
	case l.ignoresRefusals:
		return
	case l.ban == nil || isBanned:
		l.countRefusals(e.subject, 1)
		return
	}
	e.reportLimiter = l
	e.pendingRefusalCount++
	if e.reportTimer == nil {
		e.reportTimer = e.cache.clock.AfterFunc(min(e.cache.maxStaleness, maxRefusalReportDelay), func() {
			e.shard.mutex.Lock()
			defer e.shard.mutex.Unlock()
			e.reportTimer = nil
			e.flushRefusals()
		})
	}
}

// flushRefusals reports the pending refusals in the background. If a ban is then in force, the next request goes to Redis.
func (e *cacheEntry) flushRefusals() {
	l, count := e.reportLimiter, e.pendingRefusalCount
	if e.reportLimiter, e.pendingRefusalCount = nil, 0; count == 0 {
		return
	}
	e.cache.startCall(func(ctx context.Context) {
		// After an error the violations are lost, as are those of any request that cannot reach Redis.
		if result, _ := l.recordRefusals(ctx, e.subject, count); result.Banned {
			e.shard.mutex.Lock()
			defer e.shard.mutex.Unlock()
			e.invalidateState()
		}
	})
}
