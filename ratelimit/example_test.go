package ratelimit_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/sluicetest"
)

// connect stands for loader.New(redis.NewClient(...)).
func connect() (*loader.Client, func()) {
	server, err := sluicetest.Start()
	check(err)
	return server.Client, server.Close
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	client, stop := connect()
	defer stop()

	logins, err := ratelimit.New(client, "login", ratelimit.FixedWindow(2, time.Hour))
	check(err)
	for range 3 {
		result, err := logins.Allow(context.Background(), "user:42")
		check(err)
		fmt.Println(result.Allowed, result.Remaining, result.RetryAfter.Round(time.Hour))
	}
	// Output:
	// true 1 0s
	// true 0 0s
	// false 0 1h0m0s
}

func ExampleLimiter_WithRule() {
	client, stop := connect()
	defer stop()

	api, err := ratelimit.New(client, "api", ratelimit.TokenBucket(10, time.Hour))
	check(err)
	paid := ratelimit.TokenBucket(1000, time.Hour)

	result, err := api.WithRule(paid).Allow(context.Background(), "acme")
	check(err)
	fmt.Println(result.Remaining)
	// Output: 999
}

func ExampleLimiter_Wait() {
	client, stop := connect()
	defer stop()

	partner, err := ratelimit.New(client, "partner", ratelimit.LeakyBucket(100, time.Second))
	check(err)
	for page := range 3 {
		_, err := partner.Wait(context.Background(), "search")
		check(err)
		fmt.Println("fetching page", page) // 10 ms after the last fetch of any process
	}
	// Output:
	// fetching page 0
	// fetching page 1
	// fetching page 2
}

func ExampleLimiter_Refund() {
	client, stop := connect()
	defer stop()
	ctx := context.Background()

	exports, err := ratelimit.New(client, "export", ratelimit.SlidingLog(3, 24*time.Hour))
	check(err)
	taken, err := exports.Allow(ctx, "ada")
	check(err)

	// The export failed, so it should not count.
	after, err := exports.Refund(ctx, taken)
	check(err)
	fmt.Println(taken.Remaining, after.Remaining)
	// Output: 2 3
}

func ExampleAllowAll() {
	client, stop := connect()
	defer stop()

	members, err := ratelimit.New(client, "member", ratelimit.TokenBucket(5, time.Hour))
	check(err)
	orgs, err := ratelimit.New(client, "org", ratelimit.TokenBucket(8, time.Hour))
	check(err)

	for _, member := range []string{"ada", "bob"} {
		verdict, err := ratelimit.AllowAll(context.Background(),
			members.InGroup("acme").Charge(member, 5),
			orgs.InGroup("acme").Charge("all", 5))
		check(err)
		fmt.Printf("%s %t %q\n", member, verdict.Allowed, verdict.RefusedBy)
	}
	// Output:
	// ada true ""
	// bob false "org"
}

func ExampleReserve() {
	client, stop := connect()
	defer stop()
	ctx := context.Background()

	tokens, err := ratelimit.New(client, "tokens", ratelimit.Monthly(1_000_000, time.UTC, ratelimit.BillingDay(15)))
	check(err)
	reservation, err := ratelimit.Reserve(ctx, tokens.Charge("acme", 4096))
	check(err)

	// The model's answer took 700 tokens.
	check(reservation.Settle(ctx, 700))

	result, err := tokens.Peek(ctx, "acme")
	check(err)
	fmt.Println(reservation.Remaining, result.Remaining)
	// Output: 995904 999300
}
