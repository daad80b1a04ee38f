package ratelimit

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"strings"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/loader"
)

// An ID is "RANDOM-CHECKSUM.RULES". RULES is the text of each rule that the reservation was made under, in base64.
// Release 0.1.0 made IDs without that part. One more part follows for each charge that drew on a grant.
const (
	rulesSeparator = "."
	ruleSeparator  = ";"
	maxIDLength    = 4096
)

// Reservation is a Verdict on estimated costs. Unless it is settled within a day, they stay charged.
type Reservation struct {
	Verdict
	// ID lets another process settle it, with the function Settle. It is empty if the reservation was refused.
	ID string

	charges []Charge
}

// Reserve is AllowAll for costs that are known only afterwards, such as a model's tokens.
func Reserve(ctx context.Context, estimates ...Charge) (Reservation, error) {
	if slices.ContainsFunc(estimates, func(c Charge) bool { return c.limiter == nil }) {
		_, err := validateCharges(nil, estimates, false)
		return Reservation{}, err
	}
	estimates, err := resolveCharges(ctx, estimates)
	if err != nil {
		return Reservation{}, err
	}
	var texts []byte
	for _, charge := range estimates {
		texts = append(append(texts, charge.limiter.rule.String()...), ruleSeparator...)
	}
	holder, rules := rand.Text(), base64.RawURLEncoding.EncodeToString(texts)
	id := holder + computeChecksum(estimates, rules)
	verdict, err := decideSet(ctx, estimates, setCall{operation: "RESERVE", reservationID: id, holder: holder})
	if !verdict.Allowed {
		return Reservation{Verdict: verdict}, err
	}
	return Reservation{verdict, id + rulesSeparator + rules + formatGrantUses(verdict.grantUses), estimates}, nil
}

// Settle is the function Settle, given one real cost for each charge of the reservation, in order.
func (r Reservation) Settle(ctx context.Context, units ...int64) error {
	if r.ID == "" || len(units) != len(r.charges) {
		return fmt.Errorf("%w: the reservation has %d charges to settle, not %d", loader.ErrBadArgument, len(r.charges), len(units))
	}
	actual := slices.Clone(r.charges)
	for i := range actual {
		actual[i].units = units[i]
	}
	if _, err := validateCharges(make([]string, 0, len(actual)), actual, true); err != nil {
		return err
	}
	r.slots.stopRenewal()
	return settleCharges(ctx, r.ID, actual)
}

// Settle corrects a reservation to the real costs, and releases its InFlight slots. The charges name the limiters,
// groups and subjects of Reserve, in the same order; others get loader.ErrBadState. It uses the rules that the
// reservation was made under, whichever the limiters have now.
//
// An overrun is charged now, even past the capacity, and the subject is refused until that debt has expired.
// What was not used is returned as far as it still counts, so never into a later window. Settling again, or
// after a day, does nothing. It works on a cancelled context.
func Settle(ctx context.Context, id string, actual ...Charge) error {
	if id == "" || len(id) > maxIDLength {
		return fmt.Errorf("%w: the reservation ID must be 1 to %d bytes long, not %d", loader.ErrBadArgument, maxIDLength, len(id))
	}
	if _, err := validateCharges(nil, actual, true); err != nil {
		return err
	}
	actual = slices.Clone(actual)
	head, rest, _ := strings.Cut(id, rulesSeparator)
	rules, _, _ := strings.Cut(rest, rulesSeparator)
	if !restoreRules(actual, rules) || !strings.HasSuffix(head, computeChecksum(actual, rules)) {
		return fmt.Errorf("%w: the reservation %q was not made on these limiters and subjects", loader.ErrBadState, id)
	}
	return settleCharges(ctx, id, actual)
}

func settleCharges(ctx context.Context, id string, actual []Charge) error {
	call := setCall{operation: "SETTLE", mayExceedCapacity: true}
	parts := strings.SplitN(id, rulesSeparator, 3)
	call.reservationID = parts[0]
	call.holder, _, _ = strings.Cut(id, "-")
	_, err := core.RunDetached(ctx, func(ctx context.Context) (Verdict, error) {
		if len(parts) == 3 {
			return settleWithGrants(ctx, actual, call, parts[2])
		}
		return decideSet(ctx, actual, call)
	})
	return err
}

// restoreRules gives each charge the rule that an ID names for it. It reports whether the ID names one rule each.
func restoreRules(charges []Charge, encoded string) bool {
	if encoded == "" {
		return true
	}
	decoded, err := base64.RawURLEncoding.DecodeString(encoded)
	texts := strings.Split(strings.TrimSuffix(string(decoded), ruleSeparator), ruleSeparator)
	if err != nil || len(texts) != len(charges) {
		return false
	}
	for i, text := range texts {
		if text != charges[i].limiter.rule.String() {
			rule, err := ParseRule(text)
			if err != nil {
				return false
			}
			charges[i].limiter = charges[i].limiter.WithRule(rule)
		}
	}
	return true
}

// computeChecksum covers the rules and the first key. That key says where the reservation is stored, so under another
// key Redis would find none, and treat it as settled.
func computeChecksum(charges []Charge, rules string) string {
	var key string
	if index := slices.IndexFunc(charges, func(c Charge) bool { return c.limiter.rule.isStored() }); index >= 0 {
		key, _ = charges[index].limiter.Key(charges[index].subject) // validateCharges reports an invalid one
	}
	return "-" + strconv.FormatUint(uint64(crc32.ChecksumIEEE([]byte(key+rules))), 36)
}

// buildReservationKey shares the slot of the first charge's key, so that one rule needs no group.
func buildReservationKey(client *core.Client, firstKey, id string) string {
	return keyname.EscapeSubject(client.GetPrefix()) + ":reservation:{" + keyname.GetHashTag(firstKey) + "}:" + keyname.EscapeSubject(id)
}
