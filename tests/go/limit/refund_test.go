package limit_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

// callAt runs a script under NOW.
func callAt(t *testing.T, client *loader.Client, now int64, script string, keys []string, args ...any) loader.Reply {
	t.Helper()
	reply, err := client.Call(t.Context(), script, keys, append(args, "NOW", now)...)
	if err != nil {
		t.Fatalf("%s %v: %v", script, args, err)
	}
	return reply
}

// replayBucket returns the tokens that a bucket lacks after these takes, in units of 1/period.
func replayBucket(takes []admission, limit, period, now int64) (used int64) {
	previous := epoch
	for _, take := range append(slices.Clip(takes), admission{now, 0}) {
		used = max(0, used-(take.at-previous)*limit) + take.units*period
		previous = take.at
	}
	return used
}

// After every settlement, the bucket must be where it would be had the true costs been known from the start.
func TestSettledBucketMatchesReplayOfTrueCosts(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	client := server.Client()
	const limit, period, capacity, openCount = 60_000, 60_000, 600_000, 100
	for seed, maxStep := range []int64{3, 400, 2_000, 3_000} {
		random, key, now := rand.New(rand.NewPCG(uint64(seed), 1)), fmt.Sprint("bucket", seed), epoch
		callRule := func(operation string, takeIndex int, cost int64) loader.Reply {
			keys := []string{key, fmt.Sprint(key, ":", takeIndex)}
			return callAt(t, client, now, "multi_limit", keys, operation, "RULE", "TOKEN_BUCKET", limit, period, "BURST", capacity, "COST", cost)
		}
		var takes []admission
		var open []int
		var refunded int64
		settleOne := func() {
			position := random.IntN(len(open))
			index := open[position]
			open = slices.Delete(open, position, position+1)
			before := replayBucket(takes, limit, period, now)
			takes[index].units = random.Int64N(takes[index].units/2 + 1)
			after := replayBucket(takes, limit, period, now)
			refunded += (before - after) / period
			expected := capacity - (after+period-1)/period
			if actual := callRule("SETTLE", index, takes[index].units).Int(field.VerdictRemaining); actual != expected {
				t.Fatalf("seed %d: %d remain after take %d was settled, expected %d", seed, actual, index, expected)
			}
		}
		for range 600 {
			now += random.Int64N(maxStep)
			cost := 1 + random.Int64N(4000)
			switch {
			case len(open) == openCount:
				settleOne()
			case random.IntN(5) == 0:
				reply := callAt(t, client, now, "token_bucket", []string{key}, "TAKE", limit, period, "BURST", capacity, "COST", cost)
				takes = append(takes, admission{now, cost * reply.Int(field.DecisionAllowed)})
			case callRule("RESERVE", len(takes), cost).Int(field.VerdictAllowed) == 1:
				open, takes = append(open, len(takes)), append(takes, admission{now, cost})
			}
		}
		for len(open) > 0 {
			settleOne()
		}
		if refunded == 0 {
			t.Errorf("seed %d: the workload had nothing to refund", seed)
		}
		if size := server.Admin.StrLen(t.Context(), key).Val(); size > 27 {
			t.Errorf("seed %d: with no open reservation the record has %d bytes", seed, size)
		}
	}
}

func TestOverlappingReservationsBelowTheLimitAllPass(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	for request := range int64(150) {
		callRule := func(operation string, id, cost int64) loader.Reply {
			keys := []string{"bucket", fmt.Sprint("reservation", id)}
			return callAt(t, client, epoch+request*2000, "multi_limit", keys, operation, "RULE", "TOKEN_BUCKET", 60_000, 60_000, "COST", cost)
		}
		if request >= 5 {
			callRule("SETTLE", request-5, 500)
		}
		if callRule("RESERVE", request, 4000).Int(field.VerdictAllowed) != 1 {
			t.Fatalf("request %d was refused", request)
		}
	}
}

// The log is long enough for refunds that are hundreds of entries deep, and its oldest entries expire meanwhile.
func TestLogRefundsAtAnyDepth(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	const limit, period = 20_000, 3000
	random, model, now := rand.New(rand.NewPCG(7, 7)), &logModel{limit: limit, period: period}, epoch
	callLog := func(operation string, cost int64, options ...any) loader.Reply {
		return callAt(t, client, now, "sliding_log", []string{"log"}, append([]any{operation, limit, period, "COST", cost}, options...)...)
	}
	for step := range 4000 {
		now += random.Int64N(4)
		cost := 1 + random.Int64N(9)
		var reply loader.Reply
		switch choice := random.IntN(100); {
		case choice < 70 || step < 800:
			reply = callLog("TAKE", cost)
			model.take(now, cost)
		case choice < 99:
			at := model.log[len(model.log)-1-random.IntN(min(len(model.log), 1500))].at
			reply = callLog("REFUND", cost, "AT", at)
			model.returnUnits(cost, max(at, now-period+1), at+1)
		default:
			reply = callLog("REFUND", 30*cost)
			model.refund(now, 30*cost)
		}
		remaining := model.remaining(now)
		if actual := reply.Int(field.DecisionRemaining); actual != remaining {
			t.Fatalf("step %d: %d remain, expected %d", step, actual, remaining)
		}
		if step%20 == 0 && remaining < limit {
			cost = min(limit, remaining+[]int64{1, 1 + random.Int64N(limit-remaining)}[step/20%2])
			reply = callLog("PEEK", cost)
			actual := [2]int64{reply.Int(field.DecisionWaitMs), reply.Int(field.DecisionResetMs)}
			if expected := [2]int64{findMinWait(model, now, cost), findMinWait(model, now, limit)}; actual != expected {
				t.Fatalf("step %d: the waits for %d and for all are %v, expected %v", step, cost, actual, expected)
			}
		}
	}
}

func TestSettleUsesTheRuleOfTheReservation(t *testing.T) {
	t.Parallel()
	tokens, ctx := newLimiter(t, testredis.Start(t).Client(), "tokens", ratelimit.FixedWindow(1000, time.Hour)), t.Context()
	for _, plan := range []ratelimit.Rule{ratelimit.FixedWindow(5, time.Minute), ratelimit.SlidingLog(9, time.Hour), ratelimit.Unlimited()} {
		subject := plan.String()
		reservation, err := ratelimit.Reserve(ctx, tokens.Charge(subject, 800))
		expectResult(t, true, 200)(reservation.Result, err)
		if err := ratelimit.Settle(ctx, reservation.ID, tokens.WithRule(plan).Charge(subject, 100)); err != nil {
			t.Fatalf("under %v: %v", plan, err)
		}
		expectResult(t, true, 900)(tokens.Peek(ctx, subject))
	}
}

func TestZeroCostReportsTheState(t *testing.T) {
	t.Parallel()
	client, ctx := testredis.Start(t).Client(), t.Context()
	for _, rule := range []ratelimit.Rule{
		ratelimit.TokenBucket(3, time.Hour), ratelimit.LeakyBucket(3, time.Hour, ratelimit.Queue(2)), ratelimit.FixedWindow(3, time.Hour),
		ratelimit.SlidingLog(3, time.Hour), ratelimit.SlidingCounter(3, 366*24*time.Hour),
	} {
		limiter := newLimiter(t, client, "zero", rule)
		expectResult(t, true, 0)(limiter.AllowN(ctx, "ada", 3))
		result, err := limiter.AllowN(ctx, "ada", 0)
		expectResult(t, true, 0)(result, err)
		if result.Used != 3 || result.Limit != 3 {
			t.Errorf("%v: Used is %d and Limit %d, expected 3 and 3", rule, result.Used, result.Limit)
		}
		expectResult(t, true, 0)(limiter.Refund(ctx, result))
	}
}

func TestValidRuleReplacesInvalidRule(t *testing.T) {
	t.Parallel()
	limiter := newLimiter(t, testredis.Start(t).Client(), "api", ratelimit.FixedWindow(1, time.Hour))
	expectResult(t, true, 4)(limiter.WithRule(ratelimit.FixedWindow(0, 0)).WithRule(ratelimit.FixedWindow(5, time.Hour)).Allow(t.Context(), "ada"))
}
