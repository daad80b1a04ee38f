package dedupe_test

import (
	"context"
	"mime/multipart"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/sluicetest"
)

// longRetention keeps a loaded machine from turning a double click into two single ones.
var longRetention = dedupe.Remember(time.Hour)

func TestOneRecordForEachGoal(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.DoubleClick, testredis.Start(t).Client(), longRetention)
	one, again, four := s.sendAsync(t.Context(), testRequest{body: "goal=1"}), s.sendAsync(t.Context(), testRequest{body: "goal=1"}), s.sendAsync(t.Context(), testRequest{body: "goal=4"})
	a, b := (<-one).status, (<-again).status
	assertEqual(t, "goal 1", [2]int{min(a, b), max(a, b)}, [2]int{201, 409})
	assertEqual(t, "goal 4", (<-four).status, 201)
	assertEqual(t, "runs", s.runs.Load(), 2)
}

func TestClickCountsForASecondAfterItsSuccess(t *testing.T) {
	t.Parallel()
	server := sluicetest.New(t)
	s := newTestServer(t, dedupe.DoubleClick, server.Client)
	s.handler = func(http.ResponseWriter, *http.Request) { server.Advance(20 * time.Millisecond) }
	assertEqual(t, "first", s.send(testRequest{}).status, 200)
	server.Advance(130 * time.Millisecond)
	second := s.send(testRequest{})
	assertEqual(t, "at 150 ms", second.status, 409)
	assertEqual(t, "type", second.header.Get("Content-Type"), "application/problem+json")
	server.Advance(869 * time.Millisecond)
	assertEqual(t, "at 1019 ms", s.send(testRequest{}).status, 409)
	server.Advance(time.Millisecond)
	assertEqual(t, "at 1020 ms", s.send(testRequest{}).status, 200)
}

func TestWhatIsNoDoubleClick(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.DoubleClick, testredis.Start(t).Client(), longRetention)
	for _, c := range []testRequest{
		{}, {user: "bob"}, {method: "PUT"}, {path: "/a"}, {path: "/a?b"}, {path: "/a", body: "?b"},
		{method: "GET"}, {method: "GET"}, {anonymous: true}, {anonymous: true},
	} {
		assertEqual(t, c.method+c.path+c.user+c.body, s.send(c).status, 201)
	}
}

func TestFailedClickCanBeRepeatedAtOnce(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.DoubleClick, testredis.Start(t).Client(), longRetention)
	s.handler = func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader([]int{1: 400, 2: 500, 3: 303}[s.runs.Load()])
	}
	for _, expected := range []int{400, 500, 303, 409} {
		assertEqual(t, "status", s.send(testRequest{}).status, expected)
	}
}

func TestSecondClickWaitsForTheOneTheBrowserDropped(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.DoubleClick, testredis.Start(t).Client(), longRetention, dedupe.Wait(time.Minute))
	arrived := make(chan context.Context, 2)
	s.outer = func(_ http.ResponseWriter, r *http.Request) { arrived <- r.Context() }
	s.handler = func(w http.ResponseWriter, r *http.Request) {
		assertErrorIs(t, r.Context().Err(), nil)
		_, _ = w.Write([]byte("thank you"))
	}
	entered, finish := s.blockHandler()
	first, drop := context.WithCancel(t.Context())
	s.sendAsync(first, testRequest{})
	<-entered
	drop()
	<-(<-arrived).Done()
	second := s.sendAsync(t.Context(), testRequest{})
	<-arrived
	finish()
	assertEqual(t, "second", (<-second).String(), "200 thank you")
	assertEqual(t, "runs", s.runs.Load(), 1)
}

func newUploadRequest(content string) testRequest {
	var body strings.Builder
	form := multipart.NewWriter(&body)
	_ = form.WriteField("title", "holiday")
	file, _ := form.CreateFormFile("photo", "a.jpg")
	_, _ = file.Write([]byte(content))
	_ = form.Close()
	return testRequest{body: body.String(), header: http.Header{"Content-Type": {form.FormDataContentType()}}}
}

func TestFormsAreComparedByContent(t *testing.T) {
	t.Parallel()
	encoded := func(content string) testRequest {
		return testRequest{body: "photo=" + content, header: http.Header{"Content-Type": {"application/x-www-form-urlencoded"}}}
	}
	for name, outer := range map[string]http.HandlerFunc{
		"unread":                     nil,
		"parsed by outer middleware": func(_ http.ResponseWriter, r *http.Request) { r.FormValue("csrf") },
	} {
		t.Run(name, func(t *testing.T) {
			s := newTestServer(t, dedupe.DoubleClick, testredis.Start(t).Client(), longRetention)
			s.outer = outer
			for _, form := range []func(string) testRequest{newUploadRequest, encoded} {
				assertEqual(t, "first", s.send(form("sea")).status, 201)
				assertEqual(t, "the same", s.send(form("sea")).status, 409)
				assertEqual(t, "another", s.send(form("sky")).status, 201)
			}
		})
	}
}

func TestDoubleClickWithoutRedis(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	server.Pause()
	shortTimeout := dedupe.Timeout(20 * time.Millisecond)
	assertEqual(t, "by default", newTestServer(t, dedupe.DoubleClick, server.Client(discardLogs), shortTimeout).send(testRequest{}).status, 503)
	open := newTestServer(t, dedupe.DoubleClick, server.Client(discardLogs), shortTimeout, dedupe.FailOpen())
	assertEqual(t, "failing open", open.send(testRequest{body: "x"}).String(), "201 run 1: x")
}

func TestWaitingClickDoesNotFailOpen(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	s := newTestServer(t, dedupe.DoubleClick, server.Client(discardLogs), dedupe.Wait(time.Minute), dedupe.FailOpen())
	entered, _ := s.blockHandler()
	s.sendAsync(t.Context(), testRequest{})
	<-entered
	requireNoError(t, server.Admin.ConfigResetStat(t.Context()).Err())
	second := s.sendAsync(t.Context(), testRequest{})
	testredis.WaitUntil(t, "the second click has asked twice", func() bool {
		calls := server.Admin.InfoMap(t.Context(), "commandstats").Item("Commandstats", "cmdstat_get")
		return calls != "" && !strings.HasPrefix(calls, "calls=1,")
	})
	requireNoError(t, server.Admin.Set(t.Context(), server.Admin.RandomKey(t.Context()).Val(), "unreadable", 0).Err())
	select {
	case got := <-second:
		assertEqual(t, "status", got.status, 409)
	case <-entered:
		t.Error("the handler ran twice")
	}
}

func TestDuplicateThatReachesAnotherInstance(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.DoubleClick, testredis.Start(t).Client(), longRetention)
	s.outer = func(_ http.ResponseWriter, r *http.Request) { r.Host = r.Header.Get("Rewritten-Host") }
	for _, c := range []struct {
		host   string
		status int
	}{
		{"10.0.0.1:8080", 201}, {"10.0.0.2:8080", 409}, {"[fd00::1]", 409},
		{"localhost:8080", 201}, {"LOCALHOST:8081", 409},
		{"a.test", 201}, {"b.test", 201},
	} {
		assertEqual(t, c.host, s.send(testRequest{header: http.Header{"Rewritten-Host": {c.host}}}).status, c.status)
	}
}
