package limitcmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/spell"
	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/internal/policystore"
)

func (a *app) newResetCommand() *cobra.Command {
	t := &target{}
	command := &cobra.Command{
		Use:   "reset NAME SUBJECT",
		Short: "Delete a subject's usage",
		Long:  "Resets the subject under every algorithm and period of the limiter, or only under that of --rule. A subject in a group needs --group.",
		Args:  cli.RequireArgs(2, 2),
		RunE:  a.wrapAction(t, func(ctx context.Context, _ []string) error { return a.resetSubject(ctx, t) }),
	}
	t.addRuleFlag(command)
	t.addSubjectFlags(command)
	return command
}

func (a *app) resetSubject(ctx context.Context, t *target) error {
	states, err := a.findStates(ctx, t)
	if err != nil {
		return err
	}
	if len(states) == 0 {
		return cmp.Or(a.warnOfUnknownName(ctx, t.name), a.Print([]*limitState{}, []any{"nothing is stored for this subject"}))
	}
	states = slices.DeleteFunc(states, func(state *limitState) bool {
		_, isMatch := a.matchRule(t.ruleText, state)
		return state.Group != t.group || state.Foreign || t.ruleText != "" && !isMatch
	})
	if len(states) == 0 {
		return errors.New("nothing was reset: the subject has state only in another group, under another rule or in an unexpected format; see scriptctl limit show")
	}
	defer a.notifyReset(ctx, t)
	var rows [][]any
	for _, state := range states {
		if err := a.deleteState(ctx, state); err != nil {
			return cli.ClassifyError(err)
		}
		rows = append(rows, []any{"reset", state.Key, fmt.Sprintf("%d used", state.Used)})
		if banMs, _ := a.readBan(ctx, state); banMs > 0 {
			a.PrintNote("The subject is still banned for %s: see scriptctl limit unban.", spell.Milliseconds(banMs))
		}
	}
	return a.Print(states, rows...)
}

func (a *app) deleteState(ctx context.Context, state *limitState) error {
	if state.kind.algorithm != inFlight {
		_, err := a.client.Call(ctx, state.kind.algorithm, []string{state.Key}, "RESET")
		return err
	}
	_, err := a.client.Call(ctx, "multi_limit", []string{state.Key}, "SETUSED", "RULE", inFlight, 1, state.PeriodMs, "COST", 0)
	return err
}

func (a *app) notifyReset(ctx context.Context, t *target) {
	policystore.New((*core.Client)(a.client), t.name).NotifyReset(ctx, policystore.Subject{Group: t.group, Name: t.subject})
}

func (a *app) newUnbanCommand() *cobra.Command {
	t := &target{}
	command := &cobra.Command{
		Use:   "unban NAME SUBJECT",
		Short: "End a subject's ban, and delete its history of bans",
		Long:  "Applies to the subject in every group, or only in that of --group. Its usage stays: see reset.",
		Args:  cli.RequireArgs(2, 2),
		RunE:  a.wrapAction(t, func(ctx context.Context, _ []string) error { return a.unbanSubject(ctx, t) }),
	}
	t.addSubjectFlags(command)
	return command
}

func (a *app) unbanSubject(ctx context.Context, t *target) error {
	states, err := a.scanSubject(ctx, t)
	if err != nil {
		return err
	}
	var maxBanMs int64
	for _, state := range states {
		banMs, err := a.readBan(ctx, state)
		if err != nil {
			return err
		}
		maxBanMs = max(maxBanMs, banMs)
		if _, err := a.client.Call(ctx, "multi_limit", []string{keyname.BuildBanKey(a.Prefix, state.Key)}, "SETUSED", "RULE", "BAN", 1, 1, "COST", 0); err != nil {
			return cli.ClassifyError(err)
		}
	}
	a.notifyReset(ctx, t)
	text := "ended a ban that had " + spell.Milliseconds(maxBanMs) + " left"
	if maxBanMs == 0 {
		text, err = "the subject is not banned", a.warnOfUnknownName(ctx, t.name)
	}
	return cmp.Or(err, a.Print(map[string]any{"unbanned": maxBanMs > 0, "remaining_ms": maxBanMs}, []any{text}))
}
