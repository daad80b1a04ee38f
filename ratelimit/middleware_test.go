package ratelimit_test

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/sluicetest"
)

type httpOptions = []ratelimit.MiddlewareOption

// A embeddedService is a middleware on the embedded server, whose clock stands still.
type embeddedService struct {
	*sluicetest.Server
	t *testing.T
}

func newEmbeddedService(t *testing.T) embeddedService {
	return embeddedService{sluicetest.New(t, loader.Logger(slog.New(slog.DiscardHandler))), t}
}

func (s embeddedService) newLimiter(name string, rule ratelimit.Rule) *ratelimit.Limiter {
	s.t.Helper()
	limiter, err := ratelimit.New(s.Client, name, rule)
	if err != nil {
		s.t.Fatal(err)
	}
	return limiter
}

// newMiddleware reads a request's cost from its path.
func (s embeddedService) newMiddleware(name string, rule ratelimit.Rule, options ...ratelimit.MiddlewareOption) func(http.Handler) http.Handler {
	return ratelimit.Middleware(s.newLimiter(name, rule), append(options, ratelimit.CostBy(func(r *http.Request) int64 {
		cost, _ := strconv.ParseInt(r.URL.Path[1:], 10, 64)
		return cost
	}))...)
}

var emptyHandler = http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})

func sendRequest(handler http.Handler, cost int) *httptest.ResponseRecorder {
	reply := httptest.NewRecorder()
	handler.ServeHTTP(reply, httptest.NewRequest(http.MethodGet, "/"+strconv.Itoa(cost), nil))
	return reply
}

func TestMiddlewareTimelines(t *testing.T) {
	const ms, s = time.Millisecond, time.Second
	const redisFails = -1
	type step struct {
		after    time.Duration
		cost     int
		expected string // the status, Retry-After and RateLimit
	}
	for name, c := range map[string]struct {
		rule    ratelimit.Rule
		options httpOptions
		steps   []step
	}{
		"Retry-After rounds up": {ratelimit.FixedWindow(1, 3*s), nil, []step{
			{0, 1, "200 r=0;t=3"}, {s, 1, "429 2 r=0;t=2"}, {800 * ms, 1, "429 2 r=0;t=2"}, {1199 * ms, 1, "429 1 r=0;t=1"}, {ms, 1, "200 r=0;t=3"},
		}},
		"an empty bucket tells of its next unit": {ratelimit.TokenBucket(6, time.Minute), nil, []step{
			{0, 5, "200 r=1;t=50"}, {0, 3, "429 20 r=1;t=20"}, {0, 1, "200 r=0;t=10"}, {0, 0, "200 r=0;t=10"}, {4 * s, 1, "429 6 r=0;t=6"},
		}},
		"a bucket that refills at intervals": {ratelimit.TokenBucket(2, 10*s, ratelimit.Burst(6), ratelimit.RefillInterval()), nil, []step{
			{0, 5, "200 r=1;t=30"}, {3 * s, 1, "200 r=0;t=7"},
		}},
		"the default fields": {ratelimit.FixedWindow(2, s), httpOptions{ratelimit.Fields(ratelimit.IETFFields)}, []step{{0, 1, "200 r=1;t=1;a=1;w=1"}}},
		"no fields":          {ratelimit.FixedWindow(1, s), httpOptions{ratelimit.Fields(ratelimit.NoFields)}, []step{{0, 1, "200"}, {0, 1, "429 1"}}},
		"the fallback has its share of the rate": {ratelimit.TokenBucket(6, time.Minute), httpOptions{ratelimit.FailLocal(3)}, []step{
			{0, redisFails, ""}, {0, 1, "200 r=1;t=30"}, {0, 1, "200 r=0;t=60"}, {29 * s, 1, "429 1 r=0;t=1"}, {s, 1, "200 r=0;t=60"},
		}},
		"a cost above the share leaves a debt": {ratelimit.TokenBucket(6, time.Minute), httpOptions{ratelimit.FailLocal(3)}, []step{
			{0, redisFails, ""}, {0, 7, "400"}, {0, 5, "200 r=0;t=150"}, {0, 1, "429 120 r=0;t=120"},
		}},
		"more instances than units": {ratelimit.FixedWindow(2, s), httpOptions{ratelimit.FailLocal(10)}, []step{
			{0, redisFails, ""}, {0, 1, "200 r=0;t=5"}, {0, 1, "429 5 r=0;t=5"},
		}},
		"an outage gives an empty bucket no burst": {ratelimit.TokenBucket(6, time.Minute), nil, []step{
			{0, 6, "200 r=0;t=10"}, {0, redisFails, ""}, {0, 1, "429 10 r=0;t=10"}, {10 * s, 1, "200 r=0;t=60"}, {0, 1, "429 10 r=0;t=10"},
		}},
		"a large refusal leaves room for a small cost": {ratelimit.FixedWindow(6, time.Minute), nil, []step{
			{0, 4, "200 r=2;t=60"}, {0, 4, "429 60 r=2;t=60"}, {0, redisFails, ""}, {30 * s, 4, "429 30 r=0;t=30"}, {0, 1, "200 r=1;t=30"},
		}},
		"the fallback continues a window": {ratelimit.FixedWindow(6, time.Minute), nil, []step{
			{0, 4, "200 r=2;t=60"}, {0, redisFails, ""}, {50 * s, 2, "200 r=0;t=10"}, {9 * s, 1, "429 1 r=0;t=1"}, {s, 6, "200 r=0;t=60"},
		}},
		"the fallback continues a bucket": {ratelimit.TokenBucket(6, time.Minute), nil, []step{
			{0, 4, "200 r=2;t=40"}, {0, redisFails, ""}, {10 * s, 3, "200 r=0;t=60"}, {0, 1, "429 10 r=0;t=10"},
		}},
		"the fallback has its share of a window": {ratelimit.SlidingLog(6, time.Minute), httpOptions{ratelimit.FailLocal(3)}, []step{
			{0, redisFails, ""}, {0, 1, "200 r=1;t=60"}, {0, 1, "200 r=0;t=60"}, {59 * s, 1, "429 1 r=0;t=1"}, {s, 1, "200 r=1;t=60"},
		}},
		"failing open, a shortage holds until it ends": {ratelimit.FixedWindow(1, time.Minute), httpOptions{ratelimit.FailOpen()}, []step{
			{0, 1, "200 r=0;t=60"}, {0, redisFails, ""}, {59 * s, 1, "429 1 r=0;t=1"}, {s, 1, "200"}, {0, 1, "200"},
		}},
	} {
		t.Run(name, func(t *testing.T) {
			service := newEmbeddedService(t)
			handler := service.newMiddleware("api", c.rule, append(httpOptions{ratelimit.Fields(ratelimit.IETFDraft11Fields)}, c.options...)...)(emptyHandler)
			for i, step := range c.steps {
				if service.Advance(step.after); step.cost == redisFails {
					_ = service.Client.Close()
					continue
				}
				reply := sendRequest(handler, step.cost)
				actual := []string{strconv.Itoa(reply.Code), reply.Header().Get("Retry-After"), strings.TrimPrefix(reply.Header().Get("RateLimit"), `"api";`)}
				if actual := strings.Join(strings.Fields(strings.Join(actual, " ")), " "); actual != step.expected {
					t.Errorf("step %d: %q, expected %q", i+1, actual, step.expected)
				}
			}
		})
	}
}

func TestFallbackChargesAllLayersOrNone(t *testing.T) {
	service := newEmbeddedService(t)
	_ = service.Client.Close()
	handler := service.newMiddleware("tokens", ratelimit.TokenBucket(10, time.Hour), ratelimit.Also(service.newLimiter("calls", ratelimit.FixedWindow(2, time.Hour))))(emptyHandler)
	var statuses []int
	for _, cost := range []int{8, 8, 8, 1, 1} {
		statuses = append(statuses, sendRequest(handler, cost).Code)
	}
	if expected := []int{200, 429, 429, 200, 429}; !slices.Equal(statuses, expected) {
		t.Errorf("statuses %v, expected %v", statuses, expected)
	}
}

func TestFallbackForgetsAShortageThatRedisEnded(t *testing.T) {
	service, rule := newEmbeddedService(t), ratelimit.FixedWindow(3, time.Hour)
	handler := service.newMiddleware("api", rule, ratelimit.Everyone())(emptyHandler)
	sendRequest(handler, 3)
	if err := service.newLimiter("api", rule).Reset(t.Context(), "everyone"); err != nil {
		t.Fatal(err)
	}
	sendRequest(handler, 1)
	_ = service.Client.Close()
	if status := sendRequest(handler, 1).Code; status != 200 {
		t.Errorf("status %d", status)
	}
}

func TestMiddlewareHoldsARequestForItsTurn(t *testing.T) {
	service := newEmbeddedService(t)
	served := make(chan time.Time, 3)
	handler := service.newMiddleware("api", ratelimit.LeakyBucket(2, time.Minute))(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { served <- service.Now() }))
	sendRequest(handler, 1)
	first := <-served

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	reply := httptest.NewRecorder()
	if handler.ServeHTTP(reply, httptest.NewRequestWithContext(cancelled, http.MethodGet, "/1", nil)); reply.Code != 503 || len(served) > 0 {
		t.Fatalf("a request that left the queue actual status %d, and was served %d times", reply.Code, len(served))
	}
	go sendRequest(handler, 1)
	testredis.WaitUntil(t, "the request is served", func() bool {
		service.Advance(5 * time.Second)
		return len(served) > 0
	})
	if held := (<-served).Sub(first); held < time.Minute {
		t.Errorf("the third turn came after %v, expected a minute", held)
	}
}

func TestFieldsOfSeveralLimiters(t *testing.T) {
	service := newEmbeddedService(t)
	outer := service.newMiddleware("outer", ratelimit.TokenBucket(5, 1500*time.Millisecond))
	hourly := ratelimit.Also(service.newLimiter("API", ratelimit.FixedWindow(3, time.Hour)))
	header := sendRequest(outer(service.newMiddleware("api", ratelimit.FixedWindow(10, time.Second), hourly)(emptyHandler)), 1).Header()
	if actual, expected := header.Values("RateLimit-Policy"), []string{`"outer";q=5`, `"api";q=10;w=1, "API-2";q=3;w=3600`}; !slices.Equal(actual, expected) {
		t.Errorf("RateLimit-Policy: %q, expected %q", actual, expected)
	}

	legacy := service.newMiddleware("api", ratelimit.FixedWindow(10, time.Second), hourly, ratelimit.Fields(ratelimit.XRateLimitFields))(emptyHandler)
	for _, c := range []struct {
		cost             int
		limit, remaining string
		reset            time.Duration
	}{{1, "3", "1", time.Hour}, {10, "10", "8", time.Second}} {
		header = sendRequest(legacy, c.cost).Header()
		actual := []string{header.Get("X-RateLimit-Limit"), header.Get("X-RateLimit-Remaining"), header.Get("X-RateLimit-Reset"), header.Get("RateLimit")}
		if expected := []string{c.limit, c.remaining, strconv.FormatInt(service.Now().Add(c.reset).Unix(), 10), ""}; !slices.Equal(actual, expected) {
			t.Errorf("cost %d: %q, expected %q", c.cost, actual, expected)
		}
	}
}

func FuzzLimiterNameStaysTextInFields(f *testing.F) {
	for _, seed := range []string{"api", `a";q=9,"b`, "a\r\nSet-Cookie: b", "größe", `\`, "\x00\xff"} {
		f.Add(seed)
	}
	oneItem := regexp.MustCompile(`^"[ !#-\[\]-~]+";q=0$`)
	f.Fuzz(func(t *testing.T, name string) {
		limiter, err := ratelimit.New(loader.New(nil), name, ratelimit.Blocked())
		if err != nil {
			return
		}
		if policy := sendRequest(ratelimit.Middleware(limiter)(emptyHandler), 1).Header().Get("RateLimit-Policy"); !oneItem.MatchString(policy) {
			t.Errorf("RateLimit-Policy: %q", policy)
		}
	})
}

func TestInvalidMiddlewareSetUpIsReportedAtStart(t *testing.T) {
	service := newEmbeddedService(t)
	perMinute := ratelimit.TokenBucket(5, time.Minute)
	api, other := service.newLimiter("api", perMinute), service.newLimiter("other", perMinute)
	for expected, options := range map[string]httpOptions{
		`"plan" is a quota`:                {ratelimit.Also(service.newLimiter("plan", ratelimit.Daily(5, time.UTC)))},
		`"api" counts failures`:            {ratelimit.CountFailures()},
		"may get a quota from RuleBy":      {ratelimit.RuleBy(func(*http.Request) ratelimit.Rule { return perMinute })},
		"has no refund":                    {ratelimit.CountFailures(), ratelimit.FailOpen(), ratelimit.Also(other.WithRule(ratelimit.LeakyBucket(1, time.Second)))},
		`"10.0.0/8" is not`:                {ratelimit.TrustProxies("10.0.0/8")},
		"without TrustProxies":             {ratelimit.ProxyHeader("X-Real-IP")},
		`"X-Key:" is not one`:              {ratelimit.ByHeader("X-Key:")},
		"ByCookie needs a name":            {ratelimit.ByCookie("")},
		"ByFunc needs a function":          {ratelimit.ByFunc(nil)},
		"an option is nil":                 {nil},
		"the limiter is nil":               {ratelimit.Also(nil)},
		"limit must be from":               {ratelimit.Also(other.WithRule(ratelimit.TokenBucket(0, time.Second)))},
		"at least 1ms, not 50ns":           {ratelimit.Budget(50)},
		"at least 1 instance":              {ratelimit.FailLocal(0)},
		"FailOpen and FailClosed":          {ratelimit.FailOpen(), ratelimit.FailClosed()},
		"IPv6Prefix must be":               {ratelimit.IPv6Prefix(129)},
		"is not a FieldStyle":              {ratelimit.Fields(9)},
		"FailOpen concerns the whole":      {ratelimit.Also(other, ratelimit.FailOpen())},
		"need different names":             {ratelimit.Also(api)},
		"different clients":                {ratelimit.Also(newEmbeddedService(t).newLimiter("other", perMinute))},
		"17 limiters, and the maximum is ": slices.Repeat(httpOptions{ratelimit.Also(other)}, 16),
	} {
		if _, err := ratelimit.NewMiddleware(api, options...); !errors.Is(err, loader.ErrBadArgument) || !strings.Contains(err.Error(), expected) {
			t.Errorf("error %v, expected one that says %s", err, expected)
		}
	}
	defer func() {
		if err, _ := recover().(error); !errors.Is(err, loader.ErrBadArgument) {
			t.Errorf("Middleware panicked with %v", err)
		}
	}()
	ratelimit.Middleware(api, ratelimit.CountFailures())
}
