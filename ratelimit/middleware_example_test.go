package ratelimit_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/sluicetest"
)

// The embedded server is slow, and a real one seldom needs more than the default.
var ampleBudget = ratelimit.Budget(10 * time.Second)

func ExampleMiddleware() {
	server, err := sluicetest.Start()
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	api, _ := ratelimit.New(server.Client, "api", ratelimit.FixedWindow(2, time.Minute))
	handler := ratelimit.Middleware(api, ampleBudget)(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))

	for range 3 {
		reply := httptest.NewRecorder()
		handler.ServeHTTP(reply, httptest.NewRequest("GET", "/", nil))
		fmt.Println(reply.Code, reply.Header().Get("RateLimit-Policy"))
	}
	// Output:
	// 200 "api";q=2;w=60
	// 200 "api";q=2;w=60
	// 429 "api";q=2;w=60
}

func ExampleAlso() {
	server, err := sluicetest.Start()
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	perKey, _ := ratelimit.New(server.Client, "key", ratelimit.TokenBucket(2, time.Hour))
	overall, _ := ratelimit.New(server.Client, "overall", ratelimit.TokenBucket(3, time.Hour))
	handler := ratelimit.Middleware(perKey, ampleBudget,
		ratelimit.ByHeader("X-API-Key"),
		ratelimit.Also(overall, ratelimit.Everyone()),
		ratelimit.OnRefusal(func(w http.ResponseWriter, _ *http.Request, refusal ratelimit.Refusal) {
			fmt.Println("refused by", refusal.Limiter)
			w.WriteHeader(refusal.Status)
		}),
	)(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { fmt.Println("served") }))

	for _, key := range []string{"a", "a", "a", "b", "b"} {
		r := httptest.NewRequest("GET", "/", nil)
		r.Header.Set("X-API-Key", key)
		handler.ServeHTTP(httptest.NewRecorder(), r)
	}
	// Output:
	// served
	// served
	// refused by key
	// served
	// refused by overall
}

func ExampleCountFailures() {
	server, err := sluicetest.Start()
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	logins, _ := ratelimit.New(server.Client, "login", ratelimit.SlidingLog(2, 15*time.Minute))
	guard := ratelimit.Middleware(logins, ampleBudget, ratelimit.CountFailures(), ratelimit.FailClosed())
	handler := guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != "right" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	}))

	for _, password := range []string{"right", "right", "right", "wrong", "wrong", "right"} {
		r, reply := httptest.NewRequest("POST", "/login", nil), httptest.NewRecorder()
		r.SetBasicAuth("ada", password)
		handler.ServeHTTP(reply, r)
		fmt.Print(reply.Code, " ")
	}
	// Output: 200 200 200 401 401 429
}

func ExampleTransport() {
	server, err := sluicetest.Start()
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	thirdParty := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer thirdParty.Close()

	pace, _ := ratelimit.New(server.Client, "geocoder", ratelimit.LeakyBucket(1, time.Hour))
	client := &http.Client{Transport: &ratelimit.Transport{Limiter: pace}}

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	for range 2 {
		r, _ := http.NewRequestWithContext(ctx, "GET", thirdParty.URL, nil)
		reply, err := client.Do(r)
		if errors.Is(err, ratelimit.ErrWaitTooLong) {
			fmt.Println("no turn within a minute")
		} else if err == nil {
			fmt.Println(reply.Status)
			reply.Body.Close()
		}
	}
	// Output:
	// 200 OK
	// no turn within a minute
}
