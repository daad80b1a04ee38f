package limitcmd

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/spell"
)

func (a *app) newShowCommand() *cobra.Command {
	t := &target{isNameOptional: true}
	command := &cobra.Command{
		Use:   "show [NAME] SUBJECT",
		Short: "Show a subject's usage, the rule that applies and whether it is refused",
		Long: `Finds the subject's state under any algorithm, period and group, and without NAME in every limiter. It changes nothing.
For a limiter without a stored policy, --rule supplies the rule. One that names no algorithm is read as the stored one.`,
		Example: "  scriptctl limit show user:42\n  scriptctl limit show api --secret \"$API_KEY\" --rule 100/min",
		Args:    cli.RequireArgs(1, 2),
		RunE:    a.wrapAction(t, func(ctx context.Context, _ []string) error { return a.showSubject(ctx, t) }),
	}
	t.addRuleFlag(command)
	t.addSubjectFlags(command)
	return command
}

func (a *app) showSubject(ctx context.Context, t *target) error {
	states, err := a.findStates(ctx, t)
	if err != nil {
		return err
	}
	if states, err = a.appendPolicyStates(ctx, t, states); err != nil {
		return err
	}
	if err := a.explainStates(ctx, states, t.ruleText); err != nil {
		return err
	}
	switch hasDecision := slices.ContainsFunc(states, func(s *limitState) bool { return s.Decision != nil }); {
	case len(states) == 0:
		a.PrintNote("Nothing is stored for this subject under the prefix %s, so it has its whole limit. scriptctl limit list shows what is in use.", a.Prefix)
		if t.name != "" {
			err = a.warnOfUnknownName(ctx, t.name)
		}
	case !hasDecision && t.ruleText == "":
		a.PrintNote("With --rule, this also says whether the next request passes.")
	case !hasDecision:
		a.PrintNote("The subject has used nothing under that rule. Its state is under another algorithm or period.")
	}
	return cmp.Or(err, a.printStates(states, t.name == ""))
}

// appendPolicyStates adds a state for each stored rule under which the subject has no key yet.
func (a *app) appendPolicyStates(ctx context.Context, t *target, states []*limitState) (_ []*limitState, err error) {
	names := []string{t.name}
	if t.name == "" {
		if names, err = a.listPolicyNames(ctx); err != nil {
			return nil, err
		}
	}
	for _, name := range names {
		snapshot, err := a.readSnapshot(ctx, name)
		if err != nil {
			return nil, err
		}
		var groups []string
		for _, state := range states {
			if state.Limiter == name {
				groups = append(groups, state.Group)
			}
		}
		isInUse := t.name != "" || len(groups) > 0
		if len(groups) == 0 {
			groups = []string{t.group}
		}
		for _, group := range groups {
			explanation := snapshot.Explain(group, t.subject)
			isRelevant := explanation.Source != "" || t.ruleText == "" && (isInUse || explanation.GrantBalance > 0)
			added := &limitState{Limiter: name, Group: group, Subject: t.subject}
			added = cmp.Or(parseLimitKey(a.Prefix, a.buildKey(added, explanation.Rule)), added)
			isPresent := slices.ContainsFunc(states, func(s *limitState) bool { return s.Key == added.Key && s.Limiter == name && s.Group == group })
			if isRelevant && !isPresent && explanation.Rule.Err() == nil {
				states = append(states, added)
			}
		}
	}
	return states, nil
}

// printStates puts the highest usage first. Columns for stored policy appear only if a state has a value for them.
func (a *app) printStates(states []*limitState, hasLimiterColumn bool) error {
	slices.SortFunc(states, compareStates)
	hasRule := slices.ContainsFunc(states, func(s *limitState) bool { return s.Rule != "" })
	hasGrant := slices.ContainsFunc(states, func(s *limitState) bool { return s.GrantBalance > 0 })
	selectColumns := func(limiter, rule, source, grant any, common ...any) []any {
		if hasLimiterColumn {
			common[0] = limiter
		}
		if hasRule {
			common = append(common, rule, source)
		}
		if hasGrant {
			common = append(common, grant)
		}
		return common
	}
	var rows [][]any
	for _, s := range states {
		if rows == nil {
			rows = append(rows, selectColumns("LIMITER", "RULE", "SOURCE", "GRANT",
				"SUBJECT", "GROUP", "ALGORITHM", "PERIOD", "USED", "LIMIT", "CLEAR IN", "NEXT REQUEST"))
		}
		var limit, next any = "?", "?"
		if s.Limit > 0 {
			limit = s.Limit
		} else if s.Key == "" {
			limit = "-"
		}
		if s.Decision != nil {
			next = s.Decision
		} else if s.Foreign {
			next = "fails: the key has an unexpected type or format"
		}
		rows = append(rows, selectColumns(s.Limiter, cmp.Or(s.Rule, "-"), s.formatSource(), s.GrantBalance,
			s.Subject, cmp.Or(s.Group, "-"), cmp.Or(s.Algorithm, "-"), s.formatPeriod(), s.Used, limit, spell.Milliseconds(s.ResetMs), next))
	}
	return a.Print(append([]*limitState{}, states...), rows...)
}

func (s *limitState) formatSource() string {
	text := cmp.Or(s.Source, "-")
	if s.SourceName != "" && (s.Source != "override" || s.SourceName != s.Subject) {
		text += " " + s.SourceName
	}
	if !s.ExpiresAt.IsZero() {
		text += fmt.Sprint(" until ", s.ExpiresAt.Format(time.RFC3339))
	}
	return text
}
