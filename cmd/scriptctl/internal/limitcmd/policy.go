package limitcmd

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/spell"
	"github.com/sluice/sluice/internal/clientip"
	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/internal/policystore"
	"github.com/sluice/sluice/ratelimit"
)

func (a *app) newPolicy(t *target) (*ratelimit.Policy, error) {
	policy, err := ratelimit.NewPolicy(a.client, t.name)
	if err == nil && t.group != "" {
		policy = policy.InGroup(t.group)
	}
	return policy, err
}

// An entryCommand sets or clears one kind of policy entry. The value is --rule, or else the third argument.
type entryCommand struct {
	use, short, example string
	// noun names the entry in the output.
	noun       string
	hasRule    bool
	hasSubject bool
	// setEntry returns the description of the stored value.
	setEntry   func(ctx context.Context, policy *ratelimit.Policy, t *target, value string, ttl time.Duration) (string, error)
	clearEntry func(policy *ratelimit.Policy, ctx context.Context, name string) (existed bool, err error)
}

func (a *app) newPlanCommand() *cobra.Command {
	return a.newEntryCommand(entryCommand{
		use: "plan NAME PLAN --rule RULE", short: "Create, change or delete a plan", noun: "plan", hasRule: true,
		example:    `  scriptctl limit plan api pro --rule "1000/min burst 200"`,
		clearEntry: (*ratelimit.Policy).DeletePlan,
		setEntry: func(ctx context.Context, policy *ratelimit.Policy, t *target, _ string, _ time.Duration) (string, error) {
			return t.rule.String(), policy.SetPlan(ctx, t.subject, t.rule)
		},
	})
}

func (a *app) newAssignCommand() *cobra.Command {
	return a.newEntryCommand(entryCommand{
		use: "assign NAME SUBJECT PLAN", short: "Put a subject on a plan", noun: "assignment", hasSubject: true,
		example:    "  scriptctl limit assign api org:7 pro --for 14d",
		clearEntry: (*ratelimit.Policy).ClearAssignment,
		setEntry: func(ctx context.Context, policy *ratelimit.Policy, t *target, plan string, ttl time.Duration) (string, error) {
			return plan, policy.AssignPlan(ctx, t.subject, plan, ttl)
		},
	})
}

func (a *app) newOverrideCommand() *cobra.Command {
	return a.newEntryCommand(entryCommand{
		use: "override NAME SUBJECT --rule RULE", short: "Give a subject or an address range its own rule, or allow or block it",
		noun: "override", hasRule: true, hasSubject: true,
		example:    "  scriptctl limit override api org:7 --rule 500/min --for 24h\n  scriptctl limit override api 203.0.113.0/24 --rule blocked",
		clearEntry: (*ratelimit.Policy).ClearOverride,
		setEntry: func(ctx context.Context, policy *ratelimit.Policy, t *target, _ string, ttl time.Duration) (string, error) {
			if address, err := netip.ParseAddr(t.subject); err == nil && clientip.FormatSubject(address.Unmap(), 64) != t.subject {
				a.printWarning("by default, the middleware's subject for this address is %s", clientip.FormatSubject(address.Unmap(), 64))
			}
			return t.rule.String(), policy.SetOverride(ctx, t.subject, t.rule, ttl)
		},
	})
}

func (a *app) newGrantCommand() *cobra.Command {
	return a.newEntryCommand(entryCommand{
		use: "grant NAME SUBJECT UNITS", short: "Give a subject extra units, which are used after the rule's own", noun: "grant", hasSubject: true,
		example:    "  scriptctl limit grant api org:7 5000",
		clearEntry: (*ratelimit.Policy).ClearGrant,
		setEntry: func(ctx context.Context, policy *ratelimit.Policy, t *target, text string, ttl time.Duration) (string, error) {
			units, err := parseUnits(text)
			if err != nil {
				return "", fmt.Errorf("%w: %w", ratelimit.ErrInvalidCost, err)
			}
			balance, err := policy.Grant(ctx, t.subject, units, ttl)
			return fmt.Sprint(balance), err
		},
	})
}

func (a *app) newEntryCommand(spec entryCommand) *cobra.Command {
	t := &target{}
	var ttl cli.Duration
	command := &cobra.Command{Use: spec.use, Short: spec.short, Example: spec.example}
	isClear := command.Flags().Bool("clear", false, "delete the "+spec.noun)
	if spec.hasRule {
		t.addRuleFlag(command)
		command.MarkFlagsOneRequired("rule", "clear")
		command.MarkFlagsMutuallyExclusive("rule", "clear")
	}
	if spec.hasSubject {
		t.addSubjectFlags(command)
		command.Flags().Var(&ttl, "for", "the "+spec.noun+" expires after this long, such as 24h (default: never)")
		command.MarkFlagsMutuallyExclusive("for", "clear")
	}
	command.Args = func(cmd *cobra.Command, args []string) error {
		if cmd.Flags().Changed("for") && ttl == 0 {
			return errors.New("--for must be at least 1ms; without it, the entry never expires")
		}
		if spec.hasRule || *isClear {
			return cli.RequireArgs(2, 2)(cmd, args)
		}
		return cli.RequireArgs(3, 3)(cmd, args)
	}
	command.RunE = a.wrapAction(t, func(ctx context.Context, args []string) error {
		policy, err := a.newPolicy(t)
		if err != nil {
			return err
		}
		if *isClear {
			existed, err := spec.clearEntry(policy, ctx, t.subject)
			text := map[bool]string{true: "deleted the %s %s", false: "there is no %s %s"}[existed]
			return a.printChange(ctx, t, err, map[string]any{"deleted": existed}, fmt.Sprintf(text, spec.noun, t.subject))
		}
		value, err := spec.setEntry(ctx, policy, t, args[len(args)-1], time.Duration(ttl))
		text := fmt.Sprintf("%s %s: %s", spec.noun, t.subject, value)
		if ttl > 0 {
			text += ", for " + spell.Milliseconds(time.Duration(ttl).Milliseconds())
		}
		return a.printChange(ctx, t, err, map[string]any{"kind": spec.noun, "name": t.subject, "value": value}, text)
	})
	return command
}

// printChange reports the result of a write, and warns if no service is known to obey it.
func (a *app) printChange(ctx context.Context, t *target, err error, value any, text string) error {
	if err != nil {
		return cli.ClassifyError(err)
	}
	a.warnOfUnusedPolicy(ctx, t.name)
	return a.Print(value, []any{text})
}

// warnOfUnusedPolicy ignores failures, because it follows a write that has succeeded.
func (a *app) warnOfUnusedPolicy(ctx context.Context, name string) {
	key := keyname.BuildPolicyKey(a.Prefix, name)
	if isUsed, err := a.Redis.HExists(ctx, key, policystore.DefaultField.String()).Result(); isUsed || err != nil {
		return
	}
	names, _ := a.listPolicyNames(ctx)
	names = slices.DeleteFunc(names, func(other string) bool { return other == name })
	a.printWarning("no limiter named %q has started with StoredPolicy yet%s", name, formatNearestNames(name, names))
}
