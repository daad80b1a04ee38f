package middleware_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
)

func TestNestedMiddlewareChargesOnce(t *testing.T) {
	t.Parallel()
	limiter := newLimiter(t, testredis.Start(t).Client(), "api", perHour(100))
	limit, mux := newMiddleware(limiter), http.NewServeMux()
	mux.Handle("/same", limit(limit(emptyHandler)))
	mux.Handle("/costly", newMiddleware(limiter, costFromHeader)(emptyHandler))
	mux.Handle("/other", newMiddleware(limiter, ratelimit.Everyone())(emptyHandler))
	mux.HandleFunc("/batch", func(_ http.ResponseWriter, r *http.Request) {
		for range 5 {
			serveRequest(mux, newRequest("/same", ada).WithContext(r.Context()))
		}
	})
	handler := limit(mux)

	r := newRequest("/same", ada)
	expectField(t, expectStatuses(t, handler, r, 200), "RateLimit", `"api";r=99;t=3600;a=99;w=3600`)
	if r.Pattern != "/same" {
		t.Errorf("outer middleware sees the pattern %q, expected /same", r.Pattern)
	}
	expectStatuses(t, handler, newRequest("/costly", ada, "Cost", "10"), 200)
	expectRemaining(t, limiter, adaAddress, 89)
	expectStatuses(t, handler, newRequest("/batch", ada), 200)
	expectRemaining(t, limiter, adaAddress, 84)
	expectStatuses(t, handler, newRequest("/other", ada), 200)
	expectRemaining(t, limiter, adaAddress, 83)
	expectRemaining(t, limiter, "everyone", 99)
}

func TestNestedXRateLimitFieldsDescribeTheTighterLimit(t *testing.T) {
	t.Parallel()
	client, style := testredis.Start(t).Client(), ratelimit.Fields(ratelimit.XRateLimitFields)
	tight, loose := newMiddleware(newLimiter(t, client, "tight", perHour(5)), style), newMiddleware(newLimiter(t, client, "loose", perHour(100)), style)
	for _, handler := range []http.Handler{tight(loose(emptyHandler)), loose(tight(emptyHandler))} {
		expectField(t, expectStatuses(t, handler, newRequest("/", ada), 200), "X-RateLimit-Limit", "5")
	}
}

func TestPreflightSpendsASeparateAllowance(t *testing.T) {
	t.Parallel()
	handler := newMiddleware(newLimiter(t, testredis.Start(t).Client(), "api", perHour(2)))(emptyHandler)
	newPreflight := func(peer string, header ...string) *http.Request {
		r := newRequest("/", peer, append(header, "Origin", "https://app.test", "Access-Control-Request-Method", "POST")...)
		r.Method = http.MethodOptions
		return r
	}
	expectStatuses(t, handler, newPreflight(ada), 200, 200, 429)
	expectStatuses(t, handler, newRequest("/", ada), 200, 200, 429)

	expectStatuses(t, handler, newRequest("/", bob), 200, 200)
	withBody, withoutOrigin := newPreflight(bob), newPreflight(bob)
	withBody.Body, withBody.ContentLength = io.NopCloser(strings.NewReader("x")), -1
	withoutOrigin.Header.Del("Origin")
	for _, r := range []*http.Request{withBody, withoutOrigin, newPreflight(bob, "Cookie", "a=b"), newPreflight(bob, "Authorization", "Bearer a")} {
		expectStatuses(t, handler, r, 429)
	}
	expectStatuses(t, handler, newPreflight(bob), 200)
}

func TestUnreadProxyHeaderIsLogged(t *testing.T) {
	t.Parallel()
	for _, header := range [][]string{{"X-Real-IP", "203.0.113.7"}, {"X-Forwarded-For", "unknown"}} {
		var log logRecorder
		handler := newMiddleware(newLimiter(t, testredis.Start(t).Client(log.getOption()), "api", perHour(5)), ratelimit.TrustProxies(adaAddress))(emptyHandler)
		expectStatuses(t, handler, newRequest("/", ada), 200) // the proxy's own health check
		log.expectCount(t, "ProxyHeader", 0)
		expectStatuses(t, handler, newRequest("/", ada, header...), 200, 200)
		log.expectCount(t, "ProxyHeader", 1)
	}
}

type frameworkWriter struct{ http.ResponseWriter }

// Echo's WrapMiddleware writes the status of a handler's error after the middleware has returned, through the
// writer that the middleware passed on.
func TestCountFailuresSeesAStatusThatIsWrittenAfterItReturns(t *testing.T) {
	t.Parallel()
	limiter := newLimiter(t, testredis.Start(t).Client(), "login", perHour(2))
	guard := newMiddleware(limiter, ratelimit.CountFailures(), ratelimit.FailClosed(), ratelimit.Everyone())
	site := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		guard(http.HandlerFunc(func(inner http.ResponseWriter, _ *http.Request) { w = inner })).ServeHTTP(&frameworkWriter{w}, r)
		if _, isRefused := w.Header()["Retry-After"]; !isRefused && r.URL.Path == "/wrong" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))
	defer site.Close()
	for _, step := range []struct {
		path      string
		status    int
		remaining int64
	}{{"/right", 200, 2}, {"/wrong", 401, 1}, {"/right", 200, 1}, {"/wrong", 401, 0}, {"/wrong", 429, 0}} {
		response, err := site.Client().Get(site.URL + step.path)
		if err != nil {
			t.Fatal(err)
		}
		if _ = response.Body.Close(); response.StatusCode != step.status {
			t.Fatalf("status %d, expected %+v", response.StatusCode, step)
		}
		waitForRemaining(t, limiter, "everyone", step.remaining)
	}
}

// Fiber's adaptor runs the middleware around an empty handler, and the real one afterwards.
func TestCountFailuresCountsEveryAttemptWhoseStatusItCannotSee(t *testing.T) {
	t.Parallel()
	var log logRecorder
	guard := newMiddleware(newLimiter(t, testredis.Start(t).Client(log.getOption()), "login", perHour(2)), ratelimit.CountFailures(), ratelimit.FailClosed())
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		isAllowed := false
		guard(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { isAllowed = true })).ServeHTTP(&frameworkWriter{w}, r.WithContext(context.Background()))
		if isAllowed {
			w.WriteHeader(http.StatusUnauthorized)
		}
	})
	expectStatuses(t, handler, newRequest("/", ada), 401, 401, 429)
	log.expectCount(t, "cannot see the response status", 1)
}
