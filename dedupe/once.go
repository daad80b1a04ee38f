package dedupe

import (
	"cmp"
	"context"
	"crypto/rand"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/calendar"
	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/field"
)

const (
	tickIDPrefix = "every:"
	// maxTickRetryDelay is how long Every sleeps at most after Redis has failed.
	maxTickRetryDelay = time.Second
)

// Tick is one period of Redis's clock. Ticks start at whole multiples of their length since the Unix epoch: in
// UTC, or by the wall clock of the option Zone.
type Tick struct {
	// Start is the same on every host, so it can name the run.
	Start time.Time
	// Ran says that this caller ran the job.
	Ran bool
	// Next is how long it was, when Redis repliedAt, until the job can run again.
	Next time.Duration
}

// TickID returns the id, for Key, of the job that runs once in ticks of this length.
func TickID(every time.Duration) string {
	return tickIDPrefix + strconv.FormatInt(every.Milliseconds(), 10)
}

func isTickID(id string) bool {
	digits, hasPrefix := strings.CutPrefix(id, tickIDPrefix)
	return hasPrefix && digits != "" && strings.Trim(digits, "0123456789") == ""
}

// Once runs job unless any host has started it in the current tick, and returns its error. Call it on every host
// from a scheduler of your own. The tick is used up even if the job fails, and a job that outlasts its tick can
// overlap with the next.
func (g *Guard) Once(ctx context.Context, every time.Duration, job func(ctx context.Context, tick time.Time) error) (Tick, error) {
	tick, err := g.claimTick(ctx, every)
	if err == nil && !tick.Ran && tick.Next <= g.maxWait {
		if err = g.client.Sleep(ctx, tick.Next); err == nil {
			tick, err = g.claimTick(ctx, every)
		}
	}
	if err != nil || !tick.Ran {
		return tick, err
	}
	return tick, job(ctx, tick.Start)
}

// Every is Once with its own scheduler: it tries for the current tick, and then for each as it begins, until ctx
// ends or the client closes. It logs the failures of the job and of Redis, and continues.
func (g *Guard) Every(ctx context.Context, every time.Duration, job func(ctx context.Context, tick time.Time) error) error {
	for {
		tick, err := g.claimTick(ctx, every)
		repliedAt := g.client.GetClock().Now()
		switch {
		case err != nil && ctx.Err() != nil:
			return ctx.Err()
		case err != nil && !core.IsRetryable(err):
			return err
		case err != nil:
			g.logWarning("Redis failed, so a scheduled job waits", err)
			tick.Next = min(every, maxTickRetryDelay)
		case tick.Ran:
			if err := job(ctx, tick.Start); err != nil {
				g.client.GetLogger().Error("sluice: a scheduled job failed", "guard", g.name, "tick", tick.Start, "error", err)
			}
		}
		if err := g.client.Sleep(ctx, tick.Next-g.client.GetClock().Now().Sub(repliedAt)); err != nil {
			return err
		}
	}
}

func (g *Guard) claimTick(ctx context.Context, every time.Duration) (Tick, error) {
	if every < time.Millisecond || every > maxDuration || every%time.Millisecond != 0 {
		return Tick{}, newArgumentError("a tick must be whole milliseconds, from 1ms to 366 days, not %v", every)
	}
	if g.zone != nil && every > maxDuration-calendar.Day {
		// Daylight saving could extend a longer tick beyond the script's limit.
		return Tick{}, newArgumentError("a tick in a time zone must be at most 365 days, not %v", every)
	}
	keys, token, startedAt := []string{g.keyPrefix + TickID(every)}, rand.Text(), g.client.GetClock().Now()
	for now := startedAt; ; {
		reply, err := g.callScript(ctx, g.ack, keys, g.buildTickArguments(token, every, now)...)
		if err != nil {
			g.releaseUnconfirmed(ctx, keys, token, err)
			g.emitDecision(ctx, startedAt, err)
			return Tick{}, err
		}
		tick := Tick{
			Ran:   reply.Int(field.TickWon) == 1,
			Start: time.UnixMilli(reply.Int(field.TickTickMs)).In(cmp.Or(g.zone, time.UTC)),
			Next:  time.Duration(reply.Int(field.TickNextMs)) * time.Millisecond,
		}
		if tick.Next == 0 {
			now = tick.Start // Redis's time, which is in another calendar tick than this host's
			continue
		}
		if !tick.Ran {
			err = ErrDone
		}
		g.emitDecision(ctx, startedAt, err)
		return tick, nil
	}
}

func (g *Guard) buildTickArguments(token string, every time.Duration, now time.Time) []any {
	align := g.offset
	if g.zone != nil && every > time.Hour {
		from, until := calendar.FindPeriod(now, g.zone, every, g.offset.Truncate(time.Millisecond))
		return []any{"TICK", token, until.Sub(from).Milliseconds(), "FROM", from.UnixMilli()}
	}
	if g.zone != nil {
		// Short ticks keep their length, so that they also occur during an hour that daylight saving repeats.
		_, utcOffset := now.In(g.zone).Zone()
		align = ((align-time.Duration(utcOffset)*time.Second)%every + every) % every
	}
	return []any{"TICK", token, every.Milliseconds(), "ALIGN", align.Milliseconds()}
}
