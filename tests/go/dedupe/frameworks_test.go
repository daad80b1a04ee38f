package dedupe_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/sluicetest"
	"github.com/sluice/sluice/tests/go/dedupe/internal/fasthttpadaptor"
)

// echoResponse has the hook methods of *echo.Response.
type echoResponse struct{ http.ResponseWriter }

func (echoResponse) Before(func()) {}
func (echoResponse) After(func())  {}

// sendThroughFramework sends one request through a guard whose inner handler writes nothing. If the guard called
// that handler, respond then gets the writer that the guard passed to it.
func sendThroughFramework(t *testing.T, construct constructor, client *loader.Client, key string, w http.ResponseWriter, respond func(http.ResponseWriter)) {
	t.Helper()
	guard, err := construct(client, "api", func(*http.Request) string { return "ada" }, longTimeout, longRetention)
	requireNoError(t, err)
	request := httptest.NewRequest(http.MethodPost, "/"+key, nil)
	request.Header.Set("Idempotency-Key", key)
	var inner http.ResponseWriter
	guard(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { inner = w })).ServeHTTP(w, request)
	if inner != nil {
		respond(inner)
	}
}

func TestErrorThatEchoWritesAfterTheMiddleware(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	for key, c := range map[string]struct {
		construct         constructor
		status            int
		contentType, body string
		expectedRetry     string
	}{
		"replayed":     {dedupe.Idempotency, 402, "application/json", `{"run":%d}`, `402 {"run":1}`},
		"retryable":    {dedupe.Idempotency, 401, "application/json", `{"run":%d}`, `401 {"run":2}`},
		"partial":      {dedupe.Idempotency, 500, "text/html", `<p>%d`, "410 "},
		"failed-click": {dedupe.DoubleClick, 500, "application/json", `{"run":%d}`, `500 {"run":2}`},
	} {
		runCount := 0
		for _, expected := range []string{fmt.Sprintf("%d "+c.body, c.status, 1), c.expectedRetry} {
			recorder := httptest.NewRecorder()
			sendThroughFramework(t, c.construct, client, key, echoResponse{recorder}, func(w http.ResponseWriter) {
				runCount++
				w.Header().Set("Content-Type", c.contentType)
				w.WriteHeader(c.status)
				fmt.Fprintf(w, c.body, runCount)
			})
			if got := fmt.Sprint(recorder.Code, " ", recorder.Body); !strings.HasPrefix(got, expected) {
				t.Errorf("%s: got %s, expected %s", key, got, expected)
			}
		}
	}
}

func TestResponseThatBypassesTheMiddlewareIsNotReplayedAsEmpty(t *testing.T) {
	t.Parallel()
	for name, wrapWriter := range map[string]func(http.ResponseWriter) http.ResponseWriter{
		"fiber": func(w http.ResponseWriter) http.ResponseWriter { return &fasthttpadaptor.Writer{ResponseWriter: w} },
		"echo":  func(w http.ResponseWriter) http.ResponseWriter { return echoResponse{w} },
	} {
		var log logBuffer
		server := sluicetest.New(t, log.getOption())
		for _, expected := range []string{"paid", "could not record the response"} {
			recorder := httptest.NewRecorder()
			sendThroughFramework(t, dedupe.Idempotency, server.Client, "k", wrapWriter(recorder), func(http.ResponseWriter) {
				_, _ = io.WriteString(recorder, "paid")
			})
			if !strings.Contains(recorder.Body.String(), expected) {
				t.Errorf("%s: got %d %s, expected %q", name, recorder.Code, recorder.Body, expected)
			}
			server.Advance(time.Second)
		}
		assertEqual(t, name+": warnings", log.countOccurrences("contrib/"), 1)
	}
}

func TestEmptyResponseOfAPlainHandlerIsReplayed(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.Idempotency, testredis.Start(t).Client())
	s.handler = func(http.ResponseWriter, *http.Request) {}
	for range 2 {
		assertEqual(t, "response", s.send(keyedRequest).String(), "200 ")
	}
	assertEqual(t, "runs", s.runs.Load(), 1)
}
