package sluicegin_test

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/gin-gonic/gin"

	sluicegin "github.com/sluice/sluice/contrib/gin"
	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/adapter/adaptertest"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/waitroom"
)

func init() { gin.SetMode(gin.TestMode) }

func renderErrors(c *gin.Context) {
	if c.Next(); len(c.Errors) > 0 {
		c.String(http.StatusPaymentRequired, c.Errors.Last().Error())
	}
}

func startServer(t *testing.T, application adaptertest.Application) string {
	router := gin.New()
	router.Use(gin.RecoveryWithWriter(io.Discard), func(c *gin.Context) { c.Set("user", c.GetHeader("X-User")) })
	if application.Enforcer != nil {
		router.Use(sluicegin.Limit(application.Enforcer))
	}
	if application.Middleware != nil {
		router.Use(sluicegin.Wrap(application.Middleware))
	}
	router.GET("/other", func(*gin.Context) {})
	router.Any("/items/:action", renderErrors, func(c *gin.Context) {
		application.OnRequest(c.Request.Context())
		switch c.Param("action") {
		case "create":
			c.DataFromReader(http.StatusCreated, -1, "text/x-order", c.Request.Body, map[string]string{"Location": "/created"})
		case "deny":
			c.Status(http.StatusUnauthorized)
		case "error":
			_ = c.Error(errors.New("declined"))
		case "panic":
			panic("handler failure")
		case "stream":
			_, _ = c.Writer.WriteString("first")
			c.Writer.Flush()
			application.OnStream(c.Request.Context())
		case "leave":
			if err := waitroom.Leave(c.Writer, c.Request); err != nil {
				_ = c.Error(err)
			}
		}
	})
	server := httptest.NewServer(router)
	t.Cleanup(server.Close)
	return server.URL
}

func TestAdapter(t *testing.T) {
	adaptertest.RunWebTests(t, adaptertest.Framework{
		StartServer: startServer,
		GetUser:     func(r *http.Request) string { return sluicegin.GetContext(r).GetString("user") },
	})
}

func TestErrorRenderedByOuterMiddlewareIsAFailure(t *testing.T) {
	client := testredis.Start(t).Client()
	guard, err := dedupe.Idempotency(client, "orders", func(*http.Request) string { return "ada" }, dedupe.Timeout(time.Minute))
	adaptertest.RequireNoError(t, err)
	enforcer := adaptertest.NewEnforcer(t, client, ratelimit.SlidingLog(1, time.Hour), ratelimit.CountFailures())
	for name, test := range map[string]struct {
		middleware  gin.HandlerFunc
		retryStatus int
	}{"Limit": {sluicegin.Limit(enforcer), 429}, "Wrap": {sluicegin.Wrap(guard), 500}} {
		router := gin.New()
		router.POST("/", renderErrors, test.middleware, func(c *gin.Context) { _ = c.Error(errors.New("declined")) })
		for _, expected := range []int{402, test.retryStatus} {
			request, response := httptest.NewRequest(http.MethodPost, "/", nil), httptest.NewRecorder()
			request.Header.Set("Idempotency-Key", "1")
			router.ServeHTTP(response, request)
			adaptertest.AssertEqual(t, name+": status", response.Code, expected)
		}
	}
}
