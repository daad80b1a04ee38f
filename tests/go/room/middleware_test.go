package room

import (
	"context"
	"html/template"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/waitroom"
)

var singleSlot = waitroom.Config{Capacity: 1}

func TestAQuietRoomPassesTheFirstRequestOnUnchanged(t *testing.T) {
	s, _, _ := newSimulatedSite(t, waitroom.Config{Capacity: 100}, waitroom.Options{})
	for _, target := range []string{"/", "/a/b/", "/a%2Fb/c:d?x=1&y=%3Cb%3E", "//evil.example/x", "/q?sluice-room=2"} {
		if got := s.newBrowser().send("POST", target, "form").body; got != "POST "+target+" form" {
			t.Errorf("%s: got %q", target, got)
		}
	}
}

func TestWaitersGetJSONAndKeepTheirPositionAcrossReloadsAndServers(t *testing.T) {
	s, server, _ := newSimulatedSite(t, singleSlot, waitroom.Options{})
	browsers := s.joinBrowsers(3)
	browsers[2].copyCookieTo(newSite(t, newRoom(server.Client, singleSlot), waitroom.Options{})).expectState("waiting 2")
	a := browsers[2].expectState("waiting 2")
	if a.status != 429 || a.header.Get("Retry-After") != "4" || a.header.Get("Cache-Control") != "no-store" ||
		a.header.Get("Content-Type") != "application/json" || !strings.Contains(a.body, `"eta_seconds":1200,"poll_ms":4000`) {
		t.Errorf("got %d %v %s", a.status, a.header, a.body)
	}
	if cookie := a.header.Get("Set-Cookie"); !strings.HasSuffix(cookie, "; Path=/; Max-Age=86400; HttpOnly; Secure; SameSite=Lax") {
		t.Errorf("got %s", cookie)
	}
	must(s.room.Remove(t.Context(), browsers[1].expectState("waiting 1").Visitor))
	if progress := browsers[2].expectState("waiting 1").Progress; progress != 50 {
		t.Errorf("progress is %d", progress)
	}
	must(s.room.Admit(t.Context(), a.Visitor))
	browsers[2].expectState("inside")
}

func TestAPassCostsNoRedisCallUntilItIsRechecked(t *testing.T) {
	s, server, connection := newSimulatedSite(t, singleSlot, waitroom.Options{})
	ada := s.joinBrowsers(1)[0]
	before := connection.calls.Load()
	for range 39 {
		server.Advance(100 * time.Millisecond)
		ada.expectState("inside")
	}
	if calls := connection.calls.Load() - before; calls != 0 {
		t.Errorf("%d calls", calls)
	}
	server.Advance(100 * time.Millisecond)
	if a := ada.expectState("inside"); connection.calls.Load() != before+1 || a.header.Get("Cache-Control") != "private" {
		t.Errorf("%d calls, and %v", connection.calls.Load()-before, a.header)
	}
}

func TestAPassIsPrivateWhateverAnOuterHandlerAllows(t *testing.T) {
	s, _, _ := newSimulatedSite(t, waitroom.Config{Capacity: 9}, waitroom.Options{})
	guarded := s.handler
	for outer, expected := range map[string]string{
		"public, max-age=60": "private, max-age=60",
		"no-store":           "private, no-store",
		"Private,no-cache":   "private, no-cache",
	} {
		s.handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Cache-Control", outer)
			guarded.ServeHTTP(w, r)
		})
		if got := s.newBrowser().expectState("inside").header.Get("Cache-Control"); got != expected {
			t.Errorf("%s: got %q", outer, got)
		}
	}
}

func TestALeaversPassAndItsSlotNeverOverlap(t *testing.T) {
	s, server, connection := newSimulatedSite(t, singleSlot, waitroom.Options{})
	browsers := s.joinBrowsers(2)
	here, elsewhere := browsers[0].copyCookieTo(s), browsers[0].copyCookieTo(newSite(t, newRoom(server.Client, singleSlot), waitroom.Options{}))
	browsers[0].get("/done")
	server.Advance(3999 * time.Millisecond)
	browsers[1].expectState("waiting 1")
	connection.isDown.Store(true)
	here.expectState("unavailable")
	connection.isDown.Store(false)
	server.Advance(1001 * time.Millisecond)
	elsewhere.expectState("waiting 1 session_ended")
	browsers[1].expectState("inside")
	connection.isDown.Store(true)
	elsewhere.expectState("unavailable")
}

func TestActivityExtendsASessionUpToItsMaximum(t *testing.T) {
	s, server, _ := newSimulatedSite(t, waitroom.Config{Capacity: 1, Session: 10 * time.Second, MaxSession: 30 * time.Second}, waitroom.Options{})
	browsers := s.joinBrowsers(2)
	for range 4 {
		server.Advance(6 * time.Second)
		browsers[1].expectState("waiting 1")
		browsers[0].expectState("inside")
	}
	server.Advance(6 * time.Second)
	browsers[0].expectState("waiting 1 session_ended")
	browsers[1].expectState("inside")
}

func TestAnOutageLongerThanASessionKeepsCapacityAndOrder(t *testing.T) {
	s, server, connection := newSimulatedSite(t, singleSlot, waitroom.Options{})
	browsers := s.joinBrowsers(4)
	connection.isDown.Store(true)
	server.Advance(9 * time.Minute)
	browsers[0].expectState("inside")
	for _, outside := range []*browser{browsers[1], s.newBrowser()} {
		if a := outside.expectState("unavailable"); a.status != 503 || a.header.Get("Retry-After") == "" {
			t.Errorf("got %d %v", a.status, a.header)
		}
	}
	server.Advance(20 * time.Minute)
	browsers[0].expectState("unavailable")
	connection.isDown.Store(false)
	s.newBrowser().expectState("waiting 3")
	browsers[3].expectState("waiting 2")
	browsers[0].expectState("waiting 4 session_ended")
	browsers[2].expectState("waiting 1")
	browsers[1].expectState("inside")
}

func TestAFrozenServerKeepsThoseInsideAndAdmitsNobody(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	room := newRoom(server.Client(discardLogs), waitroom.Config{Capacity: 5})
	late := server.Client(discardLogs)
	lateClock := installOffsetClock(late)
	shortTimeoutSite := newSite(t, newRoom(late, waitroom.Config{Capacity: 5}), waitroom.Options{Timeout: 50 * time.Millisecond})
	waitForSubscription(t, late)
	ada := newSite(t, room, waitroom.Options{}).joinBrowsers(1)[0]
	lateClock.offset.Store(int64(time.Minute))
	server.Pause()
	defer server.Resume()
	ada.copyCookieTo(shortTimeoutSite).expectState("inside")
	shortTimeoutSite.newBrowser().expectState("unavailable")
}

func TestPassesAreStillCheckedWhileJoinsFail(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	first := newSite(t, newRoom(server.Client(), singleSlot), waitroom.Options{})
	ada := first.joinBrowsers(1)[0]
	must(first.room.CloseAndPurge(t.Context()))
	must(first.room.Resume(t.Context()))
	must(server.Admin.ConfigSet(t.Context(), "maxmemory", "1").Result())
	late := server.Client(discardLogs)
	installOffsetClock(late).offset.Store(int64(time.Minute))
	second := newSite(t, newRoom(late, singleSlot), waitroom.Options{})
	second.newBrowser().expectState("unavailable")
	ada.copyCookieTo(second).expectState("unavailable")
}

func TestADisconnectIsNotAnOutage(t *testing.T) {
	s, server, _ := newSimulatedSite(t, singleSlot, waitroom.Options{})
	ada := s.joinBrowsers(1)[0]
	must(must(waitroom.NewOperator(server.Client, "tickets")).CloseAndPurge(t.Context()))
	server.Advance(5 * time.Second)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	request := httptest.NewRequestWithContext(ended, "POST", "/", nil)
	request.AddCookie(ada.cookies()[0])
	s.handler.ServeHTTP(httptest.NewRecorder(), request)
	if s.served.Load() != 1 {
		t.Error("the void pass reached the handler")
	}
}

func TestClientsThatKeepNoCookiesDoNotJoin(t *testing.T) {
	s, _, connection := newSimulatedSite(t, singleSlot, waitroom.Options{})
	requests := []*http.Request{httptest.NewRequest("GET", "/", nil), httptest.NewRequest("GET", "/?sluice-room=1", nil)}
	for i := range 100_000 {
		s.handler.ServeHTTP(&httptest.ResponseRecorder{}, requests[i%1000/999])
	}
	(&browser{s, nil, http.Header{}}).expectState("cookies_required")
	if connection.calls.Load() != 0 {
		t.Errorf("%d calls to Redis", connection.calls.Load())
	}
	s.newBrowser().expectState("inside")
}

func TestClosingAndResettingRevokeTicketsAndPasses(t *testing.T) {
	s, server, _ := newSimulatedSite(t, singleSlot, waitroom.Options{})
	operator, browsers := must(waitroom.NewOperator(server.Client, "tickets")), s.joinBrowsers(3)
	must(operator.Reset(t.Context()))
	browsers[2].expectState("waiting 1 reset")
	browsers[1].expectState("waiting 2 reset")
	browsers[0].expectState("waiting 3 reset")
	server.Advance(5 * time.Second)
	browsers[2].expectState("inside")
	must(operator.CloseAndPurge(t.Context()))
	server.Advance(4 * time.Second)
	browsers[2].expectState("closed")
	server.Advance(31 * 24 * time.Hour)
	if a := browsers[1].expectState("closed"); a.status != 503 {
		t.Errorf("got %d", a.status)
	}
}

func TestAFullQueueAnswers503(t *testing.T) {
	s, _, _ := newSimulatedSite(t, waitroom.Config{Capacity: 1, MaxQueue: 1}, waitroom.Options{})
	s.joinBrowsers(2)
	if a := s.newBrowser().expectState("full"); a.status != 503 || a.header.Get("Retry-After") != "20" {
		t.Errorf("got %d %v", a.status, a.header)
	}
}

func TestOnlyThisRoomsUnexpiredCookieCounts(t *testing.T) {
	s, server, _ := newSimulatedSite(t, singleSlot, waitroom.Options{})
	ada := s.joinBrowsers(1)[0]
	newSecret := []byte(strings.Repeat("n", 32))
	ada.copyCookieTo(newSite(t, s.room, waitroom.Options{Secrets: [][]byte{newSecret, secret}})).expectState("inside")
	ada.copyCookieTo(newSite(t, s.room, waitroom.Options{Secrets: [][]byte{newSecret}})).expectState("cookies_required")

	other := newSite(t, must(waitroom.New(server.Client, "other", singleSlot)), waitroom.Options{})
	name, pass := ada.cookies()[0].Name, ada.cookies()[0].Value
	for _, value := range []string{other.joinBrowsers(1)[0].cookies()[0].Value, pass[:len(pass)-4], pass[:20] + "AAAA" + pass[24:], ""} {
		(&browser{s, nil, http.Header{"Cookie": {name + "=" + value}}}).expectState("cookies_required")
	}
	kept := ada.copyCookieTo(s)
	server.Advance(25 * time.Hour)
	kept.expectState("cookies_required")
}

func TestAnAccountHasOnePosition(t *testing.T) {
	s, _, _ := newSimulatedSite(t, singleSlot, waitroom.Options{Identify: func(r *http.Request) string { return r.Header.Get("Account") }})
	signedIn := func(g *browser, account string) *browser {
		g.header.Set("Account", account)
		return g
	}
	laptop := signedIn(s.newBrowser(), "ada")
	if visitor := laptop.expectState("inside").header.Get("Visitor"); visitor != "ada" {
		t.Errorf("got %q", visitor)
	}
	(&browser{s, nil, http.Header{"Account": {"ada"}}}).expectState("inside")
	signedIn(laptop.copyCookieTo(s), strings.Repeat("b", 600)).expectState("waiting 1")
	anonymous := s.newBrowser()
	anonymous.expectState("waiting 2")
	signedIn(anonymous, "cy").expectState("waiting 2")
	signedIn(laptop, "").expectState("waiting 3")
}

func TestBeforeJoinRunsOnlyBeforeJoining(t *testing.T) {
	s, _, _ := newSimulatedSite(t, singleSlot, waitroom.Options{BeforeJoin: func(w http.ResponseWriter, r *http.Request) bool {
		if r.FormValue("answer") != "4" {
			http.Error(w, "2+2?", http.StatusForbidden)
		}
		return r.FormValue("answer") == "4"
	}})
	ada, bo := s.newBrowser(), s.newBrowser()
	if a := bo.get("/"); a.status != 403 || must(s.room.Status(t.Context())).Inside != 0 {
		t.Errorf("got %d %s", a.status, a.body)
	}
	ada.get("/?answer=4")
	bo.get("/?answer=4")
	ada.expectState("inside")
	bo.expectState("waiting 1")
}

func TestBypassedPathsSkipTheRoom(t *testing.T) {
	s, _, _ := newSimulatedSite(t, singleSlot, waitroom.Options{Bypass: waitroom.Paths("/health", "/static/")})
	s.joinBrowsers(1)
	for target, passes := range map[string]bool{
		"/health": true, "/static/a.css": true, "/static/": true, "/healthy": false, "/static/../buy": false, "/static/%2e%2e/buy": false,
	} {
		if a := s.newBrowser().get(target); (a.status == 200) != passes {
			t.Errorf("%s: got %d", target, a.status)
		}
	}
}

func TestNeitherAPollNorACrossSitePostDisturbsAVisitor(t *testing.T) {
	s, _, _ := newSimulatedSite(t, singleSlot, waitroom.Options{})
	ada := s.joinBrowsers(1)[0]
	ada.header.Set("Sluice-Poll", "1")
	if a := ada.get("/done"); a.State != "admitted" || s.served.Load() != 1 {
		t.Errorf("got %s", a.body)
	}
	if a := (&browser{s, nil, http.Header{"Sec-Fetch-Site": {"cross-site"}}}).send("POST", "/paid", ""); a.State != "new" || a.header.Get("Set-Cookie") != "" {
		t.Errorf("got %v %s", a.header, a.body)
	}
}

func TestPagesShowNamesAndURLsAsText(t *testing.T) {
	const markup = `"><script>alert(1)</script>`
	s, _, _ := newSimulatedSite(t, singleSlot, waitroom.Options{Title: markup, Identify: func(r *http.Request) string { return r.URL.Query().Get("q") }})
	s.joinBrowsers(1)
	own := newSite(t, s.room, waitroom.Options{Title: markup, Page: template.Must(template.New("").Parse("<p>{{.Title}} {{.Position}}"))})
	for each, refreshes := range map[*site]bool{s: false, own: true} {
		g := each.newBrowser()
		g.header.Set("Accept", "Text/HTML,*/*")
		a := g.get("/?q=" + markup)
		if strings.Contains(a.body, "<script>alert") || !strings.Contains(a.body, "&lt;script&gt;alert") ||
			(a.header.Get("Refresh") != "") != refreshes || a.header.Get("Cache-Control") != "no-store" {
			t.Errorf("got %v %s", a.header, a.body)
		}
	}
}
