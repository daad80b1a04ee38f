package ratelimit

import (
	"context"
	"time"
)

// MaxCharges is the maximum number of charges in one call of AllowAll or Reserve.
const MaxCharges = 16

// Charge is a cost to one subject of one limiter.
type Charge struct {
	limiter *Limiter
	subject string
	units   int64
}

// Charge names a cost for AllowAll, Reserve or Settle. It may be 0.
func (l *Limiter) Charge(subject string, units int64) Charge { return Charge{l, subject, units} }

// Verdict is the decision on several charges. Its Result has the longest waits, and the Limit, Used and Remaining of
// the charge with the least remaining.
type Verdict struct {
	Result
	// RefusedBy is the name of the refusing limiter with the longest wait, or empty.
	RefusedBy string
	// Each has the state after the call for each charge, in order. Allowed there says whether that charge
	// alone would have fitted. After AllowAll, Refund takes these results. After a refusal by a
	// LocalCache, a charge that was not evaluated has the zero Result.
	Each []Result

	grantUses []*grantUse
}

// AllowAll takes every charge, or none. The limiters may have any algorithms, and must share a client. On a
// cluster or ring they must be in one group (see InGroup), or the error is loader.ErrCrossSlot.
func AllowAll(ctx context.Context, charges ...Charge) (Verdict, error) {
	return decideSet(ctx, charges, setCall{operation: "TAKE"})
}

// PeekAll says whether AllowAll would pass, and takes nothing.
func PeekAll(ctx context.Context, charges ...Charge) (Verdict, error) {
	return decideSet(ctx, charges, setCall{operation: "PEEK"})
}

// OverdrawAll is AllowAll for usage that must be counted even if it is over the limit. A limiter that refuses is
// charged anyway, and the others are not. A cost above the capacity is a refusal, not an error.
func OverdrawAll(ctx context.Context, charges ...Charge) (Verdict, error) {
	return decideSet(ctx, charges, setCall{operation: "TAKE", options: []any{"OVERDRAW"}, mayExceedCapacity: true})
}

// ChargeAll records usage that has already happened. It charges every limiter, even past its capacity, and the
// subject is then refused until that debt has been refilled or has expired. It takes no InFlight slot.
func ChargeAll(ctx context.Context, charges ...Charge) (Verdict, error) {
	return decideSet(ctx, charges, setCall{operation: "CHARGE", mayExceedCapacity: true})
}

// chargePastUsage charges units that were used at usedAt, as far as they still count, and never into debt.
func chargePastUsage(ctx context.Context, charge Charge, usedAt time.Time) (Result, error) {
	options := []any{"AGE", max(0, charge.limiter.getCore().GetClock().Now().Sub(usedAt).Milliseconds()), "CLAMP"}
	return charge.limiter.decideAsSet(ctx, charge.subject, charge.units, setCall{operation: "CHARGE", options: options, mayExceedCapacity: true})
}

// decideAsSet runs an operation that only multi_limit has, on one charge.
func (l *Limiter) decideAsSet(ctx context.Context, subject string, units int64, call setCall) (Result, error) {
	verdict, err := decideSet(ctx, []Charge{{l, subject, units}}, call)
	if err != nil {
		return Result{}, err
	}
	verdict.Each[0].Delay = verdict.Delay
	return verdict.Each[0], nil
}
