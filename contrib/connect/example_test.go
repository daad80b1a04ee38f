package sluiceconnect_test

import (
	"log"
	"net/http"
	"time"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"github.com/redis/go-redis/v9"

	sluiceconnect "github.com/sluice/sluice/contrib/connect"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

func Example() {
	client := loader.New(redis.NewClient(&redis.Options{Addr: "localhost:6379"}))
	limiter, err := ratelimit.New(client, "api", ratelimit.TokenBucket(100, time.Minute))
	if err != nil {
		log.Fatal(err)
	}
	enforcer, err := ratelimit.NewHTTPEnforcer(limiter, ratelimit.ByRoute(), ratelimit.ByAddress())
	if err != nil {
		log.Fatal(err)
	}

	server := connect.NewServer(sluiceconnect.Limit(enforcer))
	// Register the services here.
	mux := http.NewServeMux()
	connecthttp.Mount(mux, server)
	log.Fatal(http.ListenAndServe("localhost:8080", mux))
}
