// Package sluiceconnect applies Sluice's rate limits in a Connect server interceptor.
package sluiceconnect

import (
	"context"
	"net/http"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connectproto"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sluice/sluice/internal/adapter"
	"github.com/sluice/sluice/ratelimit"
)

// Limit returns an interceptor that applies enforcer's limits to each unary call, and to each stream when it opens.
// A stream holds its in-flight slots until its handler returns.
//
// The enforcer sees a call as an HTTP request with the call's headers and peer address, and the procedure as its path
// and route. A call over a limit ends with CodeResourceExhausted and a RetryInfo detail. Under CountFailures a call has
// failed if its handler panics or returns an error.
func Limit(enforcer *ratelimit.HTTPEnforcer) connect.ServerInterceptor {
	return func(next connect.ServerFunc) connect.ServerFunc {
		return func(ctx context.Context, spec connect.Spec, stream connect.ServerStream) error {
			return adapter.ServeRPC(ctx, enforcer, newRPC(ctx, spec.Procedure), func(ctx context.Context) error {
				return next(ctx, spec, stream)
			})
		}
	}
}

func newRPC(ctx context.Context, procedure string) adapter.RPC {
	info, isKnown := connect.CallInfoForServerContext(ctx)
	if !isKnown {
		info = &connect.CallInfo{}
	}
	call := adapter.RPC{Procedure: procedure, PeerAddress: info.PeerAddr, Header: http.Header{}, NewError: newError}
	for name, values := range info.RequestHeader().All() {
		call.Header[http.CanonicalHeaderKey(name)] = values
	}
	call.Host = call.Header.Get("Host")
	call.AddField = func(name string, values ...string) {
		for _, value := range values {
			info.ResponseHeader().Add(name, value)
		}
	}
	return call
}

func newError(code uint32, refusal ratelimit.Refusal) error {
	result := connect.NewError(connect.Code(code), refusal.Message())
	if refusal.RetryAfter > 0 {
		if detail, err := connectproto.NewErrorDetail(&errdetails.RetryInfo{RetryDelay: durationpb.New(refusal.RetryAfter)}); err == nil {
			result = result.WithDetail(detail)
		}
	}
	return result
}
