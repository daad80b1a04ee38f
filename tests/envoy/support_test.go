// Package envoy_test compares the service with envoyproxy/ratelimit, which it builds from that project's Go module.
package envoy_test

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	rlspb "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/sluice/sluice/internal/service"
	"github.com/sluice/sluice/internal/testredis"
)

func runGo(t *testing.T, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	command := exec.Command("go", args...)
	command.Stderr = &stderr
	output, err := command.Output()
	if err != nil {
		t.Fatalf("go %v: %v\n%s", args, err, &stderr)
	}
	return strings.TrimSpace(string(output))
}

// buildPeerTool returns the path of one of the commands that go.mod lists as tools.
func buildPeerTool(t *testing.T, name string) string { return runGo(t, "tool", "-n", name) }

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// endpoint is a running rate limit service.
type endpoint struct {
	rlspb.RateLimitServiceClient
	baseURL string
}

func connectEndpoint(t *testing.T, httpAddress, grpcAddress string) endpoint {
	connection, err := grpc.NewClient(grpcAddress, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	requireNoError(t, err)
	t.Cleanup(func() { _ = connection.Close() })
	testredis.WaitUntil(t, "a passing health check", func() bool {
		response, err := http.Get("http://" + httpAddress + "/healthcheck")
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
	})
	return endpoint{rlspb.NewRateLimitServiceClient(connection), "http://" + httpAddress}
}

// startServices starts both services on one Redis, with the same config files and environment.
// peerVariable, if not empty, is added for the peer alone.
func startServices(t *testing.T, files map[string]string, peerVariable string, variables ...string) (peer, sluice endpoint) {
	root, redisServer := t.TempDir(), testredis.Start(t)
	directory := filepath.Join(root, "ratelimit", "config")
	requireNoError(t, os.MkdirAll(directory, 0o700))
	for name, text := range files {
		requireNoError(t, os.WriteFile(filepath.Join(directory, name), []byte(text), 0o600))
	}
	variables = append(variables,
		"RUNTIME_ROOT="+root, "RUNTIME_SUBDIRECTORY=ratelimit", "RUNTIME_WATCH_ROOT=false",
		"REDIS_SOCKET_TYPE=tcp", "REDIS_URL="+redisServer.Addr, "USE_STATSD=false", "DISABLE_STATS=true",
		"HOST=127.0.0.1", "GRPC_HOST=127.0.0.1", "DEBUG_HOST=127.0.0.1", "DEBUG_PORT=0")
	return startPeer(t, append(strings.Fields(peerVariable), variables...)), startSluice(t, redisServer, variables)
}

func startPeer(t *testing.T, variables []string) endpoint {
	command := exec.CommandContext(t.Context(), buildPeerTool(t, "service_cmd"))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	requireNoError(t, listener.Close())
	socketDirectory, err := os.MkdirTemp("", "peer") //nolint:usetesting // t.TempDir can exceed the length limit of a socket path
	requireNoError(t, err)
	socketPath := filepath.Join(socketDirectory, "grpc")
	command.Env = append([]string{fmt.Sprint("PORT=", listener.Addr().(*net.TCPAddr).Port), "GRPC_UDS=" + socketPath}, variables...)
	command.Stderr = t.Output()
	requireNoError(t, command.Start())
	t.Cleanup(func() {
		_ = command.Wait()
		_ = os.RemoveAll(socketDirectory)
	})
	return connectEndpoint(t, listener.Addr().String(), "unix:"+socketPath)
}

func startSluice(t *testing.T, redisServer *testredis.Server, variables []string) endpoint {
	environment, err := service.ReadEnvironment(append([]string{"PORT=0", "GRPC_PORT=0"}, variables...))
	requireNoError(t, err)
	options := environment.Options
	options.Redis, options.Logger = redisServer.Admin, slog.New(slog.DiscardHandler)
	running, err := service.Start(options)
	requireNoError(t, err)
	t.Cleanup(func() { _ = running.Drain(context.Background(), 0) })
	return connectEndpoint(t, running.HTTPAddress.String(), running.GRPCAddress.String())
}
