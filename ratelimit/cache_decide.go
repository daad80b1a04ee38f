package ratelimit

import (
	"context"
	"time"
)

// A cacheLookup is what the cache knows about one charge. The zero value is that of a charge that bypasses the cache.
type cacheLookup struct {
	entry   *cacheEntry
	version uint64
	// startedAt is not later than the sending of the charge's call.
	startedAt time.Duration
	isHit     bool
	result    Result
	// refundDone, if not nil, is closed once Redis has the unused units that the charge needs.
	refundDone <-chan struct{}
}

func (c Charge) hasCache() bool { return c.limiter.cache != nil }

// isCacheable is false for an invalid cost or rule too, so that the ordinary path reports the error.
func (c Charge) isCacheable() bool {
	l := c.limiter
	return l.cache != nil && l.getConfigError() == nil && l.rule.isStored() && !l.rule.holdsSlots() &&
		c.units > 0 && c.units <= l.rule.getMaxCost() && !l.hasGrant(c.subject)
}

// findCharge takes the charge from its lease if canUseLease is set, or else looks for a cached refusal.
func (k *cacheLookup) findCharge(charge Charge, canUseLease bool) {
	if !charge.isCacheable() {
		return
	}
	l := charge.limiter
	now := l.cache.getTime()
	entry := l.cache.lockEntry(l, charge.subject, now)
	if entry == nil {
		return
	}
	defer entry.shard.mutex.Unlock()
	k.entry, k.version, k.startedAt = entry, entry.version, now
	if canUseLease {
		if k.result, k.isHit = entry.takeLeasedUnits(charge.units, now); k.isHit {
			return
		}
	}
	if k.refundDone = entry.refundIfNeeded(charge.units); k.refundDone != nil {
		return
	}
	if entry.lease != nil && entry.lease.unusedUnits < entry.demand.getAverageCost() {
		entry.endLease()
	}
	if k.result, k.isHit = entry.findRefusal(&l.rule, charge.units, now); k.isHit {
		entry.countRefusal(l, k.result.Banned)
	}
}

func (k *cacheLookup) waitForRefund(ctx context.Context) {
	if k.refundDone != nil {
		waitUntilDone(ctx, k.refundDone)
	}
}

// recordResult stores Redis's reply for a charge that missed. A result without a receipt has taken nothing from a TAKE.
func (k *cacheLookup) recordResult(charge Charge, result *Result) {
	entry := k.entry
	if entry == nil {
		return
	}
	now := entry.cache.getTime()
	entry.shard.mutex.Lock()
	defer entry.shard.mutex.Unlock()
	if !entry.canStore() {
		return
	}
	entry.lastRemaining = result.Remaining
	switch {
	case result.receipt != nil:
		result.receipt.cacheEntry = entry
		entry.demand.decayCounts(now, entry.cache.getLeaseLifetime(&charge.limiter.rule))
		entry.demand.addRequest(charge.units)
		if entry.version == k.version {
			entry.startLease(charge.limiter, result, k.startedAt, now)
		}
	case !result.Allowed && entry.version == k.version:
		entry.storeRefusal(*result, charge.units, k.startedAt, now)
	}
}

// returnUnits undoes a hit on a lease, after another charge of the set has failed.
func (k *cacheLookup) returnUnits(charge Charge) {
	r := k.result.receipt
	if r == nil {
		return
	}
	k.result.receipt, k.result.Used, k.result.Remaining = nil, k.result.Used-charge.units, k.result.Remaining+charge.units
	if _, isRefunded := r.refundToLease(charge.units); !isRefunded {
		k.entry.shard.mutex.Lock()
		defer k.entry.shard.mutex.Unlock()
		if !k.entry.cache.isClosed.Load() {
			// After an error the units stay charged, which cannot exceed the limit.
			k.entry.cache.startCall(func(ctx context.Context) { _, _ = r.refundToRule(ctx, charge.units, charge.units) })
		}
	}
}

// takeWithCache is takeUnits for a limiter that has a cache, and whose rule is resolved.
func (l *Limiter) takeWithCache(ctx context.Context, subject string, n int64, maxDelay time.Duration) (Result, error) {
	var lookup cacheLookup
	charge := Charge{l, subject, n}
	// A leaky bucket's refusal depends on maxDelay.
	if l.rule.algorithm != leakyBucket || maxDelay == Forever {
		lookup.findCharge(charge, true)
	}
	if lookup.isHit {
		if l.getCore().HasObserver() {
			l.emitDecision(ctx, time.Now(), &lookup.result, new(error))
		}
		lookup.result.isCached = true
		return lookup.result, nil
	}
	lookup.waitForRefund(ctx)
	uncached := *l
	uncached.cache, uncached.isResolved = nil, true
	result, err := uncached.takeUnits(ctx, subject, n, maxDelay)
	if err == nil {
		lookup.recordResult(charge, &result)
	}
	return result, err
}

// runSetWithCache is runSet for a set in which some limiter has a cache. Only the charges that miss go to Redis.
func runSetWithCache(ctx context.Context, charges []Charge, keys []string, call setCall) (Verdict, error) {
	switch {
	case !call.mayRefuse():
		if call.operation == "SETTLE" {
			defer discardRefusals(charges)
		}
		return runSet(ctx, charges, keys, call)
	case !call.isTake() || call.mayExceedCapacity:
		return runSetWithPolicy(ctx, charges, keys, call)
	}

	var buffer [MaxCharges]cacheLookup
	lookups, isRefused := buffer[:len(charges)], false
	for i, charge := range charges {
		// A reservation is settled in Redis, so Redis must have taken its units itself.
		lookups[i].findCharge(charge, call.operation == "TAKE")
		isRefused = isRefused || lookups[i].isHit && !lookups[i].result.Allowed
	}
	var verdict Verdict
	var err error
	if !isRefused {
		verdict, err = runMissedCharges(ctx, charges, keys, call, lookups)
	}
	for i := range lookups {
		if !verdict.Allowed {
			lookups[i].returnUnits(charges[i])
		}
	}
	if err != nil {
		return Verdict{}, err
	}
	if len(verdict.Each) < len(charges) {
		verdict.mergeHits(charges, lookups)
	}
	return verdict, nil
}

// runMissedCharges returns the verdict on the charges that missed. keys has one key for each stored rule of charges.
func runMissedCharges(ctx context.Context, charges []Charge, keys []string, call setCall, lookups []cacheLookup) (Verdict, error) {
	var missedCharges []Charge
	var missedKeys []string
	for i, charge := range charges {
		if !lookups[i].isHit {
			lookups[i].waitForRefund(ctx)
			missedCharges = append(missedCharges, charge)
		}
		if charge.limiter.rule.isStored() {
			if !lookups[i].isHit {
				missedKeys = append(missedKeys, keys[0])
			}
			keys = keys[1:]
		}
	}
	if len(missedCharges) == 0 {
		return Verdict{Result: Result{Allowed: true}}, nil
	}
	verdict, err := runSetWithPolicy(ctx, missedCharges, missedKeys, call)
	if err != nil {
		return Verdict{}, err
	}
	results := verdict.Each
	for i, charge := range charges {
		if !lookups[i].isHit {
			lookups[i].result, results = results[0], results[1:]
			lookups[i].recordResult(charge, &lookups[i].result)
		}
	}
	return verdict, nil
}

// mergeHits extends a verdict on the charges that missed to all charges. After a cached refusal Redis was not called, so
// a charge that missed has the zero Result.
func (v *Verdict) mergeHits(charges []Charge, lookups []cacheLookup) {
	v.isCached, v.Each = len(v.Each) == 0, make([]Result, len(charges))
	for i := range lookups {
		if v.Each[i] = lookups[i].result; !charges[i].limiter.rule.isStored() {
			v.Each[i] = charges[i].limiter.rule.getStaticResult()
		}
		v.ResetAfter = max(v.ResetAfter, v.Each[i].ResetAfter)
	}
	v.summarizeResults(charges, true)
}

// isEvaluated is false for the zero Result, which no rule returns.
func (r *Result) isEvaluated() bool { return r.Allowed || r.RetryAfter != 0 || r.Limit != 0 }

// discardRefusals makes the next request for each charge's subject go to Redis, unless it has a lease.
func discardRefusals(charges []Charge) {
	for _, charge := range charges {
		if l := charge.limiter; l.cache != nil {
			if entry := l.cache.lockEntry(l, charge.subject, l.cache.getTime()); entry != nil {
				entry.discardRefusal()
				entry.shard.mutex.Unlock()
			}
		}
	}
}
