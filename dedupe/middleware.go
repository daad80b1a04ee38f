package dedupe

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/clock"
	"github.com/sluice/sluice/internal/problem"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/observe"
)

// Refusal is why middleware answered in place of the handler.
type Refusal struct {
	Status int
	// Detail is a sentence that is fit for the client.
	Detail string
	// Err is the cause, such as ErrInProgress, ErrDone or ErrMismatch. It is not for the client.
	Err error
}

func writeProblem(w http.ResponseWriter, _ *http.Request, refusal Refusal) {
	problem.Write(w, refusal.Status, refusal.Detail)
}

// DoubleClick returns middleware that runs a request once when the same user sends the same method, URL and body
// again, while the first is running or within a second of its success. The duplicate gets 409, or with the option
// Wait the first one's response.
//
// user names who sent a request, and must not take the client's word for it. Requests with an empty user or a safe
// method pass untouched.
func DoubleClick(client *loader.Client, name string, user func(*http.Request) string, options ...Option) (func(http.Handler) http.Handler, error) {
	m, err := newMiddleware(client, name, user, forDoubleClick, options)
	if err != nil {
		return nil, err
	}
	m.replays = m.maxWait > 0
	return m.wrapUnsafeMethods(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		userID := user(r)
		if userID == "" {
			next.ServeHTTP(w, r)
		} else if request, ok := m.readRequest(w, r); ok {
			m.serveOnce(w, request, next, claimRequest{escapedID: "click:" + computeDigest(userID, request.fingerprint)})
		}
	}), nil
}

// Idempotency returns middleware that runs a request once for each user and Idempotency-Key header. For 24 hours a
// retry gets the first response, without its cookies. A retry that comes while the first is running gets 409, and
// the same key on another method, URL or body 422. While Redis fails the answer is 503.
//
// user names who sent a request, and must not take the client's word for it. Requests with an empty user, no key
// or a safe method pass untouched.
func Idempotency(client *loader.Client, name string, user func(*http.Request) string, options ...Option) (func(http.Handler) http.Handler, error) {
	m, err := newMiddleware(client, name, user, forIdempotency, options)
	if err != nil {
		return nil, err
	}
	m.replays = true
	warnOfEmptyUser := sync.OnceFunc(func() {
		m.client.GetLogger().Warn("sluice: a request with an Idempotency-Key has no user, and runs unguarded", "guard", name)
	})
	return m.wrapUnsafeMethods(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		key, ok := m.readKey(w, r)
		if !ok {
			return
		}
		if key == "" {
			next.ServeHTTP(w, r)
		} else if userID := user(r); userID == "" {
			warnOfEmptyUser()
			next.ServeHTTP(w, r)
		} else if request, ok := m.readRequest(w, r); ok {
			work := claimRequest{escapedID: "key:" + computeDigest(userID, key), fingerprint: request.fingerprint}
			if normalized, ok := computeJSONFingerprint(request); ok {
				work.fingerprint, work.rawFingerprint = normalized, request.fingerprint
			}
			m.serveOnce(w, request, next, work)
		}
	}), nil
}

// middleware is what DoubleClick and Idempotency share.
type middleware struct {
	*Guard
	// replays says that a duplicate gets the first response, and not 409.
	replays bool
}

func newMiddleware(client *loader.Client, name string, user func(*http.Request) string, constructor constructorSet, options []Option) (*middleware, error) {
	if user == nil {
		return nil, newArgumentError("the function that names a request's user is nil")
	}
	guard, err := newGuard(client, name, constructor, options)
	return &middleware{Guard: guard}, err
}

func (m *middleware) wrapUnsafeMethods(guard func(http.ResponseWriter, *http.Request, http.Handler)) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch r.Method {
			case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, "QUERY":
				next.ServeHTTP(w, r)
			default:
				guard(w, r, next)
			}
		})
	}
}

func isFailure(status int, _ http.Header) bool { return status >= http.StatusBadRequest }

// isRetryableResponse leaves out a bare 503, which http.TimeoutHandler sends while the work goes on.
func isRetryableResponse(status int, header http.Header) bool {
	return status == http.StatusUnauthorized || status == http.StatusTooManyRequests ||
		isFailure(status, header) && header.Get("Retry-After") != ""
}

// serveOnce runs the handler if the request is the first attempt at work, and otherwise replays or refuses.
func (m *middleware) serveOnce(w http.ResponseWriter, r request, next http.Handler, work claimRequest) {
	ctx, cancel := m.withGracePeriod(r.Context())
	defer cancel(context.Canceled)
	if !m.failOpen {
		work.onLost = cancel
	}
	// A browser drops its first request when it sends the second. That must not release a claim that the
	// second may have been refused for, but it does end a wait for another's.
	claim, err := m.acquireClaim(ctx, r.Context(), work)
	if err == nil {
		m.runHandler(ctx, w, r, next, claim)
		return
	}

	refusal := Refusal{Status: http.StatusConflict, Err: err}
	switch done, isDone := errors.AsType[*DoneError](err); {
	case isDone && m.replays && len(done.Result) > 0:
		m.replayResponse(w, r.Request, done.Result)
		return
	case isDone:
		refusal.Detail = "The same request has just been carried out."
	case errors.Is(err, ErrMismatch):
		refusal.Status, refusal.Detail = http.StatusUnprocessableEntity, "This Idempotency-Key was used for another method, URL or body."
	case errors.Is(err, ErrInProgress):
		refusal.Detail = "The same request is being carried out."
		problem.RetryAfter(w.Header(), time.Second)
	case m.failOpen && ctx.Err() == nil:
		m.logWarning("Redis failed, so duplicate requests run", err)
		m.client.EmitEvent(r.Context(), observe.Event{Kind: observe.Fallback, Family: scriptName, Name: m.name, Outcome: observe.Allowed, Err: err})
		r.callHandler(r.Context(), next, w)
		return
	default:
		m.logWarning("Redis failed, so guarded requests get 503", err)
		refusal.Status, refusal.Detail = http.StatusServiceUnavailable, "The request could not be checked against earlier ones. Send it again later."
		problem.RetryAfter(w.Header(), time.Second)
	}
	m.refuse(w, r.Request, refusal)
}

// withGracePeriod returns a context with the values and deadline of a request's, which lasts for the grace period
// after the client has disconnected. If the handler were cancelled, the retry would find the work partly done, or
// get a stored "context canceled" error.
func (m *middleware) withGracePeriod(request context.Context) (context.Context, context.CancelCauseFunc) {
	ctx, dropDeadline := context.WithoutCancel(request), func() {}
	if deadline, ok := request.Deadline(); ok {
		ctx, dropDeadline = context.WithDeadline(ctx, deadline)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(request, func() {
		_ = clock.Sleep(ctx, m.client.GetClock(), m.grace) // if ctx ends first, the cancel does nothing
		cancel(context.Cause(request))
	})
	return ctx, func(cause error) {
		stop()
		cancel(cause)
		dropDeadline()
	}
}

func (m *middleware) replayResponse(w http.ResponseWriter, r *http.Request, stored []byte) {
	response, err := parseResponse(stored)
	if err != nil {
		m.logWarning("a stored response cannot be read", err)
		m.refuse(w, r, Refusal{http.StatusInternalServerError, "The request has been carried out, but its response cannot be read.", err})
		return
	}
	response.applyHeaders(w.Header())
	w.Header().Set("Idempotent-Replayed", "true")
	if response.partial {
		detail := fmt.Sprintf("The request has been carried out, with status %d, but its response was not kept.", response.status)
		if response.status == unobservedStatus {
			detail = "The request has been passed to its handler, but the server could not record the response."
		}
		m.refuse(w, r, Refusal{http.StatusGone, detail, ErrDone})
		return
	}
	w.WriteHeader(response.status)
	_, _ = w.Write(response.body) // the client can ask again
}
