// Package sluicefiber runs Sluice's rate limits, duplicate guards and waiting room as Fiber middleware.
package sluicefiber

import (
	"iter"
	"maps"
	"net/http"
	"time"

	"github.com/gofiber/fiber/v3"

	"github.com/sluice/sluice/internal/adapter"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/waitroom"
)

// Limit returns middleware that applies enforcer's limits. Under CountFailures a request has failed if its status is
// 400 or above, or its handler panics or returns an error. Pass c.Context() to ratelimit.ReportCost.
func Limit(enforcer *ratelimit.HTTPEnforcer) fiber.Handler {
	return func(c fiber.Ctx) error {
		request, err := convertRequest(c)
		if err != nil {
			return err
		}
		writer := newResponseWriter(c)
		decision := enforcer.Check(writer, request)
		writer.copyTo(c)
		if !decision.Allowed {
			return nil
		}
		outcome := ratelimit.Failed
		defer runAfterResponse(c, func() { decision.Done(outcome) })
		c.SetContext(decision.Context())
		if err = c.Next(); err == nil {
			outcome = ratelimit.OutcomeOf(c.Response().StatusCode())
		}
		return err
	}
}

// Wrap adapts the middleware of dedupe.Idempotency, dedupe.DoubleClick or waitroom.Middleware.
//
// Under a duplicate guard it passes a handler's error to the ErrorHandler, so that the guard records the response,
// and returns nil. A streamed response is not stored, so its retry gets 410.
func Wrap(middleware func(http.Handler) http.Handler) fiber.Handler {
	return func(c fiber.Ctx) error {
		request, err := convertRequest(c)
		if err != nil {
			return err
		}
		writer := newResponseWriter(c)
		// Fiber sends a stream after its handlers have returned, and the request's context must last until then.
		// So middleware runs as a coroutine, which is suspended where it calls its handler.
		resume, abort := iter.Pull2(newMiddlewareSequence(middleware, writer, request))
		w, r, isAdmitted := resume()
		writer.copyTo(c)
		if !isAdmitted {
			return nil
		}
		outerContext, hasReturned := c.Context(), false
		defer func() {
			c.SetContext(outerContext)
			if !hasReturned {
				abort()
			}
		}()
		c.SetContext(r.Context())
		err = c.Next()
		isRecorded := w != http.ResponseWriter(writer)
		if isRecorded {
			recordResponse(c, w, err)
			err = nil
		}
		hasReturned = true
		runAfterResponse(c, func() { resume() })
		return err
	}
}

// newMiddlewareSequence yields the arguments with which middleware calls its handler, if it does. To middleware, a
// sequence that is stopped there is a handler that has panicked.
func newMiddlewareSequence(middleware func(http.Handler) http.Handler, w http.ResponseWriter, r *http.Request) iter.Seq2[http.ResponseWriter, *http.Request] {
	return func(yield func(http.ResponseWriter, *http.Request) bool) {
		isStopped := false
		defer func() {
			if isStopped {
				_ = recover() // the handler's own panic continues, with its stack trace
			}
		}()
		middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if isStopped = !yield(w, r); isStopped {
				panic(http.ErrAbortHandler)
			}
		})).ServeHTTP(w, r)
	}
}

// recordResponse renders handlerErr, if any, and shows the response of c to the guard that owns w.
func recordResponse(c fiber.Ctx, w http.ResponseWriter, handlerErr error) {
	if handlerErr != nil && c.App().ErrorHandler(c, handlerErr) != nil {
		_ = c.SendStatus(fiber.StatusInternalServerError) // as in Fiber's router; it cannot fail
	}
	clear(w.Header())
	maps.Copy(w.Header(), getHeaders(c))
	w.WriteHeader(c.Response().StatusCode())
	if isStreamed(c) {
		_, _, _ = http.NewResponseController(w).Hijack() // responseWriter.Hijack cannot fail
	} else {
		_, _ = w.Write(c.Response().Body()) // nor can its Write
	}
}

// Leave is waitroom.Leave for a Fiber handler.
func Leave(c fiber.Ctx) error {
	request, err := convertRequest(c)
	if err != nil {
		return err
	}
	writer := newResponseWriter(c)
	defer writer.copyTo(c)
	return waitroom.Leave(writer, request)
}

// GetVisitor is waitroom.Visitor for a Fiber handler.
func GetVisitor(c fiber.Ctx) (name string, sessionEnd time.Time) {
	return waitroom.Visitor(new(http.Request).WithContext(c.Context()))
}

// GetContext returns the Fiber context of r, in a callback such as that of ratelimit.ByFunc or dedupe.Idempotency.
// It returns nil if r did not come from this package. Fiber reuses the memory of its strings, so pass a string that
// the callback returns through strings.Clone.
func GetContext(r *http.Request) fiber.Ctx { return adapter.GetValue[fiber.Ctx](r) }
