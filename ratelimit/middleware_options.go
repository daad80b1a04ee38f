package ratelimit

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
)

// MiddlewareOption configures Middleware. The By options, Everyone, CostBy, EstimateBy and RuleBy concern one
// limiter: the first, or that of the Also which holds them. SkipIf, CountFailures and Shadow concern all
// limiters, or inside an Also that one. The rest, including every EnforcerOption, concern the whole middleware.
type MiddlewareOption interface {
	applyToLayer(*HTTPEnforcer, *httpLayer) error
}

type layerOption func(*HTTPEnforcer, *httpLayer) error

func (o layerOption) applyToLayer(h *HTTPEnforcer, l *httpLayer) error { return o(h, l) }

func (o EnforcerOption) applyToLayer(h *HTTPEnforcer, l *httpLayer) error {
	return newGlobalOption(o.name, func(h *HTTPEnforcer) error { return o.applyToEnforcer(h.enforcer) }).applyToLayer(h, l)
}

// Also adds a limiter, which is checked together with the others: a request is charged to all, or to none.
// Unless its options name a subject, it has the first limiter's. On a cluster or ring it needs GroupBy,
// limiters that are in one group already, or AllowCrossSlot.
func Also(limiter *Limiter, options ...MiddlewareOption) MiddlewareOption {
	return newGlobalOption("Also", func(h *HTTPEnforcer) error { return h.addLayer(limiter, options) })
}

// GroupBy puts each request's subjects in a group, such as its organisation: see Limiter.InGroup. Requests
// for which group returns "" share one. A subject has a separate allowance in each group, so the client must
// not be free to choose it.
func GroupBy(group func(*http.Request) string) MiddlewareOption {
	return newGlobalOption("GroupBy", func(h *HTTPEnforcer) error {
		h.getGroup = group
		return requireFunction("GroupBy", group != nil)
	})
}

// AllowCrossSlot lets Also combine limiters of different groups on a cluster or ring. They are then charged
// by concurrent calls, and if one refuses, what the others took is refunded.
func AllowCrossSlot() MiddlewareOption {
	return newGlobalOption("AllowCrossSlot", func(h *HTTPEnforcer) error {
		h.allowsCrossSlot = true
		return nil
	})
}

// CostBy sets what a request costs, in place of 1. A cost of 0 takes nothing. One that is negative or above
// the rule's capacity gets status 400.
func CostBy(cost func(*http.Request) int64) MiddlewareOption {
	return layerOption(func(_ *HTTPEnforcer, l *httpLayer) error {
		l.getCost = cost
		return requireFunction("CostBy", cost != nil)
	})
}

// EstimateBy is CostBy for a cost that is known only afterwards. The estimate is reserved, and the handler
// corrects it with ReportCost. Without a report it stays charged.
func EstimateBy(estimate func(*http.Request) int64) MiddlewareOption {
	return layerOption(func(_ *HTTPEnforcer, l *httpLayer) error {
		l.getCost, l.isEstimated = estimate, true
		return requireFunction("EstimateBy", estimate != nil)
	})
}

// CountFailures makes a login guard: only requests that fail use up the limit. Each is charged before the
// handler runs, so parallel guesses cannot exceed the limit, and refunded if it succeeds. It has failed if its
// status is 400 or above, or the handler panics or calls MarkFailure.
//
// The middleware then needs FailLocal, FailOpen or FailClosed.
func CountFailures() MiddlewareOption {
	return layerOption(func(_ *HTTPEnforcer, l *httpLayer) error {
		l.countsFailures = true
		return nil
	})
}

// RuleBy picks a request's rule, such as that of the customer's plan: see Limiter.WithRule. The rule may be
// a quota, so the middleware then needs FailLocal, FailOpen or FailClosed.
func RuleBy(rule func(*http.Request) Rule) MiddlewareOption {
	return layerOption(func(_ *HTTPEnforcer, l *httpLayer) error {
		l.getRule = rule
		return requireFunction("RuleBy", rule != nil)
	})
}

// SkipIf exempts requests, such as health checks. If it is given several times, any one exempts.
func SkipIf(skip func(*http.Request) bool) MiddlewareOption {
	return layerOption(func(_ *HTTPEnforcer, l *httpLayer) error {
		previous := l.shouldSkip
		if l.shouldSkip = skip; previous != nil {
			l.shouldSkip = func(r *http.Request) bool { return previous(r) || skip(r) }
		}
		return requireFunction("SkipIf", skip != nil)
	})
}

// TrustProxies names the proxies whose forwarding header is trusted: IP addresses, CIDR ranges, or "unix"
// for whatever connects through a Unix socket. One string may list several, with commas or spaces between.
func TrustProxies(proxies ...string) MiddlewareOption {
	return newGlobalOption("TrustProxies", func(h *HTTPEnforcer) error { return h.proxies.Trust(strings.Join(proxies, ",")) })
}

// ProxyHeader names the header that the trusted proxies write, in place of X-Forwarded-For: Forwarded, or
// one that holds an address, such as X-Real-IP or CF-Connecting-IP.
func ProxyHeader(name string) MiddlewareOption {
	name, err := checkFieldName("ProxyHeader", name)
	return newGlobalOption("ProxyHeader", func(h *HTTPEnforcer) error {
		h.proxies.Header = http.CanonicalHeaderKey(name)
		return err
	})
}

// IPv6Prefix sets how many leading bits of an IPv6 address make one client. The default is 64.
func IPv6Prefix(bits int) MiddlewareOption {
	return newGlobalOption("IPv6Prefix", func(h *HTTPEnforcer) error {
		if h.ipv6Bits = bits; bits < 1 || bits > 128 {
			return fmt.Errorf("IPv6Prefix must be from 1 to 128, not %d", bits)
		}
		return nil
	})
}

// OnRefusal replaces the reply to a request that is refused. Retry-After and the RateLimit fields
// are set already; reply writes the status and the body.
func OnRefusal(reply func(http.ResponseWriter, *http.Request, Refusal)) MiddlewareOption {
	return newGlobalOption("OnRefusal", func(h *HTTPEnforcer) error {
		h.writeRefusal = reply
		return requireFunction("OnRefusal", reply != nil)
	})
}

// Shadow tries out a limit: requests are counted, but none is refused, delayed or given RateLimit fields.
// Those that would have been refused go to report, or if that is nil to the client's logger. Inside Also it
// concerns only that limiter.
func Shadow(report func(*http.Request, Refusal)) MiddlewareOption {
	return layerOption(func(h *HTTPEnforcer, l *httpLayer) error {
		if l.reportShadowRefusal = report; report == nil {
			l.reportShadowRefusal = h.logShadowRefusal
		}
		return nil
	})
}

// newGlobalOption returns an option that concerns the whole middleware.
func newGlobalOption(name string, apply func(*HTTPEnforcer) error) MiddlewareOption {
	return layerOption(func(h *HTTPEnforcer, l *httpLayer) error {
		if l != h.layers[0] {
			return errors.New(name + " concerns the whole middleware, so it cannot stand inside Also")
		}
		return apply(h)
	})
}

func requireFunction(option string, isSet bool) error {
	if !isSet {
		return errors.New(option + " needs a function, not nil")
	}
	return nil
}

// checkFieldName checks the name of a header or cookie. They allow the same characters.
func checkFieldName(option, name string) (string, error) {
	name = strings.TrimSpace(name)
	if (&http.Cookie{Name: name}).Valid() != nil {
		return "", fmt.Errorf("%s needs a name, and %q is not one", option, name)
	}
	return name, nil
}
