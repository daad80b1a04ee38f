package middleware_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
)

var login = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
	switch r.URL.Path {
	case "/wrong":
		w.WriteHeader(http.StatusUnauthorized)
	case "/form":
		ratelimit.MarkFailure(r)
	case "/panic":
		panic(http.ErrAbortHandler)
	case "/redirect":
		http.Redirect(w, r, "/home", http.StatusSeeOther)
	}
})

func TestLoginGuardCountsOnlyFailures(t *testing.T) {
	t.Parallel()
	for _, decider := range []string{"Redis", "the fallback"} {
		t.Run(decider, func(t *testing.T) {
			t.Parallel()
			client := testredis.Start(t).Client(new(logRecorder).getOption())
			if decider != "Redis" {
				_ = client.Close()
			}
			handler := newMiddleware(newLimiter(t, client, "login", perHour(5)), ratelimit.CountFailures(), ratelimit.FailLocal(1))(login)
			expectStatuses(t, handler, newRequest("/wrong", ada), 401)
			expectStatuses(t, handler, newRequest("/form", ada), 200)
			func() {
				defer func() { _ = recover() }()
				serveRequest(handler, newRequest("/panic", ada))
				t.Error("the panic was swallowed")
			}()
			cancelled, cancel := context.WithCancel(t.Context())
			cancel()
			serveRequest(handler, newRequest("/silent", ada).WithContext(cancelled))

			// One attempt is left, and successes neither use it nor wipe the failures.
			expectStatuses(t, handler, newRequest("/right", ada), 200, 200, 200, 200, 200, 200)
			expectStatuses(t, handler, newRequest("/redirect", ada), 303, 303)
			expectStatuses(t, handler, newRequest("/wrong", ada), 401, 429)
			expectStatuses(t, handler, newRequest("/right", ada), 429)
		})
	}
}

func TestLoginGuardHoldsAgainstParallelGuesses(t *testing.T) {
	t.Parallel()
	const guesses = 60
	var checked atomic.Int64
	var undecided sync.WaitGroup
	undecided.Add(guesses)
	// No guess fails until every one has been let in or refused.
	slowLogin := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		checked.Add(1)
		undecided.Done()
		undecided.Wait()
		w.WriteHeader(http.StatusUnauthorized)
	})
	handler := newMiddleware(newLimiter(t, testredis.Start(t).Client(), "login", perHour(3)), ratelimit.CountFailures(), ratelimit.FailClosed(),
		ratelimit.OnRefusal(func(w http.ResponseWriter, _ *http.Request, refusal ratelimit.Refusal) {
			undecided.Done()
			w.WriteHeader(refusal.Status)
		}))(slowLogin)
	counts := countStatuses(guesses, func(int) int { return serveRequest(handler, newRequest("/", ada)).Code })
	if checked.Load() != 3 || counts[429] != guesses-3 {
		t.Errorf("%d guesses were checked, expected 3; statuses %v", checked.Load(), counts)
	}
}

func TestOneLayerCountsFailuresAndAnotherEverything(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	handler := newMiddleware(newLimiter(t, client, "attempts", perHour(4)), ratelimit.FailClosed(),
		ratelimit.Also(newLimiter(t, client, "failures", perHour(1)), ratelimit.ByFunc(readHeader("User")), ratelimit.CountFailures()))(login)
	expectStatuses(t, handler, newRequest("/right", ada, "User", "ada"), 200, 200, 200, 200, 429)
	expectStatuses(t, handler, newRequest("/wrong", bob, "User", "ada"), 401, 429)
	expectStatuses(t, handler, newRequest("/right", bob, "User", "bob"), 200)
}

func TestLoginGuardLeavesNoUploadOnDisk(t *testing.T) {
	limiter := newLimiter(t, testredis.Start(t).Client(), "login", perHour(1))
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	expectFiles := func(expected int) {
		if files, err := os.ReadDir(dir); err != nil || len(files) != expected {
			t.Errorf("files %v, %v; expected %d", files, err, expected)
		}
	}
	handler := newMiddleware(limiter, ratelimit.CountFailures(), ratelimit.FailClosed())(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_ = r.ParseMultipartForm(1)
		expectFiles(1)
	}))
	r := httptest.NewRequest(http.MethodPost, "/", strings.NewReader("--b\r\nContent-Disposition: form-data; name=f; filename=f\r\n\r\nphoto\r\n--b--"))
	r.Header.Set("Content-Type", "multipart/form-data; boundary=b")
	expectStatuses(t, handler, r, 200)
	expectFiles(0)
}

func TestLoginGuardBansAfterFailuresAndRefusals(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	addresses, err := ratelimit.New(client, "login", ratelimit.SlidingLog(5, 15*time.Minute), ratelimit.Ban(10, time.Hour, time.Hour, 24*time.Hour))
	if err != nil {
		t.Fatal(err)
	}
	handler := newMiddleware(addresses, ratelimit.Also(newLimiter(t, client, "account", perHour(20)), ratelimit.Everyone()),
		ratelimit.CountFailures(), ratelimit.FailClosed())(login)
	expectStatuses(t, handler, newRequest("/right", ada), 200, 200, 200)
	response := expectStatuses(t, handler, newRequest("/wrong", ada), 401, 401, 401, 401, 401, 429, 429, 429, 429)
	if seconds, _ := strconv.Atoi(response.Header().Get("Retry-After")); seconds > 900 {
		t.Errorf("Retry-After is %d after nine violations, expected at most 900", seconds)
	}
	expectField(t, expectStatuses(t, handler, newRequest("/wrong", ada), 429), "Retry-After", "3600")
}
