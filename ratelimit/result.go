package ratelimit

import (
	"math"
	"time"
)

// Forever is the RetryAfter of a Blocked rule.
const Forever = time.Duration(math.MaxInt64)

// Result is one decision.
type Result struct {
	Allowed bool
	// Banned says that the request was refused by a ban. See Ban.
	Banned bool
	// Limit is the units per period of the rule that applied.
	Limit int64
	// Used is how many units count against the capacity, after this call. It is above the capacity while the
	// subject is in debt.
	Used int64
	// Remaining is how many units could be taken right now, after this call.
	Remaining int64
	// RetryAfter, for a refused request, is the minimum wait after which the same request passes.
	RetryAfter time.Duration
	// Delay, for an allowed request, is how long to wait before running it. Only a leaky bucket sets it.
	Delay time.Duration
	// ResetAfter is the minimum wait after which Remaining is back at capacity.
	ResetAfter time.Duration

	isCached bool // decided by a LocalCache without a call
	receipt  *receipt
	slots    *heldSlots
}

// newResult converts a script's reply fields. remaining is negative in debt.
func (r *Rule) newResult(allowed bool, remaining, waitMs, resetMs int64) Result {
	result := Result{
		Allowed: allowed, Limit: r.limit, Used: r.capacity - remaining, Remaining: max(0, remaining),
		ResetAfter: convertMilliseconds(resetMs),
	}
	if allowed {
		result.Delay = convertMilliseconds(waitMs)
	} else {
		result.RetryAfter = convertMilliseconds(waitMs)
	}
	return result
}

// getStaticResult returns the answer of a rule that allows all or nothing.
func (r *Rule) getStaticResult() Result {
	if r.algorithm == blocked {
		return Result{RetryAfter: Forever}
	}
	return Result{Allowed: true, Limit: r.limit, Remaining: r.capacity}
}

func convertMilliseconds(count int64) time.Duration { return time.Duration(count) * time.Millisecond }
