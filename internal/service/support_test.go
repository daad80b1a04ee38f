package service_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	descriptorpb "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rlspb "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/sluice/sluice/internal/service"
	"github.com/sluice/sluice/internal/testredis"
)

var userRequest = &rlspb.RateLimitRequest{Domain: "api", Descriptors: []*descriptorpb.RateLimitDescriptor{
	{Entries: []*descriptorpb.RateLimitDescriptor_Entry{{Key: "user", Value: "ada"}}},
}}

const userRequestJSON = `{"domain": "api", "descriptors": [{"entries": [{"key": "user", "value": "ada"}]}]}`

func formatConfig(requestsPerYear int) string {
	return fmt.Sprintf("domain: api\ndescriptors:\n  - key: user\n    rate_limit: {unit: year, requests_per_unit: %d}\n", requestsPerYear)
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func writeFile(t *testing.T, directory, name, text string) (path string) {
	t.Helper()
	path = filepath.Join(directory, name)
	requireNoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	requireNoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// newOptions returns options for a new Redis server, free loopback ports and a limit of 1000 for userRequest.
func newOptions(t *testing.T) (service.Options, *testredis.Server) {
	redisServer := testredis.Start(t)
	return service.Options{
		Redis: redisServer.Admin, Logger: slog.New(slog.NewTextHandler(t.Output(), nil)),
		ConfigPaths: []string{writeFile(t, t.TempDir(), "api.yaml", formatConfig(1000))},
		HTTP:        service.Listener{Address: "127.0.0.1:0"}, GRPC: service.Listener{Address: "127.0.0.1:0"},
	}, redisServer
}

func startService(t *testing.T, options service.Options) *service.Service {
	t.Helper()
	running, err := service.Start(options)
	requireNoError(t, err)
	t.Cleanup(func() { _ = running.Drain(context.Background(), 0) })
	return running
}

// dialGRPC uses no TLS if transport is nil.
func dialGRPC(t *testing.T, running *service.Service, transport credentials.TransportCredentials) *grpc.ClientConn {
	if transport == nil {
		transport = insecure.NewCredentials()
	}
	connection, err := grpc.NewClient(running.GRPCAddress.String(), grpc.WithTransportCredentials(transport))
	requireNoError(t, err)
	t.Cleanup(func() { _ = connection.Close() })
	return connection
}

func sendUserRequest(t *testing.T, connection *grpc.ClientConn) (*rlspb.RateLimitResponse, error) {
	return rlspb.NewRateLimitServiceClient(connection).ShouldRateLimit(t.Context(), userRequest)
}

func waitForLimit(t *testing.T, connection *grpc.ClientConn, expected uint32) {
	t.Helper()
	testredis.WaitUntil(t, fmt.Sprint("a limit of ", expected), func() bool {
		response, err := sendUserRequest(t, connection)
		return err == nil && response.Statuses[0].CurrentLimit.GetRequestsPerUnit() == expected
	})
}

// sendHTTP sends a POST if body is not empty, and otherwise a GET. After a transport error the status is 0.
func sendHTTP(address net.Addr, path, body string) (status int, text string) {
	request, _ := http.NewRequest(http.MethodGet, "http://"+address.String()+path, strings.NewReader(body))
	if body != "" {
		request.Method = http.MethodPost
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	content, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(content)
}

func waitForResponse(t *testing.T, address net.Addr, path string, expectedStatus int, expectedText string) {
	t.Helper()
	testredis.WaitUntil(t, fmt.Sprintf("status %d and %q at %s", expectedStatus, expectedText, path), func() bool {
		status, text := sendHTTP(address, path, "")
		return status == expectedStatus && strings.Contains(text, expectedText)
	})
}
