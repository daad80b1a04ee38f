package ratelimit

import (
	"context"
	"time"

	"github.com/sluice/sluice/internal/clock"
)

const (
	// minHotRequestCount is how many recent allowed requests make a subject hot.
	minHotRequestCount = 8
	// minRequestsPerBlock is the smallest block that saves calls: a lease costs one call, and its refund another.
	minRequestsPerBlock = 4
	// A block is at most this fraction of the remaining units. Blocks therefore shrink as the limit nears, and the last
	// units are decided by Redis, for whichever process asks first.
	remainingUnitsDivisor = 16
	// A lease of a rule other than a fixed window lasts at most this fraction of the period.
	leasePeriodDivisor = 10
	receiptBatchSize   = 128
)

// A unitLease is a block of units that Redis has charged, and that one process admits without a call.
type unitLease struct {
	// block is the result of the take.
	block                 Result
	unusedUnits           int64
	receivedAt, expiresAt time.Duration
	timer                 clock.Timer
	// receipts are allocated in batches, because each allowed Result needs its own.
	receipts []receipt
}

// A leaseFetch is the call that takes a block.
type leaseFetch struct {
	size        int64
	isCancelled bool
	// done is closed once the block is installed or, after a cancellation, refunded.
	done chan struct{}
}

// A demandMeter counts the allowed requests since startedAt, which is one to two lease lifetimes ago under steady demand.
type demandMeter struct {
	startedAt           time.Duration
	requestCount, units int64
}

func (m *demandMeter) addRequest(units int64) {
	m.requestCount++
	m.units += units
}

func (m *demandMeter) getAverageCost() int64 { return max(1, m.units/max(1, m.requestCount)) }

func (m *demandMeter) decayCounts(now, lifetime time.Duration) {
	switch elapsed := now - m.startedAt; {
	case elapsed >= 3*lifetime:
		*m = demandMeter{startedAt: now}
	case elapsed >= lifetime:
		*m = demandMeter{now - elapsed/2, m.requestCount / 2, m.units / 2}
	}
}

// computeBlockSize returns the demand that is expected in half of lifetime, or 0 if a lease would not save calls. The
// block is at most twice the measured units, so that a short burst is not extrapolated.
func (m *demandMeter) computeBlockSize(now, lifetime time.Duration, remaining int64) int64 {
	if m.requestCount < minHotRequestCount {
		return 0
	}
	factor := min(2, float64(lifetime)/2/float64(max(1, now-m.startedAt)))
	size := min(int64(factor*float64(m.units)), remaining/remainingUnitsDivisor)
	if size < minRequestsPerBlock*m.getAverageCost() {
		return 0
	}
	return size
}

// getLeaseLifetime returns the maximum lifetime of a lease, or 0 if rule has no leases. A sliding log promises an exact
// count in every interval, and a leaky bucket an exact spacing, so their units cannot be used later than they are charged.
func (c *localCache) getLeaseLifetime(rule *Rule) time.Duration {
	switch rule.algorithm {
	case fixedWindow:
		return min(c.maxStaleness, rule.period)
	case tokenBucket, slidingCounter:
		return min(c.maxStaleness, rule.period/leasePeriodDivisor)
	}
	return 0
}

// getWindowTimeLeft returns a lower bound of the time from the sending of an allowed take to the end of its window.
func getWindowTimeLeft(rule *Rule, taken *Result) time.Duration {
	switch rule.algorithm {
	case fixedWindow:
		return taken.ResetAfter - time.Millisecond
	case slidingCounter:
		return rule.period - convertMilliseconds(taken.receipt.takenAt%rule.period.Milliseconds()) - time.Millisecond
	}
	return Forever
}

// startLease leases a block in the background if the subject is hot. taken is the reply to an allowed take that was sent
// at sentAt. It proves that the subject had no ban then, so the lease's staleness counts from sentAt.
func (e *cacheEntry) startLease(l *Limiter, taken *Result, sentAt, now time.Duration) {
	lifetime := e.cache.getLeaseLifetime(&l.rule)
	if lifetime == 0 || e.lease != nil || e.fetch != nil {
		return
	}
	size := e.demand.computeBlockSize(now, min(lifetime, getWindowTimeLeft(&l.rule, taken)), taken.Remaining)
	if size == 0 {
		return
	}
	fetch := &leaseFetch{size: size, done: make(chan struct{})}
	e.fetch = fetch
	e.cache.startCall(func(ctx context.Context) {
		defer close(fetch.done)
		// A refusal or an error only means that there is no lease; requests get their own replies.
		block, _ := l.takeFromRule(ctx, e.subject, size, Forever)
		var refundDone <-chan struct{}
		e.shard.mutex.Lock()
		if e.fetch = nil; block.Allowed {
			e.installLease(block, size, sentAt+min(lifetime, getWindowTimeLeft(&l.rule, &block)))
			if fetch.isCancelled {
				refundDone = e.endLease()
			}
		}
		e.shard.mutex.Unlock()
		if refundDone != nil {
			<-refundDone
		}
	})
}

func (e *cacheEntry) installLease(block Result, size int64, expiresAt time.Duration) {
	now := e.cache.getTime()
	lease := &unitLease{block: block, unusedUnits: size, receivedAt: now, expiresAt: expiresAt}
	e.lease, e.lastRemaining = lease, block.Remaining
	lease.timer = e.cache.clock.AfterFunc(expiresAt-now, func() {
		e.shard.mutex.Lock()
		defer e.shard.mutex.Unlock()
		if e.lease == lease {
			e.endLease()
		}
	})
}

// takeLeasedUnits admits a request for n units if the lease covers it.
func (e *cacheEntry) takeLeasedUnits(n int64, now time.Duration) (result Result, isTaken bool) {
	lease := e.lease
	if lease == nil || n > lease.unusedUnits || now >= lease.expiresAt {
		return Result{}, false
	}
	if len(lease.receipts) == 0 {
		lease.receipts = make([]receipt, min(receiptBatchSize, lease.unusedUnits/n))
	}
	lease.unusedUnits -= n
	e.demand.addRequest(n)

	r, source := &lease.receipts[0], lease.block.receipt
	lease.receipts = lease.receipts[1:]
	r.limiter, r.key, r.takenAt, r.cacheEntry = source.limiter, source.key, source.takenAt, e
	r.refundable.Store(n)
	result = lease.getResult(now)
	result.receipt = r
	return result, true
}

// getResult returns the state at the time of the take, with the unused units counted as remaining.
func (u *unitLease) getResult(now time.Duration) Result {
	age := max(0, now-u.receivedAt).Truncate(time.Millisecond)
	return Result{
		Allowed: true, Limit: u.block.Limit, Used: u.block.Used - u.unusedUnits, Remaining: u.block.Remaining + u.unusedUnits,
		ResetAfter: max(0, u.block.ResetAfter-age),
	}
}

// refundIfNeeded refunds this process's block if a request for n units could be refused only because of it. The returned
// channel is closed after the refund, and is nil if there is none.
func (e *cacheEntry) refundIfNeeded(n int64) <-chan struct{} {
	switch {
	// lastRemaining may be from a reply that Redis sent before the block's, and that was read after it.
	case e.lease != nil && n > min(e.lastRemaining, e.lease.block.Remaining) && n <= e.lastRemaining+e.lease.unusedUnits:
		return e.endLease()
	// lastRemaining may be from before or after the fetch. A smaller request is left to use the block when it arrives.
	case e.fetch != nil && n > e.fetch.size && n > e.lastRemaining-e.fetch.size && n <= e.lastRemaining+e.fetch.size:
		e.fetch.isCancelled = true
		return e.fetch.done
	}
	return nil
}

// endLease removes the lease and refunds its unused units in the background. The returned channel is closed after the
// refund, and is nil if there is none.
func (e *cacheEntry) endLease() <-chan struct{} {
	lease := e.lease
	if lease == nil {
		return nil
	}
	if e.lease = nil; lease.timer != nil {
		lease.timer.Stop()
	}
	if lease.unusedUnits == 0 {
		return nil
	}
	done := make(chan struct{})
	e.cache.startCall(func(ctx context.Context) {
		defer close(done)
		// After an error the units stay charged, which cannot exceed the limit.
		r := lease.block.receipt
		_, _ = r.refundToRule(ctx, lease.unusedUnits, r.refundable.Load())
		e.lockAndDiscardRefusal()
	})
	return done
}

func (e *cacheEntry) lockAndDiscardRefusal() {
	e.shard.mutex.Lock()
	defer e.shard.mutex.Unlock()
	e.discardRefusal()
}

// refundToLease returns n units of r to the current lease, if they were charged at the same time as its block.
func (r *receipt) refundToLease(n int64) (result Result, isRefunded bool) {
	e := r.cacheEntry
	now := e.cache.getTime()
	e.shard.mutex.Lock()
	defer e.shard.mutex.Unlock()
	if e.lease == nil || e.lease.block.receipt.takenAt != r.takenAt || now >= e.lease.expiresAt {
		return Result{}, false
	}
	if e.lease.unusedUnits+n > e.lease.block.receipt.refundable.Load() {
		return Result{}, false // r is another take of the same millisecond
	}
	e.lease.unusedUnits += n
	return e.lease.getResult(now), true
}
