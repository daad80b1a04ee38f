package limitcmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	"go.yaml.in/yaml/v4"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/internal/yamlfile"
	"github.com/sluice/sluice/ratelimit"
)

const maxPolicyFileBytes = 256 << 20

// A policyFile has one list for each kind of entry.
type policyFile[T any] struct {
	Plans       []T `yaml:"plans" json:"plans"`
	Assignments []T `yaml:"assignments" json:"assignments"`
	Overrides   []T `yaml:"overrides" json:"overrides"`
	Grants      []T `yaml:"grants" json:"grants"`
}

func (f *policyFile[T]) getList(kind ratelimit.EntryKind) *[]T {
	switch kind {
	case ratelimit.PlanEntry:
		return &f.Plans
	case ratelimit.AssignmentEntry:
		return &f.Assignments
	case ratelimit.OverrideEntry:
		return &f.Overrides
	}
	return &f.Grants
}

type fileEntry struct {
	Subject string `yaml:"subject,omitempty" json:"subject,omitempty"`
	Group   string `yaml:"group,omitempty" json:"group,omitempty"`
	Plan    string `yaml:"plan,omitempty" json:"plan,omitempty"`
	Rule    string `yaml:"rule,omitempty" json:"rule,omitempty"`
	Units   int64  `yaml:"units,omitempty" json:"units,omitempty"`
	Expires string `yaml:"expires,omitempty" json:"expires,omitempty"`
}

func buildPolicyFile(entries []ratelimit.PolicyEntry) *policyFile[fileEntry] {
	file := &policyFile[fileEntry]{[]fileEntry{}, []fileEntry{}, []fileEntry{}, []fileEntry{}}
	for _, entry := range entries {
		item := fileEntry{Subject: entry.Subject, Group: entry.Group, Plan: entry.Plan, Rule: entry.Rule.String(), Units: entry.Units}
		if !entry.ExpiresAt.IsZero() {
			item.Expires = entry.ExpiresAt.Format(time.RFC3339Nano)
		}
		list := file.getList(entry.Kind)
		*list = append(*list, item)
	}
	return file
}

// convert checks that the item has only the keys of kind. Import validates the values. rules caches parsed texts.
func (item fileEntry) convert(kind ratelimit.EntryKind, rules map[string]ratelimit.Rule) (entry ratelimit.PolicyEntry, err error) {
	entry = ratelimit.PolicyEntry{Kind: kind, Group: item.Group, Subject: item.Subject, Plan: item.Plan, Units: item.Units}
	isPlan := kind == ratelimit.PlanEntry
	hasRule := isPlan || kind == ratelimit.OverrideEntry
	for _, key := range []struct {
		name                         string
		isSet, isAllowed, isOptional bool
	}{
		{"subject", item.Subject != "", !isPlan, false},
		{"plan", item.Plan != "", isPlan || kind == ratelimit.AssignmentEntry, false},
		{"rule", item.Rule != "", hasRule, false},
		{"units", item.Units != 0, kind == ratelimit.GrantEntry, false},
		{"group", item.Group != "", !isPlan, true},
		{"expires", item.Expires != "", !isPlan, true},
	} {
		if key.isSet && !key.isAllowed {
			return entry, fmt.Errorf("the key %q does not apply in this list", key.name)
		} else if !key.isSet && key.isAllowed && !key.isOptional {
			return entry, fmt.Errorf("the key %q is missing or empty", key.name)
		}
	}
	if _, isParsed := rules[item.Rule]; hasRule && !isParsed {
		if rules[item.Rule], err = ratelimit.ParseRule(item.Rule); err != nil {
			return entry, err
		}
	}
	if entry.Rule = rules[item.Rule]; item.Expires != "" {
		if entry.ExpiresAt, err = time.Parse(time.RFC3339, item.Expires); err != nil {
			return entry, fmt.Errorf("expires must be a time with a zone, such as 2027-01-15T08:00:00Z, not %q", item.Expires)
		}
	}
	return entry, nil
}

// parsePolicyFile returns the entries, and the line of each.
func parsePolicyFile(name string, data []byte) (entries []ratelimit.PolicyEntry, lines []int, err error) {
	file, err := yamlfile.Parse(name, data)
	if err != nil {
		return nil, nil, err
	}
	var lists policyFile[yamlfile.Located[fileEntry]]
	if err := file.Decode(&lists); err != nil {
		return nil, nil, err
	}
	rules := map[string]ratelimit.Rule{}
	for _, kind := range []ratelimit.EntryKind{ratelimit.PlanEntry, ratelimit.AssignmentEntry, ratelimit.OverrideEntry, ratelimit.GrantEntry} {
		for _, item := range *lists.getList(kind) {
			entry, err := item.Value.convert(kind, rules)
			if err != nil {
				return nil, nil, file.Errorf(item.Line, "%s", cli.FormatError(err))
			}
			entries, lines = append(entries, entry), append(lines, item.Line)
		}
	}
	return entries, lines, nil
}

func (a *app) newExportCommand() *cobra.Command {
	t := &target{}
	return &cobra.Command{
		Use:               "export NAME",
		Short:             "Print a limiter's plans, assignments, overrides and grants as YAML",
		Example:           "  scriptctl limit export api > policy.yaml",
		Args:              cli.RequireArgs(1, 1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: a.wrapAction(t, func(ctx context.Context, _ []string) error {
			policy, err := a.newPolicy(t)
			if err != nil {
				return err
			}
			entries, err := policy.Export(ctx)
			if err != nil {
				return cli.ClassifyError(err)
			}
			if len(entries) == 0 {
				a.warnOfUnusedPolicy(ctx, t.name)
			}
			if a.JSON {
				return a.Print(buildPolicyFile(entries))
			}
			text, err := yaml.Dump(buildPolicyFile(entries))
			if err == nil {
				_, err = a.Stdout.Write(text)
			}
			return err
		}),
	}
}

func (a *app) newImportCommand() *cobra.Command {
	t := &target{}
	var options ratelimit.ImportOptions
	command := &cobra.Command{
		Use:     "import NAME [FILE]",
		Short:   "Store the entries of a file in the format of export",
		Long:    "Reads standard input if FILE is absent or -. The whole file is validated before anything changes.",
		Example: "  scriptctl limit import api policy.yaml --dry-run",
		Args:    cli.RequireArgs(1, 2),
		RunE: a.wrapAction(t, func(ctx context.Context, args []string) error {
			return a.importFile(ctx, t, append(args, "-")[1], options)
		}),
	}
	command.Flags().BoolVar(&options.DryRun, "dry-run", false, "print the changes, and make none")
	command.Flags().BoolVar(&options.Prune, "prune", false, "delete the plans, assignments and overrides that are not in the file")
	return command
}

func (a *app) readPolicyFile(path string) (name string, data []byte, err error) {
	name, reader := "standard input", a.Stdin
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return "", nil, err
		}
		defer file.Close()
		name, reader = path, file
	}
	if data, err = io.ReadAll(io.LimitReader(reader, maxPolicyFileBytes+1)); len(data) > maxPolicyFileBytes {
		err = fmt.Errorf("%s is larger than %d MB", name, maxPolicyFileBytes>>20)
	}
	return name, data, err
}

func (a *app) importFile(ctx context.Context, t *target, path string, options ratelimit.ImportOptions) error {
	name, data, err := a.readPolicyFile(path)
	if err != nil {
		return err
	}
	entries, lines, err := parsePolicyFile(name, data)
	if err != nil {
		return err
	}
	policy, err := a.newPolicy(t)
	if err != nil {
		return err
	}
	report, err := policy.Import(ctx, entries, options)
	if invalid, ok := errors.AsType[*ratelimit.ImportError](err); ok {
		return fmt.Errorf("%s: %s", yamlfile.FormatPosition(name, lines[invalid.Index]), cli.FormatError(invalid.Err))
	} else if err != nil {
		return cli.ClassifyError(err)
	}
	a.warnOfUnusedPolicy(ctx, t.name)
	return a.printReport(report, options)
}

func (a *app) printReport(report ratelimit.ImportReport, options ratelimit.ImportOptions) error {
	var deleted []ratelimit.PolicyEntry
	if options.Prune {
		deleted = report.Unlisted
	}
	var rows [][]any
	changes := map[string]any{"dry_run": options.DryRun}
	for i, entries := range [][]ratelimit.PolicyEntry{report.Created, report.Updated, deleted} {
		action := []string{"create", "update", "delete"}[i]
		changes[action] = buildPolicyFile(entries)
		for _, e := range entries {
			value := cmp.Or(e.Rule.String(), e.Plan, strconv.FormatInt(e.Units, 10))
			rows = append(rows, []any{action, e.Kind, cmp.Or(e.Subject, e.Plan), cmp.Or(e.Group, "-"), value})
		}
	}
	if err := a.Print(changes, rows...); err != nil {
		return err
	}
	summary := "%d created, %d updated, %d deleted."
	if options.DryRun {
		summary = "Dry run: %d to create, %d to update, %d to delete."
	}
	a.PrintNote(summary, len(report.Created), len(report.Updated), len(deleted))
	if !options.Prune && len(report.Unlisted) > 0 {
		a.PrintNote("Stored entries that are not in the file: %d. --prune deletes them.", len(report.Unlisted))
	}
	return nil
}
