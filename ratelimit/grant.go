package ratelimit

import (
	"context"
	"errors"
	"slices"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/policystore"
	"github.com/sluice/sluice/loader"
)

// A grant's balance is in the policy's key, so that it survives a change of rule and needs no cluster slot in common
// with the subject's key. A request that its rule refuses therefore draws the shortfall in a call of its own, and is
// then decided again at the lower cost. Units are drawn before they are used, so a fault can lose units of one request
// but never admit more than was granted.

// A grantUse is what one charge has drawn from its subject's grant.
type grantUse struct {
	subject policystore.Subject
	grant   policystore.Grant
	// ruleUnits and drawnUnits add up to the charge's cost.
	ruleUnits, drawnUnits int64
	balance               int64
	isBalanceKnown        bool
}

// findGrant returns nil unless the subject has a grant with units, and the rule counts units that one can replace.
func (l *Limiter) findGrant(subject string) *grantUse {
	if l.policy == nil || !l.rule.isStored() || l.rule.holdsSlots() || l.rule.algorithm == leakyBucket {
		return nil
	}
	key, found := l.policy.findGrant(l.group, subject)
	if !found {
		return nil
	}
	return &grantUse{subject: key, grant: l.policy.store.GetGrant(key)}
}

func (l *Limiter) hasGrant(subject string) bool { return l.findGrant(subject) != nil }

// runSetWithPolicy is runSet for a take or a peek, with grants and refusal statistics.
func runSetWithPolicy(ctx context.Context, charges []Charge, keys []string, call setCall) (verdict Verdict, err error) {
	uses := make([]*grantUse, len(charges))
	for i, charge := range charges {
		if !call.mayExceedCapacity {
			uses[i] = charge.limiter.findGrant(charge.subject)
		}
	}
	if slices.ContainsFunc(uses, func(use *grantUse) bool { return use != nil }) {
		verdict, err = runSetWithGrants(ctx, charges, keys, call, uses)
	} else {
		verdict, err = runSet(ctx, charges, keys, call)
	}
	for i, result := range verdict.Each {
		if !result.Allowed && call.isTake() && uses[i] == nil {
			charges[i].limiter.countRefusals(charges[i].subject, 1)
		}
	}
	return verdict, err
}

func runSetWithGrants(ctx context.Context, charges []Charge, keys []string, call setCall, uses []*grantUse) (Verdict, error) {
	ruleCharges := slices.Clone(charges)
	for i, use := range uses {
		if use != nil {
			ruleCharges[i].limiter = charges[i].limiter.ignoreRefusals() // until the grant has refused too
		}
	}
	verdict, err := runSet(ctx, ruleCharges, keys, call)
	for err == nil && !verdict.Allowed && call.isTake() {
		var isCovered bool
		if isCovered, err = drawShortfalls(ctx, ruleCharges, verdict.Each, uses); !isCovered {
			break
		}
		if verdict, err = runSet(ctx, ruleCharges, keys, call); errors.Is(err, loader.ErrUnknownOutcome) {
			return Verdict{}, err // like the rule's units, the drawn ones stay charged
		}
	}
	for i, use := range uses {
		if use != nil && (err != nil || !verdict.Allowed) {
			use.returnDrawnUnits(ctx)
		}
		if use != nil && err == nil {
			use.ruleUnits = ruleCharges[i].units
			err = use.completeResult(ctx, &verdict.Each[i], charges[i], verdict.Allowed, call.isTake())
		}
	}
	if err != nil {
		return Verdict{}, err
	}
	verdict.summarizeResults(charges, call.isTake())
	verdict.grantUses = uses
	return verdict, nil
}

// drawShortfalls moves the units that each refusing rule lacks from its charge to its grant. It reports whether that
// succeeded for all of them.
func drawShortfalls(ctx context.Context, ruleCharges []Charge, results []Result, uses []*grantUse) (isCovered bool, err error) {
	for i, result := range results {
		if !result.Allowed && (uses[i] == nil || result.Banned || ruleCharges[i].units <= result.Remaining) {
			return false, nil
		}
	}
	for i, use := range uses {
		if results[i].Allowed {
			continue
		}
		drawn, balance, err := use.grant.Draw(ctx, ruleCharges[i].units-results[i].Remaining)
		if use.balance, use.isBalanceKnown = balance, err == nil; drawn == 0 {
			return false, err
		}
		use.drawnUnits += drawn
		ruleCharges[i].units -= drawn
	}
	return true, nil
}

func (u *grantUse) returnDrawnUnits(ctx context.Context) {
	if units := u.drawnUnits; units > 0 {
		// A failure loses the units, which is the safe side.
		_, _ = core.RunDetached(ctx, func(ctx context.Context) (int64, error) { return u.grant.Return(ctx, units) })
		u.balance, u.drawnUnits = u.balance+units, 0
	}
}

// completeResult turns the rule's result into that of the rule and the grant together.
func (u *grantUse) completeResult(ctx context.Context, result *Result, charge Charge, isSetAllowed, isTake bool) (err error) {
	if !u.isBalanceKnown && !result.Banned {
		// An allowed set has been charged, so its result must reach the caller even without the balance.
		if u.balance, err = u.grant.ReadBalance(ctx); err != nil && !isSetAllowed {
			return err
		}
	}
	if !result.Banned {
		result.Remaining += u.balance
	}
	if !result.Allowed && !result.Banned && charge.units <= result.Remaining {
		result.Allowed, result.RetryAfter = true, 0
	}
	if r := result.receipt; r != nil {
		r.limiter, r.grantUse, r.isZeroCost = charge.limiter, u, charge.units == 0
		r.refundable.Store(charge.units)
	}
	if !result.Allowed && isTake {
		ban, _ := charge.limiter.recordRefusals(ctx, charge.subject, 1) // the request is refused in any case
		result.applyBan(ban.RetryAfter)
	}
	return nil
}

// summarizeResults derives the verdict's own fields from Each again. A take keeps its outcome.
func (v *Verdict) summarizeResults(charges []Charge, isTake bool) {
	v.RefusedBy, v.RetryAfter = "", 0
	isFirst := true
	for i, result := range v.Each {
		if result.isEvaluated() && (isFirst || result.Remaining < v.Remaining) {
			v.Limit, v.Used, v.Remaining, isFirst = result.Limit, result.Used, result.Remaining, false
		}
		if !result.Allowed && result.RetryAfter > v.RetryAfter {
			v.RefusedBy, v.RetryAfter = charges[i].limiter.name, result.RetryAfter
		}
		v.Banned = v.Banned || result.Banned
	}
	v.Allowed = v.Allowed || !isTake && v.RefusedBy == ""
}

// refundWithGrant returns n of the unrefunded units: to the grant first, because that was used last.
func (r *receipt) refundWithGrant(ctx context.Context, n, unrefunded int64) (Result, error) {
	grantUnits := min(n, max(0, unrefunded-r.grantUse.ruleUnits))
	balance, err := r.grantUse.grant.Return(ctx, grantUnits)
	if err != nil {
		if !errors.Is(err, loader.ErrUnknownOutcome) {
			r.refundable.Add(n)
		}
		return Result{}, err
	}
	result, err := r.refundToRule(ctx, n-grantUnits, unrefunded-grantUnits)
	if err == nil {
		result.Remaining += balance
	}
	return result, err
}
