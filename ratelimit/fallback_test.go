package ratelimit

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice/loader"
)

func newOfflineEnforcer(t *testing.T, log *bytes.Buffer, options ...EnforcerOption) (*Enforcer, *Limiter) {
	t.Helper()
	client := loader.New(nil, loader.Logger(slog.New(slog.NewTextHandler(log, nil))))
	limiter, err := New(client, "api", FixedWindow(10, time.Hour))
	if err != nil {
		t.Fatal(err)
	}
	enforcer, err := NewEnforcer(client, options...)
	if err != nil {
		t.Fatal(err)
	}
	return enforcer, limiter
}

func TestFallbackKeepsAnExhaustedSubjectThroughAFlood(t *testing.T) {
	enforcer, limiter := newOfflineEnforcer(t, new(bytes.Buffer))
	isAllowed := func(subject string, cost int64) bool {
		check := &layerCheck{Layer: Layer{Limiter: limiter, Subject: subject, Cost: cost}, result: new(Result)}
		enforcer.fallback.decideChecks([]*layerCheck{check}, enforcer.failureMode)
		return check.result.Allowed
	}
	isAllowed("exhausted", 10)
	for i := range 3 * fallbackRowCount * bucketsPerRow {
		if !isAllowed(strconv.Itoa(i), 1) {
			t.Fatalf("subject %d was refused its first request", i)
		}
	}
	if isAllowed("exhausted", 1) {
		t.Error("the exhausted subject was evicted")
	}
}

func TestTimeoutIsWithinOneTickOfTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		source := timeoutSource{timeout: 160 * time.Millisecond}
		for range 400 {
			startedAt := time.Now()
			context.AfterFunc(source.getContext(), func() {
				if elapsed := time.Since(startedAt); elapsed < 150*time.Millisecond || elapsed > source.timeout {
					t.Errorf("the timeout came after %v", elapsed)
				}
			})
			time.Sleep(time.Millisecond)
		}
		<-source.getContext().Done()
	})
}

func TestCircuitBreakerTimeline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const ms, timeout = time.Millisecond, 50 * time.Millisecond
		var log bytes.Buffer
		enforcer, limiter := newOfflineEnforcer(t, &log)
		errTimeout, errImmediate := context.DeadlineExceeded, errors.New("OOM")
		for i, step := range []struct {
			after        time.Duration
			err          error
			isCalled     bool
			logLineCount int
		}{
			{0, loader.ErrBadArgument, true, 0},
			{0, errTimeout, true, 1},
			{0, errTimeout, true, 1},
			{0, errTimeout, true, 1},
			{240 * ms, errTimeout, false, 1},
			{10 * ms, errTimeout, true, 1},
			{0, nil, false, 1},
			{250 * ms, nil, true, 1},
			{0, errImmediate, true, 1},
			{0, errImmediate, true, 1},
			{0, errImmediate, true, 1},
			{0, errImmediate, true, 1},
			{9 * time.Second, nil, true, 1},
			{time.Second, nil, true, 2},
			{0, loader.ErrBadState, true, 3},
			{0, loader.ErrBadState, true, 3},
			{0, errImmediate, true, 4},
		} {
			time.Sleep(step.after)
			charge := limiter.Charge("ada", 1)
			isCalled := enforcer.breaker.allowCall(t.Context(), timeout, charge)
			if isCalled {
				enforcer.breaker.recordCall(t.Context(), timeout, charge, step.err)
			}
			if lineCount := strings.Count(log.String(), "\n"); isCalled != step.isCalled || lineCount != step.logLineCount {
				t.Errorf("step %d: called %v, %d lines logged; expected %+v", i+1, isCalled, lineCount, step)
			}
		}
	})
}

func TestStatusRecorderRecordsTheFinalStatus(t *testing.T) {
	response := httptest.NewRecorder()
	recorder := &statusRecorder{ResponseWriter: response}
	recorder.WriteHeader(http.StatusEarlyHints)
	recorder.WriteHeader(http.StatusUnauthorized)
	recorder.WriteHeader(http.StatusOK)
	if recorder.Flush(); recorder.status != http.StatusUnauthorized || !response.Flushed {
		t.Errorf("status %d, flushed %v", recorder.status, response.Flushed)
	}
}
