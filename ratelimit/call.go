package ratelimit

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/observe"
)

// A quota's call is sent again this many times if Redis's clock is outside the window that it names.
const maxWindowRetries = 2

// takeUnits implements Allow and Wait. A leaky bucket refuses a turn that is more than maxDelay away.
func (l *Limiter) takeUnits(ctx context.Context, subject string, n int64, maxDelay time.Duration) (result Result, err error) {
	l, err = l.resolveRule(ctx, subject)
	if l.cache != nil && err == nil {
		return l.takeWithCache(ctx, subject, n, maxDelay)
	}
	if err == nil && (l.rule.holdsSlots() || l.ban != nil || l.hasGrant(subject)) {
		return l.decideAsSet(ctx, subject, n, setCall{operation: "TAKE", maxDelay: maxDelay, hasMaxDelay: maxDelay != Forever})
	}
	if l.getCore().HasObserver() {
		defer l.emitDecision(ctx, time.Now(), &result, &err)
	}
	if err != nil {
		return Result{}, err
	}
	if result, err = l.takeFromRule(ctx, subject, n, maxDelay); err == nil && !result.Allowed {
		l.countRefusals(subject, 1)
	}
	return result, err
}

// takeFromRule runs the rule's own script, which is cheaper than multi_limit.
func (l *Limiter) takeFromRule(ctx context.Context, subject string, n int64, maxDelay time.Duration) (result Result, err error) {
	key, err := l.validateCost(subject, n)
	switch {
	case err != nil:
		return Result{}, err
	case !l.rule.isStored():
		return l.rule.getStaticResult(), nil
	}
	options := append(make([]any, 0, 3), "WITHTIME")
	if l.rule.algorithm == leakyBucket && maxDelay != Forever {
		options = append(options, "WITHIN", maxDelay.Milliseconds())
	}
	result, takenAt, err := l.callScript(ctx, key, "TAKE", n, options...)
	if result.Allowed {
		result.receipt = l.newReceipt(key, n, takenAt)
	}
	return result, err
}

// callScript runs one operation of the rule's own script. takenAt is set if the options include WITHTIME.
func (l *Limiter) callScript(ctx context.Context, key string, operation any, cost int64, options ...any) (result Result, takenAt int64, err error) {
	for attempt := 0; ; attempt++ {
		var buffer [16]any
		args := append(append(l.appendRule(append(buffer[:0], operation), cost), options...), "WITHDEBT")
		reply, err := l.client.Call(ctx, l.rule.algorithm, []string{key}, args...)
		if err == nil {
			result = l.rule.newResult(reply.Int(field.DecisionAllowed) == 1, reply.Int(field.DecisionRemaining),
				reply.Int(field.DecisionWaitMs), reply.Int(field.DecisionResetMs))
			return result, reply.Int(reply.Len() - 1), nil
		}
		if attempt == maxWindowRetries || !l.learnServerTime(err) {
			return Result{}, 0, err
		}
	}
}

// appendRule appends the script's arguments from the limit on. It omits the default cost, which Redis would parse.
func (l *Limiter) appendRule(args []any, cost int64) []any {
	args = append(args, l.rule.args...)
	if cost != 1 {
		args = append(args, "COST", cost)
	}
	if l.rule.calendar == nil {
		return args
	}
	return l.rule.calendar.appendWindow(args, l.getCore().GetClock().Now().Add(time.Duration(l.clockSkew.Load())))
}

// learnServerTime reports whether err is the BADARG for a quota's window that does not contain Redis's time. That
// reply ends with the time, so the next call names the right window. Every other argument was validated here.
func (l *Limiter) learnServerTime(err error) bool {
	if l.rule.calendar == nil || !errors.Is(err, loader.ErrBadArgument) {
		return false
	}
	message := err.Error()
	serverTime, err := strconv.ParseInt(message[strings.LastIndexByte(message, ' ')+1:], 10, 64)
	if err == nil {
		l.clockSkew.Store(int64(time.UnixMilli(serverTime).Sub(l.getCore().GetClock().Now())))
	}
	return err == nil
}

func (l *Limiter) emitDecision(ctx context.Context, startedAt time.Time, result *Result, err *error) {
	outcome := observe.Refused
	if *err != nil {
		outcome = observe.Failed
	} else if result.Allowed {
		outcome = observe.Allowed
	}
	l.getCore().EmitEvent(ctx, observe.Event{
		Kind: observe.Decision, Family: "limit", Name: l.name, Outcome: outcome, Duration: time.Since(startedAt), Err: *err,
	})
}
