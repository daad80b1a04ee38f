package ratelimit

import (
	"errors"
	"fmt"
	"net/http"
	"sync"

	"github.com/sluice/sluice/internal/clientip"
	"github.com/sluice/sluice/internal/problem"
	"github.com/sluice/sluice/internal/uploads"
)

// Middleware limits the requests that reach a handler. With no options each client address is a subject, a
// request costs one unit, a refusal is a 429, and the process decides locally while Redis fails.
//
// An invalid option panics here, when the program starts, as an invalid pattern does in http.Handle. Use
// NewMiddleware where the options come from configuration.
func Middleware(limiter *Limiter, options ...MiddlewareOption) func(http.Handler) http.Handler {
	wrap, err := NewMiddleware(limiter, options...)
	if err != nil {
		panic(err)
	}
	return wrap
}

// NewMiddleware is Middleware, but returns an invalid option as a loader.ErrBadArgument.
func NewMiddleware(limiter *Limiter, options ...MiddlewareOption) (func(http.Handler) http.Handler, error) {
	h, err := NewHTTPEnforcer(limiter, options...)
	if err != nil {
		return nil, err
	}
	return h.Wrap, nil
}

// HTTPEnforcer is an Enforcer with the middleware's subjects, header fields and refusal body. Use it in place
// of Middleware where handlers are not http.Handlers, so that the caller has to report the outcome.
type HTTPEnforcer struct {
	enforcer        *Enforcer
	layers          []*httpLayer
	getGroup        func(*http.Request) string
	allowsCrossSlot bool
	proxies         clientip.Resolver
	ipv6Bits        int
	fieldStyle      FieldStyle
	writeRefusal    func(http.ResponseWriter, *http.Request, Refusal)

	ignoredHeaderLogged, unknownStatusLogged sync.Once
}

// An httpLayer is one limiter of a middleware, and how a request becomes its Layer.
type httpLayer struct {
	limiter             *Limiter
	subjectParts        []subjectPart
	getCost             func(*http.Request) int64
	getRule             func(*http.Request) Rule
	shouldSkip          func(*http.Request) bool
	reportShadowRefusal func(*http.Request, Refusal) // nil if the layer is enforced
	countsFailures      bool
	isEstimated         bool
	label               string // the layer's name in the RateLimit fields
}

// Wrap returns next behind the limits.
func (h *HTTPEnforcer) Wrap(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		d := h.checkRequest(w, r, next)
		if !d.Allowed {
			return
		}
		derived := r.WithContext(d.Context())
		defer func() {
			uploads.Remove(derived, r)
			if r.Pattern != derived.Pattern {
				r.Pattern = derived.Pattern // outer middleware reads the route that an inner ServeMux has set
			}
		}()
		if d.countsFailures() {
			h.serveAndReportOutcome(w, derived, next, d)
			return
		}
		defer d.Done(Succeeded)
		next.ServeHTTP(w, derived)
	})
}

// Check decides r and sets the RateLimit fields of w. If the decision is not allowed, the refusal has been
// written to w. Otherwise run the handler with the decision's Context, and call Done.
//
// ByRoute reads r.Pattern, so set that to the router's pattern first.
func (h *HTTPEnforcer) Check(w http.ResponseWriter, r *http.Request) *Decision {
	return h.checkRequest(w, r, nil)
}

func (h *HTTPEnforcer) checkRequest(w http.ResponseWriter, r *http.Request, next http.Handler) *Decision {
	var layerBuffer [4]Layer
	var sourceBuffer [4]*httpLayer
	layers, sources := h.appendLayers(layerBuffer[:0], sourceBuffer[:0], r, next)
	d := h.enforcer.newDecision(r.Context(), layers)
	d.reuseOuterCharges()
	h.enforcer.decideRequest(d)
	if !h.enforcer.isShadow {
		h.writeFields(w.Header(), d.checks, sources)
	}
	switch {
	case !d.Allowed:
		if d.Refusal.RetryAfter > 0 {
			problem.RetryAfter(w.Header(), d.Refusal.RetryAfter)
		}
		h.writeRefusal(w, r, d.Refusal)
	case d.Refusal.Status != 0:
		h.reportShadowRefusal(r, d.Refusal, sources)
	}
	return d
}

// appendLayers appends the layers that apply to r, and to sources the httpLayer of each.
func (h *HTTPEnforcer) appendLayers(layers []Layer, sources []*httpLayer, r *http.Request, next http.Handler) ([]Layer, []*httpLayer) {
	var group, firstSubject string
	isPreflight := isPreflight(r)
	for i, source := range h.layers {
		if source.shouldSkip != nil && source.shouldSkip(r) {
			if i == 0 {
				break
			}
			continue
		}
		layer := Layer{
			Limiter: source.limiter, Subject: firstSubject, Cost: 1,
			CountFailures: source.countsFailures, Estimated: source.isEstimated, Shadow: i > 0 && source.reportShadowRefusal != nil,
		}
		switch {
		case isPreflight:
			layer.Subject = preflightPrefix + h.getAddress(r)
		case i == 0 || source.subjectParts != nil:
			layer.Subject = h.buildSubject(r, next, source.subjectParts)
		}
		if i == 0 {
			firstSubject, group = layer.Subject, h.buildGroup(r)
		}
		if group != "" {
			layer.Limiter = layer.Limiter.InGroup(group)
		}
		if source.getRule != nil {
			layer.Limiter = layer.Limiter.WithRule(source.getRule(r))
		}
		if source.getCost != nil && !isPreflight {
			layer.Cost = source.getCost(r)
		}
		layers, sources = append(layers, layer), append(sources, source)
	}
	return layers, sources
}

func (h *HTTPEnforcer) reportShadowRefusal(r *http.Request, refusal Refusal, sources []*httpLayer) {
	for _, source := range sources {
		if source.reportShadowRefusal != nil && (source == h.layers[0] || refusal.Limiter == "" || refusal.Limiter == source.limiter.name) {
			source.reportShadowRefusal(r, refusal)
			return
		}
	}
	h.logShadowRefusal(r, refusal) // ShadowAll has no callback
}

func (h *HTTPEnforcer) logShadowRefusal(r *http.Request, refusal Refusal) {
	h.enforcer.client.GetLogger().InfoContext(r.Context(), "sluice: a rate limit in shadow mode would have refused a request",
		"limiter", refusal.Limiter, "status", refusal.Status, "method", r.Method, "route", r.Pattern)
}

// Message describes the refusal for the client. It names the limiter, and never includes Err.
func (r Refusal) Message() string {
	switch {
	case r.Status == http.StatusTooManyRequests && r.RetryAfter == 0:
		return fmt.Sprintf("The rate limit %q allows no requests.", r.Limiter)
	case r.Status == http.StatusTooManyRequests:
		return fmt.Sprintf("The rate limit %q is used up. Try again in %d s.", r.Limiter, roundUpToSeconds(r.RetryAfter))
	case errors.Is(r.Err, ErrExceedsCapacity):
		return fmt.Sprintf("The request costs more than the rate limit %q ever allows at once.", r.Limiter)
	case errors.Is(r.Err, ErrInvalidCost):
		return fmt.Sprintf("The request has no valid cost under the rate limit %q.", r.Limiter)
	case errors.Is(r.Err, ErrInvalidSubject):
		return fmt.Sprintf("What identifies the request to the rate limit %q is empty or too long.", r.Limiter)
	}
	return "The request could not be checked against its rate limit."
}

// WriteRefusal writes the status and an RFC 9457 problem body. It is the default of OnRefusal.
func WriteRefusal(w http.ResponseWriter, _ *http.Request, refusal Refusal) {
	problem.Write(w, refusal.Status, refusal.Message())
}
