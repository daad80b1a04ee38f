package ratelimit

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/internal/policystore"
	"github.com/sluice/sluice/loader"
)

// Policy changes and reads the stored policy of one limiter name. Limiters with the option StoredPolicy obey a change
// within one second, and those on the same client by the time that the method returns.
//
// A ttl of 0 means that an entry never expires. Policy is safe for concurrent use.
type Policy struct {
	client *core.Client
	store  policystore.Store
	name   string
	group  string
	err    error // of InGroup
}

// NewPolicy returns the stored policy of the limiter name. It does no I/O.
func NewPolicy(client *loader.Client, name string) (*Policy, error) {
	if client == nil {
		return nil, fmt.Errorf("%w: the client is nil", loader.ErrBadArgument)
	}
	if err := keyname.ValidatePart("name", name); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalidRule, err)
	}
	return &Policy{client: (*core.Client)(client), store: policystore.New((*core.Client)(client), name), name: name}, nil
}

// InGroup returns the policy for subjects within one group. An entry that is written without a group applies to the
// subject in every group that has no entry of the same kind for it.
func (p *Policy) InGroup(group string) *Policy {
	derived := *p
	derived.group, derived.err = group, validateSubject("group", group)
	return &derived
}

// SetPlan creates or changes a plan, which is a named rule.
func (p *Policy) SetPlan(ctx context.Context, plan string, rule Rule) error {
	return p.setEntry(ctx, PolicyEntry{Kind: PlanEntry, Plan: plan, Rule: rule}, 0)
}

// DeletePlan deletes a plan, and reports whether it existed. It fails if a subject is assigned to the plan.
func (p *Policy) DeletePlan(ctx context.Context, plan string) (existed bool, err error) {
	snapshot, err := p.store.ReadSnapshot(ctx)
	if err != nil {
		return false, err
	}
	for _, entry := range snapshot.Entries {
		if entry.Kind == policystore.KindAssignment && entry.Value == plan && entry.IsLive(snapshot.TimeMs) {
			return false, fmt.Errorf("%w: the subject %q is still assigned to the plan %q", loader.ErrBadArgument, entry.Subject.Name, plan)
		}
	}
	return p.deleteEntry(ctx, PolicyEntry{Kind: PlanEntry, Plan: plan})
}

// AssignPlan puts a subject on a plan, which must exist.
func (p *Policy) AssignPlan(ctx context.Context, subject, plan string, ttl time.Duration) error {
	return p.setEntry(ctx, PolicyEntry{Kind: AssignmentEntry, Group: p.group, Subject: subject, Plan: plan}, ttl)
}

// ClearAssignment takes a subject off its plan, and reports whether it had one.
func (p *Policy) ClearAssignment(ctx context.Context, subject string) (existed bool, err error) {
	return p.deleteEntry(ctx, PolicyEntry{Kind: AssignmentEntry, Group: p.group, Subject: subject})
}

// SetOverride gives a subject a rule that takes precedence over its plan. Unlimited allows the subject, and Blocked
// denies it. A subject in CIDR notation, such as "203.0.113.0/24", stands for each address in that range.
func (p *Policy) SetOverride(ctx context.Context, subject string, rule Rule, ttl time.Duration) error {
	return p.setEntry(ctx, PolicyEntry{Kind: OverrideEntry, Group: p.group, Subject: subject, Rule: rule}, ttl)
}

// ClearOverride deletes a subject's override, and reports whether it had one.
func (p *Policy) ClearOverride(ctx context.Context, subject string) (existed bool, err error) {
	return p.deleteEntry(ctx, PolicyEntry{Kind: OverrideEntry, Group: p.group, Subject: subject})
}

// Grant adds to a subject's extra units, which pay for what its rule would refuse, and returns the new balance.
// The balance has one expiry time: the latest of those of its grants.
func (p *Policy) Grant(ctx context.Context, subject string, units int64, ttl time.Duration) (balance int64, err error) {
	write, err := PolicyEntry{Kind: GrantEntry, Group: p.group, Subject: subject, Units: units}.buildWrite()
	if err = cmp.Or(p.err, err, validateTTL(ttl)); err != nil {
		return 0, err
	}
	defer p.syncReplica(ctx)
	return p.store.GetGrant(write.Subject).Add(ctx, units, ttl)
}

// ClearGrant deletes a subject's extra units, and reports whether it had a grant.
func (p *Policy) ClearGrant(ctx context.Context, subject string) (existed bool, err error) {
	return p.deleteEntry(ctx, PolicyEntry{Kind: GrantEntry, Group: p.group, Subject: subject})
}

// RefusalCount is how often one subject was refused.
type RefusalCount struct {
	Group, Subject string
	Count          int64
}

// ListRefusals returns the subjects that limiters with StoredPolicy refused most often in the current and the
// previous hour, highest count first. It reads 1,000 subjects per hour.
func (p *Policy) ListRefusals(ctx context.Context) ([]RefusalCount, error) {
	counts, err := p.store.ReadRefusals(ctx)
	var ranking []RefusalCount
	for subject, count := range counts {
		if p.group == "" || subject.Group == p.group {
			ranking = append(ranking, RefusalCount{subject.Group, subject.Name, count})
		}
	}
	slices.SortFunc(ranking, func(a, b RefusalCount) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Subject, b.Subject), cmp.Compare(a.Group, b.Group))
	})
	return ranking, err
}

func (p *Policy) setEntry(ctx context.Context, entry PolicyEntry, ttl time.Duration) error {
	write, err := entry.buildWrite()
	if err = cmp.Or(p.err, err, validateTTL(ttl)); err != nil {
		return err
	}
	write.TTL = ttl
	_, err = p.applyWrites(ctx, write)
	return err
}

func (p *Policy) deleteEntry(ctx context.Context, entry PolicyEntry) (existed bool, err error) {
	field, err := entry.buildField()
	if err = cmp.Or(p.err, err); err != nil {
		return false, err
	}
	changedCount, err := p.applyWrites(ctx, policystore.Write{Entry: policystore.Entry{Field: field}})
	return changedCount > 0, err
}

func (p *Policy) applyWrites(ctx context.Context, writes ...policystore.Write) (changedCount int, err error) {
	if changedCount, err = p.store.Apply(ctx, writes...); changedCount > 0 {
		p.syncReplica(ctx)
	}
	return changedCount, err
}

// syncReplica ignores a failure: the write has succeeded, and the next poll finds it.
func (p *Policy) syncReplica(ctx context.Context) {
	if replica := getReplicaRegistry(p.client).find(p.name); replica != nil {
		_ = replica.follower.Sync(ctx)
	}
}

func validateTTL(ttl time.Duration) error {
	if ttl < 0 {
		return fmt.Errorf("%w: ttl must not be negative, and is %v", loader.ErrBadArgument, ttl)
	}
	return nil
}

func validateSubject(partName, text string) error {
	if err := keyname.ValidatePart(partName, text); err != nil {
		return fmt.Errorf("%w: %w", ErrInvalidSubject, err)
	}
	return nil
}
