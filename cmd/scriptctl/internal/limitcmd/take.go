package limitcmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

func addNoGroupFlag(command *cobra.Command) *bool {
	isUngrouped := command.Flags().Bool("no-group", false, "the subject is in no group, although other subjects of the limiter are")
	command.MarkFlagsMutuallyExclusive("group", "no-group")
	return isUngrouped
}

func (a *app) newTakeCommand() *cobra.Command {
	t := &target{}
	command := &cobra.Command{
		Use:     "take NAME SUBJECT --rule RULE",
		Short:   "Spend a limit from a shell script",
		Long:    "The exit status is 0 when the caller may go ahead, and 1 for a refusal. A leaky bucket's delay is always waited for.",
		Example: "  scriptctl limit take github deploy-bot --rule 5000/h --wait 2m && curl ...",
		Args:    cli.RequireArgs(2, 2),
	}
	t.addRuleFlag(command)
	t.addSubjectFlags(command)
	_ = command.MarkFlagRequired("rule")
	var timeout cli.WaitTimeout
	command.Flags().Var(&timeout, "wait", "how long to wait for units, such as 30s, or forever")
	cost := command.Flags().Int64("cost", 1, "the units to take")
	usesPolicy := command.Flags().Bool("stored-policy", false, "obey the limiter's overrides, plans and grants")
	isUngrouped := addNoGroupFlag(command)
	command.RunE = a.wrapAction(t, func(ctx context.Context, _ []string) error {
		limiter, key, err := t.newLimiter(a.client)
		if state := parseLimitKey(a.Prefix, key); state != nil && state.kind.algorithm == inFlight {
			return errors.New("an in-flight slot would be released when this command exits: use scriptctl lock run with a semaphore")
		}
		if err == nil && !*isUngrouped {
			err = a.requireGroup(ctx, t, key)
		}
		if err == nil && *usesPolicy {
			limiter, err = a.newPolicyLimiter(ctx, t)
		}
		if err != nil {
			return err
		}
		result, err := takeUnits(ctx, limiter, t.subject, *cost, timeout)
		if err != nil {
			return cli.ClassifyError(err)
		}
		if err := a.Print(newDecision(result), []any{newDecision(result)}); err != nil || result.Allowed {
			return err
		}
		return cli.ErrRefused
	})
	return command
}

// newPolicyLimiter passes the stored default rule to New, so that the command does not replace it with --rule.
func (a *app) newPolicyLimiter(ctx context.Context, t *target) (*ratelimit.Limiter, error) {
	snapshot, err := a.readSnapshot(ctx, t.name)
	if err != nil {
		return nil, err
	}
	defaultRule := snapshot.DefaultRule
	if defaultRule.Err() != nil {
		defaultRule = t.rule
	}
	limiter, err := ratelimit.New(a.client, t.name, defaultRule, ratelimit.StoredPolicy())
	if err != nil {
		return nil, err
	}
	return t.applyGroup(limiter).WithRule(t.rule), nil
}

func takeUnits(ctx context.Context, limiter *ratelimit.Limiter, subject string, cost int64, timeout cli.WaitTimeout) (ratelimit.Result, error) {
	if !timeout.Forever && timeout.Duration == 0 {
		result, err := limiter.AllowN(ctx, subject, cost)
		time.Sleep(result.Delay)
		result.Delay = 0
		return result, err
	}
	if !timeout.Forever {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Duration(timeout.Duration))
		defer cancel()
	}
	result, err := limiter.WaitN(ctx, subject, cost)
	if result.RetryAfter == ratelimit.Forever || errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, loader.ErrUnknownOutcome) {
		return result, nil
	}
	return result, err
}

func (a *app) newSetUsedCommand() *cobra.Command {
	t := &target{}
	command := &cobra.Command{
		Use:     "set-used NAME SUBJECT UNITS",
		Short:   "Set a subject's usage, as when restoring a quota from billing records",
		Long:    "The rule is the subject's override or plan, else --rule, else the rule of the service that uses StoredPolicy.",
		Example: "  scriptctl limit set-used api org:7 81234",
		Args:    cli.RequireArgs(3, 3),
	}
	t.addRuleFlag(command)
	t.addSubjectFlags(command)
	isUngrouped := addNoGroupFlag(command)
	command.RunE = a.wrapAction(t, func(ctx context.Context, args []string) error {
		units, err := parseUnits(args[2])
		if err != nil {
			return err
		}
		snapshot, err := a.readSnapshot(ctx, t.name)
		if err != nil {
			return err
		}
		if explanation := snapshot.Explain(t.group, t.subject); explanation.Source != "" || t.ruleText == "" {
			if t.rule = explanation.Rule; t.rule.Err() != nil {
				return cmp.Or(a.warnOfUnknownName(ctx, t.name), fmt.Errorf("the limiter %q has no stored rule for this subject: give --rule", t.name))
			}
		}
		limiter, key, err := t.newLimiter(a.client)
		if err == nil && parseLimitKey(a.Prefix, key) == nil {
			err = fmt.Errorf("the subject's rule is %q, which counts no usage", t.rule)
		}
		if err == nil && !*isUngrouped {
			err = a.requireGroup(ctx, t, key)
		}
		if err != nil {
			return err
		}
		result, err := limiter.SetUsed(ctx, t.subject, units)
		if err != nil {
			return cli.ClassifyError(err)
		}
		a.notifyReset(ctx, t)
		return a.Print(map[string]any{"key": key, "rule": t.rule.String(), "used": units, "remaining": result.Remaining},
			[]any{fmt.Sprintf("%d used and %d remaining under %s", units, result.Remaining, t.rule)})
	})
	return command
}

func parseUnits(text string) (int64, error) {
	units, err := strconv.ParseInt(text, 10, 64)
	if err != nil || units < 0 || units > ratelimit.MaxLimit {
		return 0, fmt.Errorf("UNITS must be a whole number from 0 to %d, not %q", ratelimit.MaxLimit, text)
	}
	return units, nil
}
