package keyname

import (
	"net/url"
	"strings"
)

// Key is a parsed key name. Its parts are unescaped, and empty where the family has no such part.
type Key struct {
	// Family is "limit", "lock", "dedupe" or "room".
	Family string
	Group  string
	Name   string
	// Tag is the rule tag of a limiter's key, such as "tb60000".
	Tag string
	// Subject is a limiter's subject, a duplicate guard's id, or the part of a room, such as "settings".
	Subject string
}

// ParseKey splits a key name that was built with prefix. isValid is false for any other key, including one whose
// escaping is not canonical, because the library would never address it.
func ParseKey(prefix, key string) (parsed Key, isValid bool) {
	rest := strings.TrimPrefix(key, EscapeSubject(prefix)+":")
	cutPart := func() (part string) {
		part, rest, _ = strings.Cut(rest, ":")
		return unescapePart(strings.Trim(part, "{}"))
	}
	parsed.Family = cutPart()
	if parsed.Family == "limit" && strings.HasPrefix(rest, "{") {
		parsed.Group = cutPart()
	}
	parsed.Name = cutPart()
	if parsed.Family == "limit" {
		parsed.Tag = cutPart()
	}
	parsed.Subject = unescapePart(rest)

	if parsed.Name == "" || (parsed.Subject == "") != (parsed.Family == "lock") || parsed.buildName(prefix) != key {
		return Key{}, false
	}
	return parsed, true
}

// buildName is the inverse of ParseKey. It returns "" for an unknown family.
func (k Key) buildName(prefix string) string {
	keyPrefix, subject := BuildKeyPrefix(prefix, k.Family, k.Group, k.Name), EscapeSubject(k.Subject)
	switch k.Family {
	case "limit":
		return keyPrefix + ":" + EscapeName(k.Tag) + ":" + subject
	case "lock":
		return keyPrefix
	case "dedupe":
		return keyPrefix + ":" + subject
	case "room":
		return EscapeSubject(prefix) + ":room:{" + EscapeName(k.Name) + "}:" + subject
	}
	return ""
}

// unescapePart returns "" for an invalid escape sequence.
func unescapePart(part string) string {
	text, _ := url.PathUnescape(part)
	return text
}
