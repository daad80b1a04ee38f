package sluicefiber_test

import (
	"bufio"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/gofiber/fiber/v3"
	"github.com/gofiber/fiber/v3/middleware/recover"

	sluicefiber "github.com/sluice/sluice/contrib/fiber"
	"github.com/sluice/sluice/internal/adapter/adaptertest"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
)

func startServer(t *testing.T, application adaptertest.Application) string {
	app := fiber.New()
	app.Use(recover.New(), func(c fiber.Ctx) error {
		c.Locals("user", strings.Clone(c.Get("X-User")))
		return c.Next()
	})
	if application.Enforcer != nil {
		app.Use(sluicefiber.Limit(application.Enforcer))
	}
	if application.Middleware != nil {
		app.Use(sluicefiber.Wrap(application.Middleware))
	}
	app.Get("/other", func(fiber.Ctx) error { return nil })
	app.All("/items/:action", func(c fiber.Ctx) error {
		ctx := c.Context()
		application.OnRequest(ctx)
		switch c.Params("action") {
		case "create":
			c.Set("Location", "/created")
			c.Set("Content-Type", "text/x-order")
			return c.Status(http.StatusCreated).Send(c.Body())
		case "deny":
			return c.SendStatus(http.StatusUnauthorized)
		case "error":
			return fiber.NewError(http.StatusPaymentRequired, "declined")
		case "panic":
			panic("handler failure")
		case "stream":
			return c.SendStreamWriter(func(w *bufio.Writer) {
				_, _ = w.WriteString("first")
				_ = w.Flush()
				application.OnStream(ctx)
			})
		case "leave":
			if name, _ := sluicefiber.GetVisitor(c); name == "" {
				t.Error("GetVisitor returned no name for an admitted request")
			}
			return sluicefiber.Leave(c)
		}
		return nil
	})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	adaptertest.RequireNoError(t, err)
	go func() { _ = app.Listener(listener, fiber.ListenConfig{DisableStartupMessage: true}) }()
	t.Cleanup(func() { _ = app.Shutdown() })
	return "http://" + listener.Addr().String()
}

func TestAdapter(t *testing.T) {
	adaptertest.RunWebTests(t, adaptertest.Framework{
		StartServer: startServer,
		GetUser:     func(r *http.Request) string { return fiber.Locals[string](sluicefiber.GetContext(r), "user") },
	})
}

func TestSubjectsOutliveTheRequest(t *testing.T) {
	subjects := make(chan [2]string, 2)
	byUser := ratelimit.ByFunc(func(r *http.Request) string {
		subjects <- [2]string{r.Header.Get("X-User"), r.URL.Query().Get("user")}
		return "everyone"
	})
	baseURL := startServer(t, adaptertest.Application{
		Enforcer: adaptertest.NewEnforcer(t, testredis.Start(t).Client(), ratelimit.SlidingLog(2, time.Hour), byUser),
	})
	users := []string{"ada", "bob"}
	for _, user := range users {
		request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, baseURL+"/other?user="+user, nil)
		adaptertest.RequireNoError(t, err)
		request.Header.Set("X-User", user)
		response, err := http.DefaultClient.Do(request) // on one connection, and so in the same buffers
		adaptertest.RequireNoError(t, err)
		adaptertest.RequireNoError(t, response.Body.Close())
	}
	for _, user := range users {
		adaptertest.AssertEqual(t, "retained subjects", <-subjects, [2]string{user, user})
	}
}
