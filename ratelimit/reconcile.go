package ratelimit

import (
	"errors"
	"net/http"
	"time"

	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/observe"
)

// applyFailureMode decides a set that Redis did not, and arranges for Redis to be corrected afterwards.
func (e *Enforcer) applyFailureMode(d *Decision, set *chargeSet, cause error) {
	e.fallback.decideChecks(set.checks, e.failureMode)
	set.refusal = findLongestRefusal(set.checks)
	if set.refusal.Status == 0 && e.failureMode.name == failClosed {
		set.refusal = Refusal{Status: http.StatusServiceUnavailable, RetryAfter: time.Second, Err: cause}
	}
	event := observe.Event{Kind: observe.Fallback, Family: "limit", Name: set.checks[0].Limiter.name, Outcome: observe.Allowed, Err: cause}
	if set.refusal.Status != 0 {
		event.Outcome = observe.Refused
	}
	if set.refusal.Limiter != "" {
		event.Name = set.refusal.Limiter
	}
	e.client.EmitEvent(d.context.Context, event)

	decidedAt := e.client.GetClock().Now()
	if set.call == nil {
		e.reconcileSet(d, set, decidedAt)
		return
	}
	go func() {
		set.call.awaitLateReply(set.checks[0])
		e.reconcileSet(d, set, decidedAt)
	}()
}

// reconcileSet makes Redis agree with a decision of the failure mode, once the outcome of the set's call is known.
func (e *Enforcer) reconcileSet(d *Decision, set *chargeSet, decidedAt time.Time) {
	call, isAdmitted := set.call, set.refusal.Status == 0
	switch {
	case call != nil && call.err == nil && call.grant.Allowed:
		d.runAfterDone(func() { go e.settleGrant(d, set) })
	case isAdmitted && (call == nil || !errors.Is(call.err, loader.ErrUnknownOutcome)):
		for _, check := range set.checks {
			var prepaidCost int64
			if !check.isAdjustable() {
				prepaidCost = check.Cost
			}
			e.ledger.addUsage(check, prepaidCost, decidedAt)
			d.runAfterDone(func() { e.ledger.addUsage(check, check.finalCost-prepaidCost, decidedAt) })
		}
	}
	if !isAdmitted {
		return
	}
	for _, check := range set.checks {
		if id := check.getBucketID(); check.isAdjustable() {
			d.runAfterDone(func() { e.fallback.addPendingCount(id, -1) })
		} else {
			e.fallback.addPendingCount(id, -1)
		}
	}
}
