// Package sluiceecho runs Sluice's rate limits, duplicate guards and waiting room as Echo middleware.
package sluiceecho

import (
	"net/http"

	"github.com/labstack/echo/v5"

	"github.com/sluice/sluice/internal/adapter"
	"github.com/sluice/sluice/internal/uploads"
	"github.com/sluice/sluice/ratelimit"
)

// Limit returns middleware that applies enforcer's limits. Under CountFailures a request has failed if its status is
// 400 or above, or its handler panics or returns an error.
func Limit(enforcer *ratelimit.HTTPEnforcer) echo.MiddlewareFunc {
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error {
			original := c.Request()
			defer func() { uploads.Remove(c.Request(), original) }()
			c.SetRequest(adapter.PrepareRequest(original, c.Path(), c))
			decision := enforcer.Check(c.Response(), c.Request())
			if !decision.Allowed {
				return nil
			}
			defer decision.Done(ratelimit.Failed)
			c.SetRequest(c.Request().WithContext(decision.Context()))
			err := next(c)
			response, status := echo.ResolveResponseStatus(c.Response(), nil)
			decision.Done(adapter.GetOutcome(original.Context(), status, response != nil && response.Committed, err != nil))
			return err
		}
	}
}

// Wrap adapts the middleware of dedupe.Idempotency, dedupe.DoubleClick or waitroom.Middleware.
//
// Under a duplicate guard it passes a handler's error to the HTTPErrorHandler at once, so that the guard records the
// response. Outer middleware still receives the error, but cannot change that response.
func Wrap(middleware func(http.Handler) http.Handler) echo.MiddlewareFunc {
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) (err error) {
			original, outer := c.Request(), c.Response()
			finalWriter := outer
			defer func() {
				uploads.Remove(c.Request(), original)
				c.SetRequest(original)
				c.SetResponse(finalWriter)
			}()
			c.SetRequest(adapter.PrepareRequest(original, c.Path(), c))
			middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				c.SetRequest(r)
				if w == outer {
					err = next(c)
					return
				}
				response := echo.NewResponse(w, c.Logger())
				c.SetResponse(response)
				if err = next(c); err != nil {
					c.Echo().HTTPErrorHandler(c, err)
					finalWriter = completedWriter{outer}
				}
				// The guard itself answers for a cancelled handler that has written nothing.
				if !response.Committed && r.Context().Err() == nil {
					response.WriteHeader(http.StatusOK)
				}
			})).ServeHTTP(outer, c.Request())
			return err
		}
	}
}

// completedWriter discards the second response of an error handler that does not check Response.Committed.
type completedWriter struct{ http.ResponseWriter }

func (completedWriter) WriteHeader(int)                {}
func (completedWriter) Write(data []byte) (int, error) { return len(data), nil }
func (w completedWriter) Unwrap() http.ResponseWriter  { return w.ResponseWriter }

// GetContext returns the Echo context of r, in a callback such as that of ratelimit.ByFunc or dedupe.Idempotency.
// It returns nil if r did not come from this package.
func GetContext(r *http.Request) *echo.Context { return adapter.GetValue[*echo.Context](r) }
