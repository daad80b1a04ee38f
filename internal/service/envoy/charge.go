package envoy

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"

	descriptorpb "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"

	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

// ChargingMode says which descriptors within their limits are charged for a request that another one refuses.
// A descriptor that exceeds its own limit is always charged.
type ChargingMode int

const (
	// ChargeReportedUsage charges those that have their own hits_addend. Envoy reports usage that way after
	// a response, when a refusal prevents nothing.
	ChargeReportedUsage ChargingMode = iota
	// ChargeNone charges none of them.
	ChargeNone
	// ChargeAll charges all of them.
	ChargeAll
)

func (m ChargingMode) isUnconditional(descriptor *descriptorpb.RateLimitDescriptor) bool {
	return m == ChargeAll || m == ChargeReportedUsage && descriptor.GetHitsAddend().GetValue() > 0
}

// chargeChecks sets the result of every limited check.
//
// Usually all of them form one atomic script call. Checks that cannot share a call are sent separately, and if the
// request is then refused, their hits are refunded.
func (s *Server) chargeChecks(ctx context.Context, checks []check) error {
	pending := make([]*check, 0, len(checks))
	for i := range checks {
		if checks[i].isLimited() {
			pending = append(pending, &checks[i])
		}
	}
	var err error
	for len(pending) > 0 && err == nil {
		var distinct []*check
		distinct, pending = splitRepeatedSubjects(pending)
		err = chargeDistinct(ctx, distinct)
	}
	// After a failure Envoy may forward the request, so the hits that were taken stay.
	if err == nil && isRefused(checks) {
		s.refundChecks(ctx, checks)
	}
	return err
}

// splitRepeatedSubjects separates the first check of each subject from the later ones, which must see its result.
func splitRepeatedSubjects(checks []*check) (distinct, repeated []*check) {
	distinct = checks[:0]
	for _, c := range checks {
		if slices.ContainsFunc(distinct, func(earlier *check) bool { return earlier.subject == c.subject }) {
			repeated = append(repeated, c)
		} else {
			distinct = append(distinct, c)
		}
	}
	return distinct, repeated
}

// isIndependent reports whether the check must stay out of an all-or-nothing call, because its refusal does not
// refuse the request, or because it is charged whatever the others decide. A limit of 0 stays out because it would
// reduce the call to a read.
func (c *check) isIndependent() bool {
	return c.limit.isShadow || c.limit.isQuota || c.isUnconditional || c.limit.description.RequestsPerUnit == 0
}

func chargeDistinct(ctx context.Context, checks []*check) error {
	if len(checks) == 1 || len(checks) <= ratelimit.MaxCharges && !slices.ContainsFunc(checks, (*check).isIndependent) {
		return chargeGroup(ctx, checks)
	}
	var groups [][]*check
	var dependent []*check
	for i, c := range checks {
		if c.isIndependent() {
			groups = append(groups, checks[i:i+1])
		} else {
			dependent = append(dependent, c)
		}
	}
	return chargeConcurrently(ctx, slices.AppendSeq(groups, slices.Chunk(dependent, ratelimit.MaxCharges)))
}

// chargeGroup charges up to ratelimit.MaxCharges checks: atomically, unless their keys are in different cluster slots.
func chargeGroup(ctx context.Context, group []*check) error {
	if len(group) == 1 {
		if isDecided, err := takeIfWithinLimit(ctx, group[0]); isDecided {
			return err
		}
	}
	charges := make([]ratelimit.Charge, 0, ratelimit.MaxCharges)
	for _, c := range group {
		charges = append(charges, c.limit.limiter.Charge(c.subject, c.hits))
	}
	verdict, err := ratelimit.OverdrawAll(ctx, charges...)
	if errors.Is(err, loader.ErrCrossSlot) && len(group) > 1 {
		return chargeConcurrently(ctx, slices.Collect(slices.Chunk(group, 1)))
	}
	if err != nil {
		return err
	}
	for i, c := range group {
		c.result, c.isCharged = verdict.Each[i], verdict.Allowed && c.hits > 0
		if c.hits == 0 { // the library allows a cost of 0 even in debt
			c.result.Allowed = c.result.Allowed && c.result.Used <= c.limit.limiter.Rule().Capacity()
		}
	}
	if len(group) == 1 {
		group[0].limit.wasLastRefused.Store(!verdict.Allowed)
	}
	return nil
}

// takeIfWithinLimit tries the algorithm's own script, which costs Redis less than OverdrawAll and merges across cluster
// slots. That script does not charge a refusal, so a refused check is left undecided. While a limit is refusing,
// the attempt is skipped to save the second round trip.
func takeIfWithinLimit(ctx context.Context, c *check) (isDecided bool, err error) {
	if c.hits == 0 || c.hits > c.limit.limiter.Rule().Capacity() || c.limit.wasLastRefused.Load() {
		return false, nil
	}
	c.result, err = c.limit.limiter.AllowN(ctx, c.subject, c.hits)
	c.isCharged = c.result.Allowed
	return c.isCharged || err != nil, err
}

func chargeConcurrently(ctx context.Context, groups [][]*check) error {
	return runConcurrently(groups, func(group []*check) error { return chargeGroup(ctx, group) })
}

// refundChecks returns the hits of a refused request. A failed refund does not change the decision.
func (s *Server) refundChecks(ctx context.Context, checks []check) {
	var refundable []*check
	for i := range checks {
		if checks[i].isCharged && !checks[i].isUnconditional {
			refundable = append(refundable, &checks[i])
		}
	}
	err := runConcurrently(refundable, func(c *check) error {
		result, err := c.limit.limiter.Refund(ctx, c.result)
		if err == nil {
			c.result.Remaining, c.result.ResetAfter = result.Remaining, result.ResetAfter
		}
		return err
	})
	// Repeated descriptors all report the state after the last of their refunds.
	for _, c := range refundable {
		for _, other := range refundable {
			if other.limit == c.limit && other.subject == c.subject && other.result.Remaining > c.result.Remaining {
				c.result = other.result
			}
		}
	}
	if err != nil {
		s.errorLogRate.Do(func() { s.logger.Warn("the hits of a refused request were not refunded", "error", err) })
	}
}

// runConcurrently calls run for all items at once, so that the client sends them in one round trip. It returns the
// error of the first item that has one.
func runConcurrently[T any](items []T, run func(T) error) error {
	if len(items) == 0 {
		return nil
	}
	errs := make([]error, len(items))
	var others sync.WaitGroup
	for i := 1; i < len(items); i++ {
		others.Go(func() { errs[i] = run(items[i]) })
	}
	errs[0] = run(items[0])
	others.Wait()
	return cmp.Or(errs...)
}
