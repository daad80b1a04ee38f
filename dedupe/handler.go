package dedupe

import (
	"context"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/core"
)

// lateResponseTimeout is how long Echo's error handler has to start the response after the middleware has returned.
const lateResponseTimeout = time.Second

var errUnobservedResponse = errors.New("the web framework writes the response after net/http middleware has returned: " +
	"use the adapter for it in contrib/")

// runHandler settles the claim before the client receives the response, so that its next request finds the outcome.
func (m *middleware) runHandler(ctx context.Context, w http.ResponseWriter, r request, next http.Handler, claim *Claim) {
	recorder, hasReturned := newRecorder(w, m.replays, m.maxResponse), false
	defer func() {
		if !hasReturned {
			m.settleClaim(ctx, claim, recorder, true)
		}
	}()
	r.callHandler(ctx, next, recorder)
	// A cancelled handler that wrote nothing must neither be recorded as a success nor run again.
	if recorder.status == 0 && ctx.Err() != nil {
		const detail = "The request was interrupted, and may have been carried out in part."
		m.refuse(recorder, r.Request, Refusal{http.StatusInternalServerError, detail, context.Cause(ctx)})
	}
	hasReturned = true

	switch {
	case recorder.status != 0:
	case containsWriter(w, isEchoWriter):
		m.awaitLateResponse(ctx, claim, recorder)
		return
	case containsWriter(w, isFastHTTPWriter):
		m.recordUnobserved(ctx, claim)
		return
	}
	recorder.setStatus(http.StatusOK)
	m.settleClaim(ctx, claim, recorder, recorder.isSent && ctx.Err() != nil)
	recorder.sendBuffered()
}

// settleClaim completes or releases the claim, unless it has ended. A handler that panicked before it set a status
// counts as crashed, and one that panicked afterwards as done.
func (m *middleware) settleClaim(ctx context.Context, claim *Claim, recorder *recorder, isTruncated bool) {
	defer claim.markEnded() // so that the claim expires if the user's Retryable panics
	var err error
	if recorder.status == 0 || m.retryable(recorder.status, recorder.header) {
		err = claim.Release(core.Detach(ctx))
	} else if claim.markEnded() {
		err = claim.recordResult(core.Detach(ctx), recorder.encodeResponse(isTruncated))
	}
	if err != nil {
		m.logWarning("the outcome of a request was not recorded", err)
	}
}

// awaitLateResponse handles Echo's WrapMiddleware. A handler's error is written by Echo's error handler, through
// recorder, after the middleware has returned. Nothing signals the end of that response, so only a body that is
// evidently complete after its first write is stored.
func (m *middleware) awaitLateResponse(ctx context.Context, claim *Claim, recorder *recorder) {
	timer := m.client.GetClock().AfterFunc(lateResponseTimeout, func() { m.recordUnobserved(ctx, claim) })
	recorder.onLateWrite = func(isBody bool) {
		if !isBody && m.replays && !m.retryable(recorder.status, recorder.header) {
			return
		}
		timer.Stop()
		isJSONDocument := isJSONType(recorder.header.Get("Content-Type")) && jsontext.Value(recorder.body).IsValid()
		m.settleClaim(ctx, claim, recorder, !isJSONDocument && recorder.header.Get("Content-Length") == "")
	}
}

// recordUnobserved records the request as done with an unknown response, so that a retry gets 410 and does not run.
func (m *middleware) recordUnobserved(ctx context.Context, claim *Claim) {
	if !claim.markEnded() {
		return
	}
	var stored []byte
	if m.replays {
		stored = response{status: unobservedStatus, partial: true}.encode()
	}
	m.logWarning("a response could not be recorded", errors.Join(errUnobservedResponse, claim.recordResult(core.Detach(ctx), stored)))
}

// containsWriter reports whether w, or a writer that it wraps, matches.
func containsWriter(w http.ResponseWriter, matches func(http.ResponseWriter) bool) bool {
	wrapper, isWrapper := w.(interface{ Unwrap() http.ResponseWriter })
	return matches(w) || isWrapper && containsWriter(wrapper.Unwrap(), matches)
}

// isEchoWriter recognizes *echo.Response by its hook methods.
func isEchoWriter(w http.ResponseWriter) bool {
	_, hasHooks := w.(interface {
		Before(func())
		After(func())
	})
	return hasHooks
}

// isFastHTTPWriter recognizes the writer of Fiber's adaptor, which runs the handler after the middleware has
// returned, and bypasses its writer. The type has no distinctive method.
func isFastHTTPWriter(w http.ResponseWriter) bool {
	return strings.HasPrefix(fmt.Sprintf("%T", w), "*fasthttpadaptor.")
}
