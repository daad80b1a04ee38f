package ratelimit

import "slices"

// reuseOuterCharges lowers each cost by what an enclosing middleware has charged to the same limit for this
// request. An outer charge is reused once, so the subrequests of a batch endpoint each pay.
func (d *Decision) reuseOuterCharges() {
	for outer := range iterateOpenDecisions(d.context.Context) {
		for i := range outer.checks {
			paid := &outer.checks[i]
			if isCharged := paid.result.Allowed || paid.isExcluded && paid.outerCost > 0; !isCharged || paid.isReused {
				continue
			}
			index := slices.IndexFunc(d.checks, func(check layerCheck) bool { return check.outerCost == 0 && paid.coversLayer(&check.Layer) })
			if index < 0 {
				continue
			}
			check := &d.checks[index]
			paid.isReused, check.outerCost = true, paid.outerCost+paid.Cost
			check.Cost = max(0, check.Cost-check.outerCost)
			check.finalCost = check.Cost
			// An outer layer in shadow mode has sent no fields, so this one still reads the state.
			check.isExcluded = check.Cost == 0 && !paid.Shadow && !outer.enforcer.isShadow
		}
	}
}

// coversLayer reports whether c's charge counts as that of inner. A charge that is refunded on success does
// not cover one that is not. An invalid cost is left for validation to refuse.
func (c *layerCheck) coversLayer(inner *Layer) bool {
	rule, innerRule := &c.Limiter.rule, &inner.Limiter.rule
	return c.Limiter.client == inner.Limiter.client && c.hasSameKey(inner) &&
		rule.limit == innerRule.limit && rule.capacity == innerRule.capacity &&
		(!c.CountFailures || inner.CountFailures) && inner.Cost > 0 && inner.Cost <= rule.capacity
}
