package middleware_test

import (
	"net/http"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
)

func TestOneStallAddsNothingToTheLimit(t *testing.T) {
	t.Parallel()
	for name, rule := range map[string]ratelimit.Rule{
		"token bucket": ratelimit.TokenBucket(100, 24*time.Hour), "fixed window": perHour(100), "sliding log": ratelimit.SlidingLog(100, time.Hour),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var fallbacks fallbackRecorder
			server := testredis.Start(t)
			limiter := newLimiter(t, server.Client(fallbacks.getOption(), new(logRecorder).getOption()), "api", rule)
			countAllowed := func(handler http.Handler, requestCount int) int {
				return countStatuses(requestCount, func(int) int { return serveRequest(handler, newRequest("/", ada)).Code })[200]
			}
			healthy, stalled := newMiddleware(limiter)(emptyHandler), ratelimit.Middleware(limiter, shortTimeout)(emptyHandler)
			allowedCount := countAllowed(healthy, 40)

			server.Pause()
			allowedCount += countAllowed(stalled, 20) // these time out, and those that were sent run later
			allowedCount += countAllowed(stalled, 20) // the circuit is open
			server.Resume()
			allowedCount += countAllowed(healthy, 200)
			waitForRemaining(t, limiter, adaAddress, 0)
			if allowedCount += countAllowed(healthy, 50); allowedCount != 100 {
				t.Errorf("%d requests passed, expected 100", allowedCount)
			}
		})
	}
}

func TestLocalAdmissionsAreChargedOnce(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	client := server.Client(new(logRecorder).getOption())
	single, first, second := newLimiter(t, client, "single", perHour(100)), newLimiter(t, client, "first", perHour(100)), newLimiter(t, client, "second", perHour(100))
	handlers := []http.Handler{
		ratelimit.Middleware(single, shortTimeout)(emptyHandler),
		ratelimit.Middleware(first, ratelimit.Also(second), ratelimit.FailOpen(), ratelimit.Budget(60*time.Millisecond))(emptyHandler),
	}
	expectStatuses(t, newMiddleware(single)(newMiddleware(first, ratelimit.Also(second))(emptyHandler)), newRequest("/", ada), 200)
	server.Pause()
	for _, handler := range handlers {
		expectStatuses(t, handler, newRequest("/", ada), 200, 200, 200, 200, 200, 200, 200, 200, 200)
	}
	server.Resume()
	for range 2 { // a second charge would come with a later flush
		for _, limiter := range []*ratelimit.Limiter{single, first, second} {
			waitForRemaining(t, limiter, adaAddress, 90)
		}
		time.Sleep(300 * time.Millisecond)
	}
}

func TestLocalAdmissionsNeverCauseDebtOrChargeALaterWindow(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	client := server.Client(new(logRecorder).getOption())
	hourly, brief := newLimiter(t, client, "hourly", perHour(5)), newLimiter(t, client, "brief", ratelimit.FixedWindow(5, time.Second))
	if _, err := hourly.AllowN(t.Context(), adaAddress, 3); err != nil { // another instance
		t.Fatal(err)
	}
	server.Admin.ConfigSet(t.Context(), "maxmemory", "1")
	expectStatuses(t, newMiddleware(hourly, ratelimit.Also(brief))(emptyHandler), newRequest("/", ada), 200, 200, 200, 200)
	time.Sleep(1100 * time.Millisecond)
	server.Admin.ConfigSet(t.Context(), "maxmemory", "0")
	waitForRemaining(t, hourly, adaAddress, 0)
	if result, err := hourly.Peek(t.Context(), adaAddress); err != nil || result.Used != 5 {
		t.Errorf("%d units are used, expected 5: %v", result.Used, err)
	}
	expectRemaining(t, brief, adaAddress, 5)
}

func TestTakeOfARequestThatGot503IsReturned(t *testing.T) {
	t.Parallel()
	for name, options := range map[string][]ratelimit.MiddlewareOption{
		"plain": {ratelimit.FailClosed()}, "login guard": {ratelimit.FailClosed(), ratelimit.CountFailures()},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := testredis.Start(t)
			limiter := newLimiter(t, server.Client(new(logRecorder).getOption()), "login", ratelimit.SlidingLog(5, 15*time.Minute))
			healthy := newMiddleware(limiter, options...)(emptyHandler)
			expectStatuses(t, healthy, newRequest("/", bob), 200) // loads the script
			stalled := ratelimit.Middleware(limiter, append(options, shortTimeout)...)(emptyHandler)
			server.Pause()
			if counts := countStatuses(5, func(int) int { return serveRequest(stalled, newRequest("/", ada)).Code }); counts[503] != 5 {
				t.Fatalf("statuses %v, expected five of 503", counts)
			}
			server.Resume()
			getRemaining(t, limiter, bob) // a round trip, after which the late takes have run
			waitForRemaining(t, limiter, adaAddress, 5)
			expectStatuses(t, healthy, newRequest("/", ada), 200)
		})
	}
}

// The test is not parallel, because it starves the whole process.
func TestCPUStarvationIsNotARedisFailure(t *testing.T) {
	var fallbacks fallbackRecorder
	limiter := newLimiter(t, testredis.Start(t).Client(fallbacks.getOption(), new(logRecorder).getOption()), "api", perHour(100))
	expectStatuses(t, newMiddleware(limiter)(emptyHandler), newRequest("/", bob), 200)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	var isStopped atomic.Bool
	var spinners sync.WaitGroup
	for range 10 { // each runs for a time slice of 10 to 20 ms, so one pass of the run queue exceeds the Budget
		spinners.Go(func() {
			for !isStopped.Load() { //nolint:revive // the empty loop is the CPU load
			}
		})
	}
	handler := ratelimit.Middleware(limiter)(emptyHandler)
	counts := countStatuses(150, func(int) int { return serveRequest(handler, newRequest("/", ada)).Code })
	isStopped.Store(true)
	spinners.Wait()
	if counts[200] != 100 || len(fallbacks.causes) > 0 {
		t.Errorf("statuses %v and %d fallbacks, expected 100 of 200 and none", counts, len(fallbacks.causes))
	}
}
