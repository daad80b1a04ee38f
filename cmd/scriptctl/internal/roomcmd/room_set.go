package roomcmd

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/waitroom"
)

func (a *app) roomSetCommand() *cobra.Command {
	var capacity, rate string
	var changes []roomChange
	command := a.withRoom("set NAME", "Override the capacity or the rate that the servers are configured with",
		func(ctx context.Context, room *waitroom.Operator, _ []string) error {
			return a.changeRoom(ctx, room, changes...)
		})
	command.Example = "  scriptctl room set tickets --capacity 500 --rate 200/m\n  scriptctl room set tickets --capacity config"
	command.Flags().StringVar(&capacity, "capacity", "", `the most visitors inside, or "config" to end the override`)
	command.Flags().StringVar(&rate, "rate", "", `admissions per period, as 200/m or 50/10s; "none" for no limit, or "config"`)
	// Both are read before either is applied, so that a mistake changes nothing.
	command.PreRunE = func(*cobra.Command, []string) error {
		for _, flag := range []struct {
			value string
			parse func(string) (roomChange, error)
		}{{capacity, parseRoomCapacity}, {rate, parseRoomRate}} {
			if flag.value == "" {
				continue
			}
			change, err := flag.parse(strings.ToLower(strings.TrimSpace(flag.value)))
			if err != nil {
				return err
			}
			changes = append(changes, change)
		}
		if changes == nil {
			return errors.New("room set needs --capacity or --rate")
		}
		return nil
	}
	return command
}

func parseRoomCapacity(text string) (roomChange, error) {
	if text == "config" {
		return (*waitroom.Operator).UnsetCapacity, nil
	}
	capacity, err := strconv.Atoi(text)
	if err != nil {
		return nil, fmt.Errorf(`--capacity must be a whole number or "config", not %q`, text)
	}
	return func(room *waitroom.Operator, ctx context.Context) (waitroom.Status, error) {
		return room.SetCapacity(ctx, capacity)
	}, waitroom.Config{Capacity: capacity}.Validate()
}

func parseRoomRate(text string) (roomChange, error) {
	if text == "config" {
		return (*waitroom.Operator).UnsetRate, nil
	}
	limits := waitroom.Config{Capacity: 1}
	if text != "none" {
		rule, err := ratelimit.ParseRule("sliding log " + text) // which leaves the text no algorithm or option to name
		if err != nil {
			return nil, fmt.Errorf(`--rate must be like 200/m or 50 per 10s, "none" or "config", not %q`, text)
		}
		limits.Rate, limits.RatePeriod = int(min(rule.Limit(), math.MaxInt32)), rule.Period() // an int may have 32 bits
	}
	return func(room *waitroom.Operator, ctx context.Context) (waitroom.Status, error) {
		return room.SetRate(ctx, limits.Rate, limits.RatePeriod)
	}, limits.Validate()
}
