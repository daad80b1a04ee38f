package limitcmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
)

func (a *app) newListCommand() *cobra.Command {
	t := &target{}
	var maxCount int
	var order string
	command := &cobra.Command{
		Use:     "list [NAME [TEXT]]",
		Short:   "List the limiters in use, or one limiter's top subjects",
		Long:    "With TEXT, lists only the subjects that contain it: that finds an address or a hashed secret within a subject of several parts.",
		Example: "  scriptctl limit list api --top 10\n  scriptctl limit list api --top 10 --by refusals",
		Args:    cli.RequireArgs(0, 2),
	}
	command.RunE = a.wrapAction(t, func(ctx context.Context, _ []string) error {
		switch flags := command.Flags(); {
		case maxCount < 1:
			return errors.New("--top and --max must be at least 1")
		case t.name == "" && (flags.Changed("top") || flags.Changed("by")):
			return errors.New("--top and --by need a limiter's NAME")
		case t.name == "":
			return a.listLimiters(ctx, t)
		case order == "usage":
			return a.listByUsage(ctx, t, maxCount)
		case order == "refusals":
			return a.listByRefusals(ctx, t, maxCount)
		}
		return fmt.Errorf("--by must be usage or refusals, not %q", order)
	})
	t.addRuleFlag(command)
	t.addSubjectFlags(command)
	command.Flags().IntVar(&maxCount, "top", 1000, "how many subjects to list")
	command.Flags().IntVar(&maxCount, "max", 1000, "the same as --top")
	command.Flags().StringVar(&order, "by", "usage", "the order: usage, or refusals in this and the previous hour")
	return command
}

// listByUsage reads every subject, and keeps only the top ones in memory.
func (a *app) listByUsage(ctx context.Context, t *target, maxCount int) error {
	var top []*limitState
	isTruncated := false
	err := a.scanStates(ctx, t, "limit:*"+buildNameGlob(t.name)+":*", func(states []*limitState) error {
		states = slices.DeleteFunc(states, func(s *limitState) bool { return !strings.Contains(s.Subject, t.subject) })
		states = slices.DeleteFunc(states, func(s *limitState) bool {
			return slices.ContainsFunc(top, func(other *limitState) bool { return other.Key == s.Key })
		})
		if err := a.readUsages(ctx, states); err != nil {
			return err
		}
		top = append(top, states...)
		slices.SortFunc(top, compareStates)
		top, isTruncated = top[:min(len(top), maxCount)], isTruncated || len(top) > maxCount
		return nil
	})
	if err = cmp.Or(err, a.explainStates(ctx, top, t.ruleText)); err != nil {
		return err
	}
	if isTruncated {
		a.PrintNote("These are the %d subjects with the highest usage, and there are more: raise --top.", maxCount)
	}
	if len(top) == 0 {
		a.PrintNote("No such subject is stored under the prefix %s.", a.Prefix)
		err = a.warnOfUnknownName(ctx, t.name)
	}
	return cmp.Or(err, a.printStates(top, false))
}

func (a *app) listByRefusals(ctx context.Context, t *target, maxCount int) error {
	policy, err := a.newPolicy(t)
	if err != nil {
		return err
	}
	ranking, err := policy.ListRefusals(ctx)
	if err != nil {
		return cli.ClassifyError(err)
	}
	type refusalRow struct {
		Group    string `json:"group,omitempty"`
		Subject  string `json:"subject"`
		Refusals int64  `json:"refusals"`
	}
	top, rows := []refusalRow{}, [][]any{{"SUBJECT", "GROUP", "REFUSALS"}}
	for _, entry := range ranking {
		if len(top) < maxCount && strings.Contains(entry.Subject, t.subject) {
			top = append(top, refusalRow{entry.Group, entry.Subject, entry.Count})
			rows = append(rows, []any{entry.Subject, cmp.Or(entry.Group, "-"), entry.Count})
		}
	}
	if len(ranking) == 0 {
		a.PrintNote("No refusal is recorded for this or the previous hour. Only a limiter with StoredPolicy records them.")
		err = a.warnOfUnknownName(ctx, t.name)
	}
	return cmp.Or(err, a.Print(top, rows...))
}

func (a *app) listLimiters(ctx context.Context, t *target) error {
	type limiterRow struct {
		Name       string `json:"limiter"`
		Algorithm  string `json:"algorithm"`
		PeriodMs   int64  `json:"period_ms"`
		Subjects   int    `json:"subjects"`
		periodText string
	}
	counts, seenKeys := map[limiterRow]int{}, map[string]bool{}
	err := a.scanStates(ctx, t, "limit:*", func(states []*limitState) error {
		for _, s := range states {
			if !seenKeys[s.Key] {
				seenKeys[s.Key] = true
				counts[limiterRow{Name: s.Limiter, Algorithm: s.Algorithm, PeriodMs: s.PeriodMs, periodText: s.formatPeriod()}]++
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	limiters := slices.AppendSeq([]limiterRow{}, maps.Keys(counts))
	slices.SortFunc(limiters, func(x, y limiterRow) int {
		return cmp.Or(cmp.Compare(x.Name, y.Name), cmp.Compare(x.PeriodMs, y.PeriodMs), cmp.Compare(x.Algorithm, y.Algorithm))
	})
	rows := [][]any{{"LIMITER", "ALGORITHM", "PERIOD", "SUBJECTS"}}
	for i, limiter := range limiters {
		limiters[i].Subjects = counts[limiter]
		rows = append(rows, []any{limiter.Name, limiter.Algorithm, limiter.periodText, counts[limiter]})
	}
	return a.Print(limiters, rows...)
}
