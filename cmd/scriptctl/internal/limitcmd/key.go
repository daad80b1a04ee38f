package limitcmd

import (
	"errors"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/internal/keyname"
)

// A keyKind is what the letters of a key's tag stand for.
type keyKind struct {
	algorithm string
	// variant is the words that select this kind in a rule's text, besides the algorithm.
	variant string
	// calendarDays is set for a calendar quota, whose tag has no period.
	calendarDays int64
}

const inFlight = "in_flight"

var keyKinds = map[string]keyKind{
	"tb":    {algorithm: "token_bucket"},
	"ti":    {algorithm: "token_bucket", variant: " refill interval"},
	"lb":    {algorithm: "leaky_bucket"},
	"fw":    {algorithm: "fixed_window"},
	"fa":    {algorithm: "fixed_window", variant: " aligned"},
	"sl":    {algorithm: "sliding_log"},
	"sc":    {algorithm: "sliding_counter"},
	"if":    {algorithm: inFlight},
	"day":   {algorithm: "fixed_window", calendarDays: 1},
	"week":  {algorithm: "fixed_window", calendarDays: 7},
	"month": {algorithm: "fixed_window", calendarDays: 31},
}

const dayMs = 24 * 60 * 60 * 1000

// parseLimitKey returns nil for a key that no limiter would make.
func parseLimitKey(prefix, key string) *limitState {
	parsed, isValid := keyname.ParseKey(prefix, key)
	letters := strings.TrimRight(parsed.Tag, "0123456789")
	kind, isKnown := keyKinds[letters]
	if !isValid || !isKnown {
		return nil
	}
	state := &limitState{
		Key: key, Limiter: parsed.Name, Group: parsed.Group, Subject: parsed.Subject, Algorithm: kind.algorithm + kind.variant, kind: kind,
	}
	state.PeriodMs, _ = strconv.ParseInt(parsed.Tag[len(letters):], 10, 64)
	if kind.calendarDays > 0 {
		state.Algorithm, state.PeriodMs, state.calendarUnit = "calendar quota", kind.calendarDays*dayMs, letters
	}
	if state.PeriodMs < 1 || state.PeriodMs > 366*dayMs {
		return nil
	}
	return state
}

// AddKeyFlags adds the flags of "scriptctl key limit" to command, and returns the function that computes the key.
func AddKeyFlags(a *cli.App, command *cobra.Command) (getKey func(args []string) (string, error)) {
	var t target
	t.addRuleFlag(command)
	t.addSubjectFlags(command)
	return func(args []string) (string, error) {
		if err := t.parseArgs(args, a.Stdin); err != nil {
			return "", err
		}
		if t.rule.Period() == 0 {
			return "", errors.New("give a --rule with a period, such as 100/min: its algorithm and period are part of the key")
		}
		_, key, err := t.newLimiter(a.NewOfflineClient())
		return key, err
	}
}
