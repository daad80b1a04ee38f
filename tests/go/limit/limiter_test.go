package limit_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/observe"
	"github.com/sluice/sluice/ratelimit"
)

// buildRules returns rules that refill no unit while a test runs.
func buildRules(limit int64) map[string]ratelimit.Rule {
	const year = 365 * 24 * time.Hour
	return map[string]ratelimit.Rule{
		"token bucket":    ratelimit.TokenBucket(limit, year),
		"interval bucket": ratelimit.TokenBucket(limit, year, ratelimit.RefillInterval()),
		"leaky bucket":    ratelimit.LeakyBucket(limit, year, ratelimit.Queue(limit-1)),
		"fixed window":    ratelimit.FixedWindow(limit, year),
		"sliding log":     ratelimit.SlidingLog(limit, year),
		"sliding counter": ratelimit.SlidingCounter(limit, year),
	}
}

func newLimiter(t *testing.T, client *loader.Client, name string, rule ratelimit.Rule) *ratelimit.Limiter {
	t.Helper()
	limiter, err := ratelimit.New(client, name, rule)
	if err != nil {
		t.Fatal(err)
	}
	return limiter
}

// expectResult returns a check of a call's result and error.
func expectResult(t *testing.T, allowed bool, remaining int64) func(ratelimit.Result, error) ratelimit.Result {
	return func(result ratelimit.Result, err error) ratelimit.Result {
		t.Helper()
		if err != nil || result.Allowed != allowed || result.Remaining != remaining {
			t.Fatalf("got %+v, %v; expected allowed %t with %d remaining", result, err, allowed, remaining)
		}
		return result
	}
}

func expectError(t *testing.T, expected error) func(any, error) {
	return func(_ any, err error) {
		t.Helper()
		if !errors.Is(err, expected) {
			t.Fatalf("got the error %v, expected %v", err, expected)
		}
	}
}

func TestExactlyTheLimitPassesARace(t *testing.T) {
	t.Parallel()
	for deployment, connect := range map[string]func(...loader.Option) *loader.Client{
		"one server": testredis.Start(t).Client, "cluster": testredis.StartCluster(t, false).Client,
	} {
		clients := []*loader.Client{connect(), connect(), connect(), connect()}
		for name, rule := range buildRules(50) {
			var passed atomic.Int64
			var racers sync.WaitGroup
			for i := range 200 {
				limiter := newLimiter(t, clients[i%4], "race", rule)
				racers.Go(func() {
					result, err := limiter.Allow(t.Context(), "everyone")
					if err != nil {
						t.Error(err)
					} else if result.Allowed {
						passed.Add(1)
					}
				})
			}
			if racers.Wait(); passed.Load() != 50 {
				t.Errorf("%s, %s: %d passed", deployment, name, passed.Load())
			}
		}
	}
}

func TestPeekRefundAndReset(t *testing.T) {
	t.Parallel()
	client, ctx := testredis.Start(t).Client(), t.Context()
	cancelled, cancel := context.WithCancel(ctx)
	cancel()
	for name, rule := range buildRules(10) {
		t.Run(name, func(t *testing.T) {
			limiter := newLimiter(t, client, "api", rule)
			taken := expectResult(t, true, 4)(limiter.AllowN(ctx, "ada", 6))
			refused := expectResult(t, false, 4)(limiter.AllowN(ctx, "ada", 5))
			expectResult(t, true, 4)(limiter.Peek(ctx, "ada"))
			expectError(t, ratelimit.ErrNotRefundable)(limiter.Refund(ctx, refused))
			if name != "leaky bucket" {
				expectResult(t, true, 6)(limiter.RefundN(cancelled, taken, 2))
				expectError(t, ratelimit.ErrNotRefundable)(limiter.RefundN(ctx, taken, 5))
				if result, err := limiter.Refund(ctx, taken); err != nil || result.Remaining < 9 {
					t.Fatalf("got %+v, %v", result, err)
				}
			}
			expectError(t, ratelimit.ErrNotRefundable)(limiter.Refund(ctx, taken))
			expectResult(t, true, 0)(limiter.AllowN(ctx, "bob", 10))
			if err := limiter.Reset(ctx, "bob"); err != nil {
				t.Fatal(err)
			}
			expectResult(t, true, 10)(limiter.Peek(ctx, "bob"))
		})
	}
}

func TestOneLimiterServesSeveralPlans(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	free := newLimiter(t, testredis.Start(t).Client(), "api", ratelimit.FixedWindow(2, time.Hour))
	expectResult(t, true, 0)(free.AllowN(ctx, "ada", 2))
	expectResult(t, true, 97)(free.WithRule(ratelimit.FixedWindow(100, time.Hour)).Allow(ctx, "ada"))
	expectResult(t, false, 0)(free.Allow(ctx, "ada"))
	expectResult(t, true, ratelimit.Unlimited().Capacity())(free.WithRule(ratelimit.Unlimited()).AllowN(ctx, "ada", 1<<50))
	if result := expectResult(t, false, 0)(free.WithRule(ratelimit.Blocked()).Allow(ctx, "bob")); result.RetryAfter != ratelimit.Forever {
		t.Errorf("a blocked plan says to retry after %v", result.RetryAfter)
	}
	expectError(t, ratelimit.ErrInvalidRule)(free.WithRule(ratelimit.FixedWindow(0, time.Hour)).Allow(ctx, "ada"))
}

func TestOldAndNewRulesShareAName(t *testing.T) {
	t.Parallel()
	client, rules := testredis.Start(t).Client(), buildRules(2)
	rules["another period"] = ratelimit.FixedWindow(2, time.Hour)
	for _, expected := range []int64{1, 0} {
		for _, rule := range rules {
			expectResult(t, true, expected)(newLimiter(t, client, "api", rule).Allow(t.Context(), "ada"))
		}
	}
}

func TestNamesNeverShareAKeyOrPickASlot(t *testing.T) {
	t.Parallel()
	client, seen := testredis.Start(t).Client(loader.Prefix("shop:")), map[string]bool{}
	awkward := []string{"a", "a:b", "b", "{a}", "%7Ba%7D", "a:fw1000", "fw1000:a", "\x00\xff\r\n"}
	for _, name := range awkward {
		for _, subject := range awkward {
			limiter := newLimiter(t, client, name, ratelimit.FixedWindow(1, time.Second))
			for groups, limiter := range []*ratelimit.Limiter{limiter, limiter.InGroup("a")} {
				key, err := limiter.Key(subject)
				if err != nil || seen[key] || strings.Count(key, "{") != groups || !strings.HasPrefix(key, "shop:limit:") {
					t.Fatalf("%q, %q: key %q, %v", name, subject, key, err)
				}
				seen[key] = true
				expectResult(t, true, 0)(limiter.Allow(t.Context(), subject))
			}
		}
	}
}

func TestInvalidArgumentsChangeNothing(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t), t.Context()
	limiter := newLimiter(t, server.Client(), "api", ratelimit.TokenBucket(20, time.Hour))
	expectError(t, ratelimit.ErrExceedsCapacity)(limiter.WaitN(ctx, "ada", 200))
	expectError(t, ratelimit.ErrExceedsCapacity)(limiter.WithRule(ratelimit.Blocked()).Wait(ctx, "ada"))
	expectError(t, ratelimit.ErrInvalidCost)(limiter.AllowN(ctx, "ada", -1))
	expectError(t, ratelimit.ErrInvalidSubject)(limiter.Allow(ctx, ""))
	expectError(t, loader.ErrBadArgument)(limiter.Allow(ctx, strings.Repeat("x", 513)))
	expectError(t, ratelimit.ErrInvalidSubject)(limiter.InGroup("").Allow(ctx, "ada"))
	if keys := server.Admin.DBSize(ctx).Val(); keys != 0 {
		t.Errorf("%d keys were written", keys)
	}
}

func TestWaitSleepsOrSaysAtOnceThatItCannot(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	quick, started := newLimiter(t, client, "quick", ratelimit.SlidingLog(1, 50*time.Millisecond)), time.Now()
	for range 3 {
		expectResult(t, true, 0)(quick.Wait(ctx, "ada"))
	}
	if elapsed := time.Since(started); elapsed < 98*time.Millisecond {
		t.Errorf("three units at one per 50 ms took %v", elapsed)
	}
	for name, rule := range map[string]ratelimit.Rule{"token": ratelimit.TokenBucket(1, time.Hour), "leaky": ratelimit.LeakyBucket(1, time.Hour, ratelimit.Queue(5))} {
		slow := newLimiter(t, client, name, rule)
		first := expectResult(t, true, rule.Capacity()-1)(slow.Wait(ctx, "ada"))
		expectError(t, ratelimit.ErrWaitTooLong)(slow.Wait(ctx, "ada"))
		if after, _ := slow.Peek(ctx, "ada"); after.Remaining != first.Remaining || ctx.Err() != nil {
			t.Errorf("%s: the refused Wait changed the state to %+v", name, after)
		}
	}
}

func TestCancelledTurnWithOthersBehindItStaysEmpty(t *testing.T) {
	t.Parallel()
	limiter := newLimiter(t, testredis.Start(t).Client(), "pace", ratelimit.LeakyBucket(1, time.Hour, ratelimit.Queue(9)))
	expectResult(t, true, 9)(limiter.Wait(t.Context(), "api"))
	ctx, cancel := context.WithCancel(t.Context())
	gaveUp := make(chan error)
	go func() {
		_, err := limiter.Wait(ctx, "api")
		gaveUp <- err
	}()
	testredis.WaitUntil(t, "the waiter has its turn", func() bool {
		result, _ := limiter.Peek(t.Context(), "api")
		return result.Remaining == 8
	})
	var turns []time.Duration
	for i := range 3 {
		if i == 1 {
			cancel()
			expectError(t, context.Canceled)(nil, <-gaveUp)
		}
		turns = append(turns, expectResult(t, true, int64(7-i))(limiter.Allow(t.Context(), "api")).Delay.Round(time.Hour))
	}
	cancel()
	if expected := []time.Duration{2 * time.Hour, 3 * time.Hour, 4 * time.Hour}; !slices.Equal(turns, expected) {
		t.Errorf("turns are %v, expected %v", turns, expected)
	}
}

func TestCloseEndsAWaitForCapacity(t *testing.T) {
	t.Parallel()
	var client *loader.Client
	client = testredis.Start(t).Client(loader.Observer(func(e observe.Event) {
		if e.Outcome == observe.Refused {
			_ = client.Close()
		}
	}))
	limiter := newLimiter(t, client, "api", ratelimit.FixedWindow(1, time.Hour))
	expectResult(t, true, 0)(limiter.Allow(t.Context(), "ada"))
	ctx, cancel := context.WithCancel(t.Context()) // a deadline would end the wait at once
	defer time.AfterFunc(10*time.Second, cancel).Stop()
	expectError(t, loader.ErrClosed)(limiter.Wait(ctx, "ada"))
}

func TestARefundThatOutlivesItsCallerHasAnUnknownOutcome(t *testing.T) {
	t.Parallel()
	proxy := testredis.Start(t).StartProxy()
	limiter := newLimiter(t, proxy.Client(), "api", ratelimit.FixedWindow(1, time.Hour))
	taken := expectResult(t, true, 0)(limiter.Allow(t.Context(), "ada"))
	proxy.Freeze()
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	_, err := limiter.Refund(ctx, taken)
	proxy.Thaw()
	expectError(t, loader.ErrUnknownOutcome)(nil, err)
	expectError(t, context.DeadlineExceeded)(nil, err)
	testredis.WaitUntil(t, "the unit is back", func() bool {
		result, _ := limiter.Peek(t.Context(), "ada")
		return result.Allowed
	})
}

func TestTheObserverSeesDecisionsAndBatches(t *testing.T) {
	t.Parallel()
	var mu sync.Mutex
	var seen []string
	server := testredis.Start(t)
	client := server.Client(loader.Observer(func(e observe.Event) {
		mu.Lock()
		defer mu.Unlock()
		seen = append(seen, strings.TrimSpace(string(e.Kind)+" "+e.Name+" "+e.Outcome))
	}))
	if _, err := client.Load(t.Context()); err != nil {
		t.Fatal(err)
	}
	limiter := newLimiter(t, client, "api", ratelimit.FixedWindow(1, time.Hour))
	for _, subject := range []string{"ada", "ada", ""} {
		_, _ = limiter.Allow(t.Context(), subject)
	}
	if expected := []string{"batch", "decision api allowed", "batch", "decision api refused", "decision api failed"}; !slices.Equal(seen, expected) {
		t.Errorf("saw %q, expected %q", seen, expected)
	}
}

func TestLogAdmitsItsLimitBeyondAMillionEntries(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	client := server.Client()
	take := func(at int64) [4]int64 {
		reply, err := client.Call(t.Context(), "sliding_log", []string{"log"}, "TAKE", 5_000_000, 2_000_000, "NOW", epoch+at)
		if err != nil {
			t.Fatal(err)
		}
		return [4]int64{reply.Int(0), reply.Int(1), reply.Int(2), reply.Int(3)}
	}
	// A million calls would take too long, so all but the last entry are written directly, one per millisecond.
	const plant = `
		local count, first = 999999, tonumber(ARGV[1])
		local batch = { struct.pack("<I2I6I5I5I5I4", 0x04FA, first + count - 1, count, count, count - 1, 0) }
		for i = 0, count - 1 do
			batch[#batch + 1] = struct.pack("<I6I5", first + i, i)
			if #batch == 1000 or i == count - 1 then redis.call("RPUSH", KEYS[1], unpack(batch)) batch = {} end
		end
		return 1`
	if err := server.Admin.WithTimeout(time.Minute).Eval(t.Context(), plant, []string{"log"}, epoch).Err(); err != nil {
		t.Fatal(err)
	}
	for _, step := range []struct {
		at       int64
		expected [4]int64
	}{
		{1_000_000, [4]int64{1, 4_000_000, 0, 2_000_000}},
		{1_000_001, [4]int64{1, 3_999_999, 0, 2_000_000}},
		{2_000_000, [4]int64{1, 3_999_999, 0, 2_000_000}},
		{2_900_000, [4]int64{1, 4_899_998, 0, 2_000_000}},
	} {
		if got := take(step.at); got != step.expected {
			t.Errorf("at %d: got %v, expected %v", step.at, got, step.expected)
		}
	}
}
