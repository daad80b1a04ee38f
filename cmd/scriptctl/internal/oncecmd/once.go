// Package oncecmd implements "scriptctl once".
package oncecmd

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/dedupe"
)

type app struct{ *cli.App }

// NewCommands is the cli.Group of this package.
func NewCommands(shared *cli.App) []*cobra.Command {
	a := &app{shared}
	return []*cobra.Command{a.newOnceCommand()}
}

// A host with a fast clock or timer jitter calls just before its tick starts. Unless it waits, that tick may pass
// without a run.
const (
	maxDefaultWait     = 5 * time.Second
	defaultWaitDivisor = 20
)

type onceFlags struct {
	every, offset, wait time.Duration
	zone                *time.Location
	skipOK              bool
}

func (a *app) newOnceCommand() *cobra.Command {
	var flags onceFlags
	command := &cobra.Command{
		Use:   "once NAME --every DURATION -- COMMAND [ARGUMENT...]",
		Short: "Run a command that every host schedules, once per tick of Redis's clock",
		Long: `Runs the command unless some host has started it in the current tick. Ticks begin at whole multiples of --every
since the Unix epoch: on the hour for 1h, at midnight UTC for 1d. A tick is used up even if the command fails.
If the hosts schedule in local time, give --zone: 1d is then a calendar day there, with or without daylight saving.

The command finds the start of its tick in $SLUICE_TICK, in RFC 3339 form. The exit status is the command's, or 1 if
the tick was taken.`,
		DisableFlagsInUseLine: true,
		Example: "  scriptctl once report --every 1h --skip-ok -- ./send-report.sh\n" +
			"  scriptctl once invoices --every 1d --zone Europe/Berlin -- ./send-invoices.sh",
		RunE: func(cmd *cobra.Command, args []string) error {
			if cmd.ArgsLenAtDash() != 1 || len(args) < 2 || !cmd.Flags().Changed("every") {
				return fmt.Errorf("usage: %s %s", cmd.Root().Name(), cmd.Use)
			}
			if !cmd.Flags().Changed("wait") {
				flags.wait = min(maxDefaultWait, flags.every/defaultWaitDivisor)
			}
			return a.runOnce(cmd.Context(), args[0], flags, args[1:])
		},
	}
	command.Flags().Var((*cli.Duration)(&flags.every), "every", "the length of a tick, such as 5m, 1h or 7d")
	command.Flags().Var((*cli.Duration)(&flags.offset), "offset", "begin each tick this much later")
	command.Flags().Var((*cli.Duration)(&flags.wait), "wait", "if the tick is taken, wait this long for the next (default 5% of --every, at most 5s)")
	command.Flags().Func("zone", "ticks follow the wall clock of this time `zone`, such as Europe/Berlin", func(name string) (err error) {
		if flags.zone, err = time.LoadLocation(name); err != nil || name == "" || flags.zone == time.Local {
			return errors.New("expected a time zone name, such as UTC or Europe/Berlin")
		}
		return nil
	})
	command.Flags().BoolVar(&flags.skipOK, "skip-ok", false, "if the tick is taken, exit with 0 and without a message")
	return command
}

func (a *app) runOnce(ctx context.Context, name string, flags onceFlags, argv []string) error {
	// A host that lacks the command must not use up the tick of those that have it.
	if err := cli.CheckExecutable(argv[0]); err != nil {
		return err
	}
	client, err := a.Connect(ctx)
	if err != nil {
		return err
	}
	options := []dedupe.Option{dedupe.Offset(flags.offset), dedupe.Wait(flags.wait), dedupe.Timeout(a.ConnectTimeout)}
	if flags.zone != nil {
		options = append(options, dedupe.Zone(flags.zone))
	}
	guard, err := dedupe.New(client, name, options...)
	if err != nil {
		return err
	}
	tick, err := guard.Once(ctx, flags.every, func(ctx context.Context, start time.Time) error {
		return a.RunChild(ctx, argv, []string{"SLUICE_TICK=" + start.Format(time.RFC3339Nano)})
	})
	if flags.zone == nil && tick.Next > 0 && isNearBoundary(tick, flags.every, time.Local) {
		a.PrintNote("%q runs close to the start of a tick, and this host's time zone has daylight saving. "+
			"If it is scheduled in local time, add --zone with that zone's name, or a clock change will skip a run.", name)
	}
	if tick.Ran {
		return err
	} else if err != nil {
		return cli.ClassifyError(err)
	}

	if a.JSON {
		err = a.Print(map[string]any{"ran": false, "tick": tick.Start, "next_ms": tick.Next.Milliseconds()})
	} else if !flags.skipOK {
		const taken = "%q has been started in the tick of %s; the next is in %v"
		return cli.ExitError{Status: cli.ExitRefused, Err: fmt.Errorf(taken, name, tick.Start.Format(time.RFC3339Nano), tick.Next)}
	}
	if err != nil || flags.skipOK {
		return err
	}
	return cli.ErrRefused
}

// isNearBoundary reports whether daylight saving in zone can move a job, scheduled there at the time of this call,
// into another tick. It applies to ticks of whole days.
func isNearBoundary(tick dedupe.Tick, every time.Duration, zone *time.Location) bool {
	const startDelayMargin = 5 * time.Minute
	var utcOffsets []int
	for month := range 12 {
		_, seconds := tick.Start.AddDate(0, month, 0).In(zone).Zone()
		utcOffsets = append(utcOffsets, seconds)
	}
	shift := time.Duration(slices.Max(utcOffsets)-slices.Min(utcOffsets)) * time.Second
	return every%(24*time.Hour) == 0 && shift > 0 && min(tick.Next, every-tick.Next) <= shift+startDelayMargin
}
