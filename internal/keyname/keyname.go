// Package keyname builds the names of Redis keys. The rule is public, and stated in docs/keys.md.
package keyname

import (
	"fmt"
	"strings"
)

// MaxLength is the most bytes in a name, a group or a subject.
const MaxLength = 512

// Braces would pick a cluster slot, and a colon anywhere but in the last part would blur where parts end.
var (
	subjectEscaper = strings.NewReplacer("%", "%25", "{", "%7B", "}", "%7D")
	nameEscaper    = strings.NewReplacer("%", "%25", "{", "%7B", "}", "%7D", ":", "%3A")
)

// EscapeSubject escapes the last part of a key, or a prefix.
func EscapeSubject(subject string) string { return subjectEscaper.Replace(subject) }

// EscapeName escapes any other part.
func EscapeName(name string) string { return nameEscaper.Replace(name) }

// BuildKeyPrefix returns "prefix:family:name", or with a group "prefix:family:{group}:name".
func BuildKeyPrefix(prefix, family, group, name string) string {
	if group != "" {
		return EscapeSubject(prefix) + ":" + family + ":{" + EscapeName(group) + "}:" + EscapeName(name)
	}
	return EscapeSubject(prefix) + ":" + family + ":" + EscapeName(name)
}

// ValidatePart says what is wrong with a name, group or subject; what is the word for it in the error.
func ValidatePart(what, text string) error {
	if text == "" {
		return fmt.Errorf("the %s is empty", what)
	}
	if len(text) > MaxLength {
		return fmt.Errorf("the %s is %d bytes long, and the most is %d", what, len(text), MaxLength)
	}
	return nil
}

// BuildRoomKeys returns a waiting room's keys, "prefix:room:{name}:part", in the order that its script takes them.
func BuildRoomKeys(prefix, name string) []string {
	keys := []string{"settings", "line", "gaps", "returned", "offers", "sessions", "roster0", "roster1", "roster2", "roster3"}
	for i, part := range keys {
		keys[i] = EscapeSubject(prefix) + ":room:{" + EscapeName(name) + "}:" + part
	}
	return keys
}
