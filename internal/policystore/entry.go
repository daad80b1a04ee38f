package policystore

import (
	"net/url"
	"strconv"
	"strings"

	"github.com/sluice/sluice/internal/keyname"
)

// Kind is the first part of a field's name.
type Kind string

// The kinds of entry. docs/policy.md describes their values.
const (
	KindPlan       Kind = "plan"
	KindAssignment Kind = "assign"
	KindOverride   Kind = "override"
	KindGrant      Kind = "grant"
	KindDefault    Kind = "default"
	KindReset      Kind = "reset"
)

// Subject is a subject within a group. Group is empty for a subject in any group, and for the name of a plan.
type Subject struct{ Group, Name string }

// String escapes the subject as a key does: "name" or "{group}:name".
func (s Subject) String() string {
	if s.Group == "" {
		return keyname.EscapeSubject(s.Name)
	}
	return "{" + keyname.EscapeName(s.Group) + "}:" + keyname.EscapeSubject(s.Name)
}

func parseSubject(text string) Subject {
	if grouped, hasGroup := strings.CutPrefix(text, "{"); hasGroup {
		group, name, _ := strings.Cut(grouped, "}:")
		return Subject{Group: unescape(group), Name: unescape(name)}
	}
	return Subject{Name: unescape(text)}
}

// unescape returns text itself if another client has stored it without escaping.
func unescape(text string) string {
	if unescaped, err := url.PathUnescape(text); err == nil {
		return unescaped
	}
	return text
}

// Field identifies an entry.
type Field struct {
	Kind    Kind
	Subject Subject
}

// String returns the name of the hash field.
func (f Field) String() string { return string(f.Kind) + ":" + f.Subject.String() }

// Entry is a field and its value.
type Entry struct {
	Field
	// Value is a rule's text, a plan's name or a balance. It is empty for a deleted entry.
	Value string
	// ExpiresAtMs is a Unix time by the server's clock, or 0 for never.
	ExpiresAtMs int64
}

// IsLive reports whether the entry exists at the server time nowMs.
func (e Entry) IsLive(nowMs int64) bool {
	return e.Value != "" && (e.ExpiresAtMs == 0 || nowMs < e.ExpiresAtMs)
}

// parseEntries reads a reply's list of alternating fields and stored values.
func parseEntries(list []any) []Entry {
	entries := make([]Entry, 0, len(list)/2)
	for i := 0; i+1 < len(list); i += 2 {
		name, _ := list[i].(string)
		stored, _ := list[i+1].(string)
		kind, subject, _ := strings.Cut(name, ":")
		expiry, value, _ := strings.Cut(stored, " ")
		entry := Entry{Field: Field{Kind(kind), parseSubject(subject)}, Value: value}
		entry.ExpiresAtMs, _ = strconv.ParseInt(expiry, 10, 64)
		if entry.Kind == KindAssignment {
			entry.Value = unescape(value)
		}
		entries = append(entries, entry)
	}
	return entries
}
