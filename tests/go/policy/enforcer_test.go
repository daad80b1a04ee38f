package policy

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/sluicetest"
)

func TestMiddlewareObeysThePolicyFromItsFirstRequest(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	requireNoError(t, newAPIPolicy(t, server.Client()).SetOverride(t.Context(), "192.0.2.0/24", parseRule(t, "500/h"), 0))
	for _, defaultRule := range []string{"1/min", "blocked", "unlimited"} {
		limiter := newLimiter(t, server.Client(), "api", defaultRule, ratelimit.StoredPolicy())
		cost := ratelimit.CostBy(func(*http.Request) int64 { return 5 })
		response := sendRequest(ratelimit.Middleware(limiter, cost, ratelimit.Budget(time.Minute))(http.NotFoundHandler()), "/")
		if field := response.Header().Get("RateLimit-Policy"); response.Code != 404 || !strings.Contains(field, "q=500;w=3600") {
			t.Errorf("%s: status %d with RateLimit-Policy %q", defaultRule, response.Code, field)
		}
	}
}

func TestTheFallbackAppliesTheLastKnownPolicy(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t), t.Context()
	client := server.Client(discardLogs)
	limiter, policy := newAPILimiter(t, client), newAPIPolicy(t, client)
	requireNoError(t, policy.SetOverride(ctx, "ada", buildDailyRule(15), 0))
	requireNoError(t, policy.SetOverride(ctx, "abuser", ratelimit.Blocked(), 0))
	enforcer, err := ratelimit.NewEnforcer(client)
	requireNoError(t, err)
	addGrant(t, policy, "bob", 100)
	longTimeoutEnforcer, err := ratelimit.NewEnforcer(client, ratelimit.Budget(time.Minute))
	requireNoError(t, err)
	longTimeoutEnforcer.Check(ctx, ratelimit.Layer{Limiter: limiter, Subject: "bob", Cost: 2}).Done(ratelimit.Succeeded)
	server.Kill()
	unloaded := newLimiter(t, client, "unloaded", "fixed window 3/day", ratelimit.StoredPolicy())
	for expected, layer := range map[int]ratelimit.Layer{
		15: {Limiter: limiter, Subject: "ada"}, 0: {Limiter: limiter, Subject: "abuser"}, 8: {Limiter: limiter, Subject: "bob"},
		3: {Limiter: unloaded, Subject: "ada"},
	} {
		allowedCount := 0
		for layer.Cost = 1; allowedCount < 20; allowedCount++ {
			decision := enforcer.Check(ctx, layer)
			if decision.Done(ratelimit.Succeeded); !decision.Allowed {
				break
			}
		}
		if allowedCount != expected {
			t.Errorf("%s: %d requests passed, expected %d", layer.Subject, allowedCount, expected)
		}
	}
}

func sendRequest(handler http.Handler, target string) *httptest.ResponseRecorder {
	recorder := httptest.NewRecorder()
	handler.ServeHTTP(recorder, httptest.NewRequest(http.MethodGet, target, nil))
	return recorder
}

func TestALoginGuardBansAfterFailures(t *testing.T) {
	t.Parallel()
	server := sluicetest.New(t)
	limiter := newLimiter(t, server.Client, "login", "sliding log 100/min", ratelimit.Ban(3, time.Hour, 15*time.Minute, day))
	mux := http.NewServeMux()
	mux.HandleFunc("/success", func(http.ResponseWriter, *http.Request) {})
	handler := ratelimit.Middleware(limiter, ratelimit.CountFailures(), ratelimit.FailClosed())(mux)
	for _, retryAfter := range []string{"900", "1800"} {
		for range 3 {
			if success, failure := sendRequest(handler, "/success"), sendRequest(handler, "/failure"); success.Code != 200 || failure.Code != 404 {
				t.Fatalf("statuses %d and %d before the ban", success.Code, failure.Code)
			}
		}
		if response := sendRequest(handler, "/success"); response.Code != 429 || response.Header().Get("Retry-After") != retryAfter {
			t.Fatalf("status %d with %v, expected 429 and Retry-After %s", response.Code, response.Header(), retryAfter)
		}
		server.Advance(15 * time.Minute)
	}
}
