package sluicetest_test

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"runtime"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/lock"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/sluicetest"
)

// gopher-lua makes room for every index below the one that is set, so a table must not be indexed by a duration.
func TestWorkIsRememberedForHoursInLittleMemory(t *testing.T) {
	server := sluicetest.New(t)
	guard, err := dedupe.New(server.Client, "jobs", dedupe.Remember(2*time.Hour), dedupe.Timeout(time.Minute))
	if err != nil {
		t.Fatal(err)
	}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for _, duplicate := range []bool{false, true, false} {
		result, err := guard.Do(t.Context(), "17", nil, func(context.Context) ([]byte, error) { return nil, nil })
		if err != nil || result.Duplicate != duplicate {
			t.Fatalf("%+v, %v", result, err)
		}
		server.Advance(time.Hour)
	}
	if runtime.ReadMemStats(&after); after.TotalAlloc-before.TotalAlloc > 100<<20 {
		t.Errorf("three calls allocated %d MiB", (after.TotalAlloc-before.TotalAlloc)>>20)
	}
}

// slowly stands for a busy machine.
type slowly struct{}

func (slowly) DialHook(next redis.DialHook) redis.DialHook {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		time.Sleep(150 * time.Millisecond)
		return next(ctx, network, addr)
	}
}

func (slowly) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (slowly) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func TestSlowServerStillDecidesForMiddleware(t *testing.T) {
	server := sluicetest.New(t)
	server.Redis.AddHook(slowly{})
	limiter, err := ratelimit.New(server.Client, "api", ratelimit.FixedWindow(1, time.Hour))
	if err != nil {
		t.Fatal(err)
	}
	reply := httptest.NewRecorder()
	ratelimit.Middleware(limiter, ratelimit.FailClosed())(http.NotFoundHandler()).ServeHTTP(reply, httptest.NewRequest(http.MethodGet, "/", nil))
	if reply.Code != http.StatusNotFound {
		t.Errorf("status %d, expected the handler's", reply.Code)
	}
}

func TestLockSurvivesStepsShorterThanItsLease(t *testing.T) {
	server := sluicetest.New(t)
	held, err := lock.NewMutex(server.Client, "report", lock.Lease(10*time.Second)).Lock(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	for range 30 {
		server.Advance(time.Second)
	}
	if err := held.Unlock(t.Context()); err != nil {
		t.Error(err)
	}
}
