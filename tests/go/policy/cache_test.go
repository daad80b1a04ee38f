package policy

import (
	"errors"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/sluicetest"
)

// newCountedClient returns a client and the number of script calls that it has sent.
func newCountedClient(t *testing.T, server *testredis.Server) (*loader.Client, *atomic.Int64) {
	t.Helper()
	rdb := redis.NewClient(server.Options())
	callCount := new(atomic.Int64)
	rdb.AddHook(testredis.CommandHook(func(command redis.Cmder) error {
		if name := command.Name(); name == "evalsha" || name == "eval" {
			callCount.Add(1)
		}
		return nil
	}))
	return testredis.Wrap(t, rdb), callCount
}

// newCachedLimiters returns the limiter "api" on each of four clients.
func newCachedLimiters(t *testing.T, server *testredis.Server, rule ratelimit.Rule, maxStaleness time.Duration) []*ratelimit.Limiter {
	t.Helper()
	limiters := make([]*ratelimit.Limiter, 4)
	for i := range limiters {
		var err error
		limiters[i], err = ratelimit.New(server.Client(), "api", rule, ratelimit.LocalCache(maxStaleness))
		requireNoError(t, err)
	}
	return limiters
}

func takeUnit(t *testing.T, limiter *ratelimit.Limiter, subject string) ratelimit.Result {
	t.Helper()
	result, err := limiter.Allow(t.Context(), subject)
	if err != nil {
		t.Error(err)
	}
	return result
}

func readUsedUnits(t *testing.T, limiter *ratelimit.Limiter, subject string) int64 {
	t.Helper()
	result, err := limiter.Peek(t.Context(), subject)
	requireNoError(t, err)
	return result.Used
}

// takeUntilLeased takes units of a subject without usage until at least 10 more are leased than used. It returns the used units.
func takeUntilLeased(t *testing.T, limiter *ratelimit.Limiter, subject string) (usedUnits int64) {
	t.Helper()
	testredis.WaitUntil(t, "a block is leased", func() bool {
		for range 5 {
			if takeUnit(t, limiter, subject).Allowed {
				usedUnits++
			}
		}
		return readUsedUnits(t, limiter, subject) >= usedUnits+10
	})
	return usedUnits
}

func TestLocalCacheAdmits99PercentAndNeverMoreThanTheLimit(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	for _, text := range []string{"fixed window 404/day", "fixed window 20000/day", "5000/month in UTC"} {
		rule := parseRule(t, text)
		limiters := newCachedLimiters(t, server, rule, time.Minute)
		// The demand is uneven and only 2% above the limit, so units that stay in a lease lower the count.
		schedule, allowedCount := []int{0, 1, 0, 2, 0, 1, 0, 3}, int64(0)
		for i := range int(rule.Limit() * 102 / 100) {
			if takeUnit(t, limiters[schedule[i%len(schedule)]], text).Allowed {
				allowedCount++
			}
		}
		if allowedCount > rule.Limit() || allowedCount*100 < rule.Limit()*99 {
			t.Errorf("%s: %d requests were allowed under steady demand", text, allowedCount)
		}

		var concurrentCount atomic.Int64
		var group sync.WaitGroup
		for caller := range 16 {
			group.Go(func() {
				for range rule.Limit() {
					if takeUnit(t, limiters[caller%4], "concurrent "+text).Allowed {
						concurrentCount.Add(1)
					}
				}
			})
		}
		group.Wait()
		if count := concurrentCount.Load(); count > rule.Limit() || count*100 < rule.Limit()*99 {
			t.Errorf("%s: %d concurrent requests were allowed", text, count)
		}
	}
}

func TestLocalCacheKeepsTheBoundOfEachRuleInEveryWindow(t *testing.T) {
	t.Parallel()
	const limit, period = 2000, 200 * time.Millisecond
	server := testredis.Start(t)
	for _, test := range []struct {
		rule     ratelimit.Rule
		maxCount int
	}{
		{ratelimit.FixedWindow(limit, period, ratelimit.Align(0)), limit},
		{ratelimit.SlidingCounter(limit, period), limit},
		{ratelimit.SlidingLog(limit/10, period), limit / 10},
		// The burst, plus the refill of one period and one lease lifetime.
		{ratelimit.TokenBucket(limit, period), limit + limit + limit/10},
		{ratelimit.LeakyBucket(limit/10, period, ratelimit.Queue(9)), 10 + limit/10},
	} {
		limiters, deadline := newCachedLimiters(t, server, test.rule, time.Second), time.Now().Add(4*period)
		var mutex sync.Mutex
		var group sync.WaitGroup
		countsByWindow := map[time.Time]int{}
		for caller := range 16 {
			group.Go(func() {
				random := rand.New(rand.NewPCG(1, uint64(caller)))
				for isFirst := true; isFirst || time.Now().Before(deadline); isFirst = false {
					for range 1 + random.IntN(400) {
						// A request that spans a boundary may belong to either window, and is not counted.
						window := time.Now().Truncate(period)
						if takeUnit(t, limiters[caller%4], "hot").Allowed && time.Now().Truncate(period).Equal(window) {
							mutex.Lock()
							countsByWindow[window]++
							mutex.Unlock()
						}
					}
					time.Sleep(time.Duration(random.Int64N(int64(period / 4))))
				}
			})
		}
		group.Wait()
		if len(countsByWindow) == 0 {
			t.Errorf("%v: no request was allowed", test.rule)
		}
		for window, count := range countsByWindow {
			if count > test.maxCount {
				t.Errorf("%v: %d requests were allowed in the window at %v, expected at most %d", test.rule, count, window, test.maxCount)
			}
		}
	}
}

// It is not parallel, because AllocsPerRun counts the allocations of the whole process.
func TestLocalCacheDecidesAHotSubjectWithFewCallsAndNoAllocations(t *testing.T) {
	client, callCount := newCountedClient(t, testredis.Start(t))
	for text, isAllowed := range map[string]bool{"1000M/day": true, "fixed window 1000M/day": true, "1/day": false, "sliding log 1/day": false} {
		limiter := newLimiter(t, client, "api", text, ratelimit.LocalCache(time.Second))
		takeUnit(t, limiter, text)
		callCount.Store(0)
		const callerCount, requestsPerCaller = 64, 2000
		var group sync.WaitGroup
		for range callerCount {
			group.Go(func() {
				for range requestsPerCaller {
					if result, err := limiter.Allow(t.Context(), text); err != nil || result.Allowed != isAllowed {
						t.Errorf("%s: got %+v, %v", text, result, err)
						return
					}
				}
			})
		}
		group.Wait()
		t.Logf("%s: %d script calls for %d decisions", text, callCount.Load(), callerCount*requestsPerCaller)
		if count := callCount.Load(); count == 0 || count*100 > callerCount*requestsPerCaller {
			t.Errorf("%s: %d script calls, expected at most 1 per 100 decisions", text, count)
		}
		if count := testing.AllocsPerRun(10_000, func() { _, _ = limiter.Allow(t.Context(), text) }); count != 0 {
			t.Errorf("%s: %v allocations per decision", text, count)
		}
	}
}

func TestLocalCacheRefundsUnusedUnits(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	for _, text := range []string{"fixed window 10000/day", "10000/month in UTC", "1/day burst 10000", "sliding counter 10000/8760h"} {
		client, uncached := server.Client(), newLimiter(t, server.Client(), "api", text)
		usedUnits := takeUntilLeased(t, newLimiter(t, client, "api", text, ratelimit.LocalCache(500*time.Millisecond)), "expired")
		testredis.WaitUntil(t, "the lease is refunded", func() bool { return readUsedUnits(t, uncached, "expired") == usedUnits })

		limiter := newLimiter(t, client, "api", text, ratelimit.LocalCache(time.Minute))
		usedUnits = takeUntilLeased(t, limiter, "closed")
		taken := takeUnit(t, limiter, "closed")
		_, err := limiter.Refund(t.Context(), taken)
		requireNoError(t, err)
		if _, err = limiter.Refund(t.Context(), taken); !errors.Is(err, ratelimit.ErrNotRefundable) {
			t.Errorf("%s: the second refund returned %v", text, err)
		}
		requireNoError(t, client.Close())
		if used := readUsedUnits(t, uncached, "closed"); used != usedUnits {
			t.Errorf("%s: %d units are used after Close, expected %d", text, used, usedUnits)
		}
		if _, err = limiter.Allow(t.Context(), "closed"); !errors.Is(err, loader.ErrClosed) {
			t.Errorf("%s: Allow after Close returned %v", text, err)
		}
	}
}

func TestLeaseEndsWithItsWindow(t *testing.T) {
	t.Parallel()
	server := sluicetest.New(t)
	limiter := newLimiter(t, server.Client, "api", "fixed window 1000/10s", ratelimit.LocalCache(time.Minute))
	takeUnit(t, limiter, "ada")
	server.Advance(2 * time.Second)
	takeUntilLeased(t, limiter, "ada")
	server.Advance(8 * time.Second)
	expectDecision(t, limiter, "ada", 1, true, 999)
}

func TestOwnLeaseDoesNotCauseARefusal(t *testing.T) {
	t.Parallel()
	limiter := newLimiter(t, testredis.Start(t).Client(), "api", "fixed window 1000/day", ratelimit.LocalCache(time.Minute))
	usedUnits := takeUntilLeased(t, limiter, "ada")
	expectDecision(t, limiter, "ada", 1000-usedUnits, true, 0)
}

func TestCachedRefusalEndsWithItsWaitOrMaxStaleness(t *testing.T) {
	t.Parallel()
	server, ctx := sluicetest.New(t), t.Context()
	limiter := newLimiter(t, server.Client, "api", "2/10s", ratelimit.LocalCache(time.Second))
	uncached := newLimiter(t, server.Client, "api", "2/10s")
	expectDecision(t, limiter, "ada", 2, true, 0)
	expectDecision(t, limiter, "ada", 1, false, 0)
	requireNoError(t, uncached.Reset(ctx, "ada"))
	server.Advance(999 * time.Millisecond)
	if result := expectDecision(t, limiter, "ada", 1, false, 0); result.RetryAfter != 4001*time.Millisecond {
		t.Errorf("RetryAfter = %v, expected 4.001s", result.RetryAfter)
	}
	server.Advance(time.Millisecond)
	expectDecision(t, limiter, "ada", 1, true, 1)

	// A refusal of one cost does not apply to a lower cost.
	expectDecision(t, limiter, "ada", 2, false, 1)
	expectDecision(t, limiter, "ada", 1, true, 0)
	server.Advance(4900 * time.Millisecond)
	server.Advance(expectDecision(t, limiter, "ada", 1, false, 0).RetryAfter)
	taken := expectDecision(t, limiter, "ada", 1, true, 0)

	// This process's own refund, reset and settlement show at once.
	expectDecision(t, limiter, "ada", 1, false, 0)
	_, err := limiter.Refund(ctx, taken)
	requireNoError(t, err)
	expectDecision(t, limiter, "ada", 1, true, 0)
	expectDecision(t, limiter, "ada", 1, false, 0)
	requireNoError(t, limiter.Reset(ctx, "ada"))
	reservation, err := ratelimit.Reserve(ctx, limiter.Charge("ada", 2))
	requireNoError(t, err)
	expectDecision(t, limiter, "ada", 1, false, 0)
	requireNoError(t, reservation.Settle(ctx, 0))
	expectDecision(t, limiter, "ada", 1, true, 1)
}

func TestPolicyChangesInvalidateTheLocalCache(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t), t.Context()
	limiter := newLimiter(t, server.Client(), "api", "fixed window 1000/day", ratelimit.LocalCache(time.Minute), ratelimit.StoredPolicy())
	adminClient := server.Client()
	policy, admin := newAPIPolicy(t, adminClient), newLimiter(t, adminClient, "api", "fixed window 1000/day", ratelimit.StoredPolicy())
	for subject, applyChange := range map[string]func(subject string){
		"reset":    func(subject string) { requireNoError(t, admin.Reset(ctx, subject)) },
		"grant":    func(subject string) { addGrant(t, policy, subject, 5) },
		"override": func(subject string) { requireNoError(t, policy.SetOverride(ctx, subject, buildDailyRule(2000), 0)) },
	} {
		expectDecision(t, limiter, subject, 1000, true, 0)
		expectDecision(t, limiter, subject, 1, false, 0)
		applyChange(subject)
		requireNoError(t, limiter.SyncPolicy(ctx))
		if result := takeUnit(t, limiter, subject); !result.Allowed {
			t.Errorf("after the %s: %+v", subject, result)
		}
	}

	takeUntilLeased(t, limiter, "leased")
	time.Sleep(2 * time.Millisecond) // Redis orders a take and a SetUsed by their milliseconds
	_, err := admin.SetUsed(ctx, "leased", 1000)
	requireNoError(t, err)
	requireNoError(t, limiter.SyncPolicy(ctx))
	expectDecision(t, limiter, "leased", 1, false, 0)
}

func TestCachedRefusalsCountTowardABan(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	ban := ratelimit.Ban(100, time.Hour, day, day)
	uncached := newLimiter(t, server.Client(), "api", "1/h", ban)
	for subject, refusalCount := range map[string]int{"below": 99, "at": 100} {
		client := server.Client()
		limiter := newLimiter(t, client, "api", "1/h", ban, ratelimit.LocalCache(time.Minute))
		for range 1 + refusalCount {
			takeUnit(t, limiter, subject)
		}
		requireNoError(t, client.Close())
		if result, err := uncached.Peek(t.Context(), subject); err != nil || result.Banned != (refusalCount == 100) {
			t.Errorf("after %d refusals: %+v, %v", refusalCount, result, err)
		}
	}

	limiter := newLimiter(t, server.Client(), "api", "1/h", ban, ratelimit.LocalCache(time.Minute))
	for range 101 {
		takeUnit(t, limiter, "ada")
	}
	testredis.WaitUntil(t, "the ban replaces the cached refusal", func() bool { return takeUnit(t, limiter, "ada").Banned })
	requireNoError(t, limiter.Unban(t.Context(), "ada"))
	if result := takeUnit(t, limiter, "ada"); result.Banned {
		t.Errorf("after Unban: %+v", result)
	}
}

func TestLocalCacheInASetChargesAllOrNothing(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t), t.Context()
	client := server.Client()
	organisation := newLimiter(t, client, "org", "fixed window 100000/day", ratelimit.LocalCache(time.Minute))
	cachedUser := newLimiter(t, client, "cached", "fixed window 300/day", ratelimit.LocalCache(time.Minute))
	uncachedUser, slots := newLimiter(t, client, "uncached", "fixed window 300/day"), newLimiter(t, client, "slots", "in flight 1")
	for _, user := range []*ratelimit.Limiter{cachedUser, uncachedUser} {
		for i := range 400 {
			verdict, err := ratelimit.AllowAll(ctx, organisation.Charge("acme", 1), slots.Charge("ada", 1), user.Charge("ada", 1))
			requireNoError(t, errors.Join(err, verdict.Done(ctx)))
			isExpected := verdict.Allowed && verdict.RefusedBy == ""
			if i >= 300 {
				isExpected = !verdict.Allowed && verdict.RefusedBy == user.Name() && verdict.Limit == 300 && verdict.RetryAfter > time.Hour
			}
			if !isExpected || len(verdict.Each) != 3 {
				t.Fatalf("request %d of %s: %+v", i, user.Name(), verdict)
			}
		}
	}
	verdict, err := ratelimit.AllowAll(ctx, cachedUser.Charge("ada", 1), organisation.WithRule(ratelimit.Blocked()).Charge("acme", 1))
	if err != nil || verdict.RefusedBy != "org" || verdict.RetryAfter != ratelimit.Forever {
		t.Errorf("a cached refusal and a Blocked rule: %+v, %v", verdict, err)
	}
	requireNoError(t, client.Close())
	if used := readUsedUnits(t, newLimiter(t, server.Client(), "org", "fixed window 100000/day"), "acme"); used != 600 {
		t.Errorf("%d units are used, expected 600", used)
	}
}

func TestLocalCacheWorksInsideAlso(t *testing.T) {
	t.Parallel()
	client, callCount := newCountedClient(t, testredis.Start(t))
	user := newLimiter(t, client, "user", "fixed window 10000/day", ratelimit.LocalCache(time.Minute))
	global := newLimiter(t, client, "global", "1000M/day", ratelimit.LocalCache(time.Minute))
	middleware, err := ratelimit.NewMiddleware(user, ratelimit.Everyone(), ratelimit.Budget(time.Minute), ratelimit.Also(global, ratelimit.Everyone()))
	requireNoError(t, err)
	handler, countsByStatus := middleware(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})), map[int]int{}
	for range 12_000 {
		countsByStatus[sendRequest(handler, "/").Code]++
	}
	if countsByStatus[http.StatusOK] != 10_000 || countsByStatus[http.StatusTooManyRequests] != 2000 || callCount.Load() > 1200 {
		t.Errorf("statuses %v after %d script calls", countsByStatus, callCount.Load())
	}
}

func TestCacheHitsDoNotKeepTheCircuitClosed(t *testing.T) {
	t.Parallel()
	proxy := testredis.Start(t).StartProxy()
	client := proxy.Client()
	limiter := newLimiter(t, client, "api", "1/h", ratelimit.LocalCache(time.Minute))
	enforcer, err := ratelimit.NewEnforcer(client, ratelimit.Budget(20*time.Millisecond))
	requireNoError(t, err)
	expectDecision(t, limiter, "cached", 1, true, 0)
	expectDecision(t, limiter, "cached", 1, false, 0)
	proxy.Freeze()
	defer proxy.Thaw()
	testredis.WaitUntil(t, "the circuit opens", func() bool {
		enforcer.Check(t.Context(), ratelimit.Layer{Limiter: limiter, Subject: "cached", Cost: 1}).Done(ratelimit.Succeeded)
		decision := enforcer.Check(t.Context(), ratelimit.Layer{Limiter: limiter, Subject: "missed", Cost: 1})
		defer decision.Done(ratelimit.Succeeded)
		return decision.Err != nil && strings.Contains(decision.Err.Error(), "circuit breaker is open")
	})
}

func TestLocalCacheRejectsInvalidArguments(t *testing.T) {
	t.Parallel()
	client, ctx := sluicetest.New(t).Client, t.Context()
	for _, maxStaleness := range []time.Duration{-1, 0, time.Hour} {
		if _, err := ratelimit.New(client, "api", buildDailyRule(1), ratelimit.LocalCache(maxStaleness)); !errors.Is(err, ratelimit.ErrInvalidRule) {
			t.Errorf("LocalCache(%v): %v", maxStaleness, err)
		}
	}
	limiter := newLimiter(t, client, "api", "fixed window 1000/day", ratelimit.LocalCache(time.Second))
	takeUntilLeased(t, limiter, "ada")
	for units, expected := range map[int64]error{-1: ratelimit.ErrInvalidCost, 1001: ratelimit.ErrExceedsCapacity} {
		if _, err := limiter.AllowN(ctx, "ada", units); !errors.Is(err, expected) {
			t.Errorf("AllowN(%d): %v, expected %v", units, err, expected)
		}
	}
	if _, err := limiter.Allow(ctx, ""); !errors.Is(err, ratelimit.ErrInvalidSubject) {
		t.Errorf("an empty subject: %v", err)
	}
}
