// Package adaptertest has the tests that several modules in contrib share.
package adaptertest

import (
	"testing"
	"time"

	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

// NewEnforcer returns an enforcer of a new limiter, which is named after the test.
func NewEnforcer(t *testing.T, client *loader.Client, rule ratelimit.Rule, options ...ratelimit.MiddlewareOption) *ratelimit.HTTPEnforcer {
	t.Helper()
	return newLimiterEnforcer(t, newLimiter(t, client, rule), options...)
}

func newLimiter(t *testing.T, client *loader.Client, rule ratelimit.Rule) *ratelimit.Limiter {
	t.Helper()
	limiter, err := ratelimit.New(client, ratelimit.Digest(t.Name()), rule)
	RequireNoError(t, err)
	return limiter
}

func newLimiterEnforcer(t *testing.T, limiter *ratelimit.Limiter, options ...ratelimit.MiddlewareOption) *ratelimit.HTTPEnforcer {
	t.Helper()
	enforcer, err := ratelimit.NewHTTPEnforcer(limiter, append(options, ratelimit.FailClosed(), ratelimit.Budget(time.Minute))...)
	RequireNoError(t, err)
	return enforcer
}

// RequireNoError ends the test if err is not nil.
func RequireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// AssertEqual fails the test if actual differs from expected.
func AssertEqual[T comparable](t *testing.T, description string, actual, expected T) {
	t.Helper()
	if actual != expected {
		t.Errorf("%s: got %v, expected %v", description, actual, expected)
	}
}
