package ratelimit

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/loader"
)

// Enforcer applies limits to requests of any transport: queue messages, RPCs, HTTP. Over AllowAll it adds a
// timeout, a failure mode with a circuit breaker, shadow mode, and the settlement of a request when it ends.
// It is safe for concurrent use.
type Enforcer struct {
	client       *core.Client
	timeouts     timeoutSource
	failureMode  failureMode
	isShadow     bool
	breaker      *circuitBreaker
	fallback     *fallbackLimiter
	ledger       *usageLedger
	misuseLogged sync.Once
}

// Layer is one limit that applies to a request.
type Layer struct {
	// Limiter may differ from request to request: see WithRule and InGroup.
	Limiter *Limiter
	Subject string
	// Cost is the number of units to take. A cost of 0 takes nothing.
	Cost int64
	// CountFailures refunds Cost if the request ends with Succeeded.
	CountFailures bool
	// Estimated reserves Cost, so that ReportCost corrects it exactly.
	Estimated bool
	// Shadow charges the layer and reports its refusal, but lets the request proceed.
	Shadow bool
}

// Refusal says why a request was refused.
type Refusal struct {
	// Status is 429 for a request that is over a limit, 400 for one whose cost or subject no wait would make
	// acceptable, 503 for one that could not be decided or delayed, and 500 for an invalid rule or limiter.
	// It is 0 if nothing refused the request.
	Status int
	// Limiter is the name of the limiter that refused, where one did.
	Limiter string
	// RetryAfter is zero where waiting would not help.
	RetryAfter time.Duration
	// Err is the cause of any status but 429. It may name servers and keys, so keep it from the client.
	Err error
}

// NewEnforcer returns an enforcer for limiters of client. An invalid option is a loader.ErrBadArgument.
func NewEnforcer(client *loader.Client, options ...EnforcerOption) (*Enforcer, error) {
	if client == nil {
		return nil, fmt.Errorf("%w: the client is nil", loader.ErrBadArgument)
	}
	e := newEnforcer((*core.Client)(client))
	for _, option := range options {
		if err := option.applyToEnforcer(e); err != nil {
			return nil, fmt.Errorf("%w: rate-limit enforcer: %w", loader.ErrBadArgument, err)
		}
	}
	return e, nil
}

func newEnforcer(client *core.Client) *Enforcer {
	e := &Enforcer{client: client, failureMode: failureMode{instanceCount: 1}}
	e.timeouts.timeout = client.GetDecisionTimeout()
	e.breaker = core.GetShared(client, func() *circuitBreaker { return newCircuitBreaker(client) })
	e.fallback = core.GetShared(client, func() *fallbackLimiter { return newFallbackLimiter(client) })
	e.ledger = core.GetShared(client, func() *usageLedger { return newUsageLedger(client, e.fallback) })
	return e
}

// Check decides one request, which is charged to every layer or to none. If a leaky bucket delays the request,
// Check waits. Only that wait ends with ctx: a caller that has gone away is charged like any other.
//
// Call Done on the decision when the request ends.
func (e *Enforcer) Check(ctx context.Context, layers ...Layer) *Decision {
	d := e.newDecision(ctx, layers)
	e.decideRequest(d)
	return d
}

func (e *Enforcer) decideRequest(d *Decision) {
	d.Allowed = true
	for i := range d.checks {
		check := &d.checks[i]
		if refusal := e.validateCheck(check); refusal.Status != 0 {
			check.isExcluded = true
			d.applyRefusal(refusal, check.Shadow)
		}
	}
	if d.Allowed {
		e.takeCharges(d)
	}
	if d.Allowed && !e.isShadow {
		e.waitForDelay(d)
	}
	if !d.Allowed {
		d.Refund()
	}
	d.Allowed = d.Allowed || e.isShadow
}

// validateCheck returns the refusal that needs no call to Redis, and so also holds during an outage.
func (e *Enforcer) validateCheck(check *layerCheck) Refusal {
	limiter := check.Limiter
	if limiter == nil || (*core.Client)(limiter.client) != e.client {
		return e.refuseMisuse("", fmt.Errorf("%w: Layer.Limiter is nil or belongs to another client", loader.ErrBadArgument))
	}
	cost := check.Cost
	// The condition spares a valid request the allocation of its key.
	if limiter.getConfigError() != nil || keyname.ValidatePart("subject", check.Subject) != nil || cost < 0 || cost > limiter.rule.getMaxCost() {
		if _, err := limiter.validateCost(check.Subject, cost); err != nil {
			return e.refuseMisuse(limiter.name, err)
		}
	}
	if limiter.rule.algorithm == blocked {
		*check.result, _ = limiter.Allow(context.Background(), check.Subject) // cannot fail, and tells the observer
		check.source = sourceRule
		return Refusal{Status: http.StatusTooManyRequests, Limiter: limiter.name}
	}
	return Refusal{}
}

// refuseMisuse attributes an invalid cost or subject to the client, and any other misuse to the program.
func (e *Enforcer) refuseMisuse(limiterName string, err error) Refusal {
	if errors.Is(err, ErrExceedsCapacity) || errors.Is(err, ErrInvalidCost) || errors.Is(err, ErrInvalidSubject) {
		return Refusal{Status: http.StatusBadRequest, Limiter: limiterName, Err: err}
	}
	e.misuseLogged.Do(func() {
		e.client.GetLogger().Error("sluice: a rate limit is misused, so requests get status 500", "limiter", limiterName, "error", err)
	})
	return Refusal{Status: http.StatusInternalServerError, Limiter: limiterName, Err: err}
}

func isMisuse(err error) bool {
	return errors.Is(err, loader.ErrBadArgument) || errors.Is(err, loader.ErrCrossSlot)
}

// takeCharges sends the decision's charge sets concurrently, and waits for them under one timeout. Sets with
// a leaky bucket go last, because they cannot be refunded if another set refuses.
func (e *Enforcer) takeCharges(d *Decision) {
	d.partitionChecks(isShardedClient(e.client))
	timeout, version := e.timeouts.getContext(), e.fallback.getVersion()
	for _, hasLeakyBucket := range [...]bool{false, true} {
		if !d.Allowed {
			return
		}
		for set := range d.selectSets(hasLeakyBucket) {
			e.startTake(timeout, d, set)
		}
		for set := range d.selectSets(hasLeakyBucket) {
			e.finishTake(timeout, d, set, version)
			d.applyRefusal(set.refusal, set.isShadow())
		}
	}
}

func (e *Enforcer) waitForDelay(d *Decision) {
	var delay time.Duration
	for i := range d.sets {
		if set := &d.sets[i]; set.isGranted && !set.isShadow() {
			delay = max(delay, set.delay)
		}
	}
	if delay == 0 {
		return
	}
	if err := e.client.Sleep(d.context.Context, delay); err != nil {
		d.Done(Failed)
		d.applyRefusal(Refusal{Status: http.StatusServiceUnavailable, Err: err}, false)
	}
}
