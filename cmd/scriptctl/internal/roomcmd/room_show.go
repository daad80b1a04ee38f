package roomcmd

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/waitroom"
)

// roomReport is a room's status as --json prints it.
type roomReport struct {
	Name string `json:"name"`
	Mode string `json:"mode"`
	// Opening is 0 if no visitor has used the room lately.
	Opening   int64 `json:"opening"`
	Inside    int   `json:"inside"`
	Offered   int   `json:"offered"`
	Waiting   int   `json:"waiting"`
	ETAMs     int64 `json:"eta_ms"`
	OpensInMs int64 `json:"opens_in_ms"`
	roomLimits
	// CapacityFrom and RateFrom are "operator" or "config".
	CapacityFrom string     `json:"capacity_from"`
	RateFrom     string     `json:"rate_from"`
	Configured   roomLimits `json:"configured"`
}

type roomLimits struct {
	Capacity     int   `json:"capacity"`
	Rate         int   `json:"rate"`
	RatePeriodMs int64 `json:"rate_period_ms"`
}

func newRoomReport(name string, status waitroom.Status) roomReport {
	source := map[bool]string{true: "operator", false: "config"}
	limits := func(l waitroom.Limits) roomLimits { return roomLimits{l.Capacity, l.Rate, l.RatePeriod.Milliseconds()} }
	return roomReport{
		Name: name, Mode: status.Mode.String(), Opening: status.Opening,
		Inside: status.Inside, Offered: status.Offered, Waiting: status.Waiting,
		ETAMs: status.ETA.Milliseconds(), OpensInMs: status.OpensIn.Milliseconds(),
		roomLimits: limits(status.Limits), Configured: limits(status.Configured),
		CapacityFrom: source[status.CapacityIsSet], RateFrom: source[status.RateIsSet],
	}
}

func formatRoomMode(status waitroom.Status) string {
	if status.Mode == waitroom.ModeOpen && status.OpensIn > 0 {
		return "opens in " + status.OpensIn.Round(time.Second).String()
	}
	return status.Mode.String()
}

func formatRoomRate(limits waitroom.Limits) string {
	if limits.Rate == 0 {
		return "no limit"
	}
	return fmt.Sprintf("%d per %v", limits.Rate, limits.RatePeriod)
}

func (a *app) printRoom(name string, status waitroom.Status) error {
	formatLimit := func(isSet bool, effective, configured any) string {
		switch known := status.Configured.Capacity > 0; {
		case isSet && known:
			return fmt.Sprintf("%v, set by an operator (the config says %v)", effective, configured)
		case isSet:
			return fmt.Sprintf("%v, set by an operator", effective)
		case known:
			return fmt.Sprintf("%v, from the config", effective)
		}
		return "from the config, which comes with the first visitor"
	}
	title := name
	if status.Opening == 0 {
		title += " (not in use)"
	}
	return a.Print(newRoomReport(name, status),
		[]any{"room", title},
		[]any{"mode", formatRoomMode(status)},
		[]any{"inside", status.Inside},
		[]any{"offered", status.Offered},
		[]any{"waiting", status.Waiting},
		[]any{"estimated wait", status.ETA.Round(time.Second)},
		[]any{"capacity", formatLimit(status.CapacityIsSet, status.Capacity, status.Configured.Capacity)},
		[]any{"rate", formatLimit(status.RateIsSet, formatRoomRate(status.Limits), formatRoomRate(status.Configured))},
	)
}

func (a *app) roomShowCommand() *cobra.Command {
	var watch bool
	interval := time.Second
	command := a.withRoom("show NAME", "Show who is inside and waiting, and which limits apply",
		func(ctx context.Context, room *waitroom.Operator, _ []string) error {
			if !watch {
				return a.changeRoom(ctx, room, (*waitroom.Operator).Status)
			}
			if interval <= 0 {
				return errors.New("--interval must be above zero")
			}
			return a.watchRoom(ctx, room, interval)
		})
	command.Flags().BoolVarP(&watch, "watch", "w", false, "print a line per interval until interrupted; with --json, an object per line")
	command.Flags().Var((*cli.Duration)(&interval), "interval", "the time between lines of --watch")
	return command
}

// watchRoom goes on through a failure of Redis, which is just when someone wants to be watching.
func (a *app) watchRoom(ctx context.Context, room *waitroom.Operator, interval time.Duration) error {
	const columns = "%-8v  %8v  %8v  %8v  %8v  %10v  %v\n"
	if !a.JSON {
		fmt.Fprintf(a.Stdout, columns, "time", "inside", "capacity", "offered", "waiting", "wait", "mode")
	}
	show := func(status waitroom.Status) error {
		if a.JSON {
			return a.PrintJSON(newRoomReport(room.Name(), status), "")
		}
		_, err := fmt.Fprintf(a.Stdout, columns, time.Now().Format(time.TimeOnly),
			status.Inside, status.Capacity, status.Offered, status.Waiting, status.ETA.Round(time.Second), formatRoomMode(status))
		return err
	}
	for ticks := time.Tick(interval); ; {
		status, err := room.Status(ctx)
		if _, isRedis := errors.AsType[cli.ExitError](cli.ClassifyError(err)); isRedis {
			a.PrintError(err)
		} else if err != nil {
			return err
		} else if err := show(status); err != nil {
			return err
		}
		select {
		case <-ticks:
		case <-ctx.Done():
			return nil
		}
	}
}
