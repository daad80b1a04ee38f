package gateway

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/yamlfile"
	"github.com/sluice/sluice/ratelimit"
)

// A layer is one limit of a route.
type layer struct {
	limiter                  *ratelimit.Limiter
	options                  []ratelimit.MiddlewareOption
	countsFailures, isShadow bool
}

// buildEnforcer returns nil if there are no limits, or after an error.
func (b *builder) buildEnforcer(limits []yamlfile.Located[limitConfig], scope routeScope) *ratelimit.HTTPEnforcer {
	errorCount := len(b.errs)
	var layers []layer
	for _, limit := range limits {
		layers = append(layers, b.buildLayer(limit, scope))
	}
	if len(layers) == 0 || len(b.errs) > errorCount {
		return nil
	}
	first, others := b.splitFirstLayer(layers)
	options := slices.Concat(first.options, b.commonOptions, []ratelimit.MiddlewareOption{ratelimit.AllowCrossSlot()})
	for _, other := range others {
		options = append(options, ratelimit.Also(other.limiter, other.options...))
	}
	// Without on_failure, the first call refuses the limits that need an explicit choice.
	if scope.failureMode == "" {
		if _, err := ratelimit.NewHTTPEnforcer(first.limiter, options...); !b.checkResult(limits[0].Line, err) {
			return nil
		}
	}
	enforcer, err := ratelimit.NewHTTPEnforcer(first.limiter, append(options, b.getFailureOption(scope.failureMode))...)
	b.checkResult(limits[0].Line, err)
	return enforcer
}

// splitFirstLayer picks the enforcer's first layer, whose CountFailures and Shadow apply to all layers.
// If no layer's flags are common to all, an unlimited layer goes first.
func (b *builder) splitFirstLayer(layers []layer) (first layer, others []layer) {
	for i, candidate := range layers {
		if !slices.ContainsFunc(layers, func(other layer) bool {
			return candidate.countsFailures && !other.countsFailures || candidate.isShadow && !other.isShadow
		}) {
			return candidate, slices.Delete(layers, i, i+1)
		}
	}
	return layer{limiter: b.newUnlimitedLimiter()}, layers
}

func (b *builder) getFailureOption(mode string) ratelimit.EnforcerOption {
	switch mode {
	case "open":
		return ratelimit.FailOpen()
	case "closed":
		return ratelimit.FailClosed()
	}
	return ratelimit.FailLocal(cmp.Or(b.settings.InstanceCount.Value, 1))
}

func (b *builder) buildLayer(entry yamlfile.Located[limitConfig], scope routeScope) layer {
	config := entry.Value
	result := layer{countsFailures: config.CountsFailures.Value, isShadow: config.IsShadow}
	if config.Name == "" || config.Rule.Line == 0 {
		b.addError(entry.Line, "a limit needs a name and a rule")
		return result
	}
	for _, source := range b.parseSources(config.By, scope, "address", "route") {
		result.options = append(result.options, source.getLimitOption())
	}
	if len(result.options) == 0 {
		result.options = append(result.options, ratelimit.ByAddress())
	}
	if result.countsFailures {
		b.requireUpstream(config.CountsFailures.Line, "count_failures", "does not see the response")
		result.options = append(result.options, ratelimit.CountFailures())
	}
	if result.isShadow {
		result.options = append(result.options, ratelimit.Shadow(nil))
	}
	rule, err := ratelimit.ParseRule(config.Rule.Value)
	if !b.checkResult(config.Rule.Line, err) {
		return result
	}
	isInFlight := isInFlightRule(config.Rule.Value)
	if isInFlight {
		b.requireUpstream(config.Rule.Line, "an in-flight rule", "does not see when a request ends")
	}
	if cost := config.Cost; cost.Line != 0 {
		switch {
		case isInFlight && cost.Value != 1:
			b.addError(cost.Line, "cost must be 1 under an in-flight rule, not %d", cost.Value)
		case cost.Value < 1:
			b.addError(cost.Line, "cost must be at least 1, not %d", cost.Value)
		case rule.Capacity() > 0 && cost.Value > rule.Capacity():
			b.addError(cost.Line, "cost %d exceeds the rule's capacity of %d", cost.Value, rule.Capacity())
		}
		result.options = append(result.options, ratelimit.CostBy(func(*http.Request) int64 { return cost.Value }))
	}
	var options []ratelimit.Option
	if ban := config.Ban.Value; config.Ban.Line != 0 {
		options = append(options, ratelimit.Ban(ban.Threshold, ban.Period, ban.Duration, cmp.Or(ban.MaxDuration, ban.Duration)))
	}
	result.limiter, err = ratelimit.New(b.Client, config.Name, rule, append(options, ratelimit.StoredPolicy())...)
	b.checkResult(cmp.Or(config.Ban.Line, entry.Line), err)
	return result
}

func isInFlightRule(text string) bool {
	rule, err := ratelimit.ParseRule(text)
	return err == nil && strings.HasPrefix(rule.String(), "in flight ")
}

// newLimitMiddleware takes a request's outcome from its exchange and not from its status, because a refusal by the
// gateway itself, or a 502 for an upstream that is down, is not a failed login.
func newLimitMiddleware(enforcer *ratelimit.HTTPEnforcer) middleware {
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			decision := enforcer.Check(w, r)
			if !decision.Allowed {
				return
			}
			defer func() { decision.Done(getExchange(r).outcome) }()
			next.ServeHTTP(w, r.WithContext(decision.Context()))
		})
	}
}
