package ratelimit

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/sluice/sluice/internal/policystore"
)

// A policyIndex answers which stored entry applies to a subject. It is not safe for concurrent writes.
type policyIndex struct {
	// getTimeMs returns the server's time. It is called only for an entry that expires.
	getTimeMs func() int64

	plans, assignments, overrides, grants entryMap
	// ranges has the overrides whose subject is in CIDR notation, by group and then by prefix length.
	ranges map[string]*rangeTable
}

// An indexEntry is shared by the subjects that have the same value, so that few of them fill the CPU's cache.
type indexEntry struct {
	entryContent
	rule *Rule
	// lastPinned saves a decision the allocation of a limiter under rule.
	lastPinned atomic.Pointer[pinnedLimiter]
}

type entryContent struct {
	value       string
	expiresAtMs int64
	// addressRange is set for the override of a range.
	addressRange string
}

type pinnedLimiter struct{ base, pinned *Limiter }

// pinLimiter returns base under the entry's rule.
func (e *indexEntry) pinLimiter(base *Limiter) *Limiter {
	last := e.lastPinned.Load()
	if last == nil || last.base != base {
		last = &pinnedLimiter{base, base.pinRule(*e.rule)}
		e.lastPinned.Store(last)
	}
	return last.pinned
}

type entryMap map[policystore.Subject]*indexEntry

type rangeTable struct {
	entries map[netip.Prefix]*indexEntry
	// lengths has every prefix length that was ever in entries, longest first.
	lengths []int
}

func newPolicyIndex(getTimeMs func() int64) *policyIndex {
	return &policyIndex{
		getTimeMs: getTimeMs, plans: entryMap{}, assignments: entryMap{}, overrides: entryMap{}, grants: entryMap{},
		ranges: map[string]*rangeTable{},
	}
}

// applyEntries adds, replaces and deletes entries. An entry whose rule does not parse counts as deleted, and the
// first of those is named in the error.
func (x *policyIndex) applyEntries(entries []policystore.Entry) (firstErr error) {
	rules, shared := ruleCache{}, map[entryContent]*indexEntry{}
	for _, stored := range entries {
		content := entryContent{value: stored.Value, expiresAtMs: stored.ExpiresAtMs}
		if _, isRange := parseRange(stored.Subject.Name); isRange {
			content.addressRange = stored.Subject.Name
		}
		if shared[content] == nil {
			shared[content] = &indexEntry{entryContent: content}
		}
		entry := shared[content]
		if stored.Value == "" {
			entry = nil
		} else if stored.Kind == policystore.KindPlan || stored.Kind == policystore.KindOverride {
			var err error
			if entry.rule, err = rules.parseRule(stored.Value); err != nil {
				entry, firstErr = nil, cmp.Or(firstErr, fmt.Errorf("the policy entry %q: %w", stored.Field, err))
			}
		}
		switch stored.Kind {
		case policystore.KindPlan:
			setEntry(x.plans, stored.Subject, entry)
		case policystore.KindAssignment:
			setEntry(x.assignments, stored.Subject, entry)
		case policystore.KindOverride:
			setEntry(x.overrides, stored.Subject, entry)
			x.setRange(stored.Subject, entry)
		case policystore.KindGrant:
			if stored.Value == "0" {
				entry = nil
			}
			setEntry(x.grants, stored.Subject, entry)
		}
	}
	return firstErr
}

func setEntry[K comparable](entries map[K]*indexEntry, key K, entry *indexEntry) {
	if entry == nil {
		delete(entries, key)
	} else {
		entries[key] = entry
	}
}

func (x *policyIndex) setRange(subject policystore.Subject, entry *indexEntry) {
	prefix, isRange := parseRange(subject.Name)
	if !isRange || prefix.String() != subject.Name {
		return
	}
	table := x.ranges[subject.Group]
	if table == nil {
		table = &rangeTable{entries: map[netip.Prefix]*indexEntry{}}
		x.ranges[subject.Group] = table
	}
	if !slices.Contains(table.lengths, prefix.Bits()) {
		table.lengths = append(table.lengths, prefix.Bits())
		slices.SortFunc(table.lengths, func(a, b int) int { return b - a })
	}
	if setEntry(table.entries, prefix, entry); len(table.entries) == 0 {
		delete(x.ranges, subject.Group)
	}
}

// parseRange returns the canonical form of text in CIDR notation.
func parseRange(text string) (prefix netip.Prefix, isRange bool) {
	if !strings.Contains(text, "/") {
		return netip.Prefix{}, false
	}
	prefix, err := netip.ParsePrefix(text)
	if err == nil && prefix.Addr().Is4In6() && prefix.Bits() >= 96 {
		prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-96)
	}
	return prefix.Masked(), err == nil
}

// parseAddress reads a subject that is an address, or the IPv6 prefix that stands for a client.
func parseAddress(text string) (prefix netip.Prefix, isAddress bool) {
	text = strings.TrimPrefix(text, anonymousPrefix)
	if prefix, isRange := parseRange(text); isRange {
		return prefix, true
	}
	address, err := netip.ParseAddr(text)
	address = address.Unmap().WithZone("")
	return netip.PrefixFrom(address, address.BitLen()), err == nil
}

// findRule returns the override or plan that applies to a subject, and for a plan the assignment. Both are nil if
// the policy has no rule for the subject.
func (x *policyIndex) findRule(group, subject string) (entry, assignment *indexEntry) {
	if entry, _ = x.findEntry(x.overrides, group, subject); entry != nil {
		return entry, nil
	}
	if len(x.ranges) > 0 {
		if entry = x.findRangeOverride(group, subject); entry != nil {
			return entry, nil
		}
	}
	if assignment, _ = x.findEntry(x.assignments, group, subject); assignment != nil {
		if entry = x.plans[policystore.Subject{Name: assignment.value}]; x.isLive(entry) {
			return entry, assignment
		}
	}
	return nil, nil
}

// findEntry prefers an entry for the subject in its group to one for the subject in any group.
func (x *policyIndex) findEntry(entries entryMap, group, subject string) (*indexEntry, policystore.Subject) {
	key := policystore.Subject{Group: group, Name: subject}
	entry := entries[key]
	if group != "" && !x.isLive(entry) {
		key.Group = ""
		entry = entries[key]
	}
	if !x.isLive(entry) {
		return nil, key
	}
	return entry, key
}

// findRangeOverride examines each part of a subject that the middleware has joined from several. A client may choose
// the text of one part, so a range blocks if any address is in it, and otherwise applies only if every address is.
func (x *policyIndex) findRangeOverride(group, subject string) (match *indexEntry) {
	addressCount, isUnanimous := 0, true
	for part := range strings.SplitSeq(subject, "|") {
		address, isAddress := parseAddress(part)
		if !isAddress {
			continue
		}
		entry := x.findLongestPrefix(x.ranges[group], address)
		if entry == nil && group != "" {
			entry = x.findLongestPrefix(x.ranges[""], address)
		}
		if entry != nil && entry.rule.algorithm == blocked {
			return entry
		}
		isUnanimous = isUnanimous && (addressCount == 0 || entry == match)
		match, addressCount = entry, addressCount+1
	}
	if !isUnanimous {
		return nil
	}
	return match
}

func (x *policyIndex) findLongestPrefix(table *rangeTable, address netip.Prefix) *indexEntry {
	if table == nil {
		return nil
	}
	for _, length := range table.lengths {
		if length > address.Bits() {
			continue
		}
		if entry := table.entries[netip.PrefixFrom(address.Addr(), length).Masked()]; x.isLive(entry) {
			return entry
		}
	}
	return nil
}

func (x *policyIndex) isLive(entry *indexEntry) bool {
	return entry != nil && (entry.expiresAtMs == 0 || x.getTimeMs() < entry.expiresAtMs)
}
