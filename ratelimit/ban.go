package ratelimit

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/loader"
)

const maxBanThreshold = 1000

// A banRule is the RULE BAN clause of multi_limit.
type banRule struct{ args []any }

// Ban refuses a subject for duration once it has had threshold violations (at most 1,000) within period. A violation is
// a refusal by this limiter or, under CountFailures, a failed request. Those during a ban do not count.
//
// Each further ban lasts twice as long, up to maxDuration. The next ban is a first one again once maxDuration, and at
// least period, has passed since the last one ended.
func Ban(threshold int64, period, duration, maxDuration time.Duration) Option {
	return func(l *Limiter) error {
		if threshold < 1 || threshold > maxBanThreshold {
			return fmt.Errorf("%w: the ban's threshold must be from 1 to %d, not %d", ErrInvalidRule, maxBanThreshold, threshold)
		}
		for i, value := range []time.Duration{period, duration, maxDuration} {
			if value < time.Millisecond || value > maxPeriod {
				name := []string{"period", "duration", "maxDuration"}[i]
				return fmt.Errorf("%w: the ban's %s must be from 1ms to 366 days, not %v", ErrInvalidRule, name, value)
			}
		}
		if maxDuration < duration {
			return fmt.Errorf("%w: the ban's maxDuration of %v is below its duration of %v", ErrInvalidRule, maxDuration, duration)
		}
		l.ban = &banRule{[]any{
			"RULE", "BAN", threshold, period.Milliseconds(), "DURATION", duration.Milliseconds(), "MAXDURATION", maxDuration.Milliseconds(),
		}}
		return nil
	}
}

// appendClause appends the ban's arguments. Each refusal, or the operation CHARGE, counts violationCount times.
func (b *banRule) appendClause(args []any, violationCount int64) []any {
	if args = append(args, b.args...); violationCount != 1 {
		args = append(args, "COST", violationCount)
	}
	return args
}

func (l *Limiter) getViolationsPerRefusal() int64 {
	if l.ignoresRefusals {
		return 0
	}
	return 1
}

func (c Charge) hasBan() bool { return c.limiter.ban != nil }

// insertBanKeys returns keys, which start with one per stored rule, with each ban's key after that of its rule.
func insertBanKeys(keys []string, charges []Charge) []string {
	if !slices.ContainsFunc(charges, Charge.hasBan) {
		return keys
	}
	extended := make([]string, 0, len(keys)+len(charges))
	for _, charge := range charges {
		if !charge.limiter.rule.isStored() {
			continue
		}
		if extended = append(extended, keys[0]); charge.hasBan() {
			extended = append(extended, keyname.BuildBanKey(charge.limiter.getCore().GetPrefix(), keys[0]))
		}
		keys = keys[1:]
	}
	return append(extended, keys...)
}

// applyBan makes the result a refusal if a ban lasts for another wait.
func (r *Result) applyBan(wait time.Duration) {
	if wait > 0 {
		r.Allowed, r.Banned, r.Remaining, r.Delay = false, true, 0, 0
		r.RetryAfter, r.ResetAfter = max(r.RetryAfter, wait), max(r.ResetAfter, wait)
	}
}

// Unban ends a subject's ban, and deletes its violations and its history of bans. Its usage stays: see Reset.
func (l *Limiter) Unban(ctx context.Context, subject string) error {
	if l.ban == nil {
		return fmt.Errorf("%w: the limiter %q was made without the option Ban", loader.ErrBadArgument, l.name)
	}
	_, err := l.callBan(ctx, subject, "SETUSED", 0)
	if err == nil {
		l.notifyReset(ctx, subject)
	}
	return err
}

// recordFailure counts one violation.
func (l *Limiter) recordFailure(ctx context.Context, subject string) error {
	_, err := l.callBan(ctx, subject, "CHARGE", 1)
	return err
}

// recordRefusals counts refusals that were not decided by the script. The result is a ban if one is in force.
func (l *Limiter) recordRefusals(ctx context.Context, subject string, count int64) (result Result, err error) {
	if l.ignoresRefusals {
		return Result{}, nil
	}
	l.countRefusals(subject, count)
	wait, err := l.callBan(ctx, subject, "CHARGE", count)
	result.applyBan(wait)
	return result, err
}

// callBan runs an operation on the ban alone, and returns how long the ban lasts. It does nothing without Ban, and under
// a rule that has no key.
func (l *Limiter) callBan(ctx context.Context, subject, operation string, violationCount int64) (wait time.Duration, err error) {
	if l.ban == nil {
		return 0, nil
	}
	if l, err = l.resolveRule(ctx, subject); err != nil {
		return 0, err
	}
	key, err := l.Key(subject)
	if err != nil || !l.rule.isStored() {
		return 0, err
	}
	keys := []string{keyname.BuildBanKey(l.getCore().GetPrefix(), key)}
	reply, err := l.client.Call(ctx, "multi_limit", keys, l.ban.appendClause([]any{operation}, violationCount)...)
	if err != nil {
		return 0, err
	}
	return convertMilliseconds(reply.Int(field.VerdictResetMs)), nil
}
