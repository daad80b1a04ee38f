package ratelimit

import (
	"errors"
	"fmt"
	"math"
	"math/big"
	"slices"
	"strconv"
	"time"
)

const (
	maxUnits      = 1_000_000_000_000
	day           = 24 * time.Hour
	maxPeriod     = 366 * day
	maxRefillTime = 36525 * day
)

// Rule says how much a subject may do. It is a value, cheap to make and safe to share. An invalid rule is
// reported by New, by Err, or by the first call that uses it.
type Rule struct {
	algorithm string // the script's name, except for InFlight, Unlimited and Blocked
	limit     int64
	capacity  int64
	period    time.Duration
	calendar  *calendar
	// alignOffset is the offset of an aligned fixed window, in [0, period).
	alignOffset time.Duration
	// tag is the rule's part of a key. Rules whose states mean different things have different tags.
	tag string
	// args are the script's arguments, from the limit on.
	args []any
	err  error
}

const (
	tokenBucket    = "token_bucket"
	leakyBucket    = "leaky_bucket"
	fixedWindow    = "fixed_window"
	slidingCounter = "sliding_counter"
	inFlight       = "in_flight"
	unlimited      = "unlimited"
	blocked        = "blocked"
)

// RuleOption refines a rule. Each belongs to one constructor.
type RuleOption struct {
	name  string
	value int64
}

// Burst is a token bucket's capacity. The default is its limit.
func Burst(units int64) RuleOption { return RuleOption{"Burst", units} }

// RefillInterval makes a token bucket gain its whole limit at once, each period after it was drawn from full.
func RefillInterval() RuleOption { return RuleOption{name: "RefillInterval"} }

// Queue is how many units may wait in a leaky bucket behind the one that is leaving. The default is its limit.
func Queue(units int64) RuleOption { return RuleOption{"Queue", units} }

// Align starts fixed windows at the Unix epoch + offset + k × period, not at a subject's first request.
func Align(offset time.Duration) RuleOption { return RuleOption{"Align", int64(offset)} }

// TokenBucket allows a steady limit per period, and a burst after a pause. Pick it unless you have a reason
// for another. Its options are Burst and RefillInterval.
func TokenBucket(limit int64, period time.Duration, options ...RuleOption) Rule {
	r := newRule(tokenBucket, "tb", limit, period, options, "Burst", "RefillInterval")
	if burst, given := getOptionValue(options, "Burst"); given {
		r.checkRange("burst", burst, 1, maxUnits)
		r.setBucketSize(burst, "burst")
		if burst != limit {
			r.args = append(r.args, "BURST", burst)
		}
	}
	if _, given := getOptionValue(options, "RefillInterval"); given {
		r.tag, r.args = "ti"+r.tag[2:], append(r.args, "REFILL", "INTERVAL")
	}
	return r
}

// LeakyBucket lets one unit leave each period/limit, in order of arrival. An allowed request must first be
// held for its Result.Delay, which Wait does. Pick it to pace calls to someone else. Its option is Queue.
func LeakyBucket(limit int64, period time.Duration, options ...RuleOption) Rule {
	r := newRule(leakyBucket, "lb", limit, period, options, "Queue")
	queue, given := getOptionValue(options, "Queue")
	if !given {
		queue = limit
	}
	r.checkRange("queue", queue, 0, maxUnits)
	r.setBucketSize(queue+1, "queue")
	r.args = append(r.args, "QUEUE", queue)
	return r
}

// FixedWindow allows limit in a window of one period, which a subject's first request opens. Twice the limit
// can pass around the end of a window. Its option is Align.
func FixedWindow(limit int64, period time.Duration, options ...RuleOption) Rule {
	r := newRule(fixedWindow, "fw", limit, period, options, "Align")
	if offset, given := getOptionValue(options, "Align"); given && r.err == nil {
		r.checkMilliseconds("align offset", time.Duration(offset))
		r.alignOffset = (time.Duration(offset)%period + period) % period
		r.tag, r.args = "fa"+r.tag[2:], append(r.args, "ALIGN", r.alignOffset.Milliseconds())
	}
	return r
}

// SlidingLog never allows more than limit in any span of one period. Its memory grows with the limit, so pick
// it for small limits that must be exact.
func SlidingLog(limit int64, period time.Duration, options ...RuleOption) Rule {
	return newRule("sliding_log", "sl", limit, period, options)
}

// SlidingCounter comes close to SlidingLog in constant memory, by weighing the previous window's count.
func SlidingCounter(limit int64, period time.Duration, options ...RuleOption) Rule {
	return newRule(slidingCounter, "sc", limit, period, options)
}

// Unlimited allows everything. It counts nothing, and never calls Redis.
func Unlimited() Rule {
	return Rule{algorithm: unlimited, limit: math.MaxInt64, capacity: math.MaxInt64}
}

// Blocked refuses everything, with a RetryAfter of Forever. It never calls Redis.
func Blocked() Rule { return Rule{algorithm: blocked} }

// Limit returns the units per period.
func (r Rule) Limit() int64 { return r.limit }

// Period returns the period. For a calendar quota it is 1, 7 or 31 days, and for InFlight the lease.
func (r Rule) Period() time.Duration { return r.period }

// Capacity returns the most units that a subject can have at once.
func (r Rule) Capacity() int64 { return r.capacity }

// Err returns why the rule is invalid, as an ErrInvalidRule, or nil.
func (r Rule) Err() error {
	if r.algorithm == "" {
		return fmt.Errorf("%w: the rule is the zero Rule", ErrInvalidRule)
	}
	if r.err != nil {
		return fmt.Errorf("%w: %w", ErrInvalidRule, r.err)
	}
	return nil
}

// Script returns the script that applies the rule, and its arguments from the limit on, for loader.Client.Call or
// a program in another language. now places a calendar quota's window. InFlight, Unlimited, Blocked and an
// invalid rule have no script of their own.
func (r Rule) Script(now time.Time) (name string, args []any) {
	if !r.isStored() || r.holdsSlots() || r.err != nil {
		return "", nil
	}
	if args = slices.Clone(r.args); r.calendar != nil {
		args = r.calendar.appendWindow(args, now)
	}
	return r.algorithm, args
}

// getMaxCost returns the most units that one request can take.
func (r *Rule) getMaxCost() int64 {
	if r.holdsSlots() {
		return 1
	}
	return min(r.capacity, maxUnits)
}

func (r *Rule) isStored() bool { return r.algorithm != unlimited && r.algorithm != blocked }

func newRule(algorithm, code string, limit int64, period time.Duration, options []RuleOption, accepted ...string) Rule {
	r := Rule{
		algorithm: algorithm, limit: limit, capacity: limit, period: period,
		tag:  code + strconv.FormatInt(period.Milliseconds(), 10),
		args: []any{limit, period.Milliseconds()},
	}
	r.checkRange("limit", limit, 1, maxUnits)
	if period < time.Millisecond || period > maxPeriod {
		r.recordError(fmt.Errorf("period must be from 1ms to 366 days, not %v", period))
	}
	r.checkMilliseconds("period", period)
	for _, option := range options {
		if !slices.Contains(accepted, option.name) {
			r.recordError(fmt.Errorf("option %s does not apply to this rule", option.name))
		}
	}
	return r
}

func getOptionValue(options []RuleOption, name string) (value int64, given bool) {
	for _, option := range options {
		if option.name == name {
			value, given = option.value, true
		}
	}
	return value, given
}

func (r *Rule) setBucketSize(capacity int64, field string) {
	r.capacity = capacity
	if r.err != nil || capacity <= 99*r.limit { // 99 of the longest periods are under 100 years
		return
	}
	refill := new(big.Int).Mul(big.NewInt(capacity), big.NewInt(int64(r.period)))
	if refill.Cmp(new(big.Int).Mul(big.NewInt(r.limit), big.NewInt(int64(maxRefillTime)))) > 0 {
		r.recordError(errors.New(field + " is so large that the bucket would take over 100 years to refill"))
	}
}

func (r *Rule) checkRange(field string, value, minValue, maxValue int64) {
	if value < minValue || value > maxValue {
		r.recordError(fmt.Errorf("%s must be from %d to %d, not %d", field, minValue, maxValue, value))
	}
}

func (r *Rule) checkMilliseconds(field string, value time.Duration) {
	if value%time.Millisecond != 0 {
		r.recordError(fmt.Errorf("%s must be whole milliseconds, not %v", field, value))
	}
}

// recordError keeps the first error.
func (r *Rule) recordError(err error) {
	if r.err == nil {
		r.err = err
	}
}
