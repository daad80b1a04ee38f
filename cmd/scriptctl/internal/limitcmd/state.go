package limitcmd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/spell"
	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

// A limitState is one key of a limiter: what its name says, what it holds, and the rule that applies to it.
type limitState struct {
	Key       string `json:"key"`
	Limiter   string `json:"limiter"`
	Group     string `json:"group,omitempty"`
	Subject   string `json:"subject"`
	Algorithm string `json:"algorithm"`
	PeriodMs  int64  `json:"period_ms"`
	Used      int64  `json:"used"`
	// Limit is 0 if the rule is unknown and the key is not a bucket's, which stores it.
	Limit   int64 `json:"limit,omitempty"`
	ResetMs int64 `json:"reset_ms"`
	// Foreign says that the key has an unexpected type or format.
	Foreign bool `json:"foreign,omitempty"`
	// Decision is the reply that a request would get now. It needs the rule or a ban.
	Decision *decision `json:"decision,omitempty"`
	// Rule and Source are set if the limiter has a stored policy. SourceName is the plan, subject or address range.
	Rule         string    `json:"rule,omitempty"`
	Source       string    `json:"source,omitempty"`
	SourceName   string    `json:"source_name,omitempty"`
	ExpiresAt    time.Time `json:"expires_at,omitzero"`
	GrantBalance int64     `json:"grant_balance,omitempty"`

	kind         keyKind
	calendarUnit string
}

// compareStates puts the highest usage first.
func compareStates(x, y *limitState) int {
	return cmp.Or(cmp.Compare(y.Used, x.Used), cmp.Compare(x.Key, y.Key), cmp.Compare(x.Limiter, y.Limiter))
}

// readUsage fills in what the key holds now. It writes nothing.
func (s *limitState) readUsage(ctx context.Context, client *loader.Client) (err error) {
	const maxSlots = 1_000_000
	var reply loader.Reply
	switch keys := []string{s.Key}; {
	case strings.HasSuffix(s.kind.algorithm, "_bucket"):
		args := append([]any{"INSPECT", s.PeriodMs}, cli.ToArguments(strings.Fields(s.kind.variant))...)
		if reply, err = client.Call(ctx, s.kind.algorithm, keys, args...); err == nil {
			s.Used, s.Limit, s.ResetMs = reply.Int(field.UsageUsed), reply.Int(field.UsageLimit), reply.Int(field.UsageResetMs)
		}
	case s.kind.algorithm == inFlight:
		if reply, err = client.Call(ctx, "multi_limit", keys, "PEEK", "RULE", inFlight, maxSlots, s.PeriodMs); err == nil {
			s.Used, s.ResetMs = maxSlots-reply.Int(field.VerdictRemaining), reply.Int(field.VerdictResetMs)
		}
	default:
		if reply, err = client.Call(ctx, s.kind.algorithm, keys, "PEEK", ratelimit.MaxLimit, s.PeriodMs); err == nil {
			s.Used, s.ResetMs = ratelimit.MaxLimit-reply.Int(field.DecisionRemaining), reply.Int(field.DecisionResetMs)
		}
	}
	if s.Foreign = errors.Is(err, loader.ErrBadState); s.Foreign {
		return nil
	}
	return cli.ClassifyError(err)
}

// readUsages makes its calls concurrently, so that the client merges them.
func (a *app) readUsages(ctx context.Context, states []*limitState) error {
	errs := make([]error, len(states))
	var group sync.WaitGroup
	for i, state := range states {
		group.Go(func() { errs[i] = state.readUsage(ctx, a.client) })
	}
	group.Wait()
	return cmp.Or(errs...)
}

// readBan returns how long the ban on the state's key lasts, or 0.
func (a *app) readBan(ctx context.Context, state *limitState) (waitMs int64, err error) {
	reply, err := a.client.Call(ctx, "multi_limit", []string{keyname.BuildBanKey(a.Prefix, state.Key)}, "PEEK", "RULE", "BAN", 1, 1)
	if err != nil {
		return 0, cli.ClassifyError(err)
	}
	return reply.Int(field.VerdictWaitMs), nil
}

func (s *limitState) formatPeriod() string {
	if s.PeriodMs == 0 || s.kind.algorithm == inFlight {
		return "-"
	}
	return cmp.Or(s.calendarUnit, spell.Milliseconds(s.PeriodMs))
}

// A decision has the fields of a limiter script's reply.
type decision struct {
	Allowed   bool  `json:"allowed"`
	Remaining int64 `json:"remaining"`
	WaitMs    int64 `json:"wait_ms"`
	ResetMs   int64 `json:"reset_ms"`
	Banned    bool  `json:"banned,omitempty"`
}

func newDecision(result ratelimit.Result) *decision {
	return &decision{
		Allowed: result.Allowed, Remaining: result.Remaining,
		WaitMs: cmp.Or(result.RetryAfter, result.Delay).Milliseconds(), ResetMs: result.ResetAfter.Milliseconds(),
	}
}

func (d *decision) String() string {
	switch {
	case d.WaitMs == ratelimit.Forever.Milliseconds():
		return "refused, always"
	case d.Banned:
		return "banned for " + spell.Milliseconds(d.WaitMs)
	case !d.Allowed:
		return "refused for " + spell.Milliseconds(d.WaitMs)
	case d.Remaining == ratelimit.Unlimited().Capacity():
		return "allowed, always"
	case d.WaitMs > 0:
		return fmt.Sprintf("allowed after %s, %d remaining", spell.Milliseconds(d.WaitMs), d.Remaining)
	}
	return fmt.Sprintf("allowed, %d remaining", d.Remaining)
}
