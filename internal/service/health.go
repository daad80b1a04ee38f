package service

import (
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	rlspb "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/sluice/sluice/ratelimit"
)

const (
	probeInterval = time.Second
	probeTimeout  = 2 * time.Second
)

// grpcHealthNames are the service names that a health check may ask for. envoyproxy/ratelimit uses "ratelimit".
var grpcHealthNames = []string{"", "ratelimit", rlspb.RateLimitService_ServiceDesc.ServiceName}

// newRedisProbe returns a function that runs a read-only script. Unlike PING, that uses the queue, the permissions and
// the script cache that decisions use.
func (s *Service) newRedisProbe() (func() error, error) {
	limiter, err := ratelimit.New(s.client, "sluice-health", ratelimit.FixedWindow(1, time.Second))
	return func() error {
		ctx, cancel := context.WithTimeout(s.ctx, probeTimeout)
		defer cancel()
		_, err := limiter.Peek(ctx, "probe")
		return err
	}, err
}

func (s *Service) monitorRedis(probe func() error) {
	for {
		select {
		case <-time.After(probeInterval):
		case <-s.ctx.Done():
			return
		}
		if err := probe(); s.ctx.Err() == nil {
			s.updateRedisHealth(err)
		}
	}
}

func (s *Service) updateRedisHealth(err error) {
	hadFailed := s.hasRedisFailed.Swap(err != nil)
	s.metrics.redisUp.Set(convertToGauge(err == nil))
	s.publishHealth()
	if err != nil && !hadFailed {
		s.logger.Error("the Redis health check failed", "error", err)
	} else if err == nil && hadFailed {
		s.logger.Info("the Redis health check passes again")
	}
}

// checkHealth returns why the instance should receive no traffic, or nil.
func (s *Service) checkHealth() error {
	switch config := s.envoy.GetConfig(); {
	case s.isDraining.Load():
		return errors.New("the service is draining")
	case s.hasRedisFailed.Load():
		return errors.New("the Redis health check failed")
	case config == nil && !s.options.HealthyWithoutConfig:
		return errors.New("no config has been received from the xDS server")
	case s.options.UnhealthyWithoutDomains && (config == nil || config.DomainCount() == 0):
		return errors.New("the config has no domain")
	}
	return nil
}

// publishHealth copies the result of checkHealth to the gRPC health service.
func (s *Service) publishHealth() {
	status := healthpb.HealthCheckResponse_SERVING
	if s.checkHealth() != nil {
		status = healthpb.HealthCheckResponse_NOT_SERVING
	}
	for _, name := range grpcHealthNames {
		s.grpcHealth.SetServingStatus(name, status)
	}
}

// serveHealth answers with envoyproxy/ratelimit's statuses, 200 and 500.
func (s *Service) serveHealth(w http.ResponseWriter, r *http.Request) {
	if err := s.checkHealth(); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	serveLiveness(w, r)
}

func serveLiveness(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "OK") }
