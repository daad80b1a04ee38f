package adaptertest

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/http/cookiejar"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/waitroom"
)

// Application describes a server under test. Its middleware is, in order: recovery from panics, one that stores the
// X-User header in the framework's context, Limit if Enforcer is set, and Wrap if Middleware is.
//
// Its route /items/:action, for any method, calls OnRequest, and then acts as follows. /other responds with 200.
//
//	create  responds with 201, the header "Location: /created" and the request's body
//	deny    responds with 401
//	error   reports an error in the framework's way, which its error handler renders as 402 with "declined"
//	silent  writes nothing
//	panic   panics
//	stream  sends and flushes "first", and calls OnStream
//	leave   leaves the waiting room
type Application struct {
	Enforcer   *ratelimit.HTTPEnforcer
	Middleware func(http.Handler) http.Handler
	OnRequest  func(context.Context)
	OnStream   func(context.Context)
}

// Framework is an adapter under test.
type Framework struct {
	// StartServer serves an Application on the loopback interface until the test ends.
	StartServer func(*testing.T, Application) (baseURL string)
	// GetUser returns the user that the application has stored in the framework's context.
	GetUser func(*http.Request) string
}

// RunWebTests tests limits, duplicate guards and the waiting room under framework.
func RunWebTests(t *testing.T, framework Framework) {
	suite := webSuite{framework, testredis.Start(t).Client()}
	t.Run("LimitByUserAndRoute", suite.testLimitByUserAndRoute)
	t.Run("CountFailures", suite.testCountFailures)
	t.Run("ReportCost", suite.testReportCost)
	t.Run("StreamHoldsItsSlot", suite.testStreamHoldsItsSlot)
	t.Run("IdempotencyReplays", suite.testIdempotencyReplays)
	t.Run("IdempotencyComparesForms", suite.testIdempotencyComparesForms)
	t.Run("GuardedStream", suite.testGuardedStream)
	t.Run("WaitingRoom", suite.testWaitingRoom)
}

type webSuite struct {
	Framework
	client *loader.Client
}

// A webClient is one user of a server.
type webClient struct {
	t        *testing.T
	client   *http.Client
	baseURL  string
	header   http.Header
	runCount *atomic.Int64
}

type webResponse struct {
	status int
	header http.Header
	body   string
}

func (s webSuite) startApplication(t *testing.T, application Application) webClient {
	runCount, onRequest := new(atomic.Int64), application.OnRequest
	application.OnRequest = func(ctx context.Context) {
		if runCount.Add(1); onRequest != nil {
			onRequest(ctx)
		}
	}
	return webClient{t: t, baseURL: s.StartServer(t, application), runCount: runCount}.switchUser("ada")
}

func (c webClient) switchUser(user string) webClient {
	jar, err := cookiejar.New(nil)
	RequireNoError(c.t, err)
	c.client = &http.Client{Jar: jar, Timeout: time.Minute, Transport: &http.Transport{DisableKeepAlives: true}}
	c.header = http.Header{"X-User": {user}}
	return c
}

func (c webClient) openResponse(method, path, body string) *http.Response {
	c.t.Helper()
	request, err := http.NewRequestWithContext(c.t.Context(), method, c.baseURL+path, strings.NewReader(body))
	RequireNoError(c.t, err)
	request.Header = c.header.Clone()
	response, err := c.client.Do(request)
	RequireNoError(c.t, err)
	return response
}

func (c webClient) sendRequest(method, path, body string) webResponse {
	c.t.Helper()
	response := c.openResponse(method, path, body)
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	RequireNoError(c.t, err)
	return webResponse{response.StatusCode, response.Header, string(content)}
}

func (c webClient) assertStatus(path string, expected int) webResponse {
	c.t.Helper()
	response := c.sendRequest(http.MethodGet, path, "")
	AssertEqual(c.t, "status of "+path, response.status, expected)
	return response
}

// openStream returns when the first chunk has arrived.
func (c webClient) openStream(method string) {
	c.t.Helper()
	response := c.openResponse(method, "/items/stream", "") //nolint:bodyclose // closed when the test ends
	c.t.Cleanup(func() { _ = response.Body.Close() })
	chunk := make([]byte, len("first"))
	_, err := io.ReadFull(response.Body, chunk)
	RequireNoError(c.t, err)
	AssertEqual(c.t, "first chunk", string(chunk), "first")
}

// newStreamBlocker returns an OnStream that blocks, and a function that ends it and returns its context's error.
func newStreamBlocker(t *testing.T) (onStream func(context.Context), endStream func() error) {
	contextErrors := make(chan error)
	isEnding, markEnding := context.WithCancel(t.Context())
	onStream = func(ctx context.Context) {
		<-isEnding.Done()
		select {
		case contextErrors <- ctx.Err():
		case <-t.Context().Done():
		}
	}
	return onStream, func() error {
		markEnding()
		return <-contextErrors
	}
}

func (s webSuite) testLimitByUserAndRoute(t *testing.T) {
	enforcer := NewEnforcer(t, s.client, ratelimit.SlidingLog(2, time.Hour), ratelimit.ByFunc(s.GetUser), ratelimit.ByRoute())
	ada := s.startApplication(t, Application{Enforcer: enforcer})
	AssertEqual(t, "has RateLimit", ada.assertStatus("/items/create", 201).header.Get("RateLimit") != "", true)
	AssertEqual(t, "error has RateLimit", ada.assertStatus("/items/error", 402).header.Get("RateLimit") != "", true)
	refusal := ada.assertStatus("/items/silent", 429)
	AssertEqual(t, "has Retry-After", refusal.header.Get("Retry-After") != "", true)
	AssertEqual(t, "Content-Type", refusal.header.Get("Content-Type"), "application/problem+json")
	AssertEqual(t, "has a problem body", strings.Contains(refusal.body, `"status":429`), true)
	AssertEqual(t, "run count", ada.runCount.Load(), 2)
	ada.assertStatus("/other", 200)
	ada.switchUser("bo").assertStatus("/items/create", 201)
	for i, expected := range []int{404, 404, 429} {
		ada.assertStatus("/unmatched"+strconv.Itoa(i), expected)
	}
}

func (s webSuite) testCountFailures(t *testing.T) {
	enforcer := NewEnforcer(t, s.client, ratelimit.SlidingLog(3, time.Hour), ratelimit.CountFailures())
	ada := s.startApplication(t, Application{Enforcer: enforcer})
	for range 4 {
		ada.assertStatus("/items/create", 201)
		ada.assertStatus("/items/silent", 200)
	}
	ada.assertStatus("/items/deny", 401)
	ada.assertStatus("/items/error", 402)
	ada.assertStatus("/items/panic", 500)
	ada.assertStatus("/items/create", 429)
}

func (s webSuite) testReportCost(t *testing.T) {
	limiter := newLimiter(t, s.client, ratelimit.SlidingLog(10, time.Hour))
	ada := s.startApplication(t, Application{
		Enforcer:  newLimiterEnforcer(t, limiter, ratelimit.EstimateBy(func(*http.Request) int64 { return 1 })),
		OnRequest: func(ctx context.Context) { ratelimit.ReportCost(ctx, limiter, 10) },
	})
	ada.assertStatus("/items/create", 201)
	ada.assertStatus("/items/create", 429)
}

func (s webSuite) testStreamHoldsItsSlot(t *testing.T) {
	onStream, endStream := newStreamBlocker(t)
	ada := s.startApplication(t, Application{Enforcer: NewEnforcer(t, s.client, ratelimit.InFlight(1)), OnStream: onStream})
	ada.assertStatus("/items/panic", 500)
	ada.openStream(http.MethodGet)
	ada.assertStatus("/other", 429)
	RequireNoError(t, endStream())
	testredis.WaitUntil(t, "the slot is released", func() bool { return ada.sendRequest(http.MethodGet, "/other", "").status == 200 })
}

func (s webSuite) newIdempotency(t *testing.T) func(http.Handler) http.Handler {
	guard, err := dedupe.Idempotency(s.client, ratelimit.Digest(t.Name()), s.GetUser, dedupe.Timeout(time.Minute))
	RequireNoError(t, err)
	return guard
}

func (s webSuite) testIdempotencyReplays(t *testing.T) {
	ada := s.startApplication(t, Application{
		Enforcer: NewEnforcer(t, s.client, ratelimit.SlidingLog(100, time.Hour)), Middleware: s.newIdempotency(t),
	})
	for _, expected := range []struct {
		action, body string
		status       int
		runCount     int64
	}{
		{"create", "order", 201, 1}, {"error", "declined", 402, 1}, {"silent", "", 200, 1}, {"deny", "", 401, 2}, {"panic", "", 500, 2},
	} {
		ada.runCount.Store(0)
		ada.header.Set("Idempotency-Key", expected.action)
		first := ada.sendRequest(http.MethodPost, "/items/"+expected.action, "order")
		retry := ada.sendRequest(http.MethodPost, "/items/"+expected.action, "order")
		AssertEqual(t, expected.action+": run count", ada.runCount.Load(), expected.runCount)
		AssertEqual(t, expected.action+": statuses", [2]int{first.status, retry.status}, [2]int{expected.status, expected.status})
		AssertEqual(t, expected.action+": first body", first.body, cmp.Or(expected.body, first.body))
		AssertEqual(t, expected.action+": retry's body", retry.body, first.body)
		AssertEqual(t, expected.action+": is replayed", retry.header.Get("Idempotent-Replayed") == "true", expected.runCount == 1)
		AssertEqual(t, expected.action+": RateLimit is replayed", retry.header.Get("RateLimit") == first.header.Get("RateLimit"), false)
		for _, name := range []string{"Location", "Content-Type"} {
			AssertEqual(t, expected.action+": "+name, retry.header.Get(name), first.header.Get(name))
		}
	}
	ada.header.Set("Idempotency-Key", "create")
	AssertEqual(t, "status with another body", ada.sendRequest(http.MethodPost, "/items/create", "other").status, 422)
	bo := ada.switchUser("bo")
	bo.header.Set("Idempotency-Key", "create")
	AssertEqual(t, "another user's body", bo.sendRequest(http.MethodPost, "/items/create", "other").body, "other")
	AssertEqual(t, "unguarded error", bo.assertStatus("/items/error", 402).body, "declined")
}

func (s webSuite) testIdempotencyComparesForms(t *testing.T) {
	ada := s.startApplication(t, Application{Middleware: s.newIdempotency(t)})
	ada.header.Set("Idempotency-Key", "form")
	sendForm := func(value string) int {
		var body bytes.Buffer
		form := multipart.NewWriter(&body)
		for i := range 20 {
			RequireNoError(t, form.WriteField(fmt.Sprint("field", i), value))
		}
		RequireNoError(t, form.Close())
		ada.header.Set("Content-Type", form.FormDataContentType())
		return ada.sendRequest(http.MethodPost, "/items/silent", body.String()).status
	}
	AssertEqual(t, "statuses", [3]int{sendForm("a"), sendForm("a"), sendForm("b")}, [3]int{200, 200, 422})
	AssertEqual(t, "run count", ada.runCount.Load(), 1)
}

func (s webSuite) testGuardedStream(t *testing.T) {
	onStream, endStream := newStreamBlocker(t)
	ada := s.startApplication(t, Application{Middleware: s.newIdempotency(t), OnStream: onStream})
	ada.header.Set("Idempotency-Key", "stream")
	ada.openStream(http.MethodPost)
	retry := ada.sendRequest(http.MethodPost, "/items/stream", "")
	AssertEqual(t, "status during the stream", retry.status, 409)
	RequireNoError(t, endStream())
	testredis.WaitUntil(t, "the request is recorded", func() bool {
		retry = ada.sendRequest(http.MethodPost, "/items/stream", "")
		return retry.status != 409
	})
	AssertEqual(t, "is replayed whole, or gone", retry.body == "first" || retry.status == 410, true)
	AssertEqual(t, "run count", ada.runCount.Load(), 1)
}

func (s webSuite) testWaitingRoom(t *testing.T) {
	room, err := waitroom.New(s.client, "sale", waitroom.Config{Capacity: 1})
	RequireNoError(t, err)
	guard, err := waitroom.Middleware(room, waitroom.Options{Secrets: [][]byte{bytes.Repeat([]byte("s"), 32)}, Timeout: time.Minute})
	RequireNoError(t, err)
	onStream, endStream := newStreamBlocker(t)
	ada := s.startApplication(t, Application{Middleware: guard, OnStream: onStream})
	bo := ada.switchUser("bo")
	bo.header.Set("Accept", "text/html")

	ada.assertStatus("/items/create", 201)
	page := bo.assertStatus("/items/create", 429)
	AssertEqual(t, "is HTML", strings.HasPrefix(page.header.Get("Content-Type"), "text/html") && strings.Contains(page.body, "sale"), true)
	AssertEqual(t, "run count", ada.runCount.Load(), 1)
	AssertEqual(t, "error body", ada.assertStatus("/items/error", 402).body, "declined")
	ada.openStream(http.MethodGet)
	RequireNoError(t, endStream())
	AssertEqual(t, "Leave sets the cookie", ada.assertStatus("/items/leave", 200).header.Get("Set-Cookie") != "", true)
	ada.assertStatus("/items/create", 429)
}
