package ratelimit

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/field"
)

// A takeCall charges one set. Its outcome is still read after the request has stopped waiting for it.
type takeCall struct {
	// done is nil for a request's only call if that is a plain AllowN, which runs on the request's goroutine.
	// Any other call has its own goroutine, because its typed result cannot be rebuilt from a late reply.
	done  chan struct{}
	grant Reservation // ID is empty unless the set was reserved
	err   error

	inlineContext timeoutContext
	inlineEach    [1]Result
}

// A timeoutContext ends with the enforcer's timeout, and has the request's values for the observer.
type timeoutContext struct {
	context.Context
	values context.Context
}

func (c *timeoutContext) Value(key any) any { return c.values.Value(key) }

func (e *Enforcer) startTake(timeout context.Context, d *Decision, set *chargeSet) {
	if stored := set.getStoredCheck(); stored != nil && !e.breaker.allowCall(timeout, e.timeouts.timeout, stored.getCharge()) {
		return
	}
	call, first := new(takeCall), set.checks[0]
	set.call = call
	if len(d.checks) == 1 && !first.isAdjustable() && !first.Limiter.rule.holdsSlots() {
		call.inlineContext = timeoutContext{timeout, d.context.Context}
		call.takeCharges(&call.inlineContext, set.checks)
		return
	}
	call.done = make(chan struct{})
	go func() {
		defer close(call.done)
		call.takeCharges(context.WithoutCancel(d.context.Context), set.checks)
	}()
}

func (c *takeCall) takeCharges(ctx context.Context, checks []*layerCheck) {
	isAdjustable := slices.ContainsFunc(checks, (*layerCheck).isAdjustable)
	if check := checks[0]; len(checks) == 1 && !isAdjustable {
		c.setResult(check.Limiter.AllowN(ctx, check.Subject, check.Cost))
		return
	}
	charges := make([]Charge, 0, 4)
	for _, check := range checks {
		charges = append(charges, check.getCharge())
	}
	if isAdjustable {
		c.grant, c.err = Reserve(ctx, charges...)
	} else {
		c.grant.Verdict, c.err = AllowAll(ctx, charges...)
	}
}

func (c *takeCall) setResult(result Result, err error) {
	c.grant.Result, c.grant.Each, c.err = result, append(c.inlineEach[:0], result), err
}

// waitForReply returns the call's error, which matches context.DeadlineExceeded if timeout ended first.
func (c *takeCall) waitForReply(timeout context.Context) error {
	switch {
	case c.done != nil && !waitUntilDone(timeout, c.done):
		return context.DeadlineExceeded
	case c.err != nil && timeout.Err() != nil && !errors.Is(c.err, context.DeadlineExceeded):
		return fmt.Errorf("%w: %w", context.DeadlineExceeded, c.err)
	}
	return c.err
}

// awaitLateReply returns once grant and err are final. first is the set's first check.
func (c *takeCall) awaitLateReply(first *layerCheck) {
	if c.done != nil {
		<-c.done
		return
	}
	pending, isPending := errors.AsType[*core.PendingCall](c.err)
	if !isPending {
		return
	}
	reply, err := pending.AwaitReply(context.Background())
	var result Result
	if err == nil && reply.Int(field.DecisionAllowed) == 1 {
		key, _ := first.Limiter.Key(first.Subject) // validated before
		result = Result{Allowed: true, receipt: first.Limiter.newReceipt(key, first.Cost, reply.Int(reply.Len()-1))}
	}
	c.setResult(result, err)
}

// waitUntilDone reports whether done was closed before timeout ended. If both have happened, done wins.
func waitUntilDone(timeout context.Context, done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	case <-timeout.Done():
	}
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// finishTake sets the results and the refusal of set. version is that of the fallback when the call started.
func (e *Enforcer) finishTake(timeout context.Context, d *Decision, set *chargeSet, version uint64) {
	call, stored, err := set.call, set.getStoredCheck(), errCircuitOpen
	if call != nil {
		if err = call.waitForReply(timeout); stored != nil && (err != nil || !call.grant.isCached) {
			e.breaker.recordCall(timeout, e.timeouts.timeout, stored.getCharge(), err)
		}
	}
	switch {
	case err == nil:
		for i, check := range set.checks {
			if call.grant.Each[i].isEvaluated() {
				*check.result, check.source = call.grant.Each[i], sourceRule
			}
		}
		set.isGranted, set.delay = call.grant.Allowed, call.grant.Delay
		e.fallback.recordResults(set, e.failureMode, version)
		set.refusal = findLongestRefusal(set.checks)
	case isMisuse(err):
		set.refusal = e.refuseMisuse("", err)
	default:
		d.Err = err
		e.applyFailureMode(d, set, err)
	}
}

// findLongestRefusal returns the refusal that lasts longest, or the zero Refusal.
func findLongestRefusal(checks []*layerCheck) (longest Refusal) {
	for _, check := range checks {
		if check.source == sourceNone || check.result.Allowed {
			continue
		}
		refusal := Refusal{Status: http.StatusTooManyRequests, Limiter: check.Limiter.name}
		if check.result.RetryAfter != Forever {
			refusal.RetryAfter = check.result.RetryAfter
		}
		if refusal.getSeverity() > longest.getSeverity() {
			longest = refusal
		}
	}
	return longest
}
