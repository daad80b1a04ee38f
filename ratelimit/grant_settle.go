package ratelimit

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/policystore"
	"github.com/sluice/sluice/loader"
)

// grantUseFormat is one charge in the GRANTS part of a reservation's ID: its index, the units of its rule and of its
// grant, and whether that is the grant of its group.
const grantUseFormat = "%d_%d_%d_%t"

// formatGrantUses returns the suffix of a reservation's ID, which is empty if no grant was drawn from.
func formatGrantUses(uses []*grantUse) (suffix string) {
	for i, use := range uses {
		if use != nil && use.drawnUnits > 0 {
			suffix += rulesSeparator + fmt.Sprintf(grantUseFormat, i, use.ruleUnits, use.drawnUnits, use.subject.Group != "")
		}
	}
	return suffix
}

func parseGrantUses(text string, charges []Charge) (map[int]*grantUse, error) {
	uses := map[int]*grantUse{}
	for part := range strings.SplitSeq(text, rulesSeparator) {
		var index int
		var isGrouped bool
		use := &grantUse{}
		_, err := fmt.Sscanf(strings.ReplaceAll(part, "_", " "), strings.ReplaceAll(grantUseFormat, "_", " "), &index, &use.ruleUnits, &use.drawnUnits, &isGrouped)
		if err != nil || index < 0 || index >= len(charges) || min(use.ruleUnits, use.drawnUnits) < 0 || max(use.ruleUnits, use.drawnUnits) > MaxLimit {
			return nil, fmt.Errorf("%w: the reservation ID ends in %q, which Reserve does not write", loader.ErrBadState, text)
		}
		limiter := charges[index].limiter
		if use.subject.Name = charges[index].subject; isGrouped {
			use.subject.Group = limiter.group
		}
		use.grant, uses[index] = policystore.New(limiter.getCore(), limiter.name).GetGrant(use.subject), use
	}
	return uses, nil
}

// settleWithGrants settles the rules first. Only the call that closes the reservation corrects the grants.
func settleWithGrants(ctx context.Context, actual []Charge, call setCall, grantsText string) (Verdict, error) {
	uses, err := parseGrantUses(grantsText, actual)
	if err != nil {
		return Verdict{}, err
	}
	ruleCharges := slices.Clone(actual)
	for i, use := range uses {
		ruleCharges[i].units = min(actual[i].units, use.ruleUnits)
	}
	verdict, err := decideSet(ctx, ruleCharges, call)
	if err != nil || !verdict.Allowed {
		return verdict, err
	}
	for i, use := range uses {
		err = errors.Join(err, use.correctUnits(ctx, actual[i], actual[i].units-ruleCharges[i].units))
	}
	return verdict, err
}

// correctUnits changes what was drawn to units. An overrun that the grant cannot cover becomes debt under the rule.
func (u *grantUse) correctUnits(ctx context.Context, charge Charge, units int64) error {
	overrun := units - u.drawnUnits
	if overrun <= 0 {
		_, err := u.grant.Return(ctx, -overrun)
		return err
	}
	drawn, _, err := u.grant.DrawUpTo(ctx, overrun)
	if err == nil && drawn < overrun {
		_, err = ChargeAll(ctx, charge.limiter.pinRule(charge.limiter.rule).Charge(charge.subject, overrun-drawn))
	}
	return err
}
