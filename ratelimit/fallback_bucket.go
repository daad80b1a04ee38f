package ratelimit

import (
	"math"
	"time"
)

// A localBucket models one subject's state in process. Tokens are in the rule's units for the whole fleet, so
// a local admission takes its cost times the number of instances. Times count from fallbackLimiter.epoch.
//
// Token and leaky buckets refill continuously. Every other rate rule gains its limit once per period, starting
// when Redis said that it would be back at capacity, so a short outage adds nothing to a window.
type localBucket struct {
	tokens float64
	// refillAt is the time of the last refill of a continuous rule, and of the next refill of any other.
	refillAt time.Duration
	// fullAt is when the bucket stops holding information.
	fullAt time.Duration
	// Redis said that refusedCost, and so any greater cost, does not fit before refusedUntil.
	refusedUntil time.Duration
	refusedCost  int64
	// resultVersion and reconciledVersion are the fallback's versions when a result of Redis was last
	// stored, and when pendingCount last fell.
	resultVersion, reconciledVersion uint64
	// pendingCount is the number of local admissions and ledger entries that Redis may not have counted yet.
	pendingCount int32
	usedFraction float32
}

func (r *Rule) refillsContinuously() bool {
	return r.algorithm == leakyBucket || r.algorithm == tokenBucket && !r.refillsAtIntervals()
}

func (r *Rule) refillsAtIntervals() bool { return r.algorithm == tokenBucket && r.tag[:2] == "ti" }

// getRefillTime returns how long a continuous rule takes to gain tokens.
func (r *Rule) getRefillTime(tokens float64) time.Duration {
	return time.Duration(min(tokens*float64(r.period)/float64(r.limit), float64(maxRefillTime))).Round(time.Microsecond)
}

func (r *Rule) getRefilledTokens(elapsed time.Duration) float64 {
	return float64(elapsed) * float64(r.limit) / float64(r.period)
}

// refillTokens brings the bucket up to now.
func (b *localBucket) refillTokens(rule *Rule, now time.Duration) {
	switch {
	case rule.holdsSlots():
	case rule.refillsContinuously():
		b.tokens, b.refillAt = b.tokens+rule.getRefilledTokens(now-b.refillAt), now
	case now >= b.refillAt:
		periodCount := (now-b.refillAt)/rule.period + 1
		b.tokens += float64(periodCount) * float64(rule.limit)
		b.refillAt += periodCount * rule.period
	}
	b.tokens = min(b.tokens, float64(rule.capacity))
}

// getWait returns when the bucket has tokens. An amount above the capacity fits a full bucket.
func (b *localBucket) getWait(rule *Rule, now time.Duration, tokens float64) time.Duration {
	missing := min(tokens, float64(rule.capacity)) - b.tokens
	switch {
	case missing <= 0:
		return 0
	case rule.holdsSlots():
		return time.Second // unknown: a slot frees when a request ends
	case rule.refillsContinuously():
		return rule.getRefillTime(missing)
	}
	laterPeriodCount := math.Ceil(missing/float64(rule.limit)) - 1
	return b.refillAt - now + rule.getRefillTime(laterPeriodCount*float64(rule.limit))
}

// addTokens takes a negative amount even into debt. The first take from a full bucket opens a window of
// length windowLength.
func (b *localBucket) addTokens(rule *Rule, now time.Duration, tokens float64, windowLength time.Duration) {
	if !rule.refillsContinuously() && b.tokens >= float64(rule.capacity) {
		b.refillAt = now + windowLength
	}
	b.setTokens(rule, now, b.tokens+tokens)
}

func (b *localBucket) setTokens(rule *Rule, now time.Duration, tokens float64) {
	b.tokens = min(tokens, float64(rule.capacity))
	b.usedFraction = float32(min(1, 1-b.tokens/float64(rule.capacity)))
	if b.fullAt = now + b.getWait(rule, now, math.Inf(1)); rule.holdsSlots() && b.usedFraction > 0 {
		b.fullAt = Forever
	}
}

// storeResult replaces the model's state with the one that Redis reported.
func (b *localBucket) storeResult(rule *Rule, now time.Duration, result *Result) {
	tokens := float64(min(result.Remaining, max(0, rule.capacity-result.Used))) // without a grant, which needs Redis
	switch {
	case rule.refillsAtIntervals():
		b.refillAt = now + (result.ResetAfter-1)%rule.period + 1
	case !rule.refillsContinuously():
		b.refillAt = now + result.ResetAfter
	case tokens == 0: // Remaining omits a fraction of a token, and any debt
		tokens = min(float64(rule.capacity)-rule.getRefilledTokens(result.ResetAfter), math.Nextafter(1, 0))
	}
	b.setTokens(rule, now, tokens)
}

// getEvictionPriority is lowest for the bucket whose loss would admit the least extra traffic.
func (b *localBucket) getEvictionPriority(now time.Duration) float32 {
	switch {
	case b.pendingCount > 0 || now < b.refusedUntil:
		return 1 + b.usedFraction
	case now < b.fullAt:
		return b.usedFraction
	}
	return 0
}

// getShortage returns the least cost that result shows the subject to lack, and for how long, or 0 and 0.
func getShortage(rule *Rule, cost int64, result *Result) (units int64, wait time.Duration) {
	switch {
	case !rule.isStored() || rule.holdsSlots():
		return 0, 0
	case !result.Allowed && (result.Remaining > 0 || cost <= 1):
		return max(cost, 1), result.RetryAfter
	case result.Remaining > 0:
		return 0, 0
	case rule.refillsAtIntervals():
		return 1, (result.ResetAfter-1)%rule.period + 1
	case rule.refillsContinuously():
		return 1, max(time.Millisecond, result.ResetAfter-rule.getRefillTime(float64(rule.capacity-1)))
	}
	return 1, result.ResetAfter // an upper bound for the sliding rules
}
