package middleware_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
)

func TestForwardedForCountsOnlyFromTrustedProxies(t *testing.T) {
	t.Parallel()
	var log logRecorder
	client := testredis.Start(t).Client(log.getOption())
	countAllowed := func(handler http.Handler, peer, format string) int {
		return countStatuses(12, func(i int) int {
			return serveRequest(handler, newRequest("/", peer, "X-Forwarded-For", fmt.Sprintf(format, i))).Code
		})[200]
	}
	behindProxy := newMiddleware(newLimiter(t, client, "proxied", perHour(5)), ratelimit.TrustProxies("10.0.0.0/8"))(emptyHandler)
	if actual := countAllowed(behindProxy, "10.0.0.1:80", "198.51.100.%d, 203.0.113.7"); actual != 5 {
		t.Errorf("%d passed with another first entry each, expected 5", actual)
	}
	if actual := countAllowed(behindProxy, "10.0.0.1:80", "198.51.100.%d"); actual != 12 {
		t.Errorf("%d of 12 different clients passed", actual)
	}
	if actual := countAllowed(behindProxy, ada, "203.0.113.1%d"); actual != 5 {
		t.Errorf("%d passed from a peer that is no proxy, expected 5", actual)
	}
	log.expectCount(t, "TrustProxies", 0)

	if actual := countAllowed(newMiddleware(newLimiter(t, client, "direct", perHour(5)))(emptyHandler), "10.0.0.1:80", "198.51.100.%d"); actual != 5 {
		t.Errorf("%d passed with no proxy configured, expected 5", actual)
	}
	log.expectCount(t, "TrustProxies", 1)
}

func TestWhichRequestsShareASubject(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	type options = []ratelimit.MiddlewareOption
	byUser, byKey := ratelimit.ByFunc(readHeader("User")), ratelimit.ByHeader(" x-api-key ")
	mux := http.NewServeMux()
	mux.Handle("GET /items/{id}", emptyHandler)
	mux.Handle("/", emptyHandler)
	for name, c := range map[string]struct {
		options            options
		first, same, other *http.Request
	}{
		"mapped IPv4": {nil, newRequest("/", "1.2.3.4:1"), newRequest("/", "[::ffff:1.2.3.4]:2"), newRequest("/", "[::ffff:1.2.3.5]:2")},
		"IPv6 /64":    {nil, newRequest("/", "[2001:db8:0:1::1]:1"), newRequest("/", "[2001:db8:0:1:f::2]:1"), newRequest("/", "[2001:db8:0:2::1]:1")},
		"IPv6 /48": {
			options{ratelimit.IPv6Prefix(48)},
			newRequest("/", "[2001:db8:0:1::1]:1"), newRequest("/", "[2001:db8:0:2::1]:1"), newRequest("/", "[2001:db8:1::1]:1"),
		},
		"no address": {nil, newRequest("/", "@"), newRequest("/", ""), newRequest("/", ada)},
		"proxy's own header": {
			options{ratelimit.TrustProxies("192.0.2.1"), ratelimit.ProxyHeader("x-real-ip")},
			newRequest("/", ada, "X-Real-IP", "1.1.1.1"), newRequest("/", ada, "X-Real-IP", "1.1.1.1", "X-Forwarded-For", "2.2.2.2"), newRequest("/", ada, "X-Real-IP", "2.2.2.2"),
		},
		"header":    {options{byKey}, newRequest("/", ada, "X-API-Key", "a"), newRequest("/", bob, "X-API-Key", "a"), newRequest("/", ada, "X-API-Key", "b")},
		"no header": {options{byKey}, newRequest("/", ada), newRequest("/", ada, "X-API-Key", ""), newRequest("/", bob)},
		"host":      {options{ratelimit.ByHeader("host")}, newRequest("http://a.test/", ada), newRequest("http://A.test/", bob), newRequest("http://b.test/", ada)},
		"long bearer token": {
			options{ratelimit.ByHeader("Authorization")}, newRequest("/", ada, "Authorization", "Bearer "+strings.Repeat("t", 2000)),
			newRequest("/", bob, "Authorization", "bEARER   "+strings.Repeat("t", 2000)), newRequest("/", ada, "Authorization", "Bearer u"),
		},
		"cookie":    {options{ratelimit.ByCookie("id")}, newRequest("/", ada, "Cookie", "id=a"), newRequest("/", bob, "Cookie", "x=1; id=a"), newRequest("/", ada, "Cookie", "id=b")},
		"no cookie": {options{ratelimit.ByCookie("id")}, newRequest("/", ada), newRequest("/", ada, "Cookie", "x=1"), newRequest("/", bob)},
		"a name like an address": {
			options{byUser}, newRequest("/", ada), newRequest("/", ada, "User", ""), newRequest("/", bob, "User", "anonymous:192.0.2.1"),
		},
		"route":             {options{ratelimit.ByRoute()}, newRequest("/items/1", ada), newRequest("/items/2", bob), newRequest("/", ada)},
		"route and address": {options{ratelimit.ByRoute(), ratelimit.ByAddress()}, newRequest("/items/1", ada), newRequest("/items/2", ada), newRequest("/items/1", bob)},
		"parts stay apart": {
			options{byUser, ratelimit.ByFunc(readHeader("Org"))},
			newRequest("/", ada, "User", "a|b", "Org", "c"), newRequest("/", bob, "User", "a|b", "Org", "c"), newRequest("/", ada, "User", "a", "Org", "b|c"),
		},
	} {
		t.Run(name, func(t *testing.T) {
			handler := newMiddleware(newLimiter(t, client, name, perHour(1)), c.options...)(mux)
			expectStatuses(t, handler, c.first, 200)
			expectStatuses(t, handler, c.same, 429)
			expectStatuses(t, handler, c.other, 200)
		})
	}
}

func TestRouteInsideAMuxAndWithoutOne(t *testing.T) {
	t.Parallel()
	handler := newMiddleware(newLimiter(t, testredis.Start(t).Client(), "api", perHour(1)), ratelimit.ByRoute())(emptyHandler)
	mux := http.NewServeMux()
	mux.Handle("GET /items/{id}", handler)
	expectStatuses(t, mux, newRequest("/items/1", ada), 200)
	expectStatuses(t, mux, newRequest("/items/2", bob), 429)
	expectStatuses(t, handler, newRequest("/a/b", ada), 200)
	expectStatuses(t, handler, newRequest("/a//x/../b/?page=2", bob), 429)
	expectStatuses(t, handler, newRequest("/a/c", ada), 200)
}

func TestClientCannotInventARoute(t *testing.T) {
	t.Parallel()
	mux := http.NewServeMux()
	mux.Handle("/reset/{token}/", emptyHandler)
	handler := newMiddleware(newLimiter(t, testredis.Start(t).Client(), "api", perHour(1)), ratelimit.ByRoute())(mux)
	for _, method := range []string{http.MethodGet, http.MethodConnect} {
		first, second := newRequest("/reset/a", ada), newRequest("/reset/b", ada)
		first.Method, second.Method = method, method
		if status := serveRequest(handler, first).Code; status/100 != 3 {
			t.Errorf("%s: status %d, expected a redirect", method, status)
		}
		expectStatuses(t, handler, second, 429)
	}
}

func TestSecretsStayOutOfKeys(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	limiter := newLimiter(t, server.Client(), "api", perHour(2))
	r := newRequest("/", ada, "X-API-Key", "abc", "Cookie", "session=abc")
	expectStatuses(t, newMiddleware(limiter, ratelimit.ByHeader("X-API-Key"))(emptyHandler), r, 200)
	expectStatuses(t, newMiddleware(limiter, ratelimit.ByCookie("session"))(emptyHandler), r, 200, 429)
	// The SHA-256 of "abc" starts so.
	expected := []string{"sluice:limit:api:fw3600000:ba7816bf8f01cfea414140de5dae2223"}
	if keys := server.Admin.Keys(t.Context(), "*").Val(); !slices.Equal(keys, expected) {
		t.Errorf("keys %q, expected %q", keys, expected)
	}
}
