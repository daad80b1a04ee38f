package limit_test

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/clock"
	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

func TestASetIsChargedWhollyOrNotAtAll(t *testing.T) {
	t.Parallel()
	client, ctx := testredis.StartCluster(t, false).Client(), t.Context()
	members := newLimiter(t, client, "member", ratelimit.SlidingLog(5, time.Hour))
	orgs := newLimiter(t, client, "org", ratelimit.FixedWindow(10, time.Hour))

	expectError(t, loader.ErrCrossSlot)(ratelimit.AllowAll(ctx, members.Charge("a", 1), orgs.Charge("acme", 1)))
	expectResult(t, true, 5)(members.Peek(ctx, "a"))

	members, orgs = members.InGroup("acme"), orgs.InGroup("acme")
	for _, step := range []struct {
		member, refusedBy string
		sends, gets       int64
	}{{"a", "member", 8, 5}, {"b", "", 8, 5}, {"c", "org", 3, 0}} {
		var passed atomic.Int64
		var senders sync.WaitGroup
		for range step.sends {
			senders.Go(func() {
				verdict, err := ratelimit.AllowAll(ctx, members.Charge(step.member, 1), orgs.Charge("all", 1))
				if verdict.Allowed {
					passed.Add(1)
				} else if err != nil || step.refusedBy != "" && verdict.RefusedBy != step.refusedBy {
					t.Errorf("%s: %+v, %v", step.member, verdict, err)
				}
			})
		}
		if senders.Wait(); passed.Load() != step.gets {
			t.Errorf("%s got %d, expected %d", step.member, passed.Load(), step.gets)
		}
	}
	expectResult(t, true, 5)(members.Peek(ctx, "c"))
}

func TestPlansThatAllowAllOrNothingInASet(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	rate := newLimiter(t, testredis.Start(t).Client(), "rate", ratelimit.FixedWindow(5, time.Hour))
	verdict, err := ratelimit.AllowAll(ctx, rate.WithRule(ratelimit.Unlimited()).Charge("a", 9), rate.Charge("b", 2))
	expectResult(t, true, 3)(verdict.Result, err)
	expectResult(t, true, 5)(rate.Refund(ctx, verdict.Each[1]))

	verdict, err = ratelimit.AllowAll(ctx, rate.Charge("b", 2), rate.WithRule(ratelimit.Blocked()).Charge("a", 1))
	if expectResult(t, false, 0)(verdict.Result, err); verdict.RetryAfter != ratelimit.Forever || verdict.Each[0].Remaining != 5 {
		t.Errorf("got %+v", verdict)
	}
	expectError(t, loader.ErrBadArgument)(ratelimit.AllowAll(ctx, rate.Charge("b", 1), rate.Charge("b", 1)))
	expectError(t, loader.ErrBadArgument)(ratelimit.AllowAll(ctx))
	expectResult(t, true, 5)(rate.Peek(ctx, "b"))
}

func TestAnotherProcessSettlesAReservationOnce(t *testing.T) {
	t.Parallel()
	cluster, ctx := testredis.StartCluster(t, false), t.Context()
	process := func() (requests, tokens *ratelimit.Limiter) {
		client := cluster.Client()
		return newLimiter(t, client, "requests", ratelimit.SlidingLog(10, time.Hour)).InGroup("acme"),
			newLimiter(t, client, "tokens", ratelimit.FixedWindow(1000, time.Hour)).InGroup("acme")
	}
	requests, tokens := process()
	reservation, err := ratelimit.Reserve(ctx, requests.Charge("ada", 1), tokens.Charge("ada", 800))
	expectResult(t, true, 9)(reservation.Result, err)
	refused, err := ratelimit.Reserve(ctx, requests.Charge("ada", 1), tokens.Charge("ada", 800))
	if expectResult(t, false, 9)(refused.Result, err); refused.RefusedBy != "tokens" || refused.Settle(ctx, 1, 0) == nil {
		t.Errorf("got %+v", refused)
	}

	otherRequests, otherTokens := process()
	for range 2 {
		if err := ratelimit.Settle(ctx, reservation.ID, otherRequests.Charge("ada", 1), otherTokens.Charge("ada", 300)); err != nil {
			t.Fatal(err)
		}
		expectResult(t, true, 700)(tokens.Peek(ctx, "ada"))
	}

	// One rule needs no group, and an overrun is debt.
	bytes := newLimiter(t, cluster.Client(), "bytes", ratelimit.TokenBucket(100, time.Hour))
	reservation, err = ratelimit.Reserve(ctx, bytes.Charge("ada", 10))
	expectResult(t, true, 90)(reservation.Result, err)
	if err := reservation.Settle(ctx, 299); err != nil {
		t.Fatal(err)
	}
	if wait := expectResult(t, false, 0)(bytes.Peek(ctx, "ada")).RetryAfter; wait.Round(time.Minute*10) != 2*time.Hour {
		t.Errorf("a debt of 199 at 100 per hour is paid off in %v", wait)
	}
}

func TestSettlingOnOtherChargesIsAnError(t *testing.T) {
	t.Parallel()
	tokens, ctx := newLimiter(t, testredis.Start(t).Client(), "tokens", ratelimit.FixedWindow(1000, time.Hour)), t.Context()
	reservation, err := ratelimit.Reserve(ctx, tokens.Charge("ada", 800))
	expectResult(t, true, 200)(reservation.Result, err)
	for what, charge := range map[string]ratelimit.Charge{
		"subject": tokens.Charge("bob", 1),
		"group":   tokens.InGroup("acme").Charge("ada", 1),
	} {
		if err := ratelimit.Settle(ctx, reservation.ID, charge); !errors.Is(err, loader.ErrBadState) {
			t.Errorf("with another %s: %v", what, err)
		}
	}
	if err := ratelimit.Settle(ctx, reservation.ID, tokens.Charge("ada", 1)); err != nil {
		t.Fatal(err)
	}
	expectResult(t, true, 999)(tokens.Peek(ctx, "ada"))
}

func TestMergedReservationsKeepTheirOwnCosts(t *testing.T) {
	t.Parallel()
	client, ctx := testredis.Start(t).Client(), t.Context()
	own, shared := newLimiter(t, client, "own", ratelimit.Unlimited()), newLimiter(t, client, "shared", ratelimit.SlidingCounter(1e6, 366*24*time.Hour))
	var callers sync.WaitGroup
	for i := range int64(200) {
		callers.Go(func() {
			plan := own.WithRule(ratelimit.FixedWindow(1000+i, time.Hour))
			reservation, err := ratelimit.Reserve(ctx, plan.Charge(fmt.Sprint(i), 2*i), shared.Charge("all", i))
			if err == nil {
				err = reservation.Settle(ctx, i, 1)
			}
			if after, _ := plan.Peek(ctx, fmt.Sprint(i)); err != nil || reservation.Each[0].Remaining != 1000-i || after.Remaining != 1000 {
				t.Errorf("caller %d: %+v, then %+v, %v", i, reservation, after, err)
			}
		})
	}
	callers.Wait()
	expectResult(t, true, 1e6-200)(shared.Peek(ctx, "all"))
}

type skewedClock struct {
	clock.Real
	by time.Duration
}

func (c skewedClock) Now() time.Time { return time.Now().Add(c.by) }

func TestAQuotaFollowsTheServersCalendarNotTheHosts(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t), t.Context()
	// In this zone it is about noon, so the day does not end while the test runs.
	zone := time.FixedZone("noon", (12-time.Now().UTC().Hour())*3600)
	for i, skew := range []time.Duration{0, 40 * time.Hour, -40 * time.Hour} {
		client := server.Client()
		(*core.Client)(client).SetClock(skewedClock{by: skew})
		result := expectResult(t, true, int64(9-i))(newLimiter(t, client, "alone", ratelimit.Daily(10, zone)).Allow(ctx, "ada"))
		if result.ResetAfter < 10*time.Hour || result.ResetAfter > 12*time.Hour {
			t.Errorf("a host that is %v off is told that the day ends in %v", skew, result.ResetAfter)
		}
		verdict, err := ratelimit.AllowAll(ctx, newLimiter(t, client, "set", ratelimit.Daily(10, zone)).Charge(fmt.Sprint(i), 1))
		expectResult(t, true, 9)(verdict.Result, err)
	}
}
