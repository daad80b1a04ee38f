package sluiceconnect_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"connectrpc.com/connect/v2/connectproto"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/protobuf/types/known/emptypb"

	sluiceconnect "github.com/sluice/sluice/contrib/connect"
	"github.com/sluice/sluice/internal/adapter/adaptertest"
	"github.com/sluice/sluice/ratelimit"
)

func runRPCTests(t *testing.T, streamType connect.StreamType, callMethod func(context.Context, *connect.Client, connect.Spec) error) {
	spec := connect.Spec{Procedure: "/test.Service/Method", StreamType: streamType}
	adaptertest.RunRPCTests(t, func(t *testing.T, enforcer *ratelimit.HTTPEnforcer, handler func(context.Context) error) func(string) adaptertest.RPCResult {
		server, mux := connect.NewServer(sluiceconnect.Limit(enforcer)), http.NewServeMux()
		server.Register(connect.Method{Spec: spec, Handler: func(ctx context.Context, _ connect.Spec, stream connect.ServerStream) error {
			if err := errors.Join(stream.Receive(&emptypb.Empty{}), handler(ctx)); err != nil {
				return err
			}
			return stream.Send(&emptypb.Empty{})
		}})
		connecthttp.Mount(mux, server)
		httpServer := httptest.NewServer(mux)
		t.Cleanup(httpServer.Close)
		client := connect.NewClient(connecthttp.NewTransport(httpServer.Client(), httpServer.URL))

		return func(user string) adaptertest.RPCResult {
			ctx, info := connect.NewClientContext(t.Context())
			info.RequestHeader().Set("X-User", user)
			err := callMethod(ctx, client, spec)
			result := adaptertest.RPCResult{HasRateLimitField: info.ResponseHeader().Has("RateLimit")}
			if rpcErr, isRPCError := errors.AsType[*connect.Error](err); isRPCError {
				result.Code = uint32(rpcErr.Code())
				for _, detail := range rpcErr.Details() {
					message, err := connectproto.UnmarshalErrorDetail(detail)
					adaptertest.RequireNoError(t, err)
					result.RetryDelay = message.(*errdetails.RetryInfo).GetRetryDelay().AsDuration()
				}
			} else {
				adaptertest.RequireNoError(t, err)
			}
			return result
		}
	})
}

func TestLimitUnary(t *testing.T) {
	runRPCTests(t, connect.StreamTypeUnary, func(ctx context.Context, client *connect.Client, spec connect.Spec) error {
		return client.CallUnary(ctx, spec, &emptypb.Empty{}, &emptypb.Empty{})
	})
}

func TestLimitStream(t *testing.T) {
	runRPCTests(t, connect.StreamTypeServer, func(ctx context.Context, client *connect.Client, spec connect.Spec) error {
		stream, err := client.CallServerStream(ctx, spec, &emptypb.Empty{})
		if err != nil {
			return err
		}
		defer stream.Close()
		for err == nil {
			err = stream.Receive(&emptypb.Empty{})
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	})
}
