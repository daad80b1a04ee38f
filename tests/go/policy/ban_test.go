package policy

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/sluicetest"
)

func expectBan(t *testing.T, result ratelimit.Result, err error, expected time.Duration) {
	t.Helper()
	if err != nil || result.Allowed || !result.Banned || result.RetryAfter != expected {
		t.Fatalf("got %+v, %v; expected a ban for %v", result, err, expected)
	}
}

func TestBansEscalateInEveryKindOfCall(t *testing.T) {
	t.Parallel()
	server, ctx := sluicetest.New(t), t.Context()
	limiter := newLimiter(t, server.Client, "api", "1/s", ratelimit.Ban(2, time.Minute, time.Hour, 3*time.Hour))
	other := newLimiter(t, server.Client, "other", "1000/s")
	for subject, take := range map[string]func(subject string) (ratelimit.Result, error){
		"Allow": func(subject string) (ratelimit.Result, error) { return limiter.Allow(ctx, subject) },
		"AllowAll": func(subject string) (ratelimit.Result, error) {
			verdict, err := ratelimit.AllowAll(ctx, limiter.Charge(subject, 1), other.Charge(subject, 1))
			if !verdict.Allowed && (verdict.RefusedBy != "api" || !verdict.Each[1].Allowed) {
				t.Errorf("AllowAll = %+v", verdict)
			}
			return verdict.Result, err
		},
		"Reserve": func(subject string) (ratelimit.Result, error) {
			reservation, err := ratelimit.Reserve(ctx, other.Charge(subject, 1), limiter.Charge(subject, 1))
			if reservation.Allowed {
				withoutBan := newLimiter(t, server.Client, "api", "1/s")
				err = ratelimit.Settle(ctx, reservation.ID, other.Charge(subject, 1), withoutBan.Charge(subject, 1))
			}
			return reservation.Result, err
		},
	} {
		for _, duration := range []time.Duration{time.Hour, 2 * time.Hour, 3 * time.Hour} {
			for _, isAllowed := range []bool{true, false} {
				if result, err := take(subject); err != nil || result.Allowed != isAllowed || result.Banned {
					t.Fatalf("%s: got %+v, %v; expected Allowed %v", subject, result, err, isAllowed)
				}
			}
			result, err := take(subject)
			expectBan(t, result, err, duration)
			server.Advance(duration - time.Millisecond)
			result, err = limiter.Peek(ctx, subject)
			expectBan(t, result, err, time.Millisecond)
			server.Advance(time.Millisecond)
		}
	}
}

func TestConcurrentRefusalsStartOneBanOnACluster(t *testing.T) {
	t.Parallel()
	client, ctx := testredis.StartCluster(t, false).Client(), t.Context()
	base := newLimiter(t, client, "api", "sliding log 5/h", ratelimit.Ban(10, time.Hour, day, 8*day))
	for _, limiter := range []*ratelimit.Limiter{base, base.InGroup("org:7")} {
		var allowedCount, bannedCount atomic.Int64
		var group sync.WaitGroup
		for range 100 {
			group.Go(func() {
				result, err := limiter.Allow(ctx, "{ada}")
				switch {
				case err != nil || result.RetryAfter > day:
					t.Errorf("got %+v, %v", result, err)
				case result.Allowed:
					allowedCount.Add(1)
				case result.Banned:
					bannedCount.Add(1)
				}
			})
		}
		group.Wait()
		if allowedCount.Load() != 5 || bannedCount.Load() != 86 {
			t.Errorf("%d allowed and %d banned, expected 5 and 86", allowedCount.Load(), bannedCount.Load())
		}
		requireNoError(t, limiter.Reset(ctx, "{ada}"))
		expectDecision(t, limiter, "{ada}", 1, false, 0)
		requireNoError(t, limiter.Unban(ctx, "{ada}"))
		expectDecision(t, limiter, "{ada}", 1, true, 4)
	}
}

func TestAFullSetOfLimitersMayHaveBans(t *testing.T) {
	t.Parallel()
	limiter := newLimiter(t, testredis.Start(t).Client(), "api", "in flight 1", ratelimit.Ban(1, time.Hour, time.Hour, time.Hour))
	var charges []ratelimit.Charge
	for i := range ratelimit.MaxCharges {
		charges = append(charges, limiter.Charge(string(rune('a'+i)), 1))
	}
	verdict, err := ratelimit.AllowAll(t.Context(), charges...)
	if err != nil || !verdict.Allowed {
		t.Fatalf("AllowAll = %+v, %v", verdict, err)
	}
	result, err := limiter.Allow(t.Context(), "p")
	expectBan(t, result, err, time.Hour)
	requireNoError(t, verdict.Done(t.Context()))
	expectDecision(t, limiter, "a", 0, true, 1)
}

func TestWaitingAndUsingAGrantAreNotViolations(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute) // so that a banned Wait fails at once
	defer cancel()
	ban := ratelimit.Ban(1, time.Hour, 2*day, 2*day)
	paced := newLimiter(t, client, "paced", "1/50ms", ban)
	for range 3 {
		_, err := paced.Wait(ctx, "ada")
		requireNoError(t, err)
	}

	limiter := newLimiter(t, client, "api", "fixed window 1/day", ban, ratelimit.StoredPolicy())
	addGrant(t, newAPIPolicy(t, client), "ada", 2)
	for remaining := int64(2); remaining >= 0; remaining-- {
		expectDecision(t, limiter, "ada", 1, true, remaining)
	}
	result, err := limiter.Allow(ctx, "ada")
	expectBan(t, result, err, 2*day)
}

func TestAnInvalidBanIsRefused(t *testing.T) {
	t.Parallel()
	client := sluicetest.New(t).Client
	for i, ban := range []ratelimit.Option{
		ratelimit.Ban(0, day, day, day), ratelimit.Ban(1001, day, day, day), ratelimit.Ban(1, 60, day, day), ratelimit.Ban(1, day, day, time.Hour),
	} {
		if _, err := ratelimit.New(client, "api", buildDailyRule(1), ban); !errors.Is(err, ratelimit.ErrInvalidRule) {
			t.Errorf("ban %d: got %v", i, err)
		}
	}
}
