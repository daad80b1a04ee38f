package limitcmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/internal/keyname"
)

// errStopScan makes scanKeys return nil at once.
var errStopScan = errors.New("the scan was stopped")

// scanKeys calls visit with each page of the keys that match pattern after the prefix, on every master. A page may be
// empty, and a key may occur twice.
func (a *app) scanKeys(ctx context.Context, pattern string, visit func(keys []string) error) error {
	masters, err := a.ListMasters(ctx)
	if err != nil {
		return err
	}
	for _, master := range masters {
		for cursor, isFirst := uint64(0), true; isFirst || cursor != 0; isFirst = false {
			var keys []string
			if keys, cursor, err = master.Scan(ctx, cursor, cli.EscapeGlob(a.GetKeyRoot())+pattern, 1000).Result(); err != nil {
				return cli.ClassifyError(fmt.Errorf("scanning %s: %w", cli.FormatNodeAddress(master.Options().Addr), err))
			}
			if err := visit(keys); errors.Is(err, errStopScan) {
				return nil
			} else if err != nil {
				return err
			}
		}
	}
	return nil
}

// scanStates is scanKeys for the target's limiter keys. The key of a ban stands for the key that it guards.
func (a *app) scanStates(ctx context.Context, t *target, pattern string, visit func(states []*limitState) error) error {
	return a.scanKeys(ctx, pattern, func(keys []string) error {
		var states []*limitState
		for _, key := range keys {
			if limitKey, isBan := keyname.ParseBanKey(a.Prefix, key); isBan {
				key = limitKey
			}
			if state := parseLimitKey(a.Prefix, key); state != nil && t.matchesState(state) {
				states = append(states, state)
			}
		}
		return visit(states)
	})
}

func buildNameGlob(name string) string { return cli.EscapeGlob(keyname.EscapeName(name)) }

// scanSubject returns the subject's keys, not yet inspected, under every algorithm and period.
func (a *app) scanSubject(ctx context.Context, t *target) ([]*limitState, error) {
	if err := keyname.ValidatePart("subject", t.subject); err != nil {
		return nil, err
	}
	byKey := map[string]*limitState{}
	pattern := "*" + buildNameGlob(t.name) + ":*:" + cli.EscapeGlob(keyname.EscapeSubject(t.subject)) + "*"
	err := a.scanStates(ctx, t, pattern, func(states []*limitState) error {
		for _, state := range states {
			if state.Subject == t.subject {
				byKey[state.Key] = state
			}
		}
		return nil
	})
	return slices.SortedFunc(maps.Values(byKey), compareStates), err
}

// findStates returns the subject's inspected states: in its group, or in any if the target has none.
func (a *app) findStates(ctx context.Context, t *target) ([]*limitState, error) {
	if t.ruleText != "" && t.name != "" {
		// A rule names a key. If that is in use, there is no need to scan for others.
		_, key, err := t.newLimiter(a.client)
		state := parseLimitKey(a.Prefix, key)
		if err != nil || state == nil {
			return nil, cmp.Or(err, fmt.Errorf("the rule %q stores nothing", t.ruleText))
		}
		if err := state.readUsage(ctx, a.client); err != nil || state.Used > 0 {
			return []*limitState{state}, err
		}
	}
	states, err := a.scanSubject(ctx, t)
	if err != nil {
		return nil, err
	}
	return states, a.readUsages(ctx, states)
}

// listPolicyNames returns the names of the limiters that have a stored policy.
func (a *app) listPolicyNames(ctx context.Context) (names []string, err error) {
	err = a.scanKeys(ctx, "policy:*", func(keys []string) error {
		for _, key := range keys {
			if name, isValid := keyname.ParsePolicyKey(a.Prefix, key); isValid {
				names = append(names, name)
			}
		}
		return nil
	})
	slices.Sort(names)
	return slices.Compact(names), err
}

// warnOfUnknownName prints the nearest limiter names, if name has neither state nor a stored policy.
func (a *app) warnOfUnknownName(ctx context.Context, name string) error {
	names := map[string]bool{}
	err := a.scanKeys(ctx, "*", func(keys []string) error {
		for _, key := range keys {
			if policyName, isPolicy := keyname.ParsePolicyKey(a.Prefix, key); isPolicy {
				names[policyName] = true
			} else if state := parseLimitKey(a.Prefix, key); state != nil {
				names[state.Limiter] = true
			}
		}
		if names[name] {
			return errStopScan
		}
		return nil
	})
	if err == nil && !names[name] {
		a.printWarning("no limiter named %q has state under the prefix %s%s", name, a.Prefix, formatNearestNames(name, slices.Collect(maps.Keys(names))))
	}
	return err
}

// formatNearestNames returns the end of a warning, with up to three of names.
func formatNearestNames(name string, names []string) string {
	if len(names) == 0 {
		return ""
	}
	getDistance := func(other string) int {
		return levenshtein.ComputeDistance(strings.ToLower(name), strings.ToLower(other))
	}
	slices.SortFunc(names, func(x, y string) int { return cmp.Or(getDistance(x)-getDistance(y), cmp.Compare(x, y)) })
	return fmt.Sprintf("; the nearest names are %q", names[:min(3, len(names))])
}

// printWarning is printed with --json too, because it points to a mistake in the command line.
func (a *app) printWarning(format string, values ...any) {
	fmt.Fprintln(a.Stderr, "scriptctl: warning:", cli.QuoteUnprintable(fmt.Sprintf(format, values...)))
}

// maxGroupScanPages keeps the check in requireGroup short on a large database.
const maxGroupScanPages = 100

// requireGroup fails if the target has no group and no state in key, while its limiter has state in a group.
func (a *app) requireGroup(ctx context.Context, t *target, key string) (err error) {
	if t.group != "" || a.Redis.Exists(ctx, key).Val() > 0 {
		return nil
	}
	pageCount := 0
	// A failure of the scan is ignored: the least ACL does not allow SCAN, and the command does not need it.
	_ = a.scanStates(ctx, t, "limit:{*}:"+buildNameGlob(t.name)+":*", func(states []*limitState) error {
		for _, state := range states {
			if state.Group != "" && (err == nil || state.Subject == t.subject) {
				err = fmt.Errorf("the limiter %q uses groups, such as %q: give --group, or --no-group for a subject outside any group", t.name, state.Group)
			}
		}
		if pageCount++; err != nil || pageCount == maxGroupScanPages {
			return errStopScan
		}
		return nil
	})
	return err
}
