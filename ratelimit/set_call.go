package ratelimit

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/loader"
)

// A setCall is one operation of the script multi_limit.
type setCall struct {
	operation         string
	options           []any
	mayExceedCapacity bool
	reservationID     string
	holder            string // of the InFlight slots; by default a new one
	// maxDelay, if hasMaxDelay is set, makes a leaky bucket refuse a later turn.
	maxDelay    time.Duration
	hasMaxDelay bool
}

func (c *setCall) isTake() bool { return c.operation == "TAKE" || c.operation == "RESERVE" }

// mayRefuse reports whether bans and grants apply.
func (c *setCall) mayRefuse() bool { return c.isTake() || c.operation == "PEEK" }

// usesCurrentRule is false where the charges already have the rules of a reservation or an in-flight slot.
func (c *setCall) usesCurrentRule() bool { return c.reservationID == "" && c.holder == "" }

// decideSet validates the charges, and runs call on them under their stored policy.
func decideSet(ctx context.Context, charges []Charge, call setCall) (verdict Verdict, err error) {
	var keyBuffer [4]string
	hasPolicy := slices.ContainsFunc(charges, Charge.hasPolicy)
	if hasPolicy && call.usesCurrentRule() {
		if charges, err = resolveCharges(ctx, charges); err != nil {
			return Verdict{}, err
		}
	}
	keys, err := validateCharges(keyBuffer[:0], charges, call.mayExceedCapacity)
	if err != nil {
		return Verdict{}, err
	}
	if charges[0].limiter.getCore().HasObserver() && call.isTake() {
		defer emitSetDecision(ctx, time.Now(), charges, &verdict, &err)
	}
	if slices.ContainsFunc(charges, Charge.hasCache) {
		return runSetWithCache(ctx, charges, keys, call)
	}
	if hasPolicy && call.mayRefuse() {
		return runSetWithPolicy(ctx, charges, keys, call)
	}
	return runSet(ctx, charges, keys, call)
}

// runSet makes one script call. Charges whose rule allows all or nothing are decided here.
func runSet(ctx context.Context, charges []Charge, keys []string, call setCall) (Verdict, error) {
	verdict := Verdict{Each: make([]Result, len(charges))}
	verdict.Allowed, verdict.Limit, verdict.Remaining = true, Unlimited().limit, Unlimited().capacity
	for i, charge := range charges {
		verdict.Each[i] = charge.limiter.rule.getStaticResult()
		if !verdict.Each[i].Allowed && call.mayRefuse() {
			verdict.Result, verdict.RefusedBy = verdict.Each[i], charge.limiter.name
		}
	}
	if len(keys) == 0 {
		return verdict, nil
	}
	if !verdict.Allowed {
		call = setCall{operation: "PEEK"} // for the other limiters' states
	} else if call.reservationID != "" {
		keys = append(keys, buildReservationKey(charges[0].limiter.getCore(), keys[0], call.reservationID))
	}

	var slots *heldSlots
	if !slices.ContainsFunc(charges, Charge.holdsSlots) {
		call.holder = ""
	} else if call.isTake() {
		if call.holder == "" {
			call.holder = rand.Text()
		}
		slots = newHeldSlots(charges, call.holder)
	}
	reply, err := callMultiLimit(ctx, charges, keys, &call)
	if err != nil {
		if slots != nil && errors.Is(err, loader.ErrUnknownOutcome) {
			go slots.releaseAfterLateReply(ctx, err)
		}
		return Verdict{}, err
	}
	verdict.readReply(reply, charges, keys, &call)
	if slots != nil && verdict.Allowed {
		slots.attachTo(ctx, &verdict, charges)
	}
	return verdict, nil
}

// validateCharges appends the keys of the charges that Redis decides.
func validateCharges(keys []string, charges []Charge, mayExceedCapacity bool) ([]string, error) {
	if len(charges) == 0 || len(charges) > MaxCharges {
		return nil, fmt.Errorf("%w: a set has 1 to %d charges, not %d", loader.ErrBadArgument, MaxCharges, len(charges))
	}
	for _, charge := range charges {
		if charge.limiter == nil || charge.limiter.client != charges[0].limiter.client {
			return nil, fmt.Errorf("%w: the charges of a set must be from limiters of one client", loader.ErrBadArgument)
		}
		units := charge.units
		if mayExceedCapacity && units <= maxUnits {
			units = min(units, 0)
		}
		key, err := charge.limiter.validateCost(charge.subject, units)
		if err != nil {
			return nil, err
		}
		if charge.limiter.rule.isStored() {
			keys = append(keys, key)
		}
	}
	return keys, nil
}

func callMultiLimit(ctx context.Context, charges []Charge, keys []string, call *setCall) (loader.Reply, error) {
	if call.mayRefuse() {
		keys = insertBanKeys(keys, charges)
	}
	for attempt := 0; ; attempt++ {
		var buffer [40]any
		args := append(append(buffer[:0], call.operation, "DETAIL", "WITHDEBT"), call.options...)
		if call.operation == "TAKE" {
			args = append(args, "WITHTIME")
		}
		if call.holder != "" {
			args = append(args, "HOLDER", call.holder)
		}
		for _, charge := range charges {
			if rule := &charge.limiter.rule; rule.isStored() {
				units := charge.units
				if call.operation == "PEEK" {
					units = min(units, rule.getMaxCost()) // it may stand in for an overdraw
				}
				args = charge.limiter.appendRule(append(args, "RULE", rule.algorithm), units)
				if call.hasMaxDelay && rule.algorithm == leakyBucket {
					args = append(args, "WITHIN", call.maxDelay.Milliseconds())
				}
				if charge.hasBan() && call.mayRefuse() {
					args = charge.limiter.ban.appendClause(args, charge.limiter.getViolationsPerRefusal())
				}
			}
		}
		reply, err := charges[0].limiter.client.Call(ctx, "multi_limit", keys, args...)
		isStale := false
		for _, charge := range charges {
			isStale = charge.limiter.learnServerTime(err) || isStale
		}
		if !isStale || attempt == maxWindowRetries {
			return reply, err
		}
	}
}

func (v *Verdict) readReply(reply loader.Reply, charges []Charge, keys []string, call *setCall) {
	allowed, isBlocked, refusedBy := reply.Int(field.VerdictAllowed) == 1, !v.Allowed, int(reply.Int(field.VerdictRefusedBy))
	keyIndex, clauseCount, isBanned := 0, 0, false
	for i, charge := range charges {
		rule := &charge.limiter.rule
		if !rule.isStored() {
			continue
		}
		detail, previousCount := field.VerdictFieldCount+clauseCount*field.DetailFieldCount, clauseCount
		remaining, waitMs := reply.Int(detail+field.DetailRemaining), reply.Int(detail+field.DetailWaitMs)
		v.Each[i] = rule.newResult(waitMs == 0, remaining, waitMs, reply.Int(detail+field.DetailResetMs))
		if clauseCount++; charge.hasBan() && call.mayRefuse() {
			v.Each[i].applyBan(convertMilliseconds(reply.Int(detail + field.DetailFieldCount + field.DetailWaitMs)))
			clauseCount, isBanned = clauseCount+1, isBanned || v.Each[i].Banned
		}
		if allowed && call.operation == "TAKE" {
			v.Each[i].receipt = charge.limiter.newReceipt(keys[keyIndex], charge.units, reply.Int(reply.Len()-1))
		}
		if keyIndex++; !isBlocked && (keyIndex == 1 || v.Each[i].Remaining < v.Remaining) {
			v.Result = rule.newResult(allowed, remaining, reply.Int(field.VerdictWaitMs), reply.Int(field.VerdictResetMs))
			v.Remaining = v.Each[i].Remaining
		}
		if !isBlocked && previousCount < refusedBy && refusedBy <= clauseCount {
			v.RefusedBy = charge.limiter.name
		}
	}
	v.Banned = isBanned
}

// emitSetDecision reports a refusal under the limiter that refused, and anything else under each.
func emitSetDecision(ctx context.Context, startedAt time.Time, charges []Charge, verdict *Verdict, err *error) {
	for i, charge := range charges {
		name := charge.limiter.name
		isReported := slices.ContainsFunc(charges[:i], func(c Charge) bool { return c.limiter.name == name })
		if !isReported && (verdict.RefusedBy == "" || verdict.RefusedBy == name) {
			charge.limiter.emitDecision(ctx, startedAt, &verdict.Result, err)
		}
	}
}
