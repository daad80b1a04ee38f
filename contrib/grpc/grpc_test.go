package sluicegrpc_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	sluicegrpc "github.com/sluice/sluice/contrib/grpc"
	"github.com/sluice/sluice/internal/adapter/adaptertest"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
)

type (
	request  = grpc_health_v1.HealthCheckRequest
	response = grpc_health_v1.HealthCheckResponse
)

// healthServer has one unary method and one streaming method.
type healthServer struct {
	grpc_health_v1.UnimplementedHealthServer
	handler func(context.Context) error
}

func (s healthServer) Check(ctx context.Context, _ *request) (*response, error) {
	return &response{}, s.handler(ctx)
}

func (s healthServer) Watch(_ *request, stream grpc.ServerStreamingServer[response]) error {
	return errors.Join(stream.Send(&response{}), s.handler(stream.Context()))
}

func startServer(t *testing.T, enforcer *ratelimit.HTTPEnforcer, handler func(context.Context) error) grpc_health_v1.HealthClient {
	server := grpc.NewServer(grpc.UnaryInterceptor(sluicegrpc.LimitUnary(enforcer)), grpc.StreamInterceptor(sluicegrpc.LimitStream(enforcer)))
	grpc_health_v1.RegisterHealthServer(server, healthServer{handler: handler})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	adaptertest.RequireNoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	connection, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	adaptertest.RequireNoError(t, err)
	t.Cleanup(func() { _ = connection.Close() })
	return grpc_health_v1.NewHealthClient(connection)
}

func runRPCTests(t *testing.T, callMethod func(context.Context, grpc_health_v1.HealthClient, grpc.CallOption) error) {
	adaptertest.RunRPCTests(t, func(t *testing.T, enforcer *ratelimit.HTTPEnforcer, handler func(context.Context) error) func(string) adaptertest.RPCResult {
		client := startServer(t, enforcer, handler)
		return func(user string) adaptertest.RPCResult {
			var trailer metadata.MD
			err := callMethod(metadata.AppendToOutgoingContext(t.Context(), "x-user", user), client, grpc.Trailer(&trailer))
			result := adaptertest.RPCResult{Code: uint32(status.Code(err)), HasRateLimitField: len(trailer.Get("ratelimit")) > 0}
			for _, detail := range status.Convert(err).Details() {
				result.RetryDelay = detail.(*errdetails.RetryInfo).GetRetryDelay().AsDuration()
			}
			return result
		}
	})
}

func TestLimitUnary(t *testing.T) {
	runRPCTests(t, func(ctx context.Context, client grpc_health_v1.HealthClient, option grpc.CallOption) error {
		_, err := client.Check(ctx, &request{}, option)
		return err
	})
}

func TestLimitStream(t *testing.T) {
	runRPCTests(t, func(ctx context.Context, client grpc_health_v1.HealthClient, option grpc.CallOption) error {
		stream, err := client.Watch(ctx, &request{}, option)
		for err == nil {
			_, err = stream.Recv()
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		return err
	})
}

func TestSubjectFromMessage(t *testing.T) {
	byService := ratelimit.ByFunc(func(r *http.Request) string { return sluicegrpc.GetMessage(r).(*request).GetService() })
	enforcer := adaptertest.NewEnforcer(t, testredis.Start(t).Client(), ratelimit.SlidingLog(1, time.Hour), byService)
	client := startServer(t, enforcer, func(context.Context) error { return nil })
	var actual [3]codes.Code
	for i, service := range []string{"a", "b", "a"} {
		_, err := client.Check(t.Context(), &request{Service: service})
		actual[i] = status.Code(err)
	}
	adaptertest.AssertEqual(t, "codes", actual, [3]codes.Code{codes.OK, codes.OK, codes.ResourceExhausted})
}
