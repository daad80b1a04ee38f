package sluiceotel_test

import (
	"context"
	"log"
	"time"

	"github.com/redis/go-redis/v9"
	"go.opentelemetry.io/otel"

	sluiceotel "github.com/sluice/sluice/contrib/otel"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

func Example() {
	observer, err := sluiceotel.NewObserver(otel.GetMeterProvider())
	if err != nil {
		log.Fatal(err)
	}
	client := loader.New(redis.NewClient(&redis.Options{Addr: "localhost:6379"}), loader.Observer(observer))
	limiter, err := ratelimit.New(client, "page", ratelimit.TokenBucket(5, time.Minute))
	if err != nil {
		log.Fatal(err)
	}

	ctx, span := otel.Tracer("shop").Start(context.Background(), "checkout")
	defer span.End()
	log.Println(limiter.Allow(ctx, "ada")) // adds the span sluice.decision under checkout
}
