package gateway

import (
	"errors"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

var (
	errInvalidPath   = errors.New("the path is not a valid absolute path")
	errAmbiguousPath = errors.New("the path has a .. segment that servers resolve in different ways")

	// ambiguousSyntax is what changes the segment that a ".." removes, from one server to another.
	ambiguousSyntax = regexp.MustCompile(`(?i)//|[\\;]|%(2e|2f|3b|5c)`)
)

// normalizePath returns the two ways in which a site may interpret escapedPath. In resolved, an escaped slash or a
// backslash separates segments and ".." removes one. In literal, they are text. Both are escaped and lower case, and
// have no path parameters (";a=b"), no empty or "." segments and no trailing slash.
func normalizePath(escapedPath string) (resolved, literal string, err error) {
	if !strings.HasPrefix(escapedPath, "/") {
		return "", "", errInvalidPath
	}
	var resolvedSegments, literalSegments []string
	for escaped := range strings.SplitSeq(escapedPath[1:], "/") {
		segment, err := url.PathUnescape(escaped)
		if err != nil {
			return "", "", errInvalidPath
		}
		segment = strings.ToLower(segment)
		literalSegments = appendSegment(literalSegments, segment)
		for part := range strings.FieldsFuncSeq(segment, func(r rune) bool { return r == '/' || r == '\\' }) {
			resolvedSegments = appendSegment(resolvedSegments, part)
		}
	}
	if slices.Contains(resolvedSegments, escapedParent) && ambiguousSyntax.MatchString(escapedPath) {
		return "", "", errAmbiguousPath
	}
	kept := resolvedSegments[:0]
	for _, segment := range resolvedSegments {
		switch {
		case segment != escapedParent:
			kept = append(kept, segment)
		case len(kept) == 0: // it would leave the base path of the upstream URL
			return "", "", errAmbiguousPath
		default:
			kept = kept[:len(kept)-1]
		}
	}
	return "/" + strings.Join(kept, "/"), "/" + strings.Join(literalSegments, "/"), nil
}

// escapedParent is a spelling of ".." that ServeMux does not resolve.
const escapedParent = "%2E%2E"

func appendSegment(segments []string, segment string) []string {
	switch segment, _, _ = strings.Cut(segment, ";"); segment {
	case "", ".":
		return segments
	case "..":
		return append(segments, escapedParent)
	}
	return append(segments, url.PathEscape(segment))
}

// normalizeHost returns host in lower case, without a port or a trailing dot.
func normalizeHost(host string) string {
	return strings.TrimSuffix(strings.ToLower((&url.URL{Host: host}).Hostname()), ".")
}
