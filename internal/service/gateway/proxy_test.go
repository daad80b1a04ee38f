package gateway

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sluice/sluice/internal/testredis"
)

func echoRequest(w http.ResponseWriter, r *http.Request) {
	fmt.Fprintln(w, r.Method, r.Host, r.RequestURI)
	_ = r.Header.Write(w)
}

// echoUpgraded accepts any upgrade, and echoes the connection's bytes.
func echoUpgraded(w http.ResponseWriter, r *http.Request) {
	connection, buffer, err := http.NewResponseController(w).Hijack()
	if err != nil {
		panic(err)
	}
	defer connection.Close()
	fmt.Fprintf(connection, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n", r.Header.Get("Upgrade"))
	_, _ = io.Copy(connection, buffer)
}

func (c testClient) openWebSocket(path string) io.ReadWriteCloser {
	c.t.Helper()
	response := c.openRequest("GET "+path, "Connection", "Upgrade", "Upgrade", "websocket") //nolint:bodyclose // openRequest closes it
	if response.StatusCode != http.StatusSwitchingProtocols {
		c.t.Fatalf("status %d, expected 101", response.StatusCode)
	}
	socket := response.Body.(io.ReadWriteCloser)
	fmt.Fprintln(socket, "ping")
	line, _ := bufio.NewReader(socket).ReadString('\n')
	expectEqual(c.t, "the echo", line, "ping\n")
	return socket
}

func TestProxyKeepsTheRequestAndDropsForgedHeaders(t *testing.T) {
	t.Parallel()
	siteURL := startSite(t, echoRequest)
	headers := []string{
		"X-Forwarded-For", "192.0.2.1", "X-Forwarded-Proto", "https", "X-Real-Ip", "192.0.2.1", "X_Forwarded_For", "forged",
		"Sluice-Visitor", "forged", "sluice_visitor", "forged", "Connection", "Upgrade", "Upgrade", "h2c", "User-Agent", "test", "Accept-Encoding", "br",
	}
	direct := startGateway(t, siteURL, "routes: []")
	expectEqual(t, "the request from a client", direct.expectStatus(200, "GET /A//b%2Fc?x=1;y=%zz", headers...).body,
		"GET "+direct.address+" /A//b%2Fc?x=1;y=%zz\nAccept-Encoding: br\r\nUser-Agent: test\r\n"+
			"X-Forwarded-For: 127.0.0.1\r\nX-Forwarded-Host: "+direct.address+"\r\nX-Forwarded-Proto: http\r\n")

	behindProxy := startGateway(t, siteURL+"/base", "trusted_proxies: 127.0.0.1\nrewrite_host: true\nroutes: []")
	expectEqual(t, "the request from a trusted proxy", behindProxy.expectStatus(200, "GET /a", headers...).body,
		"GET "+strings.TrimPrefix(siteURL, "http://")+" /base/a\nAccept-Encoding: br\r\nUser-Agent: test\r\n"+
			"X-Forwarded-For: 192.0.2.1, 127.0.0.1\r\nX-Forwarded-Host: "+behindProxy.address+"\r\nX-Forwarded-Proto: https\r\nX-Real-Ip: 192.0.2.1\r\n")
	behindProxy.expectStatus(400, "GET /../a")
}

func TestStreamsAndWebSocketsHoldAnInFlightSlot(t *testing.T) {
	t.Parallel()
	g := startGateway(t, startSite(t, func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/socket":
			echoUpgraded(w, r)
		case "/stream":
			w.WriteHeader(http.StatusEarlyHints)
			fmt.Fprintln(w, "first")
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
		}
	}), "routes: [{match: /, limits: [{name: slots, rule: in flight 2}, {name: api, rule: 100000/h}]}]")

	stream := g.openRequest("GET /stream")
	line, _ := bufio.NewReader(stream.Body).ReadString('\n')
	expectEqual(t, "the first line of an unfinished response", line, "first\n")
	expectEqual(t, "the presence of RateLimit after a 103", stream.Header.Get("RateLimit") != "", true)
	socket := g.openWebSocket("/socket")
	g.expectStatus(429, "GET /")
	requireNoError(t, stream.Body.Close())
	g.waitForStatus(200, "GET /")

	g.openWebSocket("/socket")
	g.expectStatus(429, "GET /")
	requireNoError(t, socket.Close())
	g.waitForStatus(200, "GET /")
}

const loginRoutes = `trusted_proxies: 127.0.0.1
routes:
- match: POST /login
  on_failure: closed
  limits:
  - {name: login, rule: sliding log 2/m, count_failures: true, ban: {threshold: 4, period: 1h, duration: 24h}}
  - {name: trial, rule: 1/h, shadow: true}
`

func TestLoginGuardCountsFailuresAndBans(t *testing.T) {
	t.Parallel()
	g := startGateway(t, startSite(t, func(w http.ResponseWriter, r *http.Request) {
		switch password, _ := io.ReadAll(r.Body); string(password) {
		case "wrong":
			w.WriteHeader(http.StatusUnauthorized)
		case "wrong-with-200":
			w.Header().Set(failureHeader, "1")
		}
	}), loginRoutes)
	for range 5 {
		g.expectStatus(200, "POST /login right")
	}
	g.expectStatus(401, "POST /login wrong")
	expectEqual(t, failureHeader, g.expectStatus(200, "POST /login wrong-with-200").header.Get(failureHeader), "")
	var retryAfter int
	for i, path := range loginSpellings {
		retryAfter, _ = strconv.Atoi(g.expectStatus(429, "POST "+path+" right").header.Get("Retry-After"))
		if i == 0 && retryAfter > 60 {
			t.Errorf("Retry-After is %d before the ban", retryAfter)
		}
	}
	expectEqual(t, "whether Retry-After is that of the ban", retryAfter > 86000, true)
	g.expectStatus(200, "POST /login right", "X-Forwarded-For", "192.0.2.1")
}

func TestUnreachableUpstreamCostsNoLoginOrIdempotencyKey(t *testing.T) {
	t.Parallel()
	stopped := testredis.Start(t) // its port stays reserved
	stopped.Kill()
	g := startGateway(t, "http://"+stopped.Addr, loginRoutes+"- {match: /pay, idempotency: {name: pay, by: everyone}}")
	for range 5 {
		g.expectStatus(502, "POST /login right")
	}
	g.expectStatus(502, "POST /pay 1", "Idempotency-Key", "a")

	g.options.Upstream, _ = url.Parse(startSite(t, echoRequest))
	failsHandshake := g.options
	failsHandshake.Upstream = &url.URL{Scheme: "https", Host: g.options.Upstream.Host}
	startService(t, failsHandshake).expectStatus(502, "POST /pay 1", "Idempotency-Key", "a")
	startService(t, g.options).expectStatus(200, "POST /pay 1", "Idempotency-Key", "a")
}

func TestDuplicateGuardsRunARequestOnce(t *testing.T) {
	t.Parallel()
	var requestCount atomic.Int64
	g := startGateway(t, startSite(t, func(w http.ResponseWriter, r *http.Request) {
		count := requestCount.Add(1)
		if r.URL.Path == "/pay/crash" {
			panic(http.ErrAbortHandler)
		}
		fmt.Fprint(w, count, " ", r.Header.Get("Idempotency-Key"))
	}), `routes:
- {match: /pay/, idempotency: {name: pay, by: header Authorization, require_key: true}}
- {match: /hook, idempotency: {name: hook, by: everyone, key_header: X-Delivery}}
- {match: /cart, double_click: {name: cart, by: [header Authorization, cookie session], remember: 1h}}
`)
	ada, bo := []string{"Idempotency-Key", "a", "Authorization", "ada"}, []string{"Idempotency-Key", "a", "Authorization", "bo"}
	expectEqual(t, "the first response", g.expectStatus(200, "POST /pay/ 5", ada...).body, "1 a")
	expectEqual(t, "the replayed response", g.expectStatus(200, "POST /pay/ 5", ada...).body, "1 a")
	g.expectStatus(422, "POST /pay/ 6", ada...)
	g.expectStatus(400, "POST /pay/ 5")
	expectEqual(t, "another user's response", g.expectStatus(200, "POST /pay/ 5", bo...).body, "2 a")

	// The upstream closes a reused connection after it has received a request without a body.
	for range 2 {
		g.expectStatus(502, "POST /pay/crash", "Idempotency-Key", "b", "Authorization", "ada")
	}
	expectEqual(t, "the request count after a crash", requestCount.Load(), 3)

	for range 2 {
		expectEqual(t, "the webhook's response", g.expectStatus(200, "POST /hook 1", "X-Delivery", "a").body, "4 ")
	}
	g.expectStatus(200, "POST /cart 1", "Cookie", "session=ada")
	g.expectStatus(409, "POST /cart 1", "Cookie", "session=ada")
	g.expectStatus(200, "POST /cart 1", "Cookie", "session=bo")
}

func TestRoomNamesTheVisitorAndTheBackendEndsTheSession(t *testing.T) {
	t.Parallel()
	g := startGateway(t, startSite(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/tickets/socket" {
			echoUpgraded(w, r)
			return
		}
		if r.Method == http.MethodPost {
			w.Header().Set(leaveHeader, "1")
		}
		fmt.Fprint(w, r.Header.Get(visitorHeader))
	}), `routes:
- match: /tickets/
  room:
    {name: tickets, capacity: 2, secret_file: room.key, opens_at: 2020-01-01T10:00:00+02:00, join_limits: [{name: joins, rule: 4/h}]}
  limits: [{name: pages, rule: 1000/h, by: visitor}]
- {match: /seats, room: {name: tickets}}
`)
	ada, bo, cy := g.testClient, newTestClient(t, g.address), newTestClient(t, g.address)
	name := ada.expectStatus(200, "GET /tickets/", visitorHeader, "forged", "Connection", visitorHeader).body
	expectEqual(t, "whether the room named the visitor", name != "" && name != "forged", true)
	expectEqual(t, "the visitor on another route", ada.expectStatus(200, "GET /seats").body, name)
	expectEqual(t, "the visitor outside the room", ada.expectStatus(200, "GET /", visitorHeader, "forged").body, "")
	bo.expectStatus(200, "GET /tickets/")
	for _, path := range []string{"/tickets/", "/seats", "/tickets/../a", "/a/../Tickets/"} {
		expectEqual(t, "whether a waiter has a position", strings.Contains(cy.expectStatus(429, "GET "+path).body, `"position":1`), true)
	}

	socket := ada.openWebSocket("/tickets/socket")
	expectEqual(t, leaveHeader, ada.expectStatus(200, "POST /tickets/buy").header.Get(leaveHeader), "")
	bo.expectStatus(200, "POST /logout")
	_, _ = io.Copy(io.Discard, socket) // returns when the end of the session closes it
	cy.waitForStatus(200, "GET /tickets/")
	ada.waitForStatus(200, "GET /tickets/")
	expectEqual(t, "whether join_limits refused the fifth join", strings.Contains(bo.expectStatus(429, "GET /tickets/").body, "joins"), true)
}
