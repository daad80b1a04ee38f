package servecmd

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/internal/service"
)

type serveFlags struct {
	configPaths              []string
	http, grpc               service.Listener
	adminAddress, upstream   string
	logLevel, logFormat      string
	drainDelay, drainTimeout cli.Duration
	check, embedded          bool
}

func (f *serveFlags) register(command *cobra.Command) {
	f.drainDelay, f.drainTimeout = cli.Duration(5*time.Second), cli.Duration(20*time.Second)
	flags := command.Flags()
	flags.SortFlags = false
	flags.StringArrayVar(&f.configPaths, "config", nil, "a config file, or a directory of *.yaml files; may be repeated")
	flags.BoolVar(&f.check, "check", false, "validate the config and exit, without Redis")
	flags.BoolVar(&f.embedded, "embedded", false, "use an in-process Redis whose state is neither shared nor kept")
	flags.StringVar(&f.http.Address, "listen", "", "the HTTP address: HOST:PORT, unix:PATH or off (default 127.0.0.1:8080)")
	flags.StringVar(&f.grpc.Address, "grpc-listen", "", "the gRPC address (default 127.0.0.1:8081; off with --upstream)")
	flags.StringVar(&f.upstream, "upstream", "", "the URL of a site to serve on --listen as a reverse proxy")
	flags.StringVar(&f.adminAddress, "admin-listen", "", "an address for health and metrics (default off; 127.0.0.1:9090 with --upstream)")
	for prefix, files := range map[string]*service.TLSFiles{"": &f.http.TLS, "grpc-": &f.grpc.TLS} {
		flags.StringVar(&files.Certificate, prefix+"tls-cert", "", "the PEM certificate chain for --"+prefix+"listen")
		flags.StringVar(&files.Key, prefix+"tls-key", "", "the PEM key of --"+prefix+"tls-cert")
		flags.StringVar(&files.CA, prefix+"tls-client-ca", "", "require client certificates signed by this PEM authority")
		flags.StringVar(&files.PeerName, prefix+"tls-client-name", "", "require this DNS name or IP address in client certificates")
	}
	flags.Var(&f.drainDelay, "drain-delay", "how long to keep serving after SIGTERM, with health checks failing")
	flags.Var(&f.drainTimeout, "drain-timeout", "how long to wait for requests in progress after that")
	flags.StringVar(&f.logLevel, "log-level", "", "debug, info, warn or error (default info)")
	flags.StringVar(&f.logFormat, "log-format", "", "text or json (default text)")
}

// buildOptions applies the flags over the environment. It sets everything but Options.Redis.
func (f *serveFlags) buildOptions(command *cobra.Command, app *cli.App, environment *service.Environment) (service.Options, error) {
	options := environment.Options
	if len(f.configPaths) > 0 {
		options.ConfigPaths, options.RuntimeDirectory = f.configPaths, ""
	} else if options.RuntimeDirectory == "" && options.XDS == nil {
		return options, errors.New("serve needs --config with a file or directory (or RUNTIME_ROOT, or CONFIG_TYPE=GRPC_XDS_SOTW)")
	}
	if f.embedded && command.Flags().Changed("url") {
		return options, errors.New("--embedded and --url cannot be combined")
	}
	if command.Flags().Changed("prefix") || options.Prefix == "" {
		options.Prefix = app.Prefix
	}
	if f.upstream != "" {
		upstream, err := url.Parse(f.upstream)
		if err != nil || upstream.Scheme != "http" && upstream.Scheme != "https" || upstream.Host == "" {
			return options, fmt.Errorf("--upstream must be a URL such as http://127.0.0.1:3000, not %q", f.upstream)
		}
		options.Upstream, options.GRPC.Address = upstream, ""
		options.AdminAddress = cmp.Or(options.AdminAddress, environment.DefaultAdminAddress)
	}
	overrideListener(&options.HTTP, f.http)
	overrideListener(&options.GRPC, f.grpc)
	options.AdminAddress = overrideAddress(options.AdminAddress, f.adminAddress)

	var err error
	options.Logger, err = newLogger(app, cmp.Or(f.logLevel, environment.LogLevel, "info"), cmp.Or(f.logFormat, environment.LogFormat))
	return options, err
}

// overrideListener replaces each setting separately, so that a new certificate does not drop the client CA.
func overrideListener(listener *service.Listener, flags service.Listener) {
	listener.Address = overrideAddress(listener.Address, flags.Address)
	listener.TLS = service.TLSFiles{
		Certificate: cmp.Or(flags.TLS.Certificate, listener.TLS.Certificate), Key: cmp.Or(flags.TLS.Key, listener.TLS.Key),
		CA: cmp.Or(flags.TLS.CA, listener.TLS.CA), PeerName: cmp.Or(flags.TLS.PeerName, listener.TLS.PeerName),
	}
}

func overrideAddress(address, flag string) string {
	if flag == "off" {
		return ""
	}
	return cmp.Or(flag, address)
}

// logLevels includes the names that envoyproxy/ratelimit's LOG_LEVEL accepts.
var logLevels = map[string]slog.Level{
	"trace": slog.LevelDebug, "debug": slog.LevelDebug, "info": slog.LevelInfo, "warn": slog.LevelWarn, "warning": slog.LevelWarn,
	"error": slog.LevelError, "fatal": slog.LevelError, "panic": slog.LevelError,
}

func newLogger(app *cli.App, levelName, format string) (*slog.Logger, error) {
	level, isKnown := logLevels[strings.ToLower(levelName)]
	if !isKnown {
		return nil, fmt.Errorf("--log-level or LOG_LEVEL must be debug, info, warn or error, not %q", levelName)
	}
	switch options := (&slog.HandlerOptions{Level: level}); {
	case strings.EqualFold(format, "json"), format == "" && app.JSON:
		return slog.New(slog.NewJSONHandler(app.Stderr, options)), nil
	case strings.EqualFold(format, "text"), format == "":
		return slog.New(slog.NewTextHandler(app.Stderr, options)), nil
	}
	return nil, fmt.Errorf("--log-format or LOG_FORMAT must be text or json, not %q", format)
}
