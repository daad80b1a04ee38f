package envoy

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"
	"sync/atomic"

	descriptorpb "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"

	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/ratelimit"
)

type requestEntry = descriptorpb.RateLimitDescriptor_Entry

// entry selects a child of a node. An empty value matches every value of the key.
type entry struct{ key, value string }

// node is a descriptor of the config.
type node struct {
	limit     *limit
	children  map[entry]*node
	wildcards []entry // the children whose selector ends with *, in file order
}

// limit is a validated rate_limit, or the override in a request.
type limit struct {
	limiter     *ratelimit.Limiter
	description *limitDescription // nil if unlimited
	name        string
	replaces    []string
	levels      []level // one for each entry of a matching descriptor; empty for an override
	counters    *hitCounters

	isAligned, isShadow, isQuota, isDetailed bool
	// wasLastRefused selects the cheaper of two equivalent calls: see takeIfWithinLimit.
	wasLastRefused atomic.Bool
}

// level has the settings of one descriptor on the path to a limit.
type level struct {
	value      string
	isShared   bool // share_threshold: all values that match count as one
	isDetailed bool // the request's value appears in a metric label
}

// addChild returns false if the node already has a child for selector.
func (n *node) addChild(selector entry, child *node) bool {
	if n.children[selector] != nil {
		return false
	}
	if n.children == nil {
		n.children = map[entry]*node{}
	}
	n.children[selector] = child
	if strings.HasSuffix(selector.key+selector.value, "*") {
		n.wildcards = append(n.wildcards, selector)
	}
	return true
}

// findLimit descends one level for each entry, without backtracking, and returns the limit at that depth or nil.
func (n *node) findLimit(entries []*requestEntry) *limit {
	for _, requested := range entries {
		if n = n.findChild(requested.GetKey(), requested.GetValue()); n == nil {
			return nil
		}
	}
	return n.limit
}

// findChild prefers the exact value, then the first matching wildcard, then the key without a value.
func (n *node) findChild(key, value string) *node {
	if child := n.children[entry{key, value}]; child != nil && value != "" {
		return child
	}
	for _, wildcard := range n.wildcards {
		if wildcard.value == "" && matchesWildcard(wildcard.key, key) || wildcard.key == key && matchesWildcard(wildcard.value, value) {
			return n.children[wildcard]
		}
	}
	return n.children[entry{key, ""}]
}

func matchesWildcard(pattern, text string) bool {
	prefix, isWildcard := strings.CutSuffix(pattern, "*")
	return isWildcard && strings.HasPrefix(text, prefix)
}

// buildSubject returns the subject that entries are counted under. Different entries never share one.
func (l *limit) buildSubject(entries []*requestEntry) string {
	text := make([]byte, 0, 128)
	for i, requested := range entries {
		value := requested.GetValue()
		if i < len(l.levels) && l.levels[i].isShared {
			value = l.levels[i].value
		}
		text = appendEntry(text, requested.GetKey(), value)
	}
	if len(text) == 0 || len(text) > keyname.MaxLength {
		// appendEntry escapes backslashes, so it cannot produce this prefix.
		digest := sha256.Sum256(text)
		return `\sha256=` + hex.EncodeToString(digest[:])
	}
	return string(text)
}

// appendEntry appends "key=value", or only the key if value is empty, to a comma-separated list.
func appendEntry(text []byte, key, value string) []byte {
	if len(text) > 0 {
		text = append(text, ',')
	}
	if text = appendEscaped(text, key); value != "" || key == "" {
		text = appendEscaped(append(text, '='), value)
	}
	return text
}

func appendEscaped(text []byte, part string) []byte {
	for _, character := range []byte(part) {
		if character == '\\' || character == '=' || character == ',' {
			text = append(text, '\\')
		}
		text = append(text, character)
	}
	return text
}
