package service

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"

	rlspb "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"

	"github.com/sluice/sluice/internal/service/envoy"
)

const (
	headerTimeout  = 10 * time.Second
	requestTimeout = 30 * time.Second // for the whole request and response, except through the reverse proxy
	// idleTimeout exceeds that of common proxies, so that the proxy is the side that closes an idle connection.
	idleTimeout    = 15 * time.Minute
	maxHeaderBytes = 64 << 10

	// streamWorkerCount goroutines are reused for gRPC requests, which saves growing a new stack for each.
	// A request that finds all of them busy gets a goroutine of its own.
	streamWorkerCount = 512
	// grpcWindowBytes is fixed, which turns off the pings that gRPC sends to estimate a window.
	grpcWindowBytes = 4 << 20
)

func (s *Service) createServers() error {
	httpTLS, httpErr := s.watchTLSFiles("http_tls", s.options.HTTP.TLS, "h2", "http/1.1")
	grpcTLS, grpcErr := s.watchTLSFiles("grpc_tls", s.options.GRPC.TLS, "h2")
	if err := errors.Join(httpErr, grpcErr); err != nil {
		return err
	}
	serveRoutes := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { s.routes.Load().ServeHTTP(w, r) })
	if s.options.Upstream != nil {
		s.httpServer = s.newHTTPServer(serveRoutes, 0)
	} else {
		mux := s.newAdminMux()
		mux.Handle("POST /json", s.envoy)
		// ServeMux would redirect a path such as /auth//login, so /auth bypasses it.
		s.httpServer = s.newHTTPServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/auth" || strings.HasPrefix(r.URL.Path, "/auth/") {
				serveRoutes(w, r)
			} else {
				mux.ServeHTTP(w, r)
			}
		}), requestTimeout)
	}
	s.httpServer.TLSConfig, s.grpcTLS = httpTLS, grpcTLS
	s.adminServer = s.newHTTPServer(s.newAdminMux(), requestTimeout)
	return nil
}

func (s *Service) newAdminMux() *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthcheck", s.serveHealth)
	mux.HandleFunc("GET /livez", serveLiveness)
	mux.Handle("GET /metrics", promhttp.HandlerFor(s.metrics.registry, promhttp.HandlerOpts{}))
	return mux
}

func (s *Service) newHTTPServer(handler http.Handler, timeout time.Duration) *http.Server {
	return &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			s.activeRequests.Add(1)
			defer s.activeRequests.Add(-1)
			// Closing an idle connection races with the client's next request. Closing it with a response does not.
			if s.isDraining.Load() && r.Header.Get("Upgrade") == "" {
				w.Header().Set("Connection", "close")
			}
			handler.ServeHTTP(w, r)
		}),
		ReadHeaderTimeout: headerTimeout, ReadTimeout: timeout, WriteTimeout: timeout, IdleTimeout: idleTimeout,
		MaxHeaderBytes: maxHeaderBytes,
		BaseContext:    func(net.Listener) context.Context { return s.ctx },
		ErrorLog:       slog.NewLogLogger(s.logger.Handler(), slog.LevelWarn),
	}
}

func (s *Service) newGRPCServer() *grpc.Server {
	options := []grpc.ServerOption{
		grpc.MaxRecvMsgSize(envoy.MaxRequestBytes), grpc.MaxHeaderListSize(maxHeaderBytes), grpc.ConnectionTimeout(headerTimeout),
		grpc.NumStreamWorkers(streamWorkerCount),
		grpc.StaticStreamWindowSize(grpcWindowBytes), grpc.StaticConnWindowSize(grpcWindowBytes),
		grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionAge: s.options.MaxConnectionAge}),
		// The default policy disconnects an Envoy that has connection_keepalive set to less than 5 minutes.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second / 2, PermitWithoutStream: true}),
		grpc.StreamInterceptor(s.interceptStream),
	}
	if s.grpcTLS != nil {
		options = append(options, grpc.Creds(credentials.NewTLS(s.grpcTLS)))
	}
	server := grpc.NewServer(options...)
	rlspb.RegisterRateLimitServiceServer(server, s.envoy)
	healthpb.RegisterHealthServer(server, s.grpcHealth)
	reflection.Register(server)
	return server
}

// interceptStream ends a stream when the listeners close. A health watch would otherwise block GracefulStop.
func (s *Service) interceptStream(server any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	ctx, cancel := context.WithCancel(stream.Context())
	defer cancel()
	defer context.AfterFunc(s.streamsContext, cancel)()
	return handler(server, streamWithContext{stream, ctx})
}

type streamWithContext struct {
	grpc.ServerStream
	ctx context.Context
}

func (s streamWithContext) Context() context.Context { return s.ctx }

// openListeners starts to serve only if every address can be bound.
func (s *Service) openListeners() error {
	s.grpcServer = s.newGRPCServer()
	serveHTTP := s.httpServer.Serve
	if s.httpServer.TLSConfig != nil {
		serveHTTP = func(listener net.Listener) error { return s.httpServer.ServeTLS(listener, "", "") }
	}
	var starts []func()
	for _, endpoint := range []struct {
		name, address string
		boundAddress  *net.Addr
		serve         func(net.Listener) error
	}{
		{"http", s.options.HTTP.Address, &s.HTTPAddress, serveHTTP},
		{"grpc", s.options.GRPC.Address, &s.GRPCAddress, s.grpcServer.Serve},
		{"admin", s.options.AdminAddress, &s.AdminAddress, s.adminServer.Serve},
	} {
		if endpoint.address == "" {
			continue
		}
		listener, err := listenOn(endpoint.address)
		if err != nil {
			s.grpcServer.Stop()
			return fmt.Errorf("cannot open the %s listener: %w", endpoint.name, err)
		}
		s.listeners, *endpoint.boundAddress = append(s.listeners, listener), listener.Addr()
		starts = append(starts, func() {
			s.logger.Info("listening", "listener", endpoint.name, "address", listener.Addr().String())
			go func() {
				if err := endpoint.serve(listener); !s.isDraining.Load() {
					s.failures <- fmt.Errorf("the %s listener failed: %w", endpoint.name, err)
				}
			}()
		})
	}
	for _, start := range starts {
		start()
	}
	return nil
}

func listenOn(address string) (net.Listener, error) {
	path, isUnix := strings.CutPrefix(address, "unix:")
	if !isUnix {
		return net.Listen("tcp", address)
	}
	// A process that was killed leaves its socket file behind.
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == os.ModeSocket {
		if connection, err := net.Dial("unix", path); err == nil {
			_ = connection.Close()
		} else if errors.Is(err, syscall.ECONNREFUSED) {
			_ = os.Remove(path)
		}
	}
	return net.Listen("unix", path)
}

// stopServers closes the listeners, and waits for the requests in progress until ctx ends.
func (s *Service) stopServers(ctx context.Context) error {
	s.cancelStreams()
	stopAborting := context.AfterFunc(ctx, func() {
		s.cancel()
		s.grpcServer.Stop()
	})
	var servers sync.WaitGroup
	servers.Go(s.grpcServer.GracefulStop)
	for _, server := range []*http.Server{s.httpServer, s.adminServer} {
		servers.Go(func() {
			if server.Shutdown(ctx) != nil {
				_ = server.Close()
			}
		})
	}
	servers.Wait()
	for s.activeRequests.Load() > 0 && ctx.Err() == nil {
		time.Sleep(10 * time.Millisecond)
	}
	stopAborting()
	return ctx.Err()
}
