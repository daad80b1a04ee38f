package ratelimit

import (
	"context"
	"errors"
	"slices"

	"github.com/sluice/sluice/internal/core"
)

// settleSets applies the final costs of a finished decision, and waits for Redis at most one timeout.
func (e *Enforcer) settleSets(d *Decision) {
	var doneChannels []chan struct{}
	for i := range d.sets {
		set := &d.sets[i]
		if set.refusal.Status == 0 {
			e.fallback.applyFinalCosts(set, e.failureMode)
		}
		if set.isGranted && set.needsSettlement() {
			done := make(chan struct{})
			doneChannels = append(doneChannels, done)
			go func() {
				defer close(done)
				e.settleGrant(d, set)
			}()
		}
	}
	if len(doneChannels) == 0 {
		return
	}
	timeout := e.timeouts.getContext()
	for _, done := range doneChannels {
		waitUntilDone(timeout, done)
	}
}

func (s *chargeSet) needsSettlement() bool {
	return s.call.grant.ID != "" || s.refusal.Status != 0 || slices.ContainsFunc(s.checks, func(check *layerCheck) bool {
		return check.finalCost != check.Cost || check.Limiter.rule.holdsSlots()
	})
}

// getSettledCost returns what Redis should keep of the check's charge.
func (e *Enforcer) getSettledCost(set *chargeSet, check *layerCheck) int64 {
	switch {
	case set.refusal.Status == 0:
		return check.finalCost
	case check.source == sourceFallback && !check.result.Allowed && e.failureMode.isLocal() && e.failureMode.instanceCount == 1:
		// The subject is exhausted. The ledger's charge is capped at the capacity, so a refund after that
		// charge would free units that the fallback has already spent.
		return check.Cost
	}
	return 0
}

// settleGrant corrects what Redis took for set to the final costs, and releases its in-flight slots.
func (e *Enforcer) settleGrant(d *Decision, set *chargeSet) {
	ctx, grant := core.Detach(d.context.Context), &set.call.grant
	costs := make([]int64, len(set.checks))
	for i, check := range set.checks {
		costs[i] = e.getSettledCost(set, check)
		if check.CountFailures && set.refusal.Status == 0 && costs[i] > 0 {
			_ = check.Limiter.recordFailure(ctx, check.Subject) // the rule still counts the failure
		}
	}
	var err error
	if grant.ID != "" {
		err = grant.Settle(ctx, costs...)
	} else {
		err = grant.Done(ctx)
		for i, check := range set.checks {
			err = errors.Join(err, correctCharge(ctx, check, grant.Each[i], costs[i]))
		}
	}
	if stored := set.getStoredCheck(); stored != nil && err != nil {
		e.breaker.recordCall(ctx, e.timeouts.timeout, stored.getCharge(), err)
	}
}

// correctCharge changes a charge that was not reserved to finalCost.
func correctCharge(ctx context.Context, check *layerCheck, taken Result, finalCost int64) (err error) {
	switch rule := &check.Limiter.rule; {
	case !rule.isStored() || rule.holdsSlots():
	case finalCost > check.Cost:
		_, err = ChargeAll(ctx, check.Limiter.Charge(check.Subject, finalCost-check.Cost))
	case finalCost < check.Cost && rule.algorithm != leakyBucket:
		_, err = check.Limiter.RefundN(ctx, taken, check.Cost-finalCost)
	}
	return err
}
