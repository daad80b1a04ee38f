package service_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/sluice/sluice/internal/service"
	"github.com/sluice/sluice/internal/service/envoy"
)

func TestJSONStatuses(t *testing.T) {
	t.Parallel()
	options, _ := newOptions(t)
	options.ConfigPaths = []string{writeFile(t, t.TempDir(), "api.yaml", formatConfig(1))}
	running := startService(t, options)
	for _, step := range []struct {
		body, expectedText string
		expectedStatus     int
	}{
		{userRequestJSON, `"OK"`, 200},
		{userRequestJSON, `"OVER_LIMIT"`, 429},
		{`{"domain": "api"}`, "1 to 1024 descriptors", 400},
		{"{", "not a RateLimitRequest", 400},
		{strings.Repeat(" ", envoy.MaxRequestBytes+1), "exceeds 1048576 bytes", 413},
	} {
		if status, text := sendHTTP(running.HTTPAddress, "/json", step.body); status != step.expectedStatus || !strings.Contains(text, step.expectedText) {
			t.Errorf("status %d and %q, expected %d and %q", status, text, step.expectedStatus, step.expectedText)
		}
	}
	waitForResponse(t, running.HTTPAddress, "/metrics", 200, `sluice_envoy_hits_total{domain="api",limit="user",outcome="over_limit"} 1`)
}

func TestConfigMapSwapReloadsAndInvalidConfigIsRejected(t *testing.T) {
	t.Parallel()
	options, _ := newOptions(t)
	volume := t.TempDir()
	publishVersion := func(version, text string) {
		writeFile(t, volume, version+"/api.yaml", text)
		requireNoError(t, os.Symlink(version, filepath.Join(volume, "..data_tmp")))
		requireNoError(t, os.Rename(filepath.Join(volume, "..data_tmp"), filepath.Join(volume, "..data")))
	}
	publishVersion("..1", formatConfig(1000))
	requireNoError(t, os.Symlink("..data/api.yaml", filepath.Join(volume, "api.yaml")))
	options.ConfigPaths = []string{volume}
	running := startService(t, options)
	connection := dialGRPC(t, running, nil)
	waitForLimit(t, connection, 1000)

	publishVersion("..2", formatConfig(2000))
	waitForLimit(t, connection, 2000)
	publishVersion("..3", formatConfig(3000)+"    unknown: 1\n")
	waitForResponse(t, running.HTTPAddress, "/metrics", 200, `sluice_last_reload_successful{source="config"} 0`)
	if response, err := sendUserRequest(t, connection); err != nil || response.Statuses[0].LimitRemaining > 1997 || response.Statuses[0].CurrentLimit.RequestsPerUnit != 2000 {
		t.Errorf("expected the limit of 2000 with earlier hits counted: %v, %v", response, err)
	}
	publishVersion("..4", formatConfig(4000))
	waitForLimit(t, connection, 4000)
}

func TestCheckReportsEveryFile(t *testing.T) {
	t.Parallel()
	options, _ := newOptions(t)
	directory := t.TempDir()
	options.ConfigPaths = []string{directory}
	if err := service.Check(options); err == nil || !strings.Contains(err.Error(), "has no *.yaml") {
		t.Errorf("empty directory: %v", err)
	}
	writeFile(t, directory, "a.yaml", formatConfig(1))
	writeFile(t, directory, "nested/b.YML", formatConfig(1))
	writeFile(t, directory, "c.yaml", "name: x\n")
	writeFile(t, directory, "README.md", "not a config")
	lines := strings.Split(strings.ReplaceAll(service.Check(options).Error(), directory+"/", ""), "\n")
	if len(lines) != 2 || !strings.HasPrefix(lines[0], "c.yaml: expected a top-level key") ||
		!strings.HasPrefix(lines[1], `nested/b.YML:1: domain "api" is already defined at a.yaml:1`) {
		t.Errorf("errors: %q", lines)
	}
}

func TestRedisFailureIsAnErrorAndFailsHealthChecks(t *testing.T) {
	t.Parallel()
	options, redisServer := newOptions(t)
	running := startService(t, options)
	connection := dialGRPC(t, running, nil)
	watch, err := healthpb.NewHealthClient(connection).Watch(t.Context(), &healthpb.HealthCheckRequest{Service: "ratelimit"})
	requireNoError(t, err)
	waitForStatus := func(expected healthpb.HealthCheckResponse_ServingStatus) {
		for response := new(healthpb.HealthCheckResponse); response.Status != expected; {
			response, err = watch.Recv()
			requireNoError(t, err)
		}
	}
	waitForStatus(healthpb.HealthCheckResponse_SERVING)

	redisServer.Kill()
	if _, err := sendUserRequest(t, connection); status.Code(err) != codes.Unavailable && status.Code(err) != codes.DeadlineExceeded {
		t.Errorf("gRPC error %v, expected UNAVAILABLE or DEADLINE_EXCEEDED", err)
	}
	if status, text := sendHTTP(running.HTTPAddress, "/json", userRequestJSON); status != 503 {
		t.Errorf("status %d and %q, expected 503", status, text)
	}
	waitForStatus(healthpb.HealthCheckResponse_NOT_SERVING)
	waitForResponse(t, running.HTTPAddress, "/healthcheck", 500, "Redis")
	waitForResponse(t, running.HTTPAddress, "/livez", 200, "OK")

	redisServer.Restart()
	waitForStatus(healthpb.HealthCheckResponse_SERVING)
	waitForLimit(t, connection, 1000)
}

func TestDrainCompletesRequestsInProgress(t *testing.T) {
	t.Parallel()
	options, redisServer := newOptions(t)
	running := startService(t, options)
	connection := dialGRPC(t, running, nil)
	watch, err := healthpb.NewHealthClient(connection).Watch(t.Context(), &healthpb.HealthCheckRequest{})
	requireNoError(t, err)
	_, err = watch.Recv()
	requireNoError(t, err)

	var tasks sync.WaitGroup
	tasks.Go(func() {
		if err := running.Drain(t.Context(), 2*time.Second); err != nil {
			t.Errorf("Drain: %v", err)
		}
	})
	waitForResponse(t, running.HTTPAddress, "/healthcheck", 500, "draining")
	// The requests start during the delay, and Redis answers only after the listeners have closed.
	requireNoError(t, redisServer.Admin.Do(t.Context(), "client", "pause", 2300).Err())
	for range 10 {
		tasks.Go(func() {
			if _, err := sendUserRequest(t, connection); err != nil {
				t.Errorf("gRPC: %v", err)
			}
		})
		tasks.Go(func() {
			if status, text := sendHTTP(running.HTTPAddress, "/json", userRequestJSON); status != 200 {
				t.Errorf("/json: status %d, %s", status, text)
			}
		})
	}
	tasks.Wait()
	if status, _ := sendHTTP(running.HTTPAddress, "/livez", ""); status != 0 {
		t.Errorf("status %d after Drain, expected a closed listener", status)
	}
}

func TestUpstreamGetsEveryPathAndDrainTimesOut(t *testing.T) {
	t.Parallel()
	options, _ := newOptions(t)
	options.Upstream, options.AdminAddress = &url.URL{}, "127.0.0.1:0"
	requestStarted := make(chan struct{})
	options.BuildRoutes = func(context.Context, service.RoutesInput) (http.Handler, error) {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if _, _ = io.WriteString(w, "site"); r.URL.Path == "/endless" {
				close(requestStarted)
				<-r.Context().Done()
			}
		}), nil
	}
	running := startService(t, options)
	waitForResponse(t, running.HTTPAddress, "/metrics", 200, "site")
	waitForResponse(t, running.AdminAddress, "/metrics", 200, "sluice_redis_up 1")

	go sendHTTP(running.HTTPAddress, "/endless", "")
	<-requestStarted
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if err := running.Drain(ctx, 0); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("Drain returned %v, expected a timeout", err)
	}
}
