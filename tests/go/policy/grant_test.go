package policy

import (
	"sync"
	"sync/atomic"
	"testing"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
)

func addGrant(t *testing.T, policy *ratelimit.Policy, subject string, units int64) {
	t.Helper()
	_, err := policy.Grant(t.Context(), subject, units, 0)
	requireNoError(t, err)
}

func expectBalance(t *testing.T, policy *ratelimit.Policy, subject string, expected int64) {
	t.Helper()
	snapshot, err := policy.ReadSnapshot(t.Context())
	requireNoError(t, err)
	if balance := snapshot.Explain("", subject).GrantBalance; balance != expected {
		t.Errorf("the balance of %q is %d, expected %d", subject, balance, expected)
	}
}

func TestAGrantIsUsedAfterTheRulesOwnUnits(t *testing.T) {
	t.Parallel()
	client, ctx := testredis.Start(t).Client(), t.Context()
	limiter, policy := newAPILimiter(t, client), newAPIPolicy(t, client)
	addGrant(t, policy, "ada", 12)
	expectDecision(t, limiter, "ada", 7, true, 15)
	expectBalance(t, policy, "ada", 12)
	if result, err := limiter.PeekN(ctx, "ada", 10); err != nil || !result.Allowed || result.Remaining != 15 {
		t.Errorf("PeekN = %+v, %v", result, err)
	}
	split := expectDecision(t, limiter, "ada", 10, true, 5)
	expectBalance(t, policy, "ada", 5)
	expectDecision(t, limiter, "ada", 6, false, 5)

	// A refund goes to the grant first, because that was used last.
	if result, err := limiter.RefundN(ctx, split, 8); err != nil || result.Remaining != 13 {
		t.Errorf("RefundN = %+v, %v", result, err)
	}
	expectBalance(t, policy, "ada", 12)

	requireNoError(t, policy.SetOverride(ctx, "ada", parseRule(t, "sliding log 10/h"), 0))
	expectDecision(t, limiter, "ada", 10, true, 12)
	expectDecision(t, limiter, "ada", 10, true, 2)
	requireNoError(t, policy.SetOverride(ctx, "ada", ratelimit.Blocked(), 0))
	expectDecision(t, limiter, "ada", 1, false, 0)
}

func TestAGrantIsNotChargedForARefusedSet(t *testing.T) {
	t.Parallel()
	client, ctx := testredis.Start(t).Client(), t.Context()
	limiter, policy, other := newAPILimiter(t, client), newAPIPolicy(t, client), newLimiter(t, client, "other", "1/day")
	expectDecision(t, limiter, "ada", 10, true, 0)
	addGrant(t, policy, "ada", 5)
	for _, refusedBy := range []string{"", "other"} {
		verdict, err := ratelimit.AllowAll(ctx, limiter.Charge("ada", 2), other.Charge("ada", 1))
		if err != nil || verdict.RefusedBy != refusedBy || !verdict.Each[0].Allowed || verdict.Each[0].Remaining != 3 {
			t.Errorf("AllowAll = %+v, %v; expected RefusedBy %q", verdict, err, refusedBy)
		}
		expectBalance(t, policy, "ada", 3)
	}
}

func TestSettleCorrectsAGrantOnce(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t), t.Context()
	client := server.Client()
	limiter, policy, otherProcess := newAPILimiter(t, client), newAPIPolicy(t, client), newAPILimiter(t, server.Client())
	for subject, step := range map[string]struct{ actual, balance, used int64 }{
		"within the rule": {1, 20, 7}, "within the grant": {6, 18, 10}, "overrun": {15, 9, 10}, "beyond the grant": {30, 0, 16},
	} {
		addGrant(t, policy, subject, 20)
		expectDecision(t, limiter, subject, 6, true, 24)
		reservation, err := ratelimit.Reserve(ctx, limiter.Charge(subject, 10))
		requireNoError(t, err)
		expectBalance(t, policy, subject, 14)
		requireNoError(t, otherProcess.SyncPolicy(ctx))
		for range 2 {
			requireNoError(t, ratelimit.Settle(ctx, reservation.ID, otherProcess.Charge(subject, step.actual)))
		}
		expectBalance(t, policy, subject, step.balance)
		if result, err := limiter.Peek(ctx, subject); err != nil || result.Used != step.used {
			t.Errorf("%s: Used is %d (%v), expected %d", subject, result.Used, err, step.used)
		}
	}
}

func TestConcurrentProcessesSpendAGrantExactlyOnACluster(t *testing.T) {
	t.Parallel()
	cluster := testredis.StartCluster(t, false)
	policy := newAPIPolicy(t, cluster.Client())
	addGrant(t, policy, "ada", 150)
	var allowedCount atomic.Int64
	var group sync.WaitGroup
	for range 4 {
		limiter := newAPILimiter(t, cluster.Client())
		for range 8 {
			group.Go(func() {
				for range 10 {
					if result, err := limiter.Allow(t.Context(), "ada"); err != nil {
						t.Error(err)
					} else if result.Allowed {
						allowedCount.Add(1)
					}
				}
			})
		}
	}
	group.Wait()
	if allowedCount.Load() != 160 {
		t.Errorf("%d requests passed, expected 160", allowedCount.Load())
	}
	// An old export must not restore the units.
	_, err := policy.Import(t.Context(), []ratelimit.PolicyEntry{{Kind: ratelimit.GrantEntry, Subject: "ada", Units: 150}}, ratelimit.ImportOptions{})
	requireNoError(t, err)
	expectBalance(t, policy, "ada", 0)
}
