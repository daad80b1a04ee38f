package adaptertest

import (
	"context"
	"errors"
	"net/http"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
)

// gRPC status codes.
const (
	codeOK                = 0
	codeUnknown           = 2
	codeInvalidArgument   = 3
	codeResourceExhausted = 8
	codeUnavailable       = 14
)

// RPCResult is what a client has received when a call ends.
type RPCResult struct {
	Code uint32
	// RetryDelay is from the RetryInfo detail, or 0.
	RetryDelay time.Duration
	// HasRateLimitField says whether the response metadata include RateLimit.
	HasRateLimitField bool
}

// StartRPCServer serves one procedure, which calls handler, behind enforcer. The function that it returns makes a
// call with the header X-User.
type StartRPCServer func(t *testing.T, enforcer *ratelimit.HTTPEnforcer, handler func(context.Context) error) func(user string) RPCResult

// RunRPCTests tests an interceptor, for one kind of call.
func RunRPCTests(t *testing.T, startServer StartRPCServer) {
	server := testredis.Start(t)
	client := server.Client()
	returnSuccess := func(context.Context) error { return nil }

	t.Run("RefusalHasRetryInfo", func(t *testing.T) {
		call := startServer(t, NewEnforcer(t, client, ratelimit.SlidingLog(1, time.Hour), ratelimit.ByHeader("X-User")), returnSuccess)
		AssertEqual(t, "first call", call("ada"), RPCResult{HasRateLimitField: true})
		refusal := call("ada")
		AssertEqual(t, "code", refusal.Code, codeResourceExhausted)
		AssertEqual(t, "RetryDelay in hours", refusal.RetryDelay.Round(10*time.Minute), time.Hour)
		AssertEqual(t, "has RateLimit", refusal.HasRateLimitField, true)
		AssertEqual(t, "another user's code", call("bo").Code, codeOK)
	})
	t.Run("ReportCostChargesThePeerAddress", func(t *testing.T) {
		limiter := newLimiter(t, client, ratelimit.SlidingLog(10, time.Hour))
		call := startServer(t, newLimiterEnforcer(t, limiter), func(ctx context.Context) error {
			ratelimit.ReportCost(ctx, limiter, 7)
			return nil
		})
		AssertEqual(t, "code", call("ada").Code, codeOK)
		result, err := limiter.Peek(t.Context(), "127.0.0.1")
		RequireNoError(t, err)
		AssertEqual(t, "used units", result.Used, 7)
	})
	t.Run("CountFailures", func(t *testing.T) {
		handlerErrors := make(chan error, 5)
		enforcer := NewEnforcer(t, client, ratelimit.SlidingLog(1, time.Hour), ratelimit.CountFailures())
		call := startServer(t, enforcer, func(context.Context) error { return <-handlerErrors })
		for _, err := range []error{nil, nil, errors.New("invalid password"), nil} {
			handlerErrors <- err
		}
		for _, expected := range []uint32{codeOK, codeOK, codeUnknown, codeResourceExhausted} {
			AssertEqual(t, "code", call("ada").Code, expected)
		}
	})
	t.Run("CallHoldsItsSlot", func(t *testing.T) {
		var call func(string) RPCResult
		nestedResults := make(chan RPCResult, 2)
		isStarted := make(chan struct{})
		call = startServer(t, NewEnforcer(t, client, ratelimit.InFlight(1)), func(context.Context) error {
			<-isStarted
			nestedResults <- call("bo")
			return nil
		})
		close(isStarted)
		for range 2 {
			if code := call("ada").Code; code != codeOK {
				t.Fatalf("code %d, expected OK", code)
			}
			AssertEqual(t, "concurrent call's code", (<-nestedResults).Code, codeResourceExhausted)
		}
	})
	t.Run("CostAboveCapacity", func(t *testing.T) {
		enforcer := NewEnforcer(t, client, ratelimit.SlidingLog(1, time.Hour), ratelimit.CostBy(func(*http.Request) int64 { return 2 }))
		AssertEqual(t, "result", startServer(t, enforcer, returnSuccess)("ada"), RPCResult{Code: codeInvalidArgument})
	})
	t.Run("RedisFailure", func(t *testing.T) {
		call := startServer(t, NewEnforcer(t, client, ratelimit.SlidingLog(1, time.Hour)), returnSuccess)
		RequireNoError(t, server.Admin.ConfigSet(t.Context(), "maxmemory", "1").Err())
		AssertEqual(t, "code", call("ada").Code, codeUnavailable)
	})
}
