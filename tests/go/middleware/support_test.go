// Package middleware_test checks the rate-limit middleware and transport on real servers.
package middleware_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

var emptyHandler = http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})

func newLimiter(t *testing.T, client *loader.Client, name string, rule ratelimit.Rule) *ratelimit.Limiter {
	t.Helper()
	limiter, err := ratelimit.New(client, name, rule)
	if err != nil {
		t.Fatal(err)
	}
	return limiter
}

// newMiddleware has a timeout that a loaded machine does not reach, so that Redis decides.
func newMiddleware(limiter *ratelimit.Limiter, options ...ratelimit.MiddlewareOption) func(http.Handler) http.Handler {
	return ratelimit.Middleware(limiter, append(options, ratelimit.Budget(30*time.Second))...)
}

func perHour(limit int64) ratelimit.Rule { return ratelimit.FixedWindow(limit, time.Hour) }

// newRequest comes from peer, and has these header names and values.
func newRequest(target, peer string, header ...string) *http.Request {
	r := httptest.NewRequest(http.MethodGet, target, nil)
	r.RemoteAddr = peer
	for pair := range slices.Chunk(header, 2) {
		r.Header.Add(pair[0], pair[1])
	}
	return r
}

func serveRequest(handler http.Handler, r *http.Request) *httptest.ResponseRecorder {
	reply := httptest.NewRecorder()
	handler.ServeHTTP(reply, r)
	return reply
}

const (
	adaAddress = "192.0.2.1"
	ada, bob   = adaAddress + ":4000", "192.0.2.2:4000"
)

// expectStatuses sends r once for each status, and returns the last reply.
func expectStatuses(t *testing.T, handler http.Handler, r *http.Request, statuses ...int) (reply *httptest.ResponseRecorder) {
	t.Helper()
	for i, status := range statuses {
		if reply = serveRequest(handler, r); reply.Code != status {
			t.Fatalf("request %d from %s: status %d, expected %d: %s", i+1, r.RemoteAddr, reply.Code, status, reply.Body)
		}
	}
	return reply
}

func expectField(t *testing.T, reply *httptest.ResponseRecorder, name, expected string) {
	t.Helper()
	if actual := strings.Join(reply.Header().Values(name), ", "); actual != expected {
		t.Errorf("%s: %q, expected %q", name, actual, expected)
	}
}

// countStatuses sends requests all at once, and counts the statuses.
func countStatuses(requests int, send func(i int) int) map[int]int {
	statuses := make(chan int)
	for i := range requests {
		go func() { statuses <- send(i) }()
	}
	counts := map[int]int{}
	for range requests {
		counts[<-statuses]++
	}
	return counts
}

type logRecorder struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logRecorder) getOption() loader.Option {
	return loader.Logger(slog.New(slog.NewTextHandler(b, nil)))
}

func (b *logRecorder) Write(line []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(line)
}

func (b *logRecorder) expectCount(t *testing.T, text string, lines int) {
	t.Helper()
	b.mu.Lock()
	defer b.mu.Unlock()
	if actual := strings.Count(b.text.String(), text); actual != lines {
		t.Errorf("%q was logged %d times, expected %d:\n%s", text, actual, lines, &b.text)
	}
}

func getRemaining(t *testing.T, limiter *ratelimit.Limiter, subject string) int64 {
	t.Helper()
	result, err := limiter.Peek(t.Context(), subject)
	if err != nil {
		t.Fatal(err)
	}
	return result.Remaining
}

func expectRemaining(t *testing.T, limiter *ratelimit.Limiter, subject string, expected int64) {
	t.Helper()
	if actual := getRemaining(t, limiter, subject); actual != expected {
		t.Errorf("%s has %d remaining under %q, expected %d", subject, actual, limiter.Name(), expected)
	}
}

func waitForRemaining(t *testing.T, limiter *ratelimit.Limiter, subject string, expected int64) {
	t.Helper()
	testredis.WaitUntil(t, fmt.Sprintf("%s has %d remaining", subject, expected), func() bool { return getRemaining(t, limiter, subject) == expected })
}
