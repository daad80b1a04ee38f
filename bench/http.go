package main

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	ulule "github.com/ulule/limiter/v3"
	ululehttp "github.com/ulule/limiter/v3/drivers/middleware/stdlib"
	ululestore "github.com/ulule/limiter/v3/drivers/store/redis"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
)

const (
	bareHandler = "no middleware"
	idleWait    = "no limiter: only yields, and sets two fields"
	bestHTTP    = "ulule/limiter on AutoPipeline"
	httpLimit   = 1000
)

var plainReply = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "text/plain")
	_, _ = io.WriteString(w, replyBody)
})

// yieldingReply shows the least that a middleware adds if it waits for anything and then describes a limit.
var yieldingReply = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
	runtime.Gosched()
	w.Header()["Ratelimit-Policy"] = []string{`"api";q=1000;w=86400`}
	w.Header()["Ratelimit"] = []string{`"api";r=999;t=87;a=999;w=87`}
	plainReply(w, r)
})

func httpSuite(s *session) {
	s.table("Middleware, 256 connections, 100,000 live client addresses behind a proxy", func() {
		load := s.startLoad()
		var contenders []contender
		for _, name := range []string{bareHandler, idleWait, "sluice token_bucket", "sluice fixed_window", bestHTTP, "ulule/limiter"} {
			if name == bareHandler || name == bestHTTP || s.wants(name) {
				contenders = append(contenders, s.httpContender(name, load))
			}
		}
		// The figure is a small difference of large ones, so turns are short: a slow spell then hits all alike.
		brief := *s
		brief.rounds, brief.roundTime = s.rounds*int(max(1, s.roundTime/(200*time.Millisecond))), 50*time.Millisecond
		results := brief.race(comparison{callers: 1, contenders: contenders})
		added := func(name string) float64 {
			return results[name].ownCPU + results[name].redisCPU - results[bareHandler].ownCPU
		}
		header("", "requests per second", "service CPU µs", "Redis CPU µs", "added CPU µs", "x best peer's added CPU", "allocations")
		for _, c := range contenders {
			r := results[c.name]
			row(c.name, fixed(r.perSecond*requestsPerVolley, 0), fixed(r.ownCPU/requestsPerVolley, 1), fixed(r.redisCPU/requestsPerVolley, 1),
				fixed(added(c.name)/requestsPerVolley, 1), fixed(added(c.name)/added(bestHTTP), 2), fixed(r.allocations/requestsPerVolley, 1))
		}
	})
}

// httpContender starts a service and its own Redis. Its operation is one volley of requests.
func (s *session) httpContender(name string, load *loadProcess) contender {
	c, handler := contender{name: name}, http.Handler(plainReply)
	if name == idleWait {
		handler = yieldingReply
	} else if name != bareHandler {
		c.servers = []*testredis.Server{testredis.Start(s)}
		rdb := redis.NewClient(c.servers[0].Options())
		s.Cleanup(func() { _ = rdb.Close() })
		handler = s.newMiddleware(name, rdb)(handler)
		s.fill(clientAddresses, func(_ context.Context, i int) error {
			r := &http.Request{RemoteAddr: "127.0.0.1:1", Header: http.Header{"X-Forwarded-For": {clientAddress(i).String()}}}
			handler.ServeHTTP(httptest.NewRecorder(), r)
			return nil
		})
		if keys := rdb.DBSize(context.Background()).Val(); keys != clientAddresses {
			s.Fatalf("%s keeps %d keys for %d clients", name, keys, clientAddresses)
		}
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	s.must(err)
	service := &http.Server{Handler: handler}
	go func() { _ = service.Serve(listener) }() // ends with Close
	s.Cleanup(func() { _ = service.Close() })
	c.op = func(context.Context, int, uint64) error { return load.volley(listener.Addr().String()) }
	return c
}

func (s *session) newMiddleware(name string, rdb redis.UniversalClient) func(http.Handler) http.Handler {
	if algorithm, ours := strings.CutPrefix(name, "sluice "); ours {
		limiter, err := ratelimit.New(testredis.Wrap(s, rdb), "api", algorithms[algorithm](httpLimit, limitPeriod))
		s.must(err)
		// A request that the fallback decided would be cheap. This way it fails the run.
		return ratelimit.Middleware(limiter, ratelimit.TrustProxies("127.0.0.1"), ratelimit.FailClosed(), ratelimit.Budget(time.Second))
	}
	rdb = s.variant(name, rdb)
	store, err := ululestore.NewStoreWithOptions(rdb, ulule.StoreOptions{Prefix: strings.TrimSuffix(peerStem, ":")})
	s.must(err)
	limiter := ulule.New(store, ulule.Rate{Limit: httpLimit, Period: limitPeriod}, ulule.WithTrustForwardHeader(true))
	return ululehttp.NewMiddleware(limiter).Handler
}
