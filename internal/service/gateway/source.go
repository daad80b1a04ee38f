package gateway

import (
	"net/http"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/yamlfile"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/waitroom"
)

// A source is one item of a by key: the part of a request that identifies its sender.
type source struct {
	kind string
	name string // of a header or cookie
}

// parseSources accepts header NAME, cookie NAME, visitor, everyone and extraKinds.
func (b *builder) parseSources(by yamlfile.Located[stringList], scope routeScope, extraKinds ...string) (sources []source) {
	kinds := slices.Concat(extraKinds, []string{"visitor", "everyone"})
	for _, text := range by.Value {
		kind, name, _ := strings.Cut(strings.TrimSpace(text), " ")
		parsed := source{strings.ToLower(kind), strings.TrimSpace(name)}
		switch hasName := parsed.kind == "header" || parsed.kind == "cookie"; {
		case hasName && isValidFieldName(parsed.name):
		case parsed.name != "" || !slices.Contains(kinds, parsed.kind):
			b.addError(by.Line, "by must be %s, header NAME or cookie NAME, not %q", strings.Join(kinds, ", "), text)
		case parsed.kind == "visitor" && !scope.hasRoom:
			b.addError(by.Line, "by: visitor applies only to requests that a room has admitted")
		}
		sources = append(sources, parsed)
	}
	return sources
}

// isValidFieldName checks the name of a header or cookie. They allow the same characters.
func isValidFieldName(name string) bool { return (&http.Cookie{Name: name}).Valid() == nil }

func (s source) getLimitOption() ratelimit.MiddlewareOption {
	switch s.kind {
	case "address":
		return ratelimit.ByAddress()
	case "route":
		return ratelimit.ByRoute()
	case "everyone":
		return ratelimit.Everyone()
	case "header":
		return ratelimit.ByHeader(s.name)
	case "cookie":
		return ratelimit.ByCookie(s.name)
	}
	return ratelimit.ByFunc(s.readValue)
}

// readValue returns "" if r lacks the header or cookie.
func (s source) readValue(r *http.Request) string {
	switch s.kind {
	case "header":
		if strings.EqualFold(s.name, "Host") {
			return strings.ToLower(r.Host)
		}
		return r.Header.Get(s.name)
	case "cookie":
		if cookie, err := r.Cookie(s.name); err == nil {
			return cookie.Value
		}
		return ""
	case "visitor":
		name, _ := waitroom.Visitor(r)
		return name
	}
	return s.kind
}
