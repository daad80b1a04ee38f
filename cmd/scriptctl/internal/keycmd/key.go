// Package keycmd implements "scriptctl key".
package keycmd

import (
	"errors"
	"fmt"
	"time"

	"github.com/sluice/sluice/internal/core"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/limitcmd"
	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/lock"
	"github.com/sluice/sluice/waitroom"
)

type app struct{ *cli.App }

// NewCommands is the cli.Group of this package.
func NewCommands(shared *cli.App) []*cobra.Command {
	a := &app{shared}
	return []*cobra.Command{a.newKeyCommand()}
}

// maxNameLength is the maximum size in bytes of a name, subject or id.
const maxNameLength = 512

func (a *app) newKeyCommand() *cobra.Command {
	var getLimitKey func(args []string) (string, error)
	limit := a.newFamilyCommand("limit NAME SUBJECT --rule RULE", "A subject's key under a rule", 2, func(_ string, args []string) ([]string, error) {
		key, err := getLimitKey(args)
		return []string{key}, err
	})
	getLimitKey = limitcmd.AddKeyFlags(a.App, limit)

	var every time.Duration
	once := a.newFamilyCommand("once NAME --every DURATION", "The key of a scheduled job", 1, func(prefix string, args []string) ([]string, error) {
		if every == 0 {
			return nil, errors.New("give the length of a tick, such as --every 1h: it is part of the key")
		}
		return []string{dedupe.Key(prefix, args[0], dedupe.TickID(every))}, nil
	})
	once.Flags().Var((*cli.Duration)(&every), "every", "the length of a tick")

	command := &cobra.Command{Use: "key", Short: "Print the Redis keys that Go uses for a name, without connecting"}
	command.AddCommand(limit, once,
		a.newFamilyCommand("lock NAME", "The key of a mutex, read-write lock or semaphore", 1, func(prefix string, args []string) ([]string, error) {
			return []string{lock.Key(prefix, args[0])}, nil
		}),
		a.newFamilyCommand("dedupe NAME ID", "The key of one piece of guarded work", 2, func(prefix string, args []string) ([]string, error) {
			return []string{dedupe.Key(prefix, args[0], args[1])}, nil
		}),
		a.newFamilyCommand("room NAME", "A waiting room's keys, in the order that the script takes them", 1, func(prefix string, args []string) ([]string, error) {
			return waitroom.Keys(prefix, args[0])
		}),
	)
	return command
}

func (a *app) newFamilyCommand(use, summary string, argumentCount int, getKeys func(prefix string, args []string) ([]string, error)) *cobra.Command {
	return &cobra.Command{
		Use:               use,
		Short:             summary,
		Args:              cli.RequireArgs(argumentCount, argumentCount),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			for _, arg := range args {
				// A limiter checks its own, and takes a longer secret.
				if cmd.Name() != "limit" && (arg == "" || len(arg) > maxNameLength) {
					return fmt.Errorf("a name or id is 1 to %d bytes long, not %d", maxNameLength, len(arg))
				}
			}
			keys, err := getKeys((*core.Client)(a.NewOfflineClient()).GetPrefix(), args)
			if err != nil {
				return err
			}
			var rows [][]any
			for _, key := range keys {
				rows = append(rows, []any{key})
			}
			return a.Print(keys, rows...)
		},
	}
}
