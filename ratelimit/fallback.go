package ratelimit

import (
	"hash/maphash"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/core"
)

const (
	fallbackRowCount = 8192
	bucketsPerRow    = 8
)

// A fallbackLimiter holds the last known state of the subjects of one client's enforcers, and decides from it
// while Redis fails. Every request updates it, so it is a set-associative table without pointers: it has a
// fixed size, allocates nothing, and the garbage collector does not scan it.
type fallbackLimiter struct {
	client *core.Client
	epoch  time.Time
	// version orders the table's changes against the starts of calls, whose replies arrive in any order.
	version atomic.Uint64

	mutex sync.Mutex
	rows  []bucketRow
}

type bucketRow struct {
	ids     [bucketsPerRow]uint64
	buckets [bucketsPerRow]localBucket
}

func newFallbackLimiter(client *core.Client) *fallbackLimiter {
	return &fallbackLimiter{client: client, epoch: client.GetClock().Now(), rows: make([]bucketRow, fallbackRowCount)}
}

var bucketSeed = maphash.MakeSeed()

// getBucketID returns a hash, so that a long subject takes no more memory than a short one.
func (c *layerCheck) getBucketID() uint64 {
	type identity struct {
		keyPrefix, tag, subject string
		limit, capacity         int64
	}
	rule := &c.Limiter.rule
	return maphash.Comparable(bucketSeed, identity{c.Limiter.keyPrefix, rule.tag, c.Subject, rule.limit, rule.capacity})
}

func (f *fallbackLimiter) getVersion() uint64 { return f.version.Load() }

// lockTable locks the mutex and returns the time, which is read under it so that it never decreases.
func (f *fallbackLimiter) lockTable() (now time.Duration) {
	f.mutex.Lock()
	return f.client.GetClock().Now().Sub(f.epoch)
}

// loadBucket returns the check's bucket as of now. An unknown subject starts full. The mutex is held.
func (f *fallbackLimiter) loadBucket(check *layerCheck, now time.Duration) *localBucket {
	id, rule := check.getBucketID(), &check.Limiter.rule
	row := &f.rows[id%fallbackRowCount]
	if index := slices.Index(row.ids[:], id); index >= 0 {
		row.buckets[index].refillTokens(rule, now)
		return &row.buckets[index]
	}
	victim, lowestPriority := 0, float32(math.MaxFloat32)
	for i := 0; i < bucketsPerRow && lowestPriority > 0; i++ {
		if priority := row.buckets[i].getEvictionPriority(now); priority < lowestPriority {
			victim, lowestPriority = i, priority
		}
	}
	row.ids[victim], row.buckets[victim] = id, localBucket{tokens: float64(rule.capacity), refillAt: now}
	return &row.buckets[victim]
}

// addUnits adds units of one instance to the check's bucket, or takes them if negative. The mutex is held.
func (f *fallbackLimiter) addUnits(check *layerCheck, now time.Duration, units, instanceCount int64) *localBucket {
	rule := &check.Limiter.rule
	windowLength := rule.period
	if rule.calendar != nil {
		_, until := rule.calendar.window(f.epoch.Add(now))
		windowLength = until.Sub(f.epoch.Add(now))
	}
	bucket := f.loadBucket(check, now)
	bucket.addTokens(rule, now, float64(units)*float64(instanceCount), windowLength)
	return bucket
}

// recordResults stores Redis's results for a call that started at startVersion.
//
// Where Redis may not have counted earlier local admissions, its grant stands only if the local bucket agrees.
// Otherwise the subject could spend the same units once in each place.
func (f *fallbackLimiter) recordResults(set *chargeSet, mode failureMode, startVersion uint64) {
	now := f.lockTable()
	defer f.mutex.Unlock()
	var localChecks []*layerCheck
	for _, check := range set.checks {
		rule := &check.Limiter.rule
		if !rule.isStored() || rule.holdsSlots() || check.source == sourceNone {
			continue
		}
		bucket := f.loadBucket(check, now)
		cost, wait := getShortage(rule, check.Cost, check.result)
		switch {
		case mode.isLocal() && (bucket.pendingCount > 0 || bucket.reconciledVersion > startVersion):
			if set.isGranted {
				bucket.refusedUntil = 0 // a refusal that Redis decided after this grant may have been recorded before it
			}
			if localChecks = append(localChecks, check); cost == 0 || check.result.Allowed {
				continue
			}
		case bucket.resultVersion > startVersion && float64(check.result.Remaining) > bucket.tokens:
			continue // possibly older than the stored result
		default:
			bucket.storeResult(rule, now, check.result)
			bucket.resultVersion = f.version.Add(1)
		}
		bucket.refusedCost, bucket.refusedUntil = cost, now+min(wait, maxRefillTime)
	}
	if !set.isGranted || len(localChecks) > 0 && !f.admitChecks(localChecks, mode, now) {
		return
	}
	// The slots of other processes cannot be followed during an outage, so the bucket counts only this one's.
	for _, check := range set.checks {
		if check.Limiter.rule.holdsSlots() {
			f.addUnits(check, now, -check.Cost, mode.instanceCount)
		}
	}
}

// decideChecks decides without Redis. Unless mode is local, it refuses only what is known not to fit.
func (f *fallbackLimiter) decideChecks(checks []*layerCheck, mode failureMode) {
	now := f.lockTable()
	defer f.mutex.Unlock()
	if !f.admitChecks(checks, mode, now) {
		return
	}
	for _, check := range checks {
		if check.result.Allowed = true; !check.Limiter.rule.isStored() {
			continue
		}
		bucket := f.loadBucket(check, now)
		if bucket.pendingCount++; !check.Limiter.rule.refillsContinuously() {
			check.windowEnd = bucket.refillAt
		}
	}
}

// admitChecks takes the costs of all checks from their buckets, or none. The mutex is held.
func (f *fallbackLimiter) admitChecks(checks []*layerCheck, mode failureMode, now time.Duration) bool {
	isAdmitted := mode.name != failClosed
	for _, check := range checks {
		wait := f.getWait(check, mode, now)
		if wait > 0 || mode.isLocal() && check.Limiter.rule.isStored() {
			check.source = sourceFallback
			*check.result = Result{Allowed: wait == 0, RetryAfter: wait, ResetAfter: wait, Limit: check.Limiter.rule.limit}
		}
		isAdmitted = isAdmitted && wait == 0
	}
	for _, check := range checks {
		rule := &check.Limiter.rule
		if !rule.isStored() {
			continue
		}
		bucket := f.loadBucket(check, now)
		if isAdmitted {
			f.addUnits(check, now, -check.Cost, mode.instanceCount)
		}
		if check.source != sourceFallback {
			continue
		}
		check.result.ResetAfter = max(check.result.RetryAfter, bucket.getWait(rule, now, math.Inf(1)))
		check.result.Used = rule.capacity - int64(math.Floor(bucket.tokens))
		if check.result.Allowed {
			check.result.Remaining = max(0, int64(bucket.tokens)/mode.instanceCount)
		}
	}
	return isAdmitted
}

func (f *fallbackLimiter) getWait(check *layerCheck, mode failureMode, now time.Duration) (wait time.Duration) {
	rule := &check.Limiter.rule
	if rule.algorithm == blocked {
		return Forever
	}
	if !rule.isStored() || check.Cost == 0 {
		return 0
	}
	bucket := f.loadBucket(check, now)
	if check.Cost >= bucket.refusedCost {
		wait = max(0, bucket.refusedUntil-now)
	}
	if mode.isLocal() {
		wait = max(wait, bucket.getWait(rule, now, float64(check.Cost)*float64(mode.instanceCount)))
	}
	return wait
}

// applyFinalCosts corrects the buckets of an admitted set when its request has ended.
func (f *fallbackLimiter) applyFinalCosts(set *chargeSet, mode failureMode) {
	for _, check := range set.checks {
		rule, units, instanceCount := &check.Limiter.rule, check.Cost-check.finalCost, mode.instanceCount
		if rule.holdsSlots() {
			units = check.Cost
		} else if check.source == sourceRule {
			instanceCount = 1
		}
		if units == 0 || !rule.isStored() || !check.result.Allowed {
			continue
		}
		bucket := f.addUnits(check, f.lockTable(), units, instanceCount)
		if units > 0 {
			bucket.refusedUntil = 0
		}
		f.mutex.Unlock()
	}
}

// addPendingCount changes the pendingCount of a bucket, unless that has been evicted.
func (f *fallbackLimiter) addPendingCount(id uint64, delta int32) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	row := &f.rows[id%fallbackRowCount]
	if index := slices.Index(row.ids[:], id); index >= 0 {
		bucket := &row.buckets[index]
		bucket.pendingCount, bucket.reconciledVersion = max(0, bucket.pendingCount+delta), f.version.Add(1)
	}
}
