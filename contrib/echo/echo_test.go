package sluiceecho_test

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/labstack/echo/v5"

	sluiceecho "github.com/sluice/sluice/contrib/echo"
	"github.com/sluice/sluice/internal/adapter/adaptertest"
	"github.com/sluice/sluice/waitroom"
)

var errDeclined = errors.New("declined")

func startServer(t *testing.T, application adaptertest.Application) string {
	router := echo.New()
	router.HTTPErrorHandler = func(c *echo.Context, err error) {
		if errors.Is(err, errDeclined) {
			_ = c.String(http.StatusPaymentRequired, err.Error()) // without a check of Committed
		} else {
			echo.DefaultHTTPErrorHandler(false)(c, err)
		}
	}
	router.Use(func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) (err error) {
			defer func() {
				if recover() != nil {
					err = echo.ErrInternalServerError
				}
			}()
			c.Set("user", c.Request().Header.Get("X-User"))
			return next(c)
		}
	})
	if application.Enforcer != nil {
		router.Use(sluiceecho.Limit(application.Enforcer))
	}
	if application.Middleware != nil {
		router.Use(sluiceecho.Wrap(application.Middleware))
	}
	router.GET("/other", func(*echo.Context) error { return nil })
	router.Any("/items/:action", func(c *echo.Context) error {
		application.OnRequest(c.Request().Context())
		switch c.Param("action") {
		case "create":
			c.Response().Header().Set("Location", "/created")
			return c.Stream(http.StatusCreated, "text/x-order", c.Request().Body)
		case "deny":
			return c.NoContent(http.StatusUnauthorized)
		case "error":
			return errDeclined
		case "panic":
			panic("handler failure")
		case "stream":
			_, _ = io.WriteString(c.Response(), "first")
			defer application.OnStream(c.Request().Context())
			return http.NewResponseController(c.Response()).Flush()
		case "leave":
			return waitroom.Leave(c.Response(), c.Request())
		}
		return nil
	})
	server := httptest.NewServer(router)
	t.Cleanup(server.Close)
	return server.URL
}

func TestAdapter(t *testing.T) {
	adaptertest.RunWebTests(t, adaptertest.Framework{
		StartServer: startServer,
		GetUser:     func(r *http.Request) string { return sluiceecho.GetContext(r).Get("user").(string) },
	})
}
