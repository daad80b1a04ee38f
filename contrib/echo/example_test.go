package sluiceecho_test

import (
	"log"
	"net/http"
	"os"
	"time"

	"github.com/labstack/echo/v5"
	"github.com/redis/go-redis/v9"

	sluiceecho "github.com/sluice/sluice/contrib/echo"
	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/waitroom"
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
	// The application's authentication middleware stores the user in the framework's context.
	idempotency, err := dedupe.Idempotency(client, "orders", func(r *http.Request) string {
		user, _ := sluiceecho.GetContext(r).Get("user").(string)
		return user
	})
	if err != nil {
		log.Fatal(err)
	}
	room, err := waitroom.New(client, "sale", waitroom.Config{Capacity: 500})
	if err != nil {
		log.Fatal(err)
	}
	admission, err := waitroom.Middleware(room, waitroom.Options{Secrets: [][]byte{[]byte(os.Getenv("ROOM_SECRET"))}})
	if err != nil {
		log.Fatal(err)
	}

	router := echo.New()
	router.Use(sluiceecho.Limit(enforcer), sluiceecho.Wrap(admission))
	router.POST("/orders", func(c *echo.Context) error {
		return c.JSON(http.StatusCreated, map[string]int{"id": 7})
	}, sluiceecho.Wrap(idempotency))
	log.Fatal(router.Start("localhost:8080"))
}
