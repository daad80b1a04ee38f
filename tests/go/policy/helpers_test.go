package policy

import (
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

const day = 24 * time.Hour

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func parseRule(t *testing.T, text string) ratelimit.Rule {
	t.Helper()
	rule, err := ratelimit.ParseRule(text)
	requireNoError(t, err)
	return rule
}

func newLimiter(t *testing.T, client *loader.Client, name, ruleText string, options ...ratelimit.Option) *ratelimit.Limiter {
	t.Helper()
	limiter, err := ratelimit.New(client, name, parseRule(t, ruleText), options...)
	requireNoError(t, err)
	return limiter
}

// newAPILimiter returns the limiter "api", with a default limit of 10.
func newAPILimiter(t *testing.T, client *loader.Client) *ratelimit.Limiter {
	t.Helper()
	return newLimiter(t, client, "api", "fixed window 10/day", ratelimit.StoredPolicy())
}

func newAPIPolicy(t *testing.T, client *loader.Client) *ratelimit.Policy {
	t.Helper()
	policy, err := ratelimit.NewPolicy(client, "api")
	requireNoError(t, err)
	return policy
}

func buildDailyRule(limit int64) ratelimit.Rule { return ratelimit.FixedWindow(limit, day) }

func expectLimit(t *testing.T, limiter *ratelimit.Limiter, subject string, expected int64) {
	t.Helper()
	if result, err := limiter.Peek(t.Context(), subject); err != nil || result.Limit != expected {
		t.Errorf("the limit of %q is %d (%v), expected %d", subject, result.Limit, err, expected)
	}
}

func waitForLimit(t *testing.T, limiter *ratelimit.Limiter, subject string, expected int64) {
	t.Helper()
	testredis.WaitUntil(t, "the limit of "+subject+" changes", func() bool {
		result, err := limiter.Peek(t.Context(), subject)
		return err == nil && result.Limit == expected
	})
}

func expectDecision(t *testing.T, limiter *ratelimit.Limiter, subject string, units int64, isAllowed bool, remaining int64) ratelimit.Result {
	t.Helper()
	result, err := limiter.AllowN(t.Context(), subject, units)
	if err != nil || result.Allowed != isAllowed || result.Remaining != remaining {
		t.Fatalf("AllowN(%q, %d) = %+v, %v; expected Allowed %v and Remaining %d", subject, units, result, err, isAllowed, remaining)
	}
	return result
}
