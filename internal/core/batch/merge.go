package batch

import (
	"slices"

	"github.com/redis/go-redis/v9"
)

const (
	// These keep one script call, during which Redis serves no other client, to about a millisecond.
	maxCallsPerGroup = 128
	maxKeysPerGroup  = 512
	// maxCandidateGroups bounds the groups of one shape with which a call is compared.
	maxCandidateGroups = 4
)

// MergeScope says which keys may share a script call on one server.
type MergeScope int

// The merge scopes, from the narrowest to the widest.
const (
	// ScopeKey merges only calls on identical keys. It is safe behind a sharding proxy.
	ScopeKey MergeScope = iota
	// ScopeSlot merges calls whose Request.Slot is equal.
	ScopeSlot
	// ScopeNode also merges across slots, for operations that take MOREKEYS.
	ScopeNode
)

// An item is one set of keys and arguments in a script call. It serves callCount identical calls.
type item struct {
	first, last *call // linked by nextDuplicate
	callCount   int
}

// A group is the calls that are sent as one script call.
type group struct {
	items     []item
	callCount int
	// roles is empty if the group cannot take a second item. It is valid once isParsed is set.
	roles       []argumentRole
	isParsed    bool
	isCrossSlot bool
	hasRepeat   bool
	older       *group // of the same shape
	command     redis.Cmder
}

// Calls of different shapes never merge.
type shape struct {
	operation                     *Operation
	slot, keyCount, argumentCount int
	key                           string
}

type itemLocation struct {
	group *group
	index int
}

// A merger divides a batch into groups. It reuses its memory from one batch to the next.
type merger struct {
	scope         MergeScope
	groups        []*group
	newestByShape map[shape]*group
	newestByKey   map[string]itemLocation
}

func (m *merger) mergeCalls(calls []*call, scope MergeScope) {
	m.scope = scope
	if len(calls) == 1 {
		m.addGroup(calls[0])
		return
	}
	if m.newestByShape == nil {
		m.newestByShape, m.newestByKey = map[shape]*group{}, map[string]itemLocation{}
	}
	var previousShape shape
	var newest *group // of previousShape; consecutive calls mostly have one shape, which saves the lookup
	for _, c := range calls {
		c.nextDuplicate = nil
		if c.IsUnmergeable {
			m.addGroup(c)
			continue
		}
		canCollapse := c.Operation.ReadOnly || c.Operation.hasRepeat
		if canCollapse && m.collapseDuplicate(c) {
			continue
		}
		if s := m.getShape(c); s != previousShape {
			previousShape, newest = s, m.newestByShape[s]
		}
		g := addToCandidate(newest, c)
		if g == nil {
			g = m.addGroup(c)
			g.older, newest = newest, g
			m.newestByShape[previousShape] = g
		}
		if canCollapse {
			m.newestByKey[c.keys[0]] = itemLocation{g, len(g.items) - 1}
		}
	}
	clear(m.newestByShape)
	clear(m.newestByKey)
}

func (m *merger) getShape(c *call) shape {
	s := shape{operation: c.Operation, slot: c.Slot, keyCount: len(c.keys), argumentCount: len(c.args)}
	if m.scope == ScopeKey || c.Operation.Script.KeysPerItem == 0 {
		s.key = c.keys[0]
	} else if m.scope == ScopeNode && c.Operation.hasMoreKeys {
		s.slot = 0
	}
	return s
}

func (m *merger) addGroup(c *call) *group {
	index := len(m.groups)
	m.groups = slices.Grow(m.groups, 1)[:index+1]
	if m.groups[index] == nil {
		m.groups[index] = new(group)
	}
	g := m.groups[index]
	c.nextDuplicate = nil
	g.items, g.callCount = append(g.items, item{c, c, 1}), 1
	return g
}

// resetGroups drops every reference to the last batch.
func (m *merger) resetGroups() {
	for _, g := range m.groups {
		clear(g.items)
		*g = group{items: g.items[:0], roles: g.roles[:0]}
	}
	m.groups = m.groups[:0]
}

// collapseDuplicate adds c to an identical item, if there is one. A read-only item runs once for all of its calls.
// Any other runs once per call, under REPEAT.
func (m *merger) collapseDuplicate(c *call) bool {
	location, isFound := m.newestByKey[c.keys[0]]
	if !isFound {
		return false
	}
	g, target := location.group, &location.group.items[location.index]
	if c.Operation != target.first.Operation || !slices.Equal(c.keys, target.first.keys) || !slices.Equal(c.args, target.first.args) {
		return false
	}
	if !c.Operation.ReadOnly {
		if g.callCount >= maxCallsPerGroup || !g.canTakeItems() {
			return false
		}
		g.hasRepeat = true
	}
	target.last.nextDuplicate, target.last = c, c
	target.callCount++
	g.callCount++
	return true
}

// addToCandidate adds c to newest or to an older group of its shape. It returns nil if none takes it.
func addToCandidate(newest *group, c *call) *group {
	for g, count := newest, 0; g != nil && count < maxCandidateGroups; g, count = g.older, count+1 {
		if g.addItem(c) {
			return g
		}
	}
	return nil
}

func (g *group) canTakeItems() bool {
	if !g.isParsed {
		g.roles, g.isParsed = appendArgumentRoles(g.roles, g.items[0].first), true
	}
	return len(g.roles) > 0
}

// addItem adds c, which has the group's shape, if it differs from the first item only where EACH allows.
func (g *group) addItem(c *call) bool {
	first, itemCount := g.items[0].first, len(g.items)+1
	if g.callCount >= maxCallsPerGroup || itemCount > c.Operation.MaxItems || !g.canTakeItems() {
		return false
	}
	if c.Operation.Script.KeysPerItem == 0 {
		if !slices.Equal(c.keys, first.keys) {
			return false
		}
	} else if itemCount*len(c.keys) > maxKeysPerGroup {
		return false
	}
	for index, arg := range c.args {
		if role := &g.roles[index]; !role.isVarying && arg != first.args[index] {
			if role.eachKeyword == "" {
				return false
			}
			// If c is rejected at a later position, the EACH list repeats one value, which is still correct.
			role.isVarying = true
		}
	}
	g.items = append(g.items, item{c, c, 1})
	g.callCount++
	g.isCrossSlot = g.isCrossSlot || c.Slot != first.Slot
	return true
}
