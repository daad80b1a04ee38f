package policy

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/sluicetest"
)

func TestPrecedenceIsOverridePlanWithRuleConstructor(t *testing.T) {
	t.Parallel()
	client, ctx := testredis.Start(t).Client(), t.Context()
	base, policy := newAPILimiter(t, client), newAPIPolicy(t, client)
	limiter := base.WithRule(buildDailyRule(20))
	expectDecision(t, base, "ada", 4, true, 6)
	expectLimit(t, limiter, "ada", 20)

	requireNoError(t, policy.SetPlan(ctx, "pro", buildDailyRule(30)))
	requireNoError(t, policy.AssignPlan(ctx, "ada", "pro", 0))
	expectDecision(t, limiter, "ada", 21, true, 5)
	requireNoError(t, policy.SetOverride(ctx, "ada", buildDailyRule(40), 0))
	verdict, err := ratelimit.AllowAll(ctx, limiter.Charge("ada", 15), limiter.Charge("bob", 1))
	if err != nil || !verdict.Allowed || verdict.Each[0].Limit != 40 || verdict.Each[1].Limit != 20 {
		t.Errorf("AllowAll = %+v, %v", verdict, err)
	}
	expectLimit(t, newLimiter(t, client, "api", "fixed window 10/day"), "ada", 10)

	if existed, err := policy.ClearOverride(ctx, "ada"); !existed || err != nil {
		t.Errorf("ClearOverride = %v, %v", existed, err)
	}
	requireNoError(t, policy.SetPlan(ctx, "pro", buildDailyRule(50)))
	expectLimit(t, limiter, "ada", 50)
	if _, err := policy.DeletePlan(ctx, "pro"); !errors.Is(err, loader.ErrBadArgument) {
		t.Errorf("deleting a plan that is in use: %v", err)
	}
	_, err = policy.ClearAssignment(ctx, "ada")
	requireNoError(t, err)
	if existed, err := policy.DeletePlan(ctx, "pro"); !existed || err != nil {
		t.Errorf("DeletePlan = %v, %v", existed, err)
	}
	expectLimit(t, limiter, "ada", 20)
}

func TestResetSetUsedAndSettleUseTheStoredRule(t *testing.T) {
	t.Parallel()
	client, ctx := testredis.Start(t).Client(), t.Context()
	limiter, policy := newAPILimiter(t, client), newAPIPolicy(t, client)
	requireNoError(t, policy.SetOverride(ctx, "ada", parseRule(t, "sliding log 100/h"), 0))
	_, err := limiter.SetUsed(ctx, "ada", 60)
	requireNoError(t, err)
	expectDecision(t, limiter, "ada", 1, true, 39)
	requireNoError(t, limiter.Reset(ctx, "ada"))

	reservation, err := ratelimit.Reserve(ctx, limiter.Charge("ada", 50))
	requireNoError(t, err)
	requireNoError(t, policy.SetOverride(ctx, "ada", ratelimit.Unlimited(), 0))
	requireNoError(t, ratelimit.Settle(ctx, reservation.ID, limiter.Charge("ada", 5)))
	expectDecision(t, newLimiter(t, client, "api", "sliding log 100/h"), "ada", 1, true, 94)
}

func TestEntriesExpireByTheServersClock(t *testing.T) {
	t.Parallel()
	server, ctx := sluicetest.New(t), t.Context()
	limiter, policy := newAPILimiter(t, server.Client), newAPIPolicy(t, server.Client)
	requireNoError(t, policy.SetPlan(ctx, "trial", buildDailyRule(30)))
	requireNoError(t, policy.AssignPlan(ctx, "ada", "trial", 2*time.Hour))
	requireNoError(t, policy.SetOverride(ctx, "ada", buildDailyRule(40), time.Hour))
	for _, expected := range []int64{40, 30} {
		server.Advance(time.Hour - time.Millisecond)
		expectLimit(t, limiter, "ada", expected)
		server.Advance(time.Millisecond)
	}
	expectLimit(t, limiter, "ada", 10)
}

func TestAddressRangesAndGroups(t *testing.T) {
	t.Parallel()
	client, ctx := testredis.StartCluster(t, false).Client(), t.Context()
	limiter, policy := newAPILimiter(t, client), newAPIPolicy(t, client)
	for subject, rule := range map[string]ratelimit.Rule{
		"10.9.9.9/8": buildDailyRule(8), "10.1.0.0/16": ratelimit.Blocked(), "10.1.0.7": buildDailyRule(7), "2001:DB8::/32": buildDailyRule(32),
		"{a}%7B:\xff": buildDailyRule(1),
	} {
		requireNoError(t, policy.SetOverride(ctx, subject, rule, 0))
	}
	requireNoError(t, policy.InGroup("org:7").SetOverride(ctx, "10.1.0.7", buildDailyRule(77), 0))
	for subject, expected := range map[string]int64{
		"10.200.0.1": 8, "::ffff:10.200.0.1": 8, "anonymous:10.200.0.1": 8, "GET /items/{id}|10.200.0.1": 8, "11.0.0.1": 10,
		"10.1.0.1": 0, "10.1.0.7": 7, "2001:db8:0:1::/64": 32, "2001:db8::1": 32, "2001::/16": 10, "{a}%7B:\xff": 1,
		// A client that chooses one part of its subject neither enters a range nor escapes a block.
		"11.0.0.1|10.200.0.1": 10, "10.200.0.1|10.1.0.1": 0, "anonymous:anonymous:10.200.0.1": 10,
	} {
		expectLimit(t, limiter, subject, expected)
	}
	expectLimit(t, limiter.InGroup("org:7"), "10.1.0.7", 77)
	expectLimit(t, limiter.InGroup("org:8"), "10.1.0.7", 7)
	if result := expectDecision(t, limiter.InGroup("org:8"), "10.1.0.1", 1, false, 0); result.RetryAfter != ratelimit.Forever {
		t.Errorf("RetryAfter of a blocked address is %v", result.RetryAfter)
	}
	_, err := policy.ClearOverride(ctx, "10.1.0.0/16")
	requireNoError(t, err)
	expectLimit(t, limiter, "10.1.0.1", 8)
}

func TestAnUnlimitedWindowCountsUsageAcrossPlanChanges(t *testing.T) {
	t.Parallel()
	server := sluicetest.New(t)
	limiter := newLimiter(t, server.Client, "api", "100/month in UTC", ratelimit.StoredPolicy())
	expectDecision(t, limiter, "ada", 100, true, 0)
	requireNoError(t, newAPIPolicy(t, server.Client).SetOverride(t.Context(), "ada", parseRule(t, "unlimited/month in UTC"), 0))
	if result := expectDecision(t, limiter, "ada", 5000, true, ratelimit.MaxLimit-5100); result.Used != 5100 {
		t.Errorf("Used is %d, expected 5100", result.Used)
	}
}

func TestInvalidInputChangesNothing(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t), t.Context()
	policy := newAPIPolicy(t, server.Client())
	importWith := func(last ratelimit.PolicyEntry) error {
		entries := append(buildOverrides(600), last)
		_, err := policy.Import(ctx, entries, ratelimit.ImportOptions{})
		return err
	}
	_, grantErr := policy.Grant(ctx, "ada", 0, 0)
	for expected, err := range map[string]error{
		"limit must be from 1":    policy.SetPlan(ctx, "pro", buildDailyRule(0)),
		"zero Rule":               policy.SetOverride(ctx, "ada", ratelimit.Rule{}, 0),
		"subject is empty":        policy.SetOverride(ctx, "", ratelimit.Blocked(), 0),
		"group is empty":          policy.InGroup("").SetOverride(ctx, "ada", ratelimit.Blocked(), 0),
		"must not be negative":    policy.SetOverride(ctx, "ada", ratelimit.Blocked(), -1),
		"no plan is named 'gold'": policy.AssignPlan(ctx, "ada", "gold", 0),
		"a grant has 1 to":        grantErr,
		"listed twice":            importWith(buildOverrides(1)[0]),
		"not a kind":              importWith(ratelimit.PolicyEntry{Subject: "ada"}),
		`entry 600: sluice: bad argument: no plan`: importWith(ratelimit.PolicyEntry{Kind: ratelimit.AssignmentEntry, Subject: "ada", Plan: "gold"}),
	} {
		if !errors.Is(err, loader.ErrBadArgument) || !strings.Contains(err.Error(), expected) {
			t.Errorf("got %v, expected an ErrBadArgument with %q", err, expected)
		}
	}
	if keyCount := server.Admin.DBSize(ctx).Val(); keyCount != 0 {
		t.Errorf("%d keys were written", keyCount)
	}
}

// buildOverrides gives the subject "user:N" a limit of 100 + N % 50.
func buildOverrides(count int) []ratelimit.PolicyEntry {
	entries := make([]ratelimit.PolicyEntry, count)
	for i := range entries {
		entries[i] = ratelimit.PolicyEntry{Kind: ratelimit.OverrideEntry, Subject: fmt.Sprint("user:", i), Rule: buildDailyRule(int64(100 + i%50))}
	}
	return entries
}

func TestRefusalsAreSummedAcrossProcesses(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	policy := newAPIPolicy(t, server.Client())
	requireNoError(t, policy.SetOverride(t.Context(), "bob", ratelimit.Blocked(), 0))
	expectDecision(t, newAPILimiter(t, server.Client()), "ada", 10, true, 0)
	for range 2 {
		limiter := newAPILimiter(t, server.Client())
		expectDecision(t, limiter, "ada", 1, false, 0)
		expectDecision(t, limiter, "bob", 1, false, 0)
		_, err := ratelimit.AllowAll(t.Context(), limiter.Charge("ada", 1), limiter.Charge("cy", 1))
		requireNoError(t, err)
	}
	testredis.WaitUntil(t, "the refusals are flushed", func() bool {
		ranking, _ := policy.ListRefusals(t.Context())
		return fmt.Sprint(ranking) == "[{ ada 4} { bob 2}]"
	})
}
