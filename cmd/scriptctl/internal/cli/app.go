// Package cli is what scriptctl's command groups share: global flags, the Redis connection, output, exit statuses,
// duration flags and child processes.
package cli

import (
	"context"
	"io"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/spf13/cobra"

	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/sha"
)

// App is the state of one invocation. The flag fields are set before a command's RunE is called.
type App struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer

	Prefix         string
	JSON           bool
	ConnectTimeout time.Duration
	url            string

	// Redis is nil until Connect has succeeded.
	Redis  redis.UniversalClient
	client *loader.Client
}

// A Group returns the top-level commands of one package.
type Group func(*App) []*cobra.Command

// NewRootCommand returns the command tree, with the global flags bound to a.
func NewRootCommand(a *App, groups ...Group) *cobra.Command {
	root := &cobra.Command{
		Use:           "scriptctl",
		Short:         "Load, inspect and run Sluice's Redis scripts",
		Version:       sha.Version,
		SilenceErrors: true,
		SilenceUsage:  true,

		PersistentPreRunE: RejectEmptyFlags,
	}
	a.ConnectTimeout = defaultConnectTimeout
	flags := root.PersistentFlags()
	flags.StringVarP(&a.url, "url", "u", "", "the Redis server (default $REDIS_URL, or redis://localhost:6379)")
	flags.StringVar(&a.Prefix, "prefix", loader.DefaultPrefix, "the prefix of every key and channel")
	flags.BoolVar(&a.JSON, "json", false, "print JSON, for programs")
	flags.Var((*Duration)(&a.ConnectTimeout), "connect-timeout", "how long to wait for the server's first reply")
	for _, newCommands := range groups {
		root.AddCommand(newCommands(a)...)
	}
	return root
}

// Execute runs one command line and returns its exit status.
func (a *App) Execute(ctx context.Context, args []string, groups ...Group) int {
	defer a.disconnect()
	root := NewRootCommand(a, groups...)
	root.SetArgs(args)
	root.SetOut(a.Stdout)
	root.SetErr(a.Stderr)
	rejectUnknownCommands(root)
	return a.reportError(root.ExecuteContext(ctx))
}
