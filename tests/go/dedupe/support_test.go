package dedupe_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/loader"
)

// longTimeout keeps a loaded machine from looking like a Redis that is down.
var longTimeout = dedupe.Timeout(30 * time.Second)

var discardLogs = loader.Logger(slog.New(slog.DiscardHandler))

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func assertEqual[T comparable](t *testing.T, description string, got, expected T) {
	t.Helper()
	if got != expected {
		t.Errorf("%s: got %v, expected %v", description, got, expected)
	}
}

func newGuard(t *testing.T, client *loader.Client, options ...dedupe.Option) *dedupe.Guard {
	t.Helper()
	guard, err := dedupe.New(client, "jobs", append([]dedupe.Option{longTimeout}, options...)...)
	requireNoError(t, err)
	return guard
}

func newWork(value string) func(context.Context) ([]byte, error) {
	return func(context.Context) ([]byte, error) { return []byte(value), nil }
}

// logBuffer collects what a client logs.
type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *logBuffer) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(line)
}

func (l *logBuffer) getOption() loader.Option {
	return loader.Logger(slog.New(slog.NewTextHandler(l, nil)))
}

func (l *logBuffer) countOccurrences(text string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Count(l.text.String(), text)
}

type (
	middleware  = func(http.Handler) http.Handler
	constructor = func(*loader.Client, string, func(*http.Request) string, ...dedupe.Option) (middleware, error)
)

// A testServer is a guarded handler on a real HTTP server.
type testServer struct {
	t       *testing.T
	server  *httptest.Server
	handler http.HandlerFunc
	// outer, if set, runs before the guard.
	outer http.HandlerFunc
	runs  atomic.Int64
}

func newTestServer(t *testing.T, construct constructor, client *loader.Client, options ...dedupe.Option) *testServer {
	t.Helper()
	user := func(r *http.Request) string { return r.Header.Get("User") }
	guard, err := construct(client, "api", user, append([]dedupe.Option{longTimeout}, options...)...)
	requireNoError(t, err)
	s := &testServer{t: t}
	s.handler = func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.WriteHeader(http.StatusCreated)
		fmt.Fprintf(w, "run %d: %s", s.runs.Load(), body)
	}
	guarded := guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.runs.Add(1)
		s.handler(w, r)
	}))
	s.server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if s.outer != nil {
			s.outer(w, r)
		}
		guarded.ServeHTTP(w, r)
	}))
	s.server.Config.ErrorLog = log.New(io.Discard, "", 0)
	// On a kept connection net/http itself would resend a request that has a key.
	s.server.Config.SetKeepAlivesEnabled(false)
	s.server.Start()
	t.Cleanup(s.server.Close)
	return s
}

// A testRequest is a request. Its zero fields mean POST, the user ada and no key.
type testRequest struct {
	method, path, user, key, body string
	anonymous                     bool
	header                        http.Header
}

// A testResponse has status 0 if none came.
type testResponse struct {
	status          int
	body            string
	header, trailer http.Header
}

func (a testResponse) String() string { return fmt.Sprintf("%d %s", a.status, a.body) }

func (s *testServer) send(c testRequest) testResponse { return s.sendWithContext(s.t.Context(), c) }

func (s *testServer) sendWithContext(ctx context.Context, c testRequest) testResponse {
	if c.method == "" {
		c.method = http.MethodPost
	}
	if c.user == "" && !c.anonymous {
		c.user = "ada"
	}
	request, _ := http.NewRequestWithContext(ctx, c.method, s.server.URL+c.path, strings.NewReader(c.body))
	if c.header != nil {
		request.Header = c.header.Clone()
	}
	request.Header.Set("User", c.user)
	if c.key != "" {
		request.Header.Set("Idempotency-Key", c.key)
	}
	response, err := s.server.Client().Do(request)
	if err != nil {
		return testResponse{}
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return testResponse{response.StatusCode, string(body), response.Header, response.Trailer}
}

func (s *testServer) sendAsync(ctx context.Context, c testRequest) <-chan testResponse {
	responses := make(chan testResponse, 1)
	go func() { responses <- s.sendWithContext(ctx, c) }()
	return responses
}

// blockHandler makes each run signal its start, and wait until finish is called.
func (s *testServer) blockHandler() (entered <-chan struct{}, finish func()) {
	started, unblocked, handler := make(chan struct{}, 100), make(chan struct{}), s.handler
	s.handler = func(w http.ResponseWriter, r *http.Request) {
		started <- struct{}{}
		<-unblocked
		handler(w, r)
	}
	finish = sync.OnceFunc(func() { close(unblocked) })
	s.t.Cleanup(finish)
	return started, finish
}

// retryUntilSettled repeats a call for as long as it is told that the first is still running.
func (s *testServer) retryUntilSettled(c testRequest) testResponse {
	for {
		if got := s.send(c); got.status != http.StatusConflict || got.header.Get("Retry-After") == "" {
			return got
		}
		time.Sleep(5 * time.Millisecond)
	}
}
