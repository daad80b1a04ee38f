package limit_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/observe"
	"github.com/sluice/sluice/ratelimit"
)

func TestWaitCostsAtMostThreeDecisionsPerGrant(t *testing.T) {
	t.Parallel()
	var decisionCount atomic.Int64
	client := testredis.Start(t).Client(loader.Observer(func(e observe.Event) {
		if e.Kind == observe.Decision {
			decisionCount.Add(1)
		}
	}))
	limiter := newLimiter(t, client, "api", ratelimit.TokenBucket(2000, time.Second, ratelimit.Burst(20)))
	const waiterCount = 3000
	var waiters sync.WaitGroup
	for range waiterCount {
		waiters.Go(func() {
			if result, err := limiter.Wait(t.Context(), "ada"); err != nil || !result.Allowed {
				t.Errorf("got %+v, %v", result, err)
			}
		})
	}
	waiters.Wait()
	if count := decisionCount.Load(); count > 3*waiterCount {
		t.Errorf("%d decisions for %d grants", count, waiterCount)
	}
}

// An arrivalContext reports when Wait has queued its caller: the deadline is first read just after that.
type arrivalContext struct {
	context.Context
	signalArrival func()
}

func (c arrivalContext) Deadline() (time.Time, bool) {
	c.signalArrival()
	return c.Context.Deadline()
}

func TestWaitersAreServedInOrderOfArrival(t *testing.T) {
	t.Parallel()
	limiter := newLimiter(t, testredis.Start(t).Client(), "slots", ratelimit.InFlight(1))
	first := expectResult(t, true, 0)(limiter.Wait(t.Context(), "ada"))
	order := make(chan int, 20)
	var waiters sync.WaitGroup
	defer waiters.Wait()
	for index := range cap(order) {
		arrived := make(chan struct{})
		waiters.Go(func() {
			result, err := limiter.Wait(arrivalContext{t.Context(), sync.OnceFunc(func() { close(arrived) })}, "ada")
			order <- index
			if err = errors.Join(err, result.Done(t.Context())); err != nil {
				t.Error(err)
			}
		})
		<-arrived
	}
	time.Sleep(200 * time.Millisecond) // until every waiter's first attempt has been refused
	if err := first.Done(t.Context()); err != nil {
		t.Fatal(err)
	}
	for expected := range cap(order) {
		if actual := <-order; actual != expected {
			t.Errorf("waiter %d was served in position %d", actual, expected)
		}
	}
}

func TestLargeWaitIsNotStarvedBySmallOnes(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	for _, rule := range []ratelimit.Rule{ratelimit.TokenBucket(50, 200*time.Millisecond), ratelimit.SlidingLog(50, 200*time.Millisecond)} {
		limiter := newLimiter(t, server.Client(), "api", rule)
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		var smallGrantCount atomic.Int64
		var waiters sync.WaitGroup
		for _, small := range slices.Repeat([]*ratelimit.Limiter{limiter, newLimiter(t, server.Client(), "api", rule)}, 4) {
			waiters.Go(func() {
				for ctx.Err() == nil {
					_, _ = small.Wait(ctx, "ada") // it ends with ctx
					smallGrantCount.Add(1)
				}
			})
		}
		testredis.WaitUntil(t, "the small waiters have exhausted the subject", func() bool { return smallGrantCount.Load() > 100 })
		if result, err := limiter.WaitN(ctx, "ada", 48); err != nil || !result.Allowed {
			t.Errorf("%v: got %+v, %v", rule, result, err)
		}
		cancel()
		waiters.Wait()
	}
}

func TestCancellingTheNewestWaitersFreesTheirQueueSlots(t *testing.T) {
	t.Parallel()
	limiter := newLimiter(t, testredis.Start(t).Client(), "pace", ratelimit.LeakyBucket(1, time.Hour, ratelimit.Queue(9)))
	waitForRemaining := func(expected int64) {
		testredis.WaitUntil(t, "the queue has the expected room", func() bool {
			result, err := limiter.Peek(t.Context(), "api")
			return err == nil && result.Remaining == expected
		})
	}
	expectResult(t, true, 9)(limiter.Wait(t.Context(), "api"))
	var cancels []context.CancelFunc
	for index := range int64(5) {
		ctx, cancel := context.WithCancel(t.Context())
		cancels = append(cancels, cancel)
		go func() { _, _ = limiter.Wait(ctx, "api") }()
		waitForRemaining(8 - index)
	}
	for _, index := range []int{2, 4, 3} {
		cancels[index]()
	}
	waitForRemaining(7)
	if delay := expectResult(t, true, 6)(limiter.Allow(t.Context(), "api")).Delay.Round(time.Hour); delay != 3*time.Hour {
		t.Errorf("the next turn is in %v, expected 3h", delay)
	}
}

func TestStatus429PausesEveryProcess(t *testing.T) {
	t.Parallel()
	var requestCount atomic.Int64
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		requestCount.Add(1)
		w.Header().Set("Retry-After", r.URL.Query().Get("after"))
		w.WriteHeader(http.StatusTooManyRequests)
	}))
	defer upstream.Close()
	server := testredis.Start(t)
	for index, retryAfter := range []string{"600", time.Now().Add(time.Hour).UTC().Format(http.TimeFormat)} {
		sendFromNewProcess := func() error {
			transport := &ratelimit.Transport{
				Limiter: newLimiter(t, server.Client(), "api", ratelimit.TokenBucket(100, time.Second)), Base: upstream.Client().Transport,
				Subject: func(*http.Request) string { return retryAfter },
			}
			request, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, upstream.URL, nil)
			request.URL.RawQuery = "after=" + url.QueryEscape(retryAfter)
			response, err := (&http.Client{Transport: transport, Timeout: time.Minute}).Do(request)
			if err != nil {
				return err
			}
			return response.Body.Close()
		}
		if err := sendFromNewProcess(); err != nil {
			t.Fatal(err)
		}
		if err := sendFromNewProcess(); !errors.Is(err, ratelimit.ErrWaitTooLong) || requestCount.Load() != int64(index+1) {
			t.Errorf("after Retry-After %s: got %v, and the upstream has seen %d requests", retryAfter, err, requestCount.Load())
		}
	}
}
