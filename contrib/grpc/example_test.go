package sluicegrpc_test

import (
	"log"
	"net"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"

	sluicegrpc "github.com/sluice/sluice/contrib/grpc"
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

	server := grpc.NewServer(
		grpc.ChainUnaryInterceptor(sluicegrpc.LimitUnary(enforcer)),
		grpc.ChainStreamInterceptor(sluicegrpc.LimitStream(enforcer)))
	// Register the services here.
	listener, err := net.Listen("tcp", "localhost:8080")
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(server.Serve(listener))
}
