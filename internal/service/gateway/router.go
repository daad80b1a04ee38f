package gateway

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/sluice/sluice/internal/problem"
	"github.com/sluice/sluice/ratelimit"
)

// A router passes every request to its destination, through the middleware of the route that matches. It uses
// ServeMux only to select the route, because ServeMux would redirect or refuse requests that the site accepts.
type router struct {
	mux         *http.ServeMux
	routes      []*route
	byPattern   map[string]*route
	destination http.Handler
}

type route struct {
	match    string // as written in the config
	pattern  string // normalized
	position string
	chain    []middleware
	handler  http.Handler // chain around the router's destination
}

// An exchange is the state of one request that the limits and the proxy share.
type exchange struct {
	outcome ratelimit.Outcome
	writer  http.ResponseWriter
	// responseHeader has the fields that middleware set before the request went to the upstream.
	responseHeader http.Header
	// hasConnection says that the upstream may have received the request.
	hasConnection atomic.Bool
}

type exchangeKey struct{}

func getExchange(r *http.Request) *exchange { return r.Context().Value(exchangeKey{}).(*exchange) }

func newRouter(destination http.Handler) *router {
	return &router{mux: http.NewServeMux(), byPattern: map[string]*route{}, destination: destination}
}

func (t *router) addRoute(match, position string, chain []middleware) error {
	pattern, err := normalizePattern(match)
	if err == nil {
		err = registerPatterns(http.NewServeMux(), pattern)
	}
	if err != nil {
		return fmt.Errorf("match must be a pattern such as /api/ or POST /login, not %q: %w", match, err)
	}
	if err := registerPatterns(t.mux, pattern); err != nil {
		for _, other := range t.routes {
			if registerPatterns(http.NewServeMux(), other.pattern, pattern) != nil {
				return fmt.Errorf("%q and %q at %s match the same requests, and neither is more specific", match, other.match, other.position)
			}
		}
		return err
	}
	added := &route{match: match, pattern: pattern, position: position, chain: chain}
	added.handler = added.wrapHandler(t.destination)
	t.routes, t.byPattern[pattern] = append(t.routes, added), added
	return nil
}

// registerPatterns returns the panic by which ServeMux reports an invalid or conflicting pattern.
func registerPatterns(mux *http.ServeMux, patterns ...string) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("%v", value)
		}
	}()
	for _, pattern := range patterns {
		mux.Handle(pattern, http.NotFoundHandler())
	}
	return nil
}

// normalizePattern changes the letter case of match to that of normalized requests. It refuses a pattern that no
// normalized request could match.
func normalizePattern(match string) (string, error) {
	words := strings.Fields(match)
	if len(words) == 0 || len(words) > 2 || !strings.Contains(words[len(words)-1], "/") {
		return "", errors.New("expected [METHOD ][HOST]/PATH")
	}
	host, path, _ := strings.Cut(words[len(words)-1], "/")
	if strings.ContainsAny(host, ":*") || strings.ContainsAny(path, `*?#;\`) {
		return "", errors.New(`it cannot have a scheme, port, query, ";" or "*" (a path that ends in a slash matches everything below it)`)
	}
	segments := strings.Split(path, "/")
	for i, segment := range segments {
		if strings.ContainsAny(segment, "{}") {
			continue
		}
		text, err := url.PathUnescape(segment)
		if err != nil {
			return "", err
		}
		if text == "." || text == ".." || text == "" && i < len(segments)-1 || strings.HasPrefix(text, ":") {
			return "", fmt.Errorf("the segment %q is invalid (a wildcard is written {name})", text)
		}
		segments[i] = url.PathEscape(strings.ToLower(text))
	}
	words[0] = strings.ToUpper(words[0])
	words[len(words)-1] = normalizeHost(host) + "/" + strings.Join(segments, "/")
	return strings.Join(words, " "), nil
}

func (r *route) wrapHandler(handler http.Handler) http.Handler {
	for _, wrap := range slices.Backward(r.chain) {
		handler = wrap(handler)
	}
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		request.Pattern = r.match // for by: route; serveRequest has copied the request
		handler.ServeHTTP(w, request)
	})
}

// findRoute returns nil if no route matches.
func (t *router) findRoute(r *http.Request, normalizedPath string) *route {
	path, _ := url.PathUnescape(normalizedPath) // normalizePath has escaped it
	_, pattern := t.mux.Handler(&http.Request{
		Method: strings.ToUpper(r.Method), Host: normalizeHost(r.Host), URL: &url.URL{Path: path, RawPath: normalizedPath},
	})
	return t.byPattern[pattern]
}

// serveRequest applies the route of escapedPath to r. If a site could take the path for either of two routes, both apply.
func (t *router) serveRequest(w http.ResponseWriter, r *http.Request, escapedPath string) {
	resolved, literal, err := normalizePath(escapedPath)
	if err != nil {
		problem.Write(w, http.StatusBadRequest, "The request was refused: "+err.Error()+".")
		return
	}
	handler, matched := t.destination, t.findRoute(r, resolved)
	if matched != nil {
		handler = matched.handler
	}
	if literal != resolved {
		if other := t.findRoute(r, literal); other != nil && other != matched {
			handler = other.wrapHandler(handler)
		}
	}
	handler.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), exchangeKey{}, &exchange{outcome: ratelimit.Succeeded})))
}
