// Package lockcmd implements "scriptctl lock".
package lockcmd

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

type app struct{ *cli.App }

// NewCommands is the cli.Group of this package.
func NewCommands(shared *cli.App) []*cobra.Command {
	a := &app{shared}
	return []*cobra.Command{a.newLockCommand()}
}

func (a *app) newLockCommand() *cobra.Command {
	command := &cobra.Command{Use: "lock", Short: "Run a command under a lock, list locks and their holders, or break one"}
	command.AddCommand(a.newRunCommand(), a.newListCommand(), a.newShowCommand(), a.newBreakCommand())
	return command
}

// newNamedCommand makes a command whose one argument names a lock.
func (a *app) newNamedCommand(verb, short string, run func(ctx context.Context, client *loader.Client, name string) error) *cobra.Command {
	return &cobra.Command{
		Use: verb + " NAME", Short: short, Args: cli.RequireArgs(1, 1), ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			client, err := a.Connect(cmd.Context())
			if err != nil {
				return err
			}
			return run(cmd.Context(), client, args[0])
		},
	}
}

func (a *app) newShowCommand() *cobra.Command {
	return a.newNamedCommand("show", "List the holders and waiters of a mutex, read-write lock or semaphore",
		func(ctx context.Context, client *loader.Client, name string) error {
			status, err := lock.Inspect(ctx, client, name)
			if err != nil {
				return cli.ClassifyError(err)
			}
			if !a.JSON {
				fmt.Fprintln(a.Stdout, summarizeLock(name, status))
			}
			return a.Print(status, formatPartyRows(status)...)
		})
}

func summarizeLock(name string, status lock.Status) string {
	summary := fmt.Sprintf("%q: %d holding, %d waiting", name, status.HolderCount, status.WaiterCount)
	if status.HolderCount+status.WaiterCount == 0 {
		summary = fmt.Sprintf("%q is free", name)
	}
	if status.Size > 0 {
		summary += fmt.Sprintf(", size %d", status.Size)
	}
	if status.Pinned {
		summary += " (pinned)"
	}
	if unlisted := status.HolderCount + status.WaiterCount - len(status.Holders) - len(status.Waiters); unlisted > 0 {
		summary += fmt.Sprintf("; %d are not listed", unlisted)
	}
	return summary
}

func formatPartyRows(status lock.Status) (rows [][]any) {
	addRow := func(state string, party lock.Party) {
		if rows == nil {
			rows = [][]any{{"STATE", "MODE", "HOST", "PID", "SINCE", "EXPIRES IN", "FENCE", "LABEL"}}
		}
		mode := string(party.Mode)
		if party.Mode == lock.Permits {
			mode = fmt.Sprintf("%s %d", mode, party.Permits)
		}
		since := fmt.Sprintf("%s (%v)", party.Since.Format(time.RFC3339), status.Now.Sub(party.Since).Round(time.Second))
		remaining := party.Until.Sub(status.Now).Round(100 * time.Millisecond)
		rows = append(rows, []any{state, mode, formatOptional(party.Host), formatOptional(party.PID), since, remaining, formatOptional(party.Fence), party.Label})
	}
	for _, holder := range status.Holders {
		addRow("holds", holder)
	}
	for _, waiter := range status.Waiters {
		addRow("waits", waiter)
	}
	return rows
}

func formatOptional[T comparable](value T) any {
	var zero T
	if value == zero {
		return "-"
	}
	return value
}

func (a *app) newBreakCommand() *cobra.Command {
	return a.newNamedCommand("break", "Take a lock from its holders, notify them, and grant it to the next waiters",
		func(ctx context.Context, client *loader.Client, name string) error {
			broken, err := lock.Break(ctx, client, name)
			if err != nil {
				return cli.ClassifyError(err)
			}
			return a.Print(map[string]int{"broken": broken}, []any{fmt.Sprintf("%q was taken from %d holder(s)", name, broken)})
		})
}
