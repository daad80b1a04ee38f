package middleware_test

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/observe"
	"github.com/sluice/sluice/ratelimit"
)

func readHeader(name string) func(*http.Request) string {
	return func(r *http.Request) string { return r.Header.Get(name) }
}

var costFromHeader = ratelimit.CostBy(func(r *http.Request) int64 {
	cost, _ := strconv.ParseInt(r.Header.Get("Cost"), 10, 64)
	return cost
})

func TestInstancesShareOneLimit(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	var instances []*httptest.Server
	for range 2 {
		instance := httptest.NewServer(newMiddleware(newLimiter(t, server.Client(), "api", perHour(25)))(emptyHandler))
		defer instance.Close()
		instances = append(instances, instance)
	}
	counts := countStatuses(100, func(i int) int {
		reply, err := instances[i%2].Client().Get(instances[i%2].URL)
		if err != nil {
			t.Error(err)
			return 0
		}
		defer reply.Body.Close()
		return reply.StatusCode
	})
	if counts[200] != 25 || counts[429] != 75 {
		t.Errorf("statuses %v, expected 25 of 200 and 75 of 429", counts)
	}
}

func TestRefusalIsAProblemWithRetryAfter(t *testing.T) {
	t.Parallel()
	handler := newMiddleware(newLimiter(t, testredis.Start(t).Client(), "api", perHour(1)))(emptyHandler)
	expectField(t, expectStatuses(t, handler, newRequest("/", ada), 200), "RateLimit", `"api";r=0;t=3600;a=0;w=3600`)
	reply := expectStatuses(t, handler, newRequest("/", ada), 429)
	wait := reply.Header().Get("Retry-After")
	if seconds, _ := strconv.Atoi(wait); seconds < 3500 || seconds > 3600 {
		t.Errorf("Retry-After: %q", wait)
	}
	expectField(t, reply, "RateLimit", `"api";r=0;t=`+wait+";a=0;w="+wait)
	expectField(t, reply, "RateLimit-Policy", `"api";q=1;w=3600`)
	expectField(t, reply, "Content-Type", "application/problem+json")
	var body struct {
		Status int
		Detail string
	}
	if err := json.Unmarshal(reply.Body.Bytes(), &body); err != nil || body.Status != 429 || !strings.Contains(body.Detail, `"api"`) {
		t.Errorf("body %s: %v", reply.Body, err)
	}
}

func TestLayersAreChargedAllOrNothing(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) *loader.Client{
		"standalone": func(t *testing.T) *loader.Client { return testredis.Start(t).Client() },
		"cluster":    func(t *testing.T) *loader.Client { return testredis.StartCluster(t, false).Client() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client := start(t)
			members, organisations := newLimiter(t, client, "member", perHour(5)), newLimiter(t, client, "org", ratelimit.SlidingLog(10, time.Hour))
			layers := []ratelimit.MiddlewareOption{ratelimit.ByFunc(readHeader("User")), ratelimit.Also(organisations, ratelimit.Everyone())}
			if _, err := ratelimit.NewMiddleware(members, layers...); errors.Is(err, loader.ErrCrossSlot) != (name == "cluster") {
				t.Errorf("without a group: %v", err)
			}
			handler := newMiddleware(members, append(layers, ratelimit.GroupBy(readHeader("Org")))...)(emptyHandler)
			for _, user := range []string{"a", "b"} {
				expectStatuses(t, handler, newRequest("/", ada, "User", user, "Org", "acme"), 200, 200, 200, 200, 200, 429, 429, 429)
			}
			reply := expectStatuses(t, handler, newRequest("/", ada, "User", "c", "Org", "acme"), 429, 429, 429)
			wait := reply.Header().Get("Retry-After")
			expectField(t, reply, "RateLimit", `"member";r=5;t=0;a=5;w=0, "org";r=0;t=`+wait+";a=0;w="+wait)
			if left, err := members.InGroup("acme").Peek(t.Context(), "c"); err != nil || left.Remaining != 5 {
				t.Errorf("c has %d left, expected 5: %v", left.Remaining, err)
			}
			expectStatuses(t, handler, newRequest("/", ada, "User", "c", "Org", "other"), 200)
			expectStatuses(t, handler, newRequest("/", ada), 200, 200, 200, 200, 200, 429)
		})
	}
}

func TestEachLayerHasItsOwnCostAndSkip(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	isPath := func(path string) ratelimit.MiddlewareOption {
		return ratelimit.SkipIf(func(r *http.Request) bool { return r.URL.Path == path })
	}
	handler := newMiddleware(newLimiter(t, client, "calls", perHour(4)), ratelimit.ByHeader("Key"), isPath("/health"), isPath("/ready"),
		ratelimit.Also(newLimiter(t, client, "tokens", perHour(100)), costFromHeader, isPath("/free")))(emptyHandler)

	expectStatuses(t, handler, newRequest("/", ada, "Key", "k", "Cost", "60"), 200)
	expectStatuses(t, handler, newRequest("/", bob, "Key", "k", "Cost", "60"), 429)
	expectStatuses(t, handler, newRequest("/", bob, "Key", "k", "Cost", "0"), 200)
	expectStatuses(t, handler, newRequest("/free", ada, "Key", "k", "Cost", "60"), 200, 200, 429)
	for _, path := range []string{"/health", "/ready"} {
		expectField(t, expectStatuses(t, handler, newRequest(path, ada, "Key", "k", "Cost", "60"), 200), "RateLimit", "")
	}
}

func TestPlans(t *testing.T) {
	t.Parallel()
	var log logRecorder
	server := testredis.Start(t)
	client := server.Client(log.getOption())
	// Wherever the test runs, this month has weeks to go.
	billingDay := ratelimit.BillingDay(time.Now().UTC().AddDate(0, 0, -5).Day())
	plans := map[string]ratelimit.Rule{
		"free": ratelimit.Monthly(2, time.UTC, billingDay), "pro": ratelimit.Monthly(3, time.UTC, billingDay),
		"staff": ratelimit.Unlimited(), "banned": ratelimit.Blocked(),
	}
	handler := newMiddleware(newLimiter(t, client, "plan", plans["free"]), ratelimit.FailOpen(),
		ratelimit.RuleBy(func(r *http.Request) ratelimit.Rule { return plans[r.Header.Get("Plan")] }),
		ratelimit.Also(newLimiter(t, client, "burst", perHour(5))))(emptyHandler)

	expectField(t, expectStatuses(t, handler, newRequest("/", ada, "Plan", "free"), 200, 200, 429), "RateLimit-Policy", `"plan";q=2, "burst";q=5;w=3600`)
	expectStatuses(t, handler, newRequest("/", ada, "Plan", "pro"), 200, 429)
	expectField(t, expectStatuses(t, handler, newRequest("/", ada, "Plan", "staff"), 200, 200, 429), "RateLimit-Policy", `"burst";q=5;w=3600`)
	expectStatuses(t, handler, newRequest("/", bob, "Plan", "misspelt"), 500, 500)
	log.expectCount(t, "misused", 1)

	server.Kill()
	reply := expectStatuses(t, handler, newRequest("/", bob, "Plan", "banned"), 429)
	expectField(t, reply, "Retry-After", "")
	expectField(t, reply, "RateLimit", `"plan";r=0;a=0`)
}

func TestMisuseIsRefusedAndNeverFallsBack(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	client := server.Client(loader.Observer(func(event observe.Event) {
		if event.Kind == observe.Fallback {
			t.Errorf("fell back: %v", event.Err)
		}
	}))
	handler := newMiddleware(newLimiter(t, client, "api", perHour(5)), ratelimit.FailOpen(), costFromHeader,
		ratelimit.ByFunc(readHeader("User")), ratelimit.ByHeader("Key"), ratelimit.GroupBy(readHeader("Org")))(emptyHandler)
	for range 2 {
		for _, header := range [][]string{
			{"Cost", "6"}, {"Cost", "-1"}, {"Cost", "9223372036854775807"},
			{"User", strings.Repeat("u", 513)}, {"Org", strings.Repeat("o", 513)}, {"Key", strings.Repeat("k", 8193)},
		} {
			expectField(t, expectStatuses(t, handler, newRequest("/", ada, header...), 400), "Retry-After", "")
		}
		server.Pause()
	}
	server.Resume()
	if keys := server.Admin.DBSize(t.Context()).Val(); keys != 0 {
		t.Errorf("%d keys were written", keys)
	}
}

func TestShadowReportsAndAllows(t *testing.T) {
	t.Parallel()
	var log logRecorder
	limiter := newLimiter(t, testredis.Start(t).Client(log.getOption()), "trial", ratelimit.LeakyBucket(1, time.Hour, ratelimit.Queue(1)))
	var reported []ratelimit.Refusal
	handler := newMiddleware(limiter, costFromHeader, ratelimit.Shadow(func(_ *http.Request, r ratelimit.Refusal) { reported = append(reported, r) }))(emptyHandler)

	// The second would be held for an hour, and the third refused.
	if reply := expectStatuses(t, handler, newRequest("/", ada, "Cost", "1"), 200, 200, 200); len(reply.Header()) > 0 {
		t.Errorf("the client was told %v", reply.Header())
	}
	expectStatuses(t, handler, newRequest("/", ada, "Cost", "9"), 200)
	if len(reported) != 2 || reported[0].Status != 429 || reported[0].Limiter != "trial" || !errors.Is(reported[1].Err, ratelimit.ErrExceedsCapacity) {
		t.Errorf("reported %+v", reported)
	}
	expectStatuses(t, newMiddleware(limiter, ratelimit.Shadow(nil))(emptyHandler), newRequest("/", ada), 200)
	log.expectCount(t, "would have refused", 1)
}

func TestClientThatDisconnectsIsChargedAndIsNoFailureOfRedis(t *testing.T) {
	t.Parallel()
	var log logRecorder
	handler := newMiddleware(newLimiter(t, testredis.Start(t).Client(log.getOption()), "api", perHour(5)), ratelimit.FailOpen())(emptyHandler)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	expectStatuses(t, handler, newRequest("/", ada).WithContext(cancelled), 200, 200, 200, 200, 200, 429)
	log.expectCount(t, "msg=", 0)
}
