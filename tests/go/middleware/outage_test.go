package middleware_test

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/observe"
	"github.com/sluice/sluice/ratelimit"
)

var shortTimeout = ratelimit.Budget(50 * time.Millisecond)

// fallbackRecorder records why requests were decided without Redis.
type fallbackRecorder struct {
	mu     sync.Mutex
	causes []error
}

func (f *fallbackRecorder) getOption() loader.Option {
	return loader.Observer(func(event observe.Event) {
		if event.Kind == observe.Fallback {
			f.mu.Lock()
			defer f.mu.Unlock()
			f.causes = append(f.causes, event.Err)
		}
	})
}

func (f *fallbackRecorder) expectOne(t *testing.T, cause error) {
	t.Helper()
	if len(f.causes) != 1 || !errors.Is(f.causes[0], cause) {
		t.Errorf("fell back for %v, expected once for %v", f.causes, cause)
	}
}

func TestRedisStopsAnswering(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		mode  []ratelimit.MiddlewareOption
		fresh []int
	}{
		"default":     {nil, []int{200, 200, 200, 200, 429}},
		"2 instances": {[]ratelimit.MiddlewareOption{ratelimit.FailLocal(2)}, []int{200, 200, 429}},
		"open":        {[]ratelimit.MiddlewareOption{ratelimit.FailOpen()}, []int{200, 200, 200, 200, 200, 200}},
		"closed":      {[]ratelimit.MiddlewareOption{ratelimit.FailClosed()}, []int{503, 503}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var log logRecorder
			server := testredis.Start(t)
			limiter := newLimiter(t, server.Client(log.getOption()), "api", perHour(4))
			const refused, drained, newcomer = "192.0.2.3:1", "192.0.2.4:1", "192.0.2.5:1"
			before := newMiddleware(limiter, c.mode...)(emptyHandler)
			expectStatuses(t, before, newRequest("/", refused), 200, 200, 200, 200, 429)
			expectStatuses(t, before, newRequest("/", drained), 200, 200, 200, 200)

			server.Pause()
			handler := ratelimit.Middleware(limiter, append(c.mode, shortTimeout)...)(emptyHandler)
			for _, exhausted := range []string{refused, drained} {
				if reply := expectStatuses(t, handler, newRequest("/", exhausted), 429, 429); len(reply.Header().Get("Retry-After")) != 4 {
					t.Errorf("Retry-After: %q, expected nearly an hour", reply.Header().Get("Retry-After"))
				}
			}
			expectStatuses(t, handler, newRequest("/", ada), c.fresh...)
			log.expectCount(t, "msg=", 1)

			server.Resume()
			testredis.WaitUntil(t, "Redis decides again", func() bool {
				serveRequest(before, newRequest("/", newcomer))
				return server.Admin.Exists(t.Context(), "sluice:limit:api:fw3600000:192.0.2.5").Val() == 1
			})
		})
	}
}

func TestRequestsStopWaitingForAnUnresponsiveServer(t *testing.T) {
	t.Parallel()
	var fallbacks fallbackRecorder
	server := testredis.Start(t)
	limiter := newLimiter(t, server.Client(fallbacks.getOption(), new(logRecorder).getOption()), "api", perHour(1000))
	handler := ratelimit.Middleware(limiter, shortTimeout)(emptyHandler)
	server.Pause()
	for range 200 {
		expectStatuses(t, handler, newRequest("/", ada), 200)
	}
	waited := 0
	for _, cause := range fallbacks.causes {
		if !strings.Contains(cause.Error(), "circuit breaker") {
			waited++
		}
	}
	if len(fallbacks.causes) != 200 || waited < 3 || waited > 100 {
		t.Errorf("%d requests fell back, %d of them after waiting", len(fallbacks.causes), waited)
	}
}

func TestOneUnresponsiveNodeDoesNotAffectOthers(t *testing.T) {
	t.Parallel()
	cluster := testredis.StartCluster(t, false, "cluster-require-full-coverage no", "cluster-node-timeout 60000")
	limiter := newLimiter(t, cluster.Client(new(logRecorder).getOption()), "api", perHour(100))
	var peerOnNode [3]string
	for i := range 100 {
		key, _ := limiter.Key(fmt.Sprintf("192.0.2.%d", i))
		peerOnNode[keyname.GetSlot(key)*3/16384] = fmt.Sprintf("192.0.2.%d:1", i)
	}
	handler := newMiddleware(limiter, ratelimit.FailClosed())(emptyHandler)
	expectStatuses(t, handler, newRequest("/", peerOnNode[0]), 200)

	cluster.Masters[0].Pause()
	expectStatuses(t, ratelimit.Middleware(limiter, ratelimit.FailClosed(), shortTimeout)(emptyHandler), newRequest("/", peerOnNode[0]), 503, 503, 503, 503, 503)
	expectStatuses(t, handler, newRequest("/", peerOnNode[1]), 200, 200)
	expectStatuses(t, handler, newRequest("/", peerOnNode[2]), 200, 200)
}

func TestOtherFailuresFallBack(t *testing.T) {
	t.Parallel()
	setUp := func(t *testing.T, connect func(...loader.Option) *loader.Client) (*fallbackRecorder, http.Handler) {
		fallbacks := new(fallbackRecorder)
		limiter := newLimiter(t, connect(fallbacks.getOption(), new(logRecorder).getOption()), "api", perHour(100))
		handler := newMiddleware(limiter, ratelimit.FailClosed())(emptyHandler)
		expectStatuses(t, handler, newRequest("/", bob), 200)
		return fallbacks, handler
	}
	t.Run("lost reply", func(t *testing.T) {
		proxy := testredis.Start(t).StartProxy()
		fallbacks, handler := setUp(t, proxy.Client)
		proxy.LoseReply("192.0.2.1")
		expectField(t, expectStatuses(t, handler, newRequest("/", ada), 503), "Retry-After", "1")
		fallbacks.expectOne(t, loader.ErrUnknownOutcome)
		if state := expectStatuses(t, handler, newRequest("/", ada), 200).Header().Get("RateLimit"); !strings.Contains(state, ";a=98;") {
			t.Errorf("RateLimit: %s, expected each request charged once", state)
		}
	})
	t.Run("foreign key", func(t *testing.T) {
		server := testredis.Start(t)
		fallbacks, handler := setUp(t, server.Client)
		server.Admin.HSet(t.Context(), "sluice:limit:api:fw3600000:192.0.2.1", "a", "b")
		if body := expectStatuses(t, handler, newRequest("/", ada), 503).Body.String(); strings.Contains(body, "sluice") {
			t.Errorf("the client was told the cause: %s", body)
		}
		expectStatuses(t, handler, newRequest("/", bob), 200)
		fallbacks.expectOne(t, loader.ErrBadState)
	})
	t.Run("full queue", func(t *testing.T) {
		proxy := testredis.Start(t).StartProxy()
		fallbacks, handler := setUp(t, func(options ...loader.Option) *loader.Client {
			return proxy.Client(append(options, loader.MaxQueue(1))...)
		})
		proxy.Freeze()
		counts := countStatuses(50, func(int) int {
			defer proxy.Thaw() // only a request that found the queue full can end before this
			return serveRequest(handler, newRequest("/", ada)).Code
		})
		if counts[503] == 0 || counts[503] != len(fallbacks.causes) || !errors.Is(fallbacks.causes[0], loader.ErrQueueFull) {
			t.Errorf("statuses %v, causes %v", counts, fallbacks.causes)
		}
	})
}

func TestIntermittentFailuresAddNothingToTheLimit(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	handler := newMiddleware(newLimiter(t, server.Client(new(logRecorder).getOption()), "api", perHour(6)))(emptyHandler)
	for _, statuses := range [][]int{{200, 200, 200}, {200, 200, 200, 429}, {429, 429}} {
		server.Admin.ConfigSet(t.Context(), "maxmemory", "0")
		expectStatuses(t, handler, newRequest("/", ada), statuses[0])
		server.Admin.ConfigSet(t.Context(), "maxmemory", "1")
		expectStatuses(t, handler, newRequest("/", ada), statuses[1:]...)
	}
}

func TestTimeoutsOfAShortBudgetLeaveALongerOneAlone(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	client := server.Client(new(logRecorder).getOption())
	server.Pause()
	expectStatuses(t, ratelimit.Middleware(newLimiter(t, client, "api", perHour(100)), shortTimeout)(emptyHandler), newRequest("/", ada), 200, 200, 200)
	server.Resume()
	expectStatuses(t, newMiddleware(newLimiter(t, client, "login", perHour(5)), ratelimit.FailClosed())(emptyHandler), newRequest("/", ada), 200)
}
