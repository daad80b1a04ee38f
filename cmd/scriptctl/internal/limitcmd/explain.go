package limitcmd

import (
	"cmp"
	"context"
	"strings"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/ratelimit"
)

// readSnapshot returns the stored policy of the limiter name, which is empty if it has none.
func (a *app) readSnapshot(ctx context.Context, name string) (*ratelimit.PolicySnapshot, error) {
	if a.snapshots[name] == nil {
		policy, err := ratelimit.NewPolicy(a.client, name)
		if err == nil {
			a.snapshots[name], err = policy.ReadSnapshot(ctx)
		}
		if err != nil {
			return nil, cli.ClassifyError(err)
		}
	}
	return a.snapshots[name], nil
}

// matchRule returns the rule that ruleText means for state, if a limiter with it would use the state's key. A text that
// names no algorithm is read as the one that is stored.
func (a *app) matchRule(ruleText string, state *limitState) (rule ratelimit.Rule, isMatch bool) {
	algorithm := " " + state.kind.algorithm
	for _, implied := range []string{"", algorithm, state.kind.variant, state.kind.variant + algorithm} {
		if rule, err := ratelimit.ParseRule(ruleText + implied); err == nil && a.buildKey(state, rule) == state.Key {
			return rule, true
		}
	}
	return ratelimit.Rule{}, false
}

func (s *limitState) buildTarget(rule ratelimit.Rule) *target {
	return &target{name: s.Limiter, subject: s.Subject, group: s.Group, rule: rule}
}

// buildKey returns the key of the state's subject under rule, or "" if rule is invalid or stores nothing.
func (a *app) buildKey(state *limitState, rule ratelimit.Rule) string {
	if _, key, err := state.buildTarget(rule).newLimiter(a.client); err == nil && parseLimitKey(a.Prefix, key) != nil {
		return key
	}
	return ""
}

// explainState fills in the rule that applies to state, its source, and the decision. As in a limiter, an override or
// plan takes precedence over ruleText, and that over the service's default rule. A state that was written under another
// algorithm or period gets no rule.
func (a *app) explainState(ctx context.Context, state *limitState, ruleText string) error {
	snapshot, err := a.readSnapshot(ctx, state.Limiter)
	if err != nil || state.Foreign {
		return err
	}
	explanation := snapshot.Explain(state.Group, state.Subject)
	rule := explanation.Rule
	isMatch := rule.Err() == nil && a.buildKey(state, rule) == state.Key
	if explanation.Source == "" && ruleText != "" {
		rule, isMatch = a.matchRule(ruleText, state)
	} else if isMatch {
		state.Rule, state.Source = rule.String(), cmp.Or(string(explanation.Source), "default")
		state.SourceName, state.ExpiresAt = explanation.Name, explanation.ExpiresAt
	}
	state.GrantBalance = explanation.GrantBalance
	if isMatch {
		if err := a.peekState(ctx, state, rule); err != nil {
			return err
		}
	}
	if state.Key == "" {
		return nil
	}
	banMs, err := a.readBan(ctx, state)
	if banMs > 0 {
		ruleDecision := cmp.Or(state.Decision, &decision{})
		state.Decision = &decision{Banned: true, WaitMs: max(banMs, ruleDecision.WaitMs), ResetMs: max(banMs, state.ResetMs)}
	}
	return err
}

func (a *app) peekState(ctx context.Context, state *limitState, rule ratelimit.Rule) error {
	limiter, _, err := state.buildTarget(rule).newLimiter(a.client)
	if err != nil {
		return err
	}
	result, err := limiter.Peek(ctx, state.Subject)
	if state.Key != "" {
		state.Limit = rule.Limit()
	}
	if state.GrantBalance > 0 && state.Key != "" && state.kind.algorithm != inFlight && !strings.HasPrefix(state.kind.algorithm, "leaky") {
		result.Allowed, result.RetryAfter, result.Remaining = true, 0, result.Remaining+state.GrantBalance
	}
	state.Decision = newDecision(result)
	return cli.ClassifyError(err)
}

func (a *app) explainStates(ctx context.Context, states []*limitState, ruleText string) error {
	for _, state := range states {
		if err := a.explainState(ctx, state, ruleText); err != nil {
			return err
		}
	}
	return nil
}
