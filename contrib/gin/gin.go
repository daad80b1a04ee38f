// Package sluicegin runs Sluice's rate limits, duplicate guards and waiting room as Gin middleware.
package sluicegin

import (
	"net/http"

	"github.com/gin-gonic/gin"

	"github.com/sluice/sluice/internal/adapter"
	"github.com/sluice/sluice/internal/uploads"
	"github.com/sluice/sluice/ratelimit"
)

// Limit returns middleware that applies enforcer's limits. Under CountFailures a request has failed if its status is
// 400 or above, or its handler panics or calls c.Error.
func Limit(enforcer *ratelimit.HTTPEnforcer) gin.HandlerFunc {
	return func(c *gin.Context) {
		original, errorCount := c.Request, len(c.Errors)
		defer func() { uploads.Remove(c.Request, original) }()
		c.Request = adapter.PrepareRequest(original, c.FullPath(), c)
		decision := enforcer.Check(c.Writer, c.Request)
		if !decision.Allowed {
			c.Abort()
			return
		}
		defer decision.Done(ratelimit.Failed)
		c.Request = c.Request.WithContext(decision.Context())
		c.Next()
		decision.Done(adapter.GetOutcome(original.Context(), c.Writer.Status(), c.Writer.Written(), len(c.Errors) > errorCount))
	}
}

// Wrap adapts the middleware of dedupe.Idempotency, dedupe.DoubleClick or waitroom.Middleware.
//
// A duplicate guard records what is written inside it, so register middleware that renders c.Errors after Wrap.
// An error that nothing inside has rendered is recorded as status 500.
func Wrap(middleware func(http.Handler) http.Handler) gin.HandlerFunc {
	return func(c *gin.Context) {
		original, outer, errorCount := c.Request, c.Writer, len(c.Errors)
		prepared := adapter.PrepareRequest(original, c.FullPath(), c)
		defer func() {
			uploads.Remove(c.Request, original)
			c.Request, c.Writer = original, outer
			c.Abort() // the later handlers have run, or must not
		}()
		c.Request = prepared
		middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			c.Request = r
			if w == http.ResponseWriter(outer) {
				c.Next()
				return
			}
			writer := &responseWriter{ResponseWriter: outer, target: w, status: outer.Status(), size: unwrittenSize}
			c.Writer = writer
			c.Next()
			if len(c.Errors) > errorCount && writer.status == http.StatusOK {
				writer.WriteHeader(http.StatusInternalServerError)
			}
			// The guard itself answers for a cancelled handler that has set no status.
			if writer.status != http.StatusOK || r.Context().Err() == nil {
				writer.WriteHeaderNow()
			}
		})).ServeHTTP(outer, prepared)
	}
}

// GetContext returns the Gin context of r, in a callback such as that of ratelimit.ByFunc or dedupe.Idempotency.
// It returns nil if r did not come from this package.
func GetContext(r *http.Request) *gin.Context { return adapter.GetValue[*gin.Context](r) }
