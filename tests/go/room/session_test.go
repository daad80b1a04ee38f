package room

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/waitroom"
)

// openStream starts a request that runs until its context ends, and returns that context.
func openStream(t *testing.T, b *browser, method string) context.Context {
	started := make(chan context.Context)
	guard := must(waitroom.Middleware(b.site.room, waitroom.Options{Secrets: [][]byte{secret}, Timeout: time.Minute}))
	request := httptest.NewRequestWithContext(t.Context(), method, "/events", nil)
	request.AddCookie(b.cookies()[0])
	go guard(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		started <- r.Context()
		<-r.Context().Done()
	})).ServeHTTP(httptest.NewRecorder(), request)
	return <-started
}

func TestARequestsContextEndsWithItsSession(t *testing.T) {
	for name, test := range map[string]struct {
		method             string
		session            time.Duration
		isRemoved, isDown  bool
		expectedEndSeconds int
	}{
		"expiry":                {method: "GET", session: 10 * time.Second, expectedEndSeconds: 10},
		"expiry in an outage":   {method: "GET", session: 10 * time.Second, isDown: true, expectedEndSeconds: 10},
		"removal":               {method: "GET", session: time.Hour, isRemoved: true, expectedEndSeconds: 4},
		"a write gets its time": {method: "POST", session: 10 * time.Second, expectedEndSeconds: 30},
	} {
		t.Run(name, func(t *testing.T) {
			s, server, connection := newSimulatedSite(t, waitroom.Config{Capacity: 1, Session: test.session}, waitroom.Options{})
			ada := s.newBrowser()
			visitor := ada.expectState("inside").header.Get("Visitor")
			ctx := openStream(t, ada, test.method)
			if test.isRemoved {
				must(s.room.Remove(t.Context(), visitor))
			}
			connection.isDown.Store(test.isDown)
			for second := range test.expectedEndSeconds {
				if ctx.Err() != nil {
					t.Fatalf("the context ended after %d s", second)
				}
				server.Advance(time.Second)
			}
			testredis.WaitUntil(t, "the context ends", func() bool { return ctx.Err() != nil })
			if cause := context.Cause(ctx); !errors.Is(cause, waitroom.ErrSessionEnded) {
				t.Errorf("got %v", cause)
			}
		})
	}
}

func TestASessionEndedElsewhereDoesNotWorkInAnOutage(t *testing.T) {
	t.Parallel()
	server, config := testredis.Start(t), waitroom.Config{Capacity: 5}
	client, connection := server.Client(discardLogs), new(redisHook)
	clientClock := installOffsetClock(client)
	getRedis(client).AddHook(connection)
	second := newSite(t, newRoom(client, config), waitroom.Options{})
	waitForSubscription(t, client)

	first := newSite(t, newRoom(server.Client(), config), waitroom.Options{})
	ada, bo := first.newBrowser(), first.newBrowser()
	ada.expectState("inside")
	bo.expectState("inside")
	oldPass := ada.copyCookieTo(second)
	connection.isDown.Store(true)
	clientClock.offset.Store(int64(time.Minute))
	ada.get("/done")
	testredis.WaitUntil(t, "the pass is refused", func() bool { return oldPass.get("/").State == "unavailable" })
	bo.copyCookieTo(second).expectState("inside")

	// A server that subscribed after a pass was issued cannot know whether it has been revoked.
	lateClient := server.Client(discardLogs)
	installOffsetClock(lateClient).offset.Store(int64(time.Minute))
	lateConnection := new(redisHook)
	getRedis(lateClient).AddHook(lateConnection)
	oldPass.site = newSite(t, newRoom(lateClient, config), waitroom.Options{})
	waitForSubscription(t, lateClient)
	lateConnection.isDown.Store(true)
	oldPass.expectState("unavailable")

	must(first.room.Reset(t.Context()))
	testredis.WaitUntil(t, "the reset is known", func() bool { return bo.copyCookieTo(second).get("/").State == "unavailable" })
}

func TestABypassedRouteLeavesWithoutJoining(t *testing.T) {
	s, server, _ := newSimulatedSite(t, waitroom.Config{Capacity: 1, Session: 10 * time.Second}, waitroom.Options{Bypass: waitroom.Paths("/done")})
	browsers := s.joinBrowsers(3)
	server.Advance(10 * time.Second)
	for _, b := range []*browser{browsers[0], browsers[2], s.newBrowser()} {
		if response := b.send("POST", "/done", ""); response.status != http.StatusOK {
			t.Errorf("got %d", response.status)
		}
	}
	browsers[1].expectState("inside")
	if status := must(s.room.Status(t.Context())); status.Waiting != 0 {
		t.Errorf("got %+v", status)
	}
}

func TestAnAccountsPassAdmitsACrossSitePost(t *testing.T) {
	s, _, _ := newSimulatedSite(t, singleSlot, waitroom.Options{Identify: func(r *http.Request) string { return r.Header.Get("Account") }})
	ada := s.newBrowser()
	ada.header.Set("Account", "ada")
	if cookie := ada.expectState("inside").header.Get("Set-Cookie"); !strings.HasSuffix(cookie, "Secure; SameSite=None") {
		t.Errorf("got %s", cookie)
	}
	ada.header = http.Header{"Sec-Fetch-Site": {"cross-site"}}
	if body := ada.send("POST", "/paid", "receipt=7").body; body != "POST /paid receipt=7" {
		t.Errorf("got %s", body)
	}
}

func TestEveryStateSaysWhetherToKeepThePageOpen(t *testing.T) {
	s, server, connection := newSimulatedSite(t, singleSlot, waitroom.Options{})
	bo := s.joinBrowsers(2)[1]
	expectAdvice := func(state, advice string) {
		t.Helper()
		if response := bo.expectState(state); !strings.HasPrefix(response.Advice, advice) {
			t.Errorf("%s: got %q", state, response.Advice)
		}
	}
	must(s.room.Pause(t.Context()))
	expectAdvice("waiting 1 on_hold", "Keep this page open")
	must(s.room.Reset(t.Context()))
	for range 4 {
		expectAdvice("waiting 1 reset", "Keep this page open")
		server.Advance(15 * time.Second)
	}
	expectAdvice("waiting 1 on_hold", "Keep this page open")
	must(s.room.CloseAndPurge(t.Context()))
	expectAdvice("closed", "You can close this page")
	connection.isDown.Store(true)
	expectAdvice("unavailable", "Keep this page open")
}

func TestAFormReturnsOnlyToAPageOfThisSite(t *testing.T) {
	s, _, _ := newSimulatedSite(t, singleSlot, waitroom.Options{HomePath: "/shop/"})
	bo := s.joinBrowsers(2)[1]
	bo.header.Set("Accept", "text/html")
	for referrer, expected := range map[string]string{
		origin + "/seats?row=7": "/seats?row=7", "": "/shop/", "https://other.example/x": "/shop/", origin + "//other.example": "/shop/",
	} {
		bo.header.Set("Referer", referrer)
		if body := bo.send("POST", "/buy", "").body; !strings.Contains(body, `content="2; url=`+expected+`"`) {
			t.Errorf("%q: got %s", referrer, body)
		}
	}
}
