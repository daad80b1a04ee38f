package dedupe_test

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
)

var keyedRequest = testRequest{key: "k", body: "pay"}

func TestRetryGetsTheStoredResponse(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	s, other := newTestServer(t, dedupe.Idempotency, server.Client()), newTestServer(t, dedupe.Idempotency, server.Client())
	entered, finish := s.blockHandler()
	first := s.sendAsync(t.Context(), keyedRequest)
	<-entered
	concurrent := s.send(keyedRequest)
	assertEqual(t, "concurrent", concurrent.status, 409)
	assertEqual(t, "Retry-After", concurrent.header.Get("Retry-After"), "1")
	assertEqual(t, "another body meanwhile", s.send(testRequest{key: "k"}).status, 422)
	finish()
	original := <-first
	assertEqual(t, "first", original.String()+original.header.Get("Idempotent-Replayed"), "201 run 1: pay")

	// Another instance behind the same host name, and the key in the draft's quotes.
	request := httptest.NewRequest("POST", "/", strings.NewReader("pay"))
	request.Host, request.Header = s.server.Listener.Addr().String(), http.Header{"User": {"ada"}, "Idempotency-Key": {`"k"`}}
	retry := httptest.NewRecorder()
	other.server.Config.Handler.ServeHTTP(retry, request)
	assertEqual(t, "retry", testResponse{status: retry.Code, body: retry.Body.String()}.String(), "201 run 1: pay")
	assertEqual(t, "Idempotent-Replayed", retry.Header().Get("Idempotent-Replayed"), "true")

	key := server.Admin.RandomKey(t.Context()).Val()
	assertEqual(t, "the key "+key+" hides all", regexp.MustCompile(`^sluice:dedupe:api:key:[0-9a-f]{32}$`).MatchString(key), true)
	assertEqual(t, "kept for", server.Admin.TTL(t.Context(), key).Val().Round(time.Hour), 24*time.Hour)
}

func TestKeysBelongToTheirUser(t *testing.T) {
	t.Parallel()
	var log logBuffer
	s := newTestServer(t, dedupe.Idempotency, testredis.Start(t).Client(log.getOption()))
	for run, c := range []testRequest{
		{user: "ada", key: "k"}, {user: "bob", key: "k"}, {user: "ad", key: "ak"},
		{anonymous: true, key: "k"}, {anonymous: true, key: "k"}, {}, {}, {method: "GET", key: "k"},
	} {
		assertEqual(t, c.user, s.send(c).String(), "201 run "+strconv.Itoa(run+1)+": ")
	}
	assertEqual(t, "bob's retry", s.send(testRequest{user: "bob", key: "k"}).String(), "201 run 2: ")
	assertEqual(t, "warnings", log.countOccurrences("has no user"), 1)
}

func TestKeyOnAnotherRequestGets422(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.Idempotency, testredis.Start(t).Client())
	s.send(keyedRequest)
	for _, c := range []testRequest{{path: "/other", body: "pay"}, {path: "/?q", body: "pay"}, {method: "PUT", body: "pay"}, {body: "pay2"}} {
		c.key = "k"
		assertEqual(t, c.method+c.path+c.body, s.send(c).status, 422)
	}
	assertEqual(t, "runs", s.runs.Load(), 1)
}

func TestWhichResponsesAreFinal(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.Idempotency, testredis.Start(t).Client())
	s.handler = func(w http.ResponseWriter, r *http.Request) {
		status, later := strings.CutSuffix(r.Header.Get("Idempotency-Key"), " later")
		if later {
			w.Header().Set("Retry-After", "1")
		}
		code, _ := strconv.Atoi(status)
		w.WriteHeader(code)
	}
	for key, runs := range map[string]int64{"204": 1, "202 later": 1, "402": 1, "500": 1, "503": 1, "401": 2, "429": 2, "503 later": 2} {
		s.runs.Store(0)
		assertEqual(t, key+": status", s.send(testRequest{key: key}).status, s.send(testRequest{key: key}).status)
		assertEqual(t, key+": runs", s.runs.Load(), runs)
	}
}

func TestBadRequestsRunNothing(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	s := newTestServer(t, dedupe.Idempotency, server.Client(discardLogs), dedupe.RequireKey(), dedupe.MaxBody(10))
	for detail, c := range map[string]testRequest{
		"is missing":     {},
		"1 to 255":       {key: strings.Repeat("k", 256)},
		"well-formed":    {key: `"k`},
		"is given twice": {header: http.Header{"Idempotency-Key": {"a", "b"}}},
	} {
		if got := s.send(c); got.status != 400 || !strings.Contains(got.body, detail) {
			t.Errorf("got %v, expected 400 and %q", got, detail)
		}
	}
	assertEqual(t, "a long body", s.send(testRequest{key: "k", body: "12345678901"}).status, 413)

	s.outer = func(_ http.ResponseWriter, r *http.Request) { r.ContentLength = -1 }
	assertEqual(t, "a long body of unstated length", s.send(testRequest{key: "k", body: "12345678901"}).status, 413)
	s.outer = func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) }
	assertEqual(t, "a body that was read by outer middleware", s.send(keyedRequest).status, 500)
	assertEqual(t, "runs and keys", s.runs.Load()+server.Admin.DBSize(t.Context()).Val(), 0)
}

func TestKeyFromAFormAndARefusalOfOnesOwn(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.Idempotency, testredis.Start(t).Client(),
		dedupe.KeyFrom(func(r *http.Request) string { return r.PostFormValue("key") }),
		dedupe.OnRefusal(func(w http.ResponseWriter, _ *http.Request, refusal dedupe.Refusal) {
			assertErrorIs(t, refusal.Err, dedupe.ErrMismatch)
			w.WriteHeader(http.StatusTeapot)
		}))
	s.handler = func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.PostFormValue("seat")) }
	form := http.Header{"Content-Type": {"application/x-www-form-urlencoded"}}
	for range 2 {
		assertEqual(t, "the same form", s.send(testRequest{body: "key=k&seat=1", header: form}).String(), "200 1")
	}
	assertEqual(t, "another form", s.send(testRequest{body: "key=k&seat=2", header: form}).status, http.StatusTeapot)
	assertEqual(t, "runs", s.runs.Load(), 1)
}

func TestKeyFromLeavesTheBodyWholeAndWithinItsLimit(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.Idempotency, testredis.Start(t).Client(), dedupe.MaxBody(30), dedupe.KeyFrom(func(r *http.Request) string {
		var event struct{ ID string }
		if r.URL.Path == "/hook" {
			_ = json.NewDecoder(r.Body).Decode(&event)
		}
		return event.ID
	}))
	long := `{"id":"b"}` + strings.Repeat(" ", 30)
	for _, length := range []string{"stated", "chunked"} {
		if length == "chunked" {
			s.outer = func(_ http.ResponseWriter, r *http.Request) { r.ContentLength = -1 }
		}
		assertEqual(t, length, s.send(testRequest{path: "/hook", body: `{"id":"a","n":1}`}).String(), `201 run 1: {"id":"a","n":1}`)
		assertEqual(t, length+", another body", s.send(testRequest{path: "/hook", body: `{"id":"a","n":2}`}).status, 422)
		assertEqual(t, length+", too long", s.send(testRequest{path: "/hook", body: long}).status, 413)
	}
	assertEqual(t, "no key", s.send(testRequest{path: "/hook", body: `{}`}).String(), "201 run 2: {}")
	assertEqual(t, "not read", s.send(testRequest{path: "/upload", body: long}).String(), "201 run 3: "+long)
}

func TestHandlerDoesNotRunWithoutRedis(t *testing.T) {
	t.Parallel()
	var log logBuffer
	server := testredis.Start(t)
	s := newTestServer(t, dedupe.Idempotency, server.Client(log.getOption()), dedupe.Timeout(20*time.Millisecond))
	server.Pause()
	for range 3 {
		got := s.send(keyedRequest)
		assertEqual(t, "status", got.status, 503)
		assertEqual(t, "Retry-After", got.header.Get("Retry-After"), "1")
	}
	assertEqual(t, "runs", s.runs.Load(), 0)
	assertEqual(t, "warnings", log.countOccurrences("Redis failed"), 1)
}
