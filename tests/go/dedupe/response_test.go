package dedupe_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
)

func TestOnlyTheHandlersHeadersAreReplayed(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	s := newTestServer(t, dedupe.Idempotency, server.Client())
	var requests atomic.Int64
	s.outer = func(w http.ResponseWriter, _ *http.Request) {
		for _, name := range []string{"Request-Id", "Vary", "Replaced", "Dropped"} {
			w.Header().Set(name, fmt.Sprint("outer", requests.Load()))
		}
		requests.Add(1)
	}
	s.handler = func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Add("Vary", "inner")
		w.Header().Set("Replaced", "inner")
		w.Header().Del("Dropped")
		w.Header().Set("Set-Cookie", "session=secret")
		w.Header()["set-cookie"] = []string{"other=secret"}
		w.Header().Set("Trailer", "Checksum")
		_, _ = io.WriteString(w, "body")
		w.Header().Set("Late", "ignored")
		w.Header().Set("Checksum", "7")
	}
	formatHeaders := func(a testResponse) string {
		h := a.header
		return fmt.Sprint(h["Request-Id"], h["Vary"], h["Replaced"], h["Dropped"], h["Late"], len(h["Set-Cookie"]), a.trailer["Checksum"])
	}
	assertEqual(t, "first", formatHeaders(s.send(keyedRequest)), "[outer0] [outer0 inner] [inner] [] [] 2 [7]")
	assertEqual(t, "replay", formatHeaders(s.send(keyedRequest)), "[outer1] [outer1 inner] [inner] [] [] 0 []")
	stored := server.Admin.Get(t.Context(), server.Admin.RandomKey(t.Context()).Val()).Val()
	assertEqual(t, "a cookie is in Redis", strings.Contains(stored, "secret"), false)
}

func TestClientThatDisconnectsGetsTheResponseOnItsRetry(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.Idempotency, testredis.Start(t).Client())
	ctx, disconnect := context.WithCancel(t.Context())
	connections := make(chan context.Context, 1000)
	s.outer = func(_ http.ResponseWriter, r *http.Request) { connections <- r.Context() }
	s.handler = func(w http.ResponseWriter, r *http.Request) {
		disconnect()
		<-(<-connections).Done()
		assertErrorIs(t, r.Context().Err(), nil)
		for range 100 {
			_, err := w.Write(make([]byte, 1000))
			assertErrorIs(t, err, nil)
			assertErrorIs(t, http.NewResponseController(w).Flush(), nil)
		}
	}
	s.sendWithContext(ctx, keyedRequest)
	assertEqual(t, "bytes", len(s.retryUntilSettled(keyedRequest).body), 100_000)
	assertEqual(t, "runs", s.runs.Load(), 1)
}

func TestStreamEndsAfterTheGraceAndIsNotReplayedInPart(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.Idempotency, testredis.Start(t).Client(), dedupe.Grace(10*time.Millisecond))
	s.handler = func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, "the first half")
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	}
	ctx, disconnect := context.WithCancel(t.Context())
	s.sendWithContext(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotFirstResponseByte: disconnect}), keyedRequest)
	assertEqual(t, "retry", s.retryUntilSettled(keyedRequest).status, 410)
}

func TestResponseTooLargeToKeep(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	s := newTestServer(t, dedupe.Idempotency, server.Client())
	s.handler = func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Location", "/orders/1")
		w.WriteHeader(http.StatusCreated)
		for range 2000 {
			_, _ = w.Write(make([]byte, 1000))
		}
	}
	assertEqual(t, "bytes", len(s.send(keyedRequest).body), 2_000_000)
	retry := s.retryUntilSettled(keyedRequest)
	if retry.status != 410 || !strings.Contains(retry.body, "status 201") || retry.header.Get("Location") != "/orders/1" {
		t.Errorf("got %v %v", retry, retry.header)
	}
	assertEqual(t, "runs", s.runs.Load(), 1)
}

func TestPanics(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.Idempotency, testredis.Start(t).Client())
	s.handler = func(w http.ResponseWriter, _ *http.Request) {
		if s.runs.Load() == 2 {
			_, _ = io.WriteString(w, "half")
		}
		panic("boom")
	}
	assertEqual(t, "before it answers", s.send(keyedRequest).status, 0)
	assertEqual(t, "while it answers", s.send(keyedRequest).status, 0)
	assertEqual(t, "after that", s.send(keyedRequest).status, 410)
	assertEqual(t, "runs", s.runs.Load(), 2)
}

func TestEarlyHintsAreNotTheResponse(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.Idempotency, testredis.Start(t).Client())
	s.handler = func(w http.ResponseWriter, _ *http.Request) {
		assertErrorIs(t, http.NewResponseController(w).SetWriteDeadline(time.Now().Add(time.Minute)), nil)
		w.WriteHeader(http.StatusEarlyHints)
		w.WriteHeader(http.StatusAccepted)
	}
	hints := 0
	ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{Got1xxResponse: func(int, textproto.MIMEHeader) error {
		hints++
		return nil
	}})
	assertEqual(t, "first", s.sendWithContext(ctx, keyedRequest).status, 202)
	assertEqual(t, "replay", s.sendWithContext(ctx, keyedRequest).status, 202)
	assertEqual(t, "hints", hints, 1)
}

func TestHijackedRequestDoesNotRunAgain(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.Idempotency, testredis.Start(t).Client())
	s.handler = func(w http.ResponseWriter, _ *http.Request) {
		conn, _, err := w.(http.Hijacker).Hijack()
		assertErrorIs(t, err, nil)
		_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nraw")
		_ = conn.Close()
	}
	assertEqual(t, "first", s.send(keyedRequest).String(), "200 raw")
	assertEqual(t, "retry", s.retryUntilSettled(keyedRequest).status, 410)
}

func TestHandlerThatGivesUpIsNotRememberedAsASuccess(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.Idempotency, testredis.Start(t).Client(), dedupe.Grace(0))
	ctx, disconnect := context.WithCancel(t.Context())
	s.handler = func(_ http.ResponseWriter, r *http.Request) {
		disconnect()
		<-r.Context().Done()
	}
	s.sendWithContext(ctx, keyedRequest)
	assertEqual(t, "retry", s.retryUntilSettled(keyedRequest).status, 500)
	assertEqual(t, "runs", s.runs.Load(), 1)
}

func TestBodyShorterThanPromisedIsNotReplayed(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.Idempotency, testredis.Start(t).Client())
	s.handler = func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", "8")
		_, _ = io.WriteString(w, "half")
	}
	s.send(keyedRequest)
	assertEqual(t, "retry", s.send(keyedRequest).status, 410)
}

func TestStatusWithoutABodyIsReplayedWhateverItsLength(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.Idempotency, testredis.Start(t).Client())
	for _, status := range []int{http.StatusNoContent, http.StatusNotModified} {
		s.handler = func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", "8")
			w.WriteHeader(status)
		}
		for range 2 {
			assertEqual(t, "status", s.send(testRequest{key: fmt.Sprint(status)}).status, status)
		}
	}
	assertEqual(t, "runs", s.runs.Load(), 2)
}
