package ratelimit

import (
	"cmp"
	"fmt"
	"strconv"
	"time"

	"github.com/sluice/sluice/internal/policystore"
	"github.com/sluice/sluice/loader"
)

// EntryKind is the kind of a PolicyEntry.
type EntryKind string

// The kinds of PolicyEntry, and the fields that each uses besides ExpiresAt.
const (
	PlanEntry       = EntryKind(policystore.KindPlan)       // Plan and Rule
	AssignmentEntry = EntryKind(policystore.KindAssignment) // Group, Subject and Plan
	OverrideEntry   = EntryKind(policystore.KindOverride)   // Group, Subject and Rule
	GrantEntry      = EntryKind(policystore.KindGrant)      // Group, Subject and Units
)

// PolicyEntry is one entry of a stored policy.
type PolicyEntry struct {
	Kind EntryKind
	// Group is empty for an entry that applies in every group.
	Group   string
	Subject string
	Plan    string
	Rule    Rule
	Units   int64
	// ExpiresAt is the zero time for an entry that never expires.
	ExpiresAt time.Time
}

// buildField validates and returns the entry's identity.
func (e PolicyEntry) buildField() (policystore.Field, error) {
	field := policystore.Field{Kind: policystore.Kind(e.Kind), Subject: policystore.Subject{Group: e.Group, Name: e.Subject}}
	switch e.Kind {
	case PlanEntry:
		field.Subject = policystore.Subject{Name: e.Plan}
		return field, validateSubject("plan's name", e.Plan)
	case OverrideEntry:
		if prefix, isRange := parseRange(e.Subject); isRange {
			field.Subject.Name = prefix.String()
		}
	case AssignmentEntry, GrantEntry:
	default:
		return field, fmt.Errorf("%w: %q is not a kind of policy entry", loader.ErrBadArgument, e.Kind)
	}
	if e.Group != "" {
		return field, cmp.Or(validateSubject("group", e.Group), validateSubject("subject", e.Subject))
	}
	return field, validateSubject("subject", e.Subject)
}

// maxExpiryMs is the latest time that the script accepts, in the year 2255.
const maxExpiryMs = 9_000_000_000_000

// buildWrite validates the whole entry.
func (e PolicyEntry) buildWrite() (write policystore.Write, err error) {
	if write.Field, err = e.buildField(); err != nil {
		return write, err
	}
	if !e.ExpiresAt.IsZero() {
		if write.ExpiresAtMs = max(1, e.ExpiresAt.UnixMilli()); write.ExpiresAtMs > maxExpiryMs {
			return write, fmt.Errorf("%w: the expiry time %v is after the year 2254", loader.ErrBadArgument, e.ExpiresAt)
		}
	}
	switch e.Kind {
	case AssignmentEntry:
		write.Value, err = e.Plan, validateSubject("plan's name", e.Plan)
	case GrantEntry:
		if write.Value = strconv.FormatInt(e.Units, 10); e.Units < 1 || e.Units > MaxLimit {
			err = fmt.Errorf("%w: a grant has 1 to %d units, not %d", ErrInvalidCost, MaxLimit, e.Units)
		}
	default:
		write.Value, err = e.Rule.String(), e.Rule.Err()
	}
	return write, err
}

// A ruleCache parses each text once. Many entries share a few rules, and a rule with a zone reads a file.
type ruleCache map[string]parsedRule

type parsedRule struct {
	rule *Rule
	err  error
}

func (c ruleCache) parseRule(text string) (*Rule, error) {
	parsed, found := c[text]
	if !found {
		rule, err := ParseRule(text)
		parsed = parsedRule{&rule, err}
		c[text] = parsed
	}
	return parsed.rule, parsed.err
}

// decodeEntry is the inverse of buildWrite.
func decodeEntry(stored policystore.Entry, rules ruleCache) (entry PolicyEntry, err error) {
	entry = PolicyEntry{
		Kind: EntryKind(stored.Kind), Group: stored.Subject.Group, Subject: stored.Subject.Name,
		ExpiresAt: convertExpiry(stored.ExpiresAtMs),
	}
	switch entry.Kind {
	case AssignmentEntry:
		entry.Plan = stored.Value
	case GrantEntry:
		entry.Units, err = strconv.ParseInt(stored.Value, 10, 64)
	case PlanEntry:
		entry.Plan, entry.Subject = entry.Subject, ""
		fallthrough
	default:
		var rule *Rule
		rule, err = rules.parseRule(stored.Value)
		entry.Rule = *rule
	}
	if err != nil {
		return entry, fmt.Errorf("%w: the policy entry %q: %v", loader.ErrBadState, stored.Field, err) //nolint:errorlint // not the caller's misuse
	}
	return entry, nil
}

func convertExpiry(expiresAtMs int64) time.Time {
	if expiresAtMs == 0 {
		return time.Time{}
	}
	return time.UnixMilli(expiresAtMs).UTC()
}
