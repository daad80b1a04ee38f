// Package servecmd is scriptctl serve.
package servecmd

import (
	"context"
	"errors"
	"net"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/internal/service"
	"github.com/sluice/sluice/internal/service/gateway"
	"github.com/sluice/sluice/sluicetest"
)

const heapBallastBytes = 24 << 20

// NewCommands returns the serve command.
func NewCommands(app *cli.App) []*cobra.Command {
	flags := &serveFlags{}
	command := &cobra.Command{
		Use:   "serve",
		Short: "Run the service: Envoy's rate limit API, forward authentication or a reverse proxy",
		Long: "Run the service: Envoy's rate limit API, forward authentication or a reverse proxy.\n\n" +
			"It also reads envoyproxy/ratelimit's environment variables. A flag overrides its variable.\n" +
			"Config and TLS files are reloaded when they change, and on SIGHUP.",
		Example: "  scriptctl serve --config ratelimit.yaml\n  scriptctl serve --config sluice.yaml --upstream http://127.0.0.1:3000",
		Args:    cli.RequireArgs(0, 0),
		RunE:    func(command *cobra.Command, _ []string) error { return runServe(command, app, flags) },
	}
	flags.register(command)
	return []*cobra.Command{command}
}

func runServe(command *cobra.Command, app *cli.App, flags *serveFlags) error {
	environment, err := service.ReadEnvironment(os.Environ())
	if err != nil {
		return err
	}
	options, err := flags.buildOptions(command, app, environment)
	if err != nil {
		return err
	}
	options.BuildRoutes = gateway.Build
	for _, warning := range environment.Warnings {
		options.Logger.Warn(warning)
	}
	switch {
	case flags.check:
		return checkConfig(app, options)
	case flags.embedded:
		embedded, err := sluicetest.Start()
		if err != nil {
			return cli.ClassifyError(err)
		}
		defer embedded.Close()
		options.Redis = embedded.Redis
		options.Logger.Warn("using an embedded Redis: its state is not shared with other processes, and is lost on exit")
	default:
		if !command.Flags().Changed("url") && environment.RedisURL != "" {
			if err := command.Flags().Set("url", environment.RedisURL); err != nil {
				return err
			}
		}
		if _, err := app.Connect(command.Context()); err != nil {
			return err
		}
		options.Redis = app.Redis
	}
	return serveUntilSignal(command.Context(), options, flags)
}

func checkConfig(app *cli.App, options service.Options) error {
	options.Redis = redis.NewClient(&redis.Options{Dialer: func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("--check does not connect to Redis")
	}})
	defer options.Redis.Close()
	if err := service.Check(options); err != nil {
		return err
	}
	return app.Print(map[string]bool{"valid": true}, []any{"The config is valid."})
}

func serveUntilSignal(ctx context.Context, options service.Options, flags *serveFlags) error {
	// The live heap is so small that the collector would run many times a second. This allocation, which is never
	// written, raises the heap goal by a fixed amount, where a higher GOGC would multiply a large heap too.
	defer runtime.KeepAlive(make([]byte, heapBallastBytes))
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGINT, syscall.SIGTERM)
	defer signal.Stop(signals)
	running, err := service.Start(options)
	if err != nil {
		return err
	}
	// Only SIGTERM comes from an orchestrator, whose load balancer needs time to remove the instance.
	var delay time.Duration
	for isRunning := true; isRunning; {
		select {
		case received := <-signals:
			if isRunning = received == syscall.SIGHUP; isRunning {
				running.Reload()
			} else if received == syscall.SIGTERM {
				delay = time.Duration(flags.drainDelay)
			}
		case err = <-running.Failures():
			isRunning = false
		case <-ctx.Done():
			isRunning = false
		}
	}
	drainContext, cancel := context.WithTimeout(context.WithoutCancel(ctx), delay+time.Duration(flags.drainTimeout))
	defer cancel()
	drainContext, stop := signal.NotifyContext(drainContext, syscall.SIGINT)
	defer stop()
	if running.Drain(drainContext, delay) != nil {
		options.Logger.Warn("the drain was cut short, and requests in progress were aborted", "cause", context.Cause(drainContext))
	}
	return err
}
