// Package roomcmd implements "scriptctl room".
package roomcmd

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/waitroom"
)

type app struct{ *cli.App }

// NewCommands is the cli.Group of this package.
func NewCommands(shared *cli.App) []*cobra.Command {
	a := &app{shared}
	return []*cobra.Command{a.roomCommand()}
}

// A roomChange is one of an Operator's methods.
type roomChange func(*waitroom.Operator, context.Context) (waitroom.Status, error)

func (a *app) roomCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "room",
		Short: "Watch and operate a waiting room",
		Long:  "A change is stored in Redis. It holds for every server, and outlasts their restarts and deployments.",
	}
	command.AddCommand(
		a.roomShowCommand(),
		a.roomChangeCommand("pause", "Stop admissions; visitors still join, and those inside stay", (*waitroom.Operator).Pause),
		a.roomChangeCommand("resume", "Open a paused or closed room", (*waitroom.Operator).Resume),
		a.roomChangeCommand("close", "Remove every waiter and session, and refuse everyone until resume", (*waitroom.Operator).CloseAndPurge),
		a.roomChangeCommand("reset", "Remove every waiter and session, and keep the mode and limits", (*waitroom.Operator).Reset),
		a.roomChangeCommand("delete", "Remove every key of a room that is no longer served", (*waitroom.Operator).Delete),
		a.roomSetCommand(), a.roomAdmitCommand(), a.roomRemoveCommand(),
	)
	return command
}

// withRoom makes a command whose first argument names a room.
func (a *app) withRoom(use, short string, run func(context.Context, *waitroom.Operator, []string) error) *cobra.Command {
	count := len(strings.Fields(use)) - 1
	return &cobra.Command{
		Use: use, Short: short, Args: cli.RequireArgs(count, count), ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			client, err := a.Connect(cmd.Context())
			if err != nil {
				return err
			}
			room, err := waitroom.NewOperator(client, args[0])
			if err != nil {
				return err
			}
			return run(cmd.Context(), room, args[1:])
		},
	}
}

func (a *app) roomChangeCommand(verb, short string, change roomChange) *cobra.Command {
	return a.withRoom(verb+" NAME", short, func(ctx context.Context, room *waitroom.Operator, _ []string) error {
		return a.changeRoom(ctx, room, change)
	})
}

// changeRoom makes the changes in turn, and prints the status that results.
func (a *app) changeRoom(ctx context.Context, room *waitroom.Operator, changes ...roomChange) (err error) {
	var status waitroom.Status
	for _, change := range changes {
		if status, err = change(room, ctx); err != nil {
			return cli.ClassifyError(err)
		}
	}
	return a.printRoom(room.Name(), status)
}

func (a *app) roomAdmitCommand() *cobra.Command {
	return a.withRoom("admit NAME VISITOR", "Admit one visitor now, even above the capacity",
		func(ctx context.Context, room *waitroom.Operator, args []string) error {
			ticket, err := room.Admit(ctx, args[0])
			if err != nil {
				return cli.ClassifyError(err)
			}
			if ticket.State != waitroom.Admitted {
				return cli.ExitError{Status: cli.ExitRefused, Err: errors.New("the room is closed")}
			}
			return a.Print(map[string]any{"visitor": args[0], "session_ms": ticket.SessionLeft.Milliseconds()},
				[]any{args[0], "is inside for " + ticket.SessionLeft.Round(time.Second).String()})
		})
}

func (a *app) roomRemoveCommand() *cobra.Command {
	return a.withRoom("remove NAME VISITOR", "Remove one waiter or session",
		func(ctx context.Context, room *waitroom.Operator, args []string) error {
			found, err := room.Remove(ctx, args[0])
			if err != nil {
				return cli.ClassifyError(err)
			}
			if !found {
				return cli.ExitError{Status: cli.ExitRefused, Err: fmt.Errorf("%q has no queue position and no session", args[0])}
			}
			return a.Print(map[string]any{"visitor": args[0], "removed": true}, []any{args[0], "is removed"})
		})
}
