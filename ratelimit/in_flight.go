package ratelimit

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/lease"
)

const (
	maxSlots         = 1_000_000
	defaultSlotLease = 10 * time.Second
	minSlotLease     = 100 * time.Millisecond
)

var errSlotEnded = errors.New("ratelimit: the in-flight slot is no longer held")

// SlotLease is how long an InFlight slot outlives a process that has died. The default is 10 s, and the minimum 100 ms.
func SlotLease(duration time.Duration) RuleOption { return RuleOption{"SlotLease", int64(duration)} }

// InFlight allows n requests to run at once, up to 1,000,000. An allowed request holds one slot, which is renewed in
// the background until Result.Done or Settle releases it. Its option is SlotLease.
func InFlight(n int64, options ...RuleOption) Rule {
	duration := defaultSlotLease
	if value, isGiven := getOptionValue(options, "SlotLease"); isGiven {
		duration = time.Duration(value)
	}
	r := newRule(inFlight, "if", n, duration, options, "SlotLease")
	r.checkRange("limit", n, 1, maxSlots)
	r.checkRange("slot lease in milliseconds", duration.Milliseconds(), minSlotLease.Milliseconds(), maxPeriod.Milliseconds())
	return r
}

func (r *Rule) holdsSlots() bool { return r.algorithm == inFlight }

func (c Charge) holdsSlots() bool { return c.limiter.rule.holdsSlots() }

// Done releases the InFlight slots that the request holds: after AllowAll or Reserve, those of every charge. It does
// nothing if there are none, or if they have been released. It works on a cancelled context. If it fails, the slots
// expire within one lease.
func (r Result) Done(ctx context.Context) error {
	if !r.slots.stopRenewal() {
		return nil
	}
	return r.slots.releaseSlots(ctx)
}

// heldSlots is the InFlight slots of one request.
type heldSlots struct {
	charges   []Charge
	holder    string
	sentAt    time.Time
	lease     *lease.Lease
	isStopped atomic.Bool
}

// newHeldSlots returns nil if the charges take no slot.
func newHeldSlots(charges []Charge, holder string) *heldSlots {
	charges = slices.DeleteFunc(slices.Clone(charges), func(c Charge) bool { return !c.holdsSlots() || c.units == 0 })
	if len(charges) == 0 {
		return nil
	}
	return &heldSlots{charges: charges, holder: holder, sentAt: charges[0].limiter.getCore().GetClock().Now()}
}

// attachTo starts the renewals, and lets the verdict and the results of its InFlight charges release the slots.
func (s *heldSlots) attachTo(ctx context.Context, verdict *Verdict, charges []Charge) {
	duration := maxPeriod
	for i, charge := range charges {
		if charge.holdsSlots() {
			verdict.Each[i].slots, duration = s, min(duration, charge.limiter.rule.period)
		}
	}
	verdict.slots = s
	s.lease = lease.Start(ctx, s.sentAt, lease.Config{
		Clock: s.charges[0].limiter.getCore().GetClock(), Duration: duration, ErrLost: errSlotEnded,
		Renew: func(ctx context.Context) (bool, error) {
			verdict, err := decideSet(ctx, s.charges, setCall{operation: "RENEW", holder: s.holder})
			return verdict.Allowed, err
		},
	})
}

// stopRenewal reports whether there are slots, and this is the first call.
func (s *heldSlots) stopRenewal() bool {
	if s == nil || s.isStopped.Swap(true) {
		return false
	}
	_ = s.lease.Stop(errSlotEnded) // a lease that was lost needs its release too: Redis may still have it
	return true
}

func (s *heldSlots) releaseSlots(ctx context.Context) error {
	_, err := core.RunDetached(ctx, func(ctx context.Context) (Verdict, error) {
		return decideSet(ctx, s.charges, setCall{operation: "RELEASE", holder: s.holder})
	})
	return err
}

// releaseAfterLateReply frees the slots of a take whose caller never learnt its outcome.
func (s *heldSlots) releaseAfterLateReply(ctx context.Context, takeErr error) {
	ctx = core.Detach(ctx)
	if pending, isPending := errors.AsType[*core.PendingCall](takeErr); isPending {
		_, _ = pending.AwaitReply(ctx) // only so that the release cannot overtake the take
	}
	_ = s.releaseSlots(ctx) // on failure the slots expire
}
