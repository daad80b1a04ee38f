// Package adapter has the logic that several modules in contrib share. It imports no framework.
package adapter

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"strings"

	"github.com/sluice/sluice/ratelimit"
)

type valueKey struct{}

// PrepareRequest returns a copy of r that carries value for GetValue, and routePattern for ratelimit.ByRoute.
// Requests without a route share one pattern, so that a client gains no allowance by varying the path.
func PrepareRequest(r *http.Request, routePattern string, value any) *http.Request {
	r = r.WithContext(context.WithValue(r.Context(), valueKey{}, value))
	r.Pattern = cmp.Or(routePattern, "unmatched")
	return r
}

// GetValue returns the value given to PrepareRequest, or the zero T.
func GetValue[T any](r *http.Request) T {
	value, _ := r.Context().Value(valueKey{}).(T)
	return value
}

// GetOutcome classifies a request whose handler has returned. A handler that wrote no response before ctx ended has
// failed, because it may have returned without checking the credentials.
func GetOutcome(ctx context.Context, status int, isWritten, hasError bool) ratelimit.Outcome {
	if hasError || !isWritten && ctx.Err() != nil {
		return ratelimit.Failed
	}
	return ratelimit.OutcomeOf(status)
}

// Response is an http.ResponseWriter that stores what it is given.
type Response struct {
	Headers http.Header
	Status  int // 0 until it is written
	Body    []byte
}

// Header implements http.ResponseWriter.
func (r *Response) Header() http.Header { return r.Headers }

// WriteHeader implements http.ResponseWriter.
func (r *Response) WriteHeader(status int) { r.Status = cmp.Or(r.Status, status) }

// Write implements http.ResponseWriter.
func (r *Response) Write(data []byte) (int, error) {
	r.WriteHeader(http.StatusOK)
	r.Body = append(r.Body, data...)
	return len(data), nil
}

// RPC is one unary call or one stream, of gRPC or Connect.
type RPC struct {
	// Procedure is "/package.Service/Method".
	Procedure   string
	PeerAddress string
	Host        string
	Header      http.Header
	// Message is what GetValue returns to the enforcer's callbacks.
	Message any
	// AddField adds a RateLimit or Retry-After field to the response metadata.
	AddField func(name string, values ...string)
	// NewError converts a refusal to the protocol's error. code is a gRPC status code.
	NewError func(code uint32, refusal ratelimit.Refusal) error
}

// rpcCodes maps Refusal.Status to a gRPC status code. Connect has the same numbers.
var rpcCodes = map[int]uint32{
	http.StatusBadRequest:          3,  // INVALID_ARGUMENT
	http.StatusTooManyRequests:     8,  // RESOURCE_EXHAUSTED
	http.StatusInternalServerError: 13, // INTERNAL
	http.StatusServiceUnavailable:  14, // UNAVAILABLE
}

// ServeRPC presents call to enforcer as an HTTP request, and runs handler if it is allowed. The call has failed if
// handler returns an error or panics.
func ServeRPC(ctx context.Context, enforcer *ratelimit.HTTPEnforcer, call RPC, handler func(context.Context) error) error {
	request := &http.Request{
		Method: http.MethodPost, URL: &url.URL{Path: call.Procedure}, RemoteAddr: call.PeerAddress,
		Host: call.Host, Header: call.Header, Body: http.NoBody,
	}
	response := &Response{Headers: http.Header{}}
	decision := enforcer.Check(response, PrepareRequest(request.WithContext(ctx), call.Procedure, call.Message))
	defer decision.Done(ratelimit.Failed)
	for name, values := range response.Headers {
		// The other fields describe the body of an HTTP refusal, which is discarded.
		if name = strings.ToLower(name); name == "retry-after" || strings.Contains(name, "ratelimit") {
			call.AddField(name, values...)
		}
	}
	if !decision.Allowed {
		return call.NewError(rpcCodes[decision.Refusal.Status], decision.Refusal)
	}
	err := handler(decision.Context())
	if err == nil {
		decision.Done(ratelimit.Succeeded)
	}
	return err
}
