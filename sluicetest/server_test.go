package sluicetest_test

import (
	"testing"
	"time"

	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/sluicetest"
)

func TestAnHourPassesAtOnce(t *testing.T) {
	server := sluicetest.New(t)
	limiter, err := ratelimit.New(server.Client, "api", ratelimit.SlidingLog(1, time.Hour))
	if err != nil {
		t.Fatal(err)
	}
	for _, step := range []struct{ advance, retryAfter time.Duration }{
		{0, 0}, {0, time.Hour}, {time.Hour - time.Millisecond, time.Millisecond}, {time.Millisecond, 0},
	} {
		server.Advance(step.advance)
		if result, err := limiter.Allow(t.Context(), "ada"); err != nil || result.RetryAfter != step.retryAfter {
			t.Fatalf("after %v: %+v, %v", step.advance, result, err)
		}
	}

	waited := make(chan error, 1)
	go func() {
		_, err := limiter.Wait(t.Context(), "ada")
		waited <- err
	}()
	for started := server.Now(); len(waited) == 0; time.Sleep(time.Millisecond) {
		if server.Advance(10 * time.Minute); len(waited) > 0 && server.Now().Sub(started) < time.Hour {
			t.Fatal("the wait ended early")
		}
	}
	if err := <-waited; err != nil {
		t.Fatal(err)
	}
	server.Advance(3 * time.Hour)
	if keys := server.Redis.Keys(t.Context(), "*").Val(); len(keys) > 0 {
		t.Errorf("%v did not expire", keys)
	}
}
