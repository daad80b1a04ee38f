package ratelimit

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/sluice/sluice/internal/policystore"
	"github.com/sluice/sluice/loader"
)

// PolicySnapshot is a stored policy as it was at one moment.
type PolicySnapshot struct {
	index *policyIndex
	// DefaultRule is the rule that was passed to New by the process that most recently started a limiter of this name
	// with StoredPolicy. It is the zero Rule if none has.
	DefaultRule Rule
}

// ReadSnapshot reads the whole policy.
func (p *Policy) ReadSnapshot(ctx context.Context) (*PolicySnapshot, error) {
	stored, err := p.store.ReadSnapshot(ctx)
	if err != nil {
		return nil, err
	}
	snapshot := &PolicySnapshot{index: newPolicyIndex(func() int64 { return stored.TimeMs })}
	// Like a limiter, the snapshot skips a rule that does not parse. Export reports it.
	_ = snapshot.index.applyEntries(slices.Collect(maps.Values(stored.Entries)))
	snapshot.DefaultRule, _ = ParseRule(stored.Entries[policystore.DefaultField].Value)
	return snapshot, nil
}

// Explanation is what a stored policy says about one subject.
type Explanation struct {
	// Source is OverrideEntry or PlanEntry. It is empty if the limiter's own rule applies.
	Source EntryKind
	// Name is the plan's name, or the override's subject or address range.
	Name string
	// Rule is that of the source, or else the snapshot's DefaultRule. A service's WithRule takes precedence over the
	// latter, and is not stored.
	Rule Rule
	// ExpiresAt is when the override or assignment expires, or the zero time.
	ExpiresAt time.Time
	// GrantBalance is the subject's extra units.
	GrantBalance int64
}

// Explain returns the rule that applies to a subject, and where it comes from. group may be empty.
func (s *PolicySnapshot) Explain(group, subject string) Explanation {
	explanation := Explanation{Rule: s.DefaultRule}
	if entry, assignment := s.index.findRule(group, subject); assignment != nil {
		explanation = Explanation{Source: PlanEntry, Name: assignment.value, Rule: *entry.rule, ExpiresAt: convertExpiry(assignment.expiresAtMs)}
	} else if entry != nil {
		explanation = Explanation{Source: OverrideEntry, Name: cmp.Or(entry.addressRange, subject), Rule: *entry.rule, ExpiresAt: convertExpiry(entry.expiresAtMs)}
	}
	if grant, _ := s.index.findEntry(s.index.grants, group, subject); grant != nil {
		explanation.GrantBalance, _ = strconv.ParseInt(grant.value, 10, 64) // the script stores only digits
	}
	return explanation
}

// entryOrder puts plans first, because an assignment needs its plan.
var entryOrder = []EntryKind{PlanEntry, AssignmentEntry, OverrideEntry, GrantEntry}

func compareFields(a, b policystore.Field) int {
	return cmp.Or(
		cmp.Compare(slices.Index(entryOrder, EntryKind(a.Kind)), slices.Index(entryOrder, EntryKind(b.Kind))),
		cmp.Compare(a.Subject.Name, b.Subject.Name), cmp.Compare(a.Subject.Group, b.Subject.Group))
}

// Export returns every entry that has not expired or been used up, in all groups, sorted by kind and name.
func (p *Policy) Export(ctx context.Context) ([]PolicyEntry, error) {
	snapshot, err := p.store.ReadSnapshot(ctx)
	if err != nil {
		return nil, err
	}
	entries, rules := make([]PolicyEntry, 0, len(snapshot.Entries)), ruleCache{}
	for _, field := range slices.SortedFunc(maps.Keys(snapshot.Entries), compareFields) {
		stored := snapshot.Entries[field]
		isUsedUp := stored.Kind == policystore.KindGrant && stored.Value == "0"
		if !stored.IsLive(snapshot.TimeMs) || isUsedUp || !slices.Contains(entryOrder, EntryKind(stored.Kind)) {
			continue
		}
		entry, err := decodeEntry(stored, rules)
		if err != nil {
			return nil, err
		}
		entries = append(entries, entry)
	}
	return entries, nil
}

// ImportOptions configures Import.
type ImportOptions struct {
	// DryRun returns the report and changes nothing.
	DryRun bool
	// Prune deletes the stored plans, assignments and overrides that are not among the imported entries.
	Prune bool
}

// ImportReport lists the differences between imported entries and the stored policy.
type ImportReport struct {
	// Created and Updated have imported entries.
	Created, Updated []PolicyEntry
	// Unlisted has the stored entries that ImportOptions.Prune deletes.
	Unlisted []PolicyEntry
}

// ImportError says which entry made Import fail.
type ImportError struct {
	// Index is the entry's position, counting from 0.
	Index int
	Err   error
}

func (e *ImportError) Error() string { return fmt.Sprintf("entry %d: %v", e.Index, e.Err) }

func (e *ImportError) Unwrap() error { return e.Err }

// Import stores entries. It validates all of them first, and changes nothing if it returns an *ImportError. It then
// writes 100 entries per atomic call; if Redis fails in between, run it again.
//
// An entry that has expired is skipped. A grant is created only if the subject has none, and is never pruned, so that
// importing an old export does not restore units that were used since.
func (p *Policy) Import(ctx context.Context, entries []PolicyEntry, options ImportOptions) (ImportReport, error) {
	writes, indexes, err := buildWrites(entries)
	if err != nil {
		return ImportReport{}, err
	}
	snapshot, err := p.store.ReadSnapshot(ctx)
	if err != nil {
		return ImportReport{}, err
	}
	isListed := func(field policystore.Field) bool {
		index, found := indexes[field]
		return found && writes[index].IsLive(snapshot.TimeMs)
	}
	var report ImportReport
	var changes []policystore.Write
	for _, field := range slices.SortedFunc(maps.Keys(indexes), compareFields) {
		index, stored := indexes[field], snapshot.Entries[field]
		write := writes[index]
		plan := policystore.Field{Kind: policystore.KindPlan, Subject: policystore.Subject{Name: write.Value}}
		switch {
		case !isListed(field):
		case field.Kind == policystore.KindAssignment && !isListed(plan) && (options.Prune || !snapshot.Entries[plan].IsLive(snapshot.TimeMs)):
			return ImportReport{}, &ImportError{index, fmt.Errorf("%w: no plan is named %q", loader.ErrBadArgument, write.Value)}
		case !stored.IsLive(snapshot.TimeMs):
			report.Created, changes = append(report.Created, entries[index]), append(changes, write)
		case stored != write.Entry && !write.IfAbsent:
			report.Updated, changes = append(report.Updated, entries[index]), append(changes, write)
		}
	}
	rules := ruleCache{}
	// In reverse order, a plan is deleted after its assignments.
	for _, field := range slices.Backward(slices.SortedFunc(maps.Keys(snapshot.Entries), compareFields)) {
		stored := snapshot.Entries[field]
		if isListed(field) || !stored.IsLive(snapshot.TimeMs) || field.Kind == policystore.KindGrant || field == policystore.DefaultField {
			continue
		}
		entry, _ := decodeEntry(stored, rules) // an entry whose rule does not parse is pruned too
		if report.Unlisted = append(report.Unlisted, entry); options.Prune {
			changes = append(changes, policystore.Write{Entry: policystore.Entry{Field: field}})
		}
	}
	slices.Reverse(report.Unlisted)
	if !options.DryRun {
		_, err = p.applyWrites(ctx, changes...)
	}
	return report, err
}

// buildWrites returns one write per entry, and the index of each by field.
func buildWrites(entries []PolicyEntry) ([]policystore.Write, map[policystore.Field]int, error) {
	writes, indexes := make([]policystore.Write, len(entries)), make(map[policystore.Field]int, len(entries))
	for index, entry := range entries {
		write, err := entry.buildWrite()
		if _, isDuplicate := indexes[write.Field]; isDuplicate && err == nil {
			err = fmt.Errorf("%w: the entry %q is listed twice", loader.ErrBadArgument, write.Field)
		}
		if err != nil {
			return nil, nil, &ImportError{index, err}
		}
		write.IfAbsent = entry.Kind == GrantEntry
		writes[index], indexes[write.Field] = write, index
	}
	return writes, indexes, nil
}
