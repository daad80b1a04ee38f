// Package service is the process behind scriptctl serve: listeners, config loading and reloading, health, metrics and
// shutdown. Each protocol is in a package of its own.
package service

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"

	"github.com/sluice/sluice/internal/service/envoy"
	"github.com/sluice/sluice/loader"
)

// Service is a running instance.
type Service struct {
	// The addresses that the listeners are bound to. Each is nil if that listener is not open.
	HTTPAddress, GRPCAddress, AdminAddress net.Addr

	options Options
	logger  *slog.Logger
	client  *loader.Client
	metrics *metrics
	envoy   *envoy.Server
	routes  atomic.Pointer[routesHandler]

	// watchers are those of the config and of each listener's TLS files.
	watchers       []*fileWatcher
	reloadRequests chan struct{}

	grpcHealth     *health.Server
	hasRedisFailed atomic.Bool
	isDraining     atomic.Bool

	httpServer, adminServer *http.Server
	grpcServer              *grpc.Server
	grpcTLS                 *tls.Config
	listeners               []net.Listener
	// activeRequests counts HTTP handlers, including those of hijacked connections, which Shutdown does not wait for.
	activeRequests atomic.Int64
	failures       chan error

	// ctx is the parent of background tasks and of HTTP requests. It ends when Drain does.
	ctx             context.Context
	cancel          context.CancelFunc
	backgroundTasks sync.WaitGroup
	// streamsContext ends when the listeners close, and with it the streams of gRPC health checks.
	streamsContext context.Context
	cancelStreams  context.CancelFunc
}

// newService loads the config and the TLS files. It opens no socket.
func newService(options Options) (*Service, error) {
	s := &Service{
		options: options, logger: options.Logger, metrics: newMetrics(), grpcHealth: health.NewServer(),
		reloadRequests: make(chan struct{}, 1), failures: make(chan error, 3),
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.streamsContext, s.cancelStreams = context.WithCancel(s.ctx)
	s.client = loader.New(options.Redis, loader.Prefix(options.Prefix), loader.Logger(s.logger), loader.Observer(s.metrics.observeEvent))
	s.envoy = envoy.NewServer(s.client, s.logger, options.Envoy)
	s.metrics.registry.MustRegister(s.envoy)
	err := s.addWatcher("config", s.readConfigFiles, s.applyConfigFiles)
	if err = errors.Join(err, s.createServers()); err != nil {
		s.release()
		return nil, err
	}
	return s, nil
}

// Check returns the errors that Start would find in the config and the TLS files. It does not use Redis.
func Check(options Options) error {
	s, err := newService(options)
	if err == nil {
		s.release()
	}
	return err
}

// Start loads the config and opens the listeners. End the service with Drain.
func Start(options Options) (*Service, error) {
	s, err := newService(options)
	if err != nil {
		return nil, err
	}
	probe, err := s.newRedisProbe()
	if err == nil {
		s.updateRedisHealth(probe())
		err = s.openListeners()
	}
	if err != nil {
		s.release()
		return nil, err
	}
	s.backgroundTasks.Go(func() { s.monitorRedis(probe) })
	s.backgroundTasks.Go(s.watchFiles)
	if options.XDS != nil {
		s.backgroundTasks.Go(func() {
			s.envoy.WatchXDS(s.ctx, *options.XDS, func(err error) { s.reportReload("xds", err) })
		})
	}
	return s, nil
}

// Failures delivers the error of a listener that has stopped accepting connections.
func (s *Service) Failures() <-chan error { return s.failures }

// Drain stops the service. It fails health checks and keeps serving for delay, so that load balancers can remove
// the instance. Then it closes the listeners and waits for the requests in progress. If ctx ends first, it aborts
// them and returns ctx's error.
func (s *Service) Drain(ctx context.Context, delay time.Duration) error {
	s.isDraining.Store(true)
	s.grpcHealth.Shutdown()
	s.logger.Info("draining", "delay", delay.String())
	select {
	case <-time.After(delay):
	case <-ctx.Done():
	}
	err := s.stopServers(ctx)
	s.release()
	return err
}

func (s *Service) release() {
	s.cancel()
	for _, listener := range s.listeners {
		_ = listener.Close()
	}
	s.backgroundTasks.Wait()
	_ = s.client.Close()
}
