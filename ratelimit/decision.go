package ratelimit

import (
	"context"
	"iter"
	"math"
	"net/http"
	"slices"
	"sync"
	"time"
)

// Decision is an Enforcer's answer to one request. Done is safe for concurrent use.
type Decision struct {
	// Allowed says whether the request may proceed.
	Allowed bool
	// Refusal says why it may not. If Allowed is true, it says what shadow mode would have refused, if anything.
	Refusal Refusal
	// Err is the Redis failure, if the failure mode decided any layer.
	Err error
	// Results has one result per layer, in order. Allowed there says whether that layer alone would have passed.
	// A layer that was not evaluated has the zero Result.
	Results []Result

	enforcer *Enforcer
	context  decisionContext
	checks   []layerCheck
	sets     []chargeSet

	mutex      sync.Mutex
	isDone     bool
	isFailure  bool
	onDoneList []func()

	// The backing arrays for one layer, which is the common case.
	inlineResults [1]Result
	inlineChecks  [1]layerCheck
	inlineSets    [1]chargeSet
	inlineMembers [1]*layerCheck
}

// Outcome is how a request ended.
type Outcome int

const (
	// Failed leaves the cost of CountFailures layers charged.
	Failed Outcome = iota
	// Succeeded refunds CountFailures layers, unless ReportFailure was called.
	Succeeded
)

// A layerCheck is the state of one Layer within a Decision.
type layerCheck struct {
	Layer
	result *Result
	// finalCost is what the request costs in the end. Decision.mutex guards it until Done.
	finalCost int64
	// outerCost is what enclosing middlewares have charged to the same limit. Cost excludes it.
	outerCost int64
	// windowEnd identifies the window in which the fallback admitted the request. It is 0 for a continuous rule.
	windowEnd  time.Duration
	source     resultSource
	isExcluded bool // in no charge set: refused by validation, or covered by outerCost
	isReused   bool // a nested middleware has relied on this charge; guarded by Decision.mutex
}

type resultSource int8

const (
	sourceNone resultSource = iota
	sourceRule
	sourceFallback
)

func (c *layerCheck) getCharge() Charge { return c.Limiter.Charge(c.Subject, c.Cost) }

func (c *layerCheck) isAdjustable() bool { return c.CountFailures || c.Estimated }

func (c *layerCheck) hasSameKey(other *Layer) bool {
	return c.Subject == other.Subject && c.Limiter.keyPrefix == other.Limiter.keyPrefix && c.Limiter.rule.tag == other.Limiter.rule.tag
}

func (e *Enforcer) newDecision(ctx context.Context, layers []Layer) *Decision {
	d := &Decision{enforcer: e}
	d.context = decisionContext{ctx, d}
	d.Results = slices.Grow(d.inlineResults[:0], len(layers))[:len(layers)]
	d.checks = slices.Grow(d.inlineChecks[:0], len(layers))
	for i, layer := range layers {
		if layer.Limiter != nil && layer.Limiter.policy != nil {
			layer.Limiter = e.resolveLimiter(layer.Limiter, layer.Subject)
		}
		d.checks = append(d.checks, layerCheck{Layer: layer, result: &d.Results[i], finalCost: layer.Cost})
	}
	return d
}

// applyRefusal keeps the most severe refusal. An enforced one outranks any from a shadow layer.
func (d *Decision) applyRefusal(refusal Refusal, isShadow bool) {
	if refusal.Status == 0 || isShadow && !d.Allowed {
		return
	}
	if !isShadow && d.Allowed || refusal.getSeverity() > d.Refusal.getSeverity() {
		d.Refusal = refusal
	}
	d.Allowed = d.Allowed && isShadow
}

// getSeverity orders refusals by how long a retry stays futile.
func (r *Refusal) getSeverity() time.Duration {
	switch {
	case r.Status == 0:
		return -1
	case r.Status == http.StatusServiceUnavailable:
		return 0
	case r.RetryAfter == 0:
		return math.MaxInt64
	}
	return r.RetryAfter
}

// Done ends the request: it settles reported costs, refunds CountFailures layers after a success, and releases
// in-flight slots. Only the first call has an effect, so a deferred Done(Failed) covers a panic.
//
// It waits for Redis at most the enforcer's Budget, and the work continues after that. A refund that cannot
// reach Redis leaves the units charged.
func (d *Decision) Done(outcome Outcome) {
	d.finishRequest(func(check *layerCheck) bool { return check.CountFailures && outcome == Succeeded && !d.isFailure })
}

// Refund is Done for a request that did not run after all. It returns the cost of every layer that is not
// a leaky bucket, and updates Results.
func (d *Decision) Refund() {
	if !d.finishRequest(func(*layerCheck) bool { return true }) {
		return
	}
	for _, set := range d.sets {
		for _, check := range set.checks {
			if set.isGranted && set.refusal.Status == 0 && check.Limiter.rule.isStored() && !isLeakyBucket(check) {
				check.result.Remaining += check.Cost
				check.result.Used -= check.Cost
			}
		}
	}
}

// finishRequest returns false if the request had finished before.
func (d *Decision) finishRequest(isFree func(*layerCheck) bool) bool {
	d.mutex.Lock()
	wasDone := d.isDone
	for i := range d.checks {
		if check := &d.checks[i]; !wasDone && isFree(check) {
			check.finalCost = 0
		}
	}
	d.isDone = true
	d.mutex.Unlock()
	if wasDone {
		return false
	}
	d.enforcer.settleSets(d)
	for _, callback := range d.onDoneList {
		callback()
	}
	return true
}

// runAfterDone runs callback once the final costs are known. It must not block.
func (d *Decision) runAfterDone(callback func()) {
	d.mutex.Lock()
	isDone := d.isDone
	if !isDone {
		d.onDoneList = append(d.onDoneList, callback)
	}
	d.mutex.Unlock()
	if isDone {
		callback()
	}
}

// Context returns the context given to Check, extended so that ReportCost and ReportFailure find the decision.
func (d *Decision) Context() context.Context { return &d.context }

type decisionContext struct {
	context.Context
	decision *Decision
}

type decisionKey struct{}

func (c *decisionContext) Value(key any) any {
	if key == (decisionKey{}) {
		return c.decision
	}
	return c.Context.Value(key)
}

// iterateOpenDecisions yields the unfinished decisions of ctx, innermost first, each with its mutex held.
func iterateOpenDecisions(ctx context.Context) iter.Seq[*Decision] {
	return func(yield func(*Decision) bool) {
		for d, _ := ctx.Value(decisionKey{}).(*Decision); d != nil; d, _ = d.context.Context.Value(decisionKey{}).(*Decision) {
			d.mutex.Lock()
			isStopped := !d.isDone && !yield(d)
			d.mutex.Unlock()
			if isStopped {
				return
			}
		}
	}
}

// ReportCost sets the real cost of the current request under limiter, in place of its estimate. ctx is the
// handler's context. The last report before the request ends counts, so a stream can report its running total.
// An overrun is charged even past the capacity, as by Settle.
//
// It returns false, and changes nothing, if units is negative or no unfinished decision of ctx has a limiter
// of that name.
func ReportCost(ctx context.Context, limiter *Limiter, units int64) bool {
	if units < 0 || limiter == nil {
		return false
	}
	isFound := false
	units = min(units, maxUnits)
	for d := range iterateOpenDecisions(ctx) {
		outerCost := int64(-1)
		for i := range d.checks {
			if check := &d.checks[i]; !check.isExcluded && check.Limiter.name == limiter.name {
				check.finalCost, outerCost, isFound = max(0, units-check.outerCost), check.outerCost, true
			}
		}
		if outerCost == 0 {
			break
		} else if outerCost > 0 { // an enclosing middleware has charged a part
			units = min(units, outerCost)
		}
	}
	return isFound
}

// ReportFailure makes CountFailures count the current request whatever its outcome. ctx is the handler's context.
func ReportFailure(ctx context.Context) {
	for d := range iterateOpenDecisions(ctx) {
		d.isFailure = true
	}
}
