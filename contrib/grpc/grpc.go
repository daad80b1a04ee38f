// Package sluicegrpc applies Sluice's rate limits in gRPC server interceptors.
//
// The enforcer sees a call as an HTTP request: the metadata are its headers, the full method name is its path and
// route, and the peer is its remote address. A call over a limit ends with RESOURCE_EXHAUSTED and a RetryInfo detail.
// Under CountFailures a call has failed if its handler panics or returns an error.
package sluicegrpc

import (
	"context"
	"net/http"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sluice/sluice/internal/adapter"
	"github.com/sluice/sluice/ratelimit"
)

// LimitUnary returns an interceptor that applies enforcer's limits to each unary call.
func LimitUnary(enforcer *ratelimit.HTTPEnforcer) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (response any, err error) {
		err = adapter.ServeRPC(ctx, enforcer, newRPC(ctx, info.FullMethod, request), func(ctx context.Context) (err error) {
			response, err = handler(ctx, request)
			return err
		})
		return response, err
	}
}

// LimitStream returns an interceptor that applies enforcer's limits when a stream opens. The stream holds its
// in-flight slots until its handler returns. To charge for messages, the handler calls ratelimit.ReportCost.
func LimitStream(enforcer *ratelimit.HTTPEnforcer) grpc.StreamServerInterceptor {
	return func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		return adapter.ServeRPC(stream.Context(), enforcer, newRPC(stream.Context(), info.FullMethod, nil), func(ctx context.Context) error {
			return handler(server, &contextStream{stream, ctx})
		})
	}
}

// GetMessage returns the request message of a unary call, in a callback such as that of ratelimit.ByFunc or
// ratelimit.CostBy. It returns nil for a stream.
func GetMessage(r *http.Request) any { return adapter.GetValue[any](r) }

type contextStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s *contextStream) Context() context.Context { return s.ctx }

func newRPC(ctx context.Context, fullMethod string, message any) adapter.RPC {
	call := adapter.RPC{Procedure: fullMethod, Header: http.Header{}, Message: message, NewError: newError}
	incoming, _ := metadata.FromIncomingContext(ctx)
	for name, values := range incoming {
		call.Header[http.CanonicalHeaderKey(name)] = values
	}
	call.Host = call.Header.Get(":authority")
	if caller, isKnown := peer.FromContext(ctx); isKnown && caller.Addr != nil {
		call.PeerAddress = caller.Addr.String()
	}
	// The fields are trailers because a client's retry policy does not apply after it has received headers.
	call.AddField = func(name string, values ...string) {
		_ = grpc.SetTrailer(ctx, metadata.MD{name: values}) // fails only if the call has ended
	}
	return call
}

func newError(code uint32, refusal ratelimit.Refusal) error {
	result := status.New(codes.Code(code), refusal.Message())
	if refusal.RetryAfter > 0 {
		if detailed, err := result.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(refusal.RetryAfter)}); err == nil {
			result = detailed
		}
	}
	return result.Err()
}
