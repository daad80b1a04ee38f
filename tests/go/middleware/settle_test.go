package middleware_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/sluicetest"
)

func TestReportedCostSettlesAStreamedResponse(t *testing.T) {
	t.Parallel()
	estimate := func(*http.Request) int64 { return 400 }
	for name, option := range map[string]ratelimit.MiddlewareOption{"EstimateBy": ratelimit.EstimateBy(estimate), "CostBy": ratelimit.CostBy(estimate)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client := testredis.Start(t).Client()
			tokens, requests := newLimiter(t, client, "tokens", perHour(1000)), newLimiter(t, client, "requests", perHour(10))
			totals := make(chan int64)
			site := httptest.NewServer(newMiddleware(requests, ratelimit.Everyone(), ratelimit.Also(tokens, option))(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				w.(http.Flusher).Flush()
				for total := <-totals; total > 0; total = <-totals {
					if !ratelimit.ReportCost(r.Context(), tokens, total) || ratelimit.ReportCost(r.Context(), tokens, -1) {
						t.Error("ReportCost must accept a total and refuse a negative one")
					}
				}
			})))
			defer site.Close()
			remaining := int64(1000)
			for _, total := range []int64{30, 500} {
				response, err := site.Client().Get(site.URL)
				if err != nil {
					t.Fatal(err)
				}
				expectRemaining(t, tokens, "everyone", remaining-400)
				for _, value := range []int64{10, total, 0} {
					totals <- value
				}
				_, _ = io.Copy(io.Discard, response.Body)
				_ = response.Body.Close()
				remaining -= total
				expectRemaining(t, tokens, "everyone", remaining)
			}
			expectRemaining(t, requests, "everyone", 8)
			if ratelimit.ReportCost(t.Context(), tokens, 1) {
				t.Error("ReportCost accepted a context without a decision")
			}
		})
	}
}

func TestInFlightSlotIsReleasedAlsoOnAPanic(t *testing.T) {
	t.Parallel()
	for _, isRedisDown := range []bool{false, true} {
		client := testredis.Start(t).Client(new(logRecorder).getOption())
		if isRedisDown {
			_ = client.Close()
		}
		var handler http.Handler
		handler = newMiddleware(newLimiter(t, client, "slots", ratelimit.InFlight(1)))(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			expectStatuses(t, handler, newRequest("/", ada), 429)
			if r.URL.Path == "/panic" {
				panic(http.ErrAbortHandler)
			}
		}))
		func() {
			defer func() { _ = recover() }()
			serveRequest(handler, newRequest("/panic", ada))
		}()
		expectField(t, expectStatuses(t, handler, newRequest("/", ada), 200, 200), "RateLimit-Policy", `"slots";q=1;qu="concurrent-requests"`)
	}
}

func TestOverlappingSuccessesCostATokenBucketNothing(t *testing.T) {
	t.Parallel()
	server := sluicetest.New(t)
	limiter := newLimiter(t, server.Client, "login", ratelimit.TokenBucket(10, time.Minute))
	enforcer := newEnforcer(t, server.Client)
	attempt := ratelimit.Layer{Limiter: limiter, Subject: "ada", Cost: 1, CountFailures: true}
	for range 5 {
		enforcer.Check(t.Context(), attempt).Done(ratelimit.Failed)
	}
	var decisions []*ratelimit.Decision
	for range 4 {
		decisions = append(decisions, enforcer.Check(t.Context(), attempt))
		server.Advance(3 * time.Second)
	}
	for _, decision := range decisions {
		decision.Done(ratelimit.Succeeded)
	}
	// Only the five failures count, and 12 s have refilled two of them.
	if result, err := limiter.Peek(t.Context(), "ada"); err != nil || result.Remaining != 7 || result.ResetAfter != 18*time.Second {
		t.Errorf("%d remain until %v, expected 7 and 18s: %v", result.Remaining, result.ResetAfter, err)
	}
}

func TestShadowInsideAlsoLeavesTheOtherLimiterEnforced(t *testing.T) {
	t.Parallel()
	client, reportCount := testredis.Start(t).Client(), 0
	handler := newMiddleware(newLimiter(t, client, "api", perHour(3)),
		ratelimit.Also(newLimiter(t, client, "trial", perHour(1)), ratelimit.Shadow(func(*http.Request, ratelimit.Refusal) { reportCount++ })))(emptyHandler)
	expectField(t, expectStatuses(t, handler, newRequest("/", ada), 200, 200, 200, 429), "RateLimit-Policy", `"api";q=3;w=3600`)
	if reportCount != 2 {
		t.Errorf("%d refusals were reported, expected 2", reportCount)
	}
}
