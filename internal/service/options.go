package service

import (
	"context"
	"log/slog"
	"net/http"
	"net/url"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/service/envoy"
	"github.com/sluice/sluice/internal/yamlfile"
	"github.com/sluice/sluice/loader"
)

// Options configures a Service.
type Options struct {
	// Redis is borrowed: the caller closes it after Drain.
	Redis  redis.UniversalClient
	Prefix string
	Logger *slog.Logger

	// ConfigPaths are files, and directories that are searched for *.yaml and *.yml.
	ConfigPaths []string
	// RuntimeDirectory is envoyproxy/ratelimit's config directory. Every file in it is loaded, and it may be empty.
	RuntimeDirectory string
	// XDS, if not nil, delivers the Envoy domains in place of files.
	XDS *envoy.XDSOptions
	// HealthyWithoutConfig reports the service as healthy before the first xDS response.
	HealthyWithoutConfig bool
	// UnhealthyWithoutDomains reports the service as unhealthy while the config has no Envoy domain.
	UnhealthyWithoutDomains bool
	Envoy                   envoy.Options

	// A listener whose Address is empty is not opened.
	HTTP, GRPC Listener
	// AdminAddress, if not empty, serves health and metrics without TLS.
	AdminAddress string
	// MaxConnectionAge, if not 0, makes gRPC clients reconnect, which spreads them over new instances.
	MaxConnectionAge time.Duration
	// Upstream, if not nil, gives every request on the HTTP listener to the routes handler.
	Upstream *url.URL
	// BuildRoutes is called at the start and for each reload, if there is a routes file or an Upstream.
	// Its handler serves /auth and the paths below it or, with an Upstream, the whole HTTP listener.
	// After an error the previous handler stays in use. It must not require a reachable Redis, since Check calls it.
	BuildRoutes func(context.Context, RoutesInput) (http.Handler, error)
}

// Listener is an address to serve on.
type Listener struct {
	// Address is "host:port" or "unix:PATH".
	Address string
	TLS     TLSFiles
}

// RoutesInput is what Options.BuildRoutes builds a handler from. The context that comes with it ends once the handler
// has been replaced or rejected, or the service has stopped. Requests in progress may outlive it.
type RoutesInput struct {
	// Files are the config files that have a routes key, in order of loading. It may be empty if Upstream is set.
	Files    []*yamlfile.File
	Upstream *url.URL
	// Client reports its events to /metrics.
	Client *loader.Client
	Logger *slog.Logger
}
