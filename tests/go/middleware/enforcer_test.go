package middleware_test

import (
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

func newEnforcer(t *testing.T, client *loader.Client, options ...ratelimit.EnforcerOption) *ratelimit.Enforcer {
	t.Helper()
	enforcer, err := ratelimit.NewEnforcer(client, append([]ratelimit.EnforcerOption{ratelimit.Budget(30 * time.Second)}, options...)...)
	if err != nil {
		t.Fatal(err)
	}
	return enforcer
}

func newLayer(limiter *ratelimit.Limiter, subject string, cost int64) ratelimit.Layer {
	return ratelimit.Layer{Limiter: limiter, Subject: subject, Cost: cost}
}

// expectDecision checks and finishes one request. An expectedStatus of 0 means that it is allowed.
func expectDecision(t *testing.T, enforcer *ratelimit.Enforcer, expectedStatus int, layers ...ratelimit.Layer) *ratelimit.Decision {
	t.Helper()
	decision := enforcer.Check(t.Context(), layers...)
	decision.Done(ratelimit.Succeeded)
	if decision.Allowed != (expectedStatus == 0) || !decision.Allowed && decision.Refusal.Status != expectedStatus {
		t.Fatalf("allowed %v with refusal %+v, expected status %d", decision.Allowed, decision.Refusal, expectedStatus)
	}
	return decision
}

func TestRefusalCostsOtherCallsNothing(t *testing.T) {
	t.Parallel()
	for name, connect := range map[string]func(*testing.T) *loader.Client{
		"standalone": func(t *testing.T) *loader.Client { return testredis.Start(t).Client() },
		"cluster":    func(t *testing.T) *loader.Client { return testredis.StartCluster(t, false).Client() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client := connect(t)
			enforcer, limiter := newEnforcer(t, client), newLimiter(t, client, "api", perHour(5))
			paced := newLimiter(t, client, "paced", ratelimit.LeakyBucket(1, time.Hour, ratelimit.Queue(9)))
			var layers []ratelimit.Layer
			for i := range 40 {
				layers = append(layers, newLayer(limiter, strconv.Itoa(i), 1))
			}
			layers = append(layers, newLayer(limiter, "0", 1), newLayer(limiter.WithRule(perHour(1)), "tight", 1))
			expectDecision(t, enforcer, 0, layers...)

			decision := expectDecision(t, enforcer, 429, layers...)
			if first, last := decision.Results[1], decision.Results[41]; !first.Allowed || first.Remaining != 4 || last.Allowed {
				t.Errorf("results %+v and %+v, expected 4 remaining and a refusal", first, last)
			}
			expectRemaining(t, limiter, "0", 3)
			for i := 1; i < 40; i++ {
				expectRemaining(t, limiter, strconv.Itoa(i), 4)
			}
			expectDecision(t, enforcer, 429, newLayer(paced, "ada", 1), layers[41])
			expectRemaining(t, paced, "ada", 10)
		})
	}
}

func TestShadowLayerIsChargedAndNeverRefuses(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	enforcer, enforced, trial := newEnforcer(t, client), newLimiter(t, client, "api", perHour(3)), newLimiter(t, client, "trial", perHour(1))
	shadow := ratelimit.Layer{Limiter: trial, Subject: "ada", Cost: 1, Shadow: true}
	expectDecision(t, enforcer, 0, shadow, newLayer(enforced, "ada", 1))
	decision := expectDecision(t, enforcer, 0, shadow, newLayer(enforced, "ada", 1))
	if decision.Refusal.Limiter != "trial" || decision.Results[0].Allowed || decision.Results[1].Remaining != 1 {
		t.Errorf("refusal %+v, results %+v", decision.Refusal, decision.Results)
	}
	shadow.Subject = "bob"
	if refusal := expectDecision(t, enforcer, 429, shadow, newLayer(enforced, "ada", 2)).Refusal; refusal.Limiter != "api" {
		t.Errorf("refusal %+v, expected one from api", refusal)
	}
	expectRemaining(t, trial, "bob", 1)
}

func TestEnforcerRefusesMisuseAndReportsFailures(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	client := server.Client(new(logRecorder).getOption())
	enforcer, limiter := newEnforcer(t, client, ratelimit.FailOpen()), newLimiter(t, client, "api", perHour(3))
	expectDecision(t, enforcer, 0)
	expectDecision(t, enforcer, 500, newLayer(limiter, "ada", 1), ratelimit.Layer{})
	expectDecision(t, enforcer, 500, newLayer(newLimiter(t, server.Client(), "api", perHour(3)), "ada", 1))
	expectDecision(t, enforcer, 400, newLayer(limiter, "ada", 1), newLayer(limiter, "", 1))
	expectDecision(t, enforcer, 400, newLayer(limiter, "ada", 4))
	expectRemaining(t, limiter, "ada", 3)

	server.Admin.ConfigSet(t.Context(), "maxmemory", "1")
	if err := expectDecision(t, enforcer, 0, newLayer(limiter, "ada", 1)).Err; !errors.Is(err, loader.ErrOutOfMemory) {
		t.Errorf("Err is %v, expected ErrOutOfMemory", err)
	}
	for _, option := range []ratelimit.EnforcerOption{{}, ratelimit.FailLocal(0), ratelimit.Budget(0)} {
		if _, err := ratelimit.NewEnforcer(client, option); !errors.Is(err, loader.ErrBadArgument) {
			t.Errorf("error %v, expected ErrBadArgument", err)
		}
	}
}
