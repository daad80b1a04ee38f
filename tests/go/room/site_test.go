package room

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/clock"
	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/sluicetest"
	"github.com/sluice/sluice/waitroom"
)

var (
	secret      = []byte(strings.Repeat("s", 32))
	discardLogs = loader.Logger(slog.New(slog.DiscardHandler))
)

// A redisHook counts a client's script calls, and can make them fail.
type redisHook struct {
	calls  atomic.Int64
	isDown atomic.Bool
}

func (l *redisHook) DialHook(next redis.DialHook) redis.DialHook { return next }

func (l *redisHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, command redis.Cmder) error {
		return l.ProcessPipelineHook(func(context.Context, []redis.Cmder) error { return next(ctx, command) })(ctx, []redis.Cmder{command})
	}
}

func (l *redisHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, commands []redis.Cmder) error {
		if commands[0].Name() == "evalsha" {
			l.calls.Add(1)
		}
		if !l.isDown.Load() {
			return next(ctx, commands)
		}
		for _, command := range commands {
			command.SetErr(redis.ErrClosed)
		}
		return redis.ErrClosed
	}
}

// An offsetClock is the real clock plus an offset.
type offsetClock struct {
	clock.Real
	offset atomic.Int64
}

func (c *offsetClock) Now() time.Time { return time.Now().Add(time.Duration(c.offset.Load())) }

func installOffsetClock(client *loader.Client) *offsetClock {
	source := new(offsetClock)
	(*core.Client)(client).SetClock(source)
	return source
}

// waitForSubscription returns when the middlewares of client have heard that their subscription is live.
func waitForSubscription(t *testing.T, client *loader.Client) {
	var isLive atomic.Bool
	channel := must(waitroom.Keys("sluice", "tickets"))[1]
	defer (*core.Client)(client).GetSubscriber().Subscribe(channel, core.ChannelHandler{OnStateChange: isLive.Store})()
	testredis.WaitUntil(t, "the subscription is live", isLive.Load)
}

// A site is one web server behind a room. Its handler echoes the request, and leaves the room at /done.
type site struct {
	t       *testing.T
	room    *waitroom.Room
	handler http.Handler
	served  atomic.Int64
}

func newSite(t *testing.T, room *waitroom.Room, options waitroom.Options) *site {
	if options.Secrets == nil {
		options.Secrets = [][]byte{secret}
	}
	if options.Timeout == 0 {
		options.Timeout = 30 * time.Second
	}
	s := &site{t: t, room: room}
	s.handler = must(waitroom.Middleware(room, options))(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.served.Add(1)
		if r.URL.Path == "/done" {
			if err := waitroom.Leave(w, r); err != nil {
				t.Error(err)
			}
		}
		visitor, _ := waitroom.Visitor(r)
		w.Header().Set("Visitor", visitor)
		fmt.Fprintf(w, "%s %s %s", r.Method, r.URL.RequestURI(), must(io.ReadAll(r.Body)))
	}))
	return s
}

// newSimulatedSite returns a site whose clock a test moves.
func newSimulatedSite(t *testing.T, config waitroom.Config, options waitroom.Options) (*site, *sluicetest.Server, *redisHook) {
	t.Parallel()
	server, connection := sluicetest.New(t, discardLogs), new(redisHook)
	server.Redis.AddHook(connection)
	s := newSite(t, newRoom(server.Client, config), options)
	waitForSubscription(t, server.Client)
	return s, server, connection
}

// RoundTrip implements http.RoundTripper, without a socket.
func (s *site) RoundTrip(r *http.Request) (*http.Response, error) {
	incoming, recorder := httptest.NewRequestWithContext(r.Context(), r.Method, r.URL.String(), r.Body), httptest.NewRecorder()
	incoming.Header = r.Header
	s.handler.ServeHTTP(recorder, incoming)
	return recorder.Result(), nil
}

// A browser is an HTTP client that keeps cookies and follows redirects.
type browser struct {
	site   *site
	jar    http.CookieJar
	header http.Header
}

func (s *site) newBrowser() *browser { return &browser{s, must(cookiejar.New(nil)), http.Header{}} }

const origin = "https://shop.example"

func (g *browser) cookies() []*http.Cookie {
	return g.jar.Cookies(httptest.NewRequest("GET", origin, nil).URL)
}

// copyCookieTo returns a browser who sends the present cookies to a site for ever.
func (g *browser) copyCookieTo(s *site) *browser {
	return &browser{s, nil, http.Header{"Cookie": {g.cookies()[0].String()}}}
}

type siteResponse struct {
	waitroom.View
	status int
	header http.Header
	body   string
}

func (g *browser) send(method, target, body string) siteResponse {
	request := must(http.NewRequest(method, origin+target, strings.NewReader(body)))
	request.Header = g.header.Clone()
	response, err := (&http.Client{Transport: g.site, Jar: g.jar}).Do(request)
	if err != nil {
		panic(err)
	}
	defer response.Body.Close()
	a := siteResponse{status: response.StatusCode, header: response.Header, body: string(must(io.ReadAll(response.Body)))}
	_ = json.Unmarshal([]byte(a.body), &a.View) // a page leaves it empty
	return a
}

func (g *browser) get(target string) siteResponse { return g.send("GET", target, "") }

// expectState checks the visitor's state, as in "inside", "waiting 2 reset" or "closed".
func (g *browser) expectState(expected string) siteResponse {
	g.site.t.Helper()
	a, got := g.get("/"), "inside"
	if a.status != http.StatusOK {
		got = strings.TrimSpace(strings.Replace(fmt.Sprintf("%s %d %s", a.State, a.Position, a.Notice), " 0", "", 1))
	}
	if got != expected {
		g.site.t.Fatalf("got %q, expected %q: %d %s", got, expected, a.status, a.body)
	}
	return a
}

// joinBrowsers returns browsers who have come one after another to a room for one.
func (s *site) joinBrowsers(count int) (browsers []*browser) {
	s.t.Helper()
	for i := range count {
		browsers = append(browsers, s.newBrowser())
		browsers[i].expectState(strings.Replace(fmt.Sprint("waiting ", i), "waiting 0", "inside", 1))
	}
	return browsers
}

func getRedis(client *loader.Client) redis.UniversalClient { return (*core.Client)(client).GetRedis() }
