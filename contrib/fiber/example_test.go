package sluicefiber_test

import (
	"log"
	"net/http"
	"os"
	"time"

	"github.com/gofiber/fiber/v3"
	"github.com/redis/go-redis/v9"

	sluicefiber "github.com/sluice/sluice/contrib/fiber"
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
		return fiber.Locals[string](sluicefiber.GetContext(r), "user")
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

	app := fiber.New()
	app.Use(sluicefiber.Limit(enforcer), sluicefiber.Wrap(admission))
	app.Post("/orders", sluicefiber.Wrap(idempotency), func(c fiber.Ctx) error {
		return c.Status(http.StatusCreated).JSON(fiber.Map{"id": 7})
	})
	log.Fatal(app.Listen("localhost:8080"))
}
