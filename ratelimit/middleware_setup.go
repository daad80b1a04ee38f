package ratelimit

import (
	"errors"
	"fmt"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/loader"
)

const defaultIPv6Bits = 64

// NewHTTPEnforcer takes the arguments of Middleware. An invalid one is a loader.ErrBadArgument.
func NewHTTPEnforcer(limiter *Limiter, options ...MiddlewareOption) (*HTTPEnforcer, error) {
	h := &HTTPEnforcer{ipv6Bits: defaultIPv6Bits, writeRefusal: WriteRefusal}
	err := h.addLayer(limiter, options)
	if err == nil {
		err = h.validateLayers()
	}
	if err != nil {
		return nil, fmt.Errorf("%w: rate-limit middleware: %w", loader.ErrBadArgument, err)
	}
	h.enforcer.isShadow = h.enforcer.isShadow || h.layers[0].reportShadowRefusal != nil
	h.labelLayers()
	return h, nil
}

func (h *HTTPEnforcer) addLayer(limiter *Limiter, options []MiddlewareOption) error {
	if limiter == nil || limiter.client == nil {
		return errors.New("the limiter is nil, or not from New")
	}
	if err := limiter.getConfigError(); err != nil {
		return err
	}
	if h.enforcer == nil {
		h.enforcer = newEnforcer((*core.Client)(limiter.client))
	}
	added := &httpLayer{limiter: limiter}
	h.layers = append(h.layers, added)
	for _, option := range options {
		if option == nil {
			return errors.New("an option is nil")
		}
		if err := option.applyToLayer(h, added); err != nil {
			return err
		}
	}
	return nil
}

func (h *HTTPEnforcer) validateLayers() error {
	if len(h.layers) > MaxCharges {
		return fmt.Errorf("there are %d limiters, and the maximum is %d", len(h.layers), MaxCharges)
	}
	if h.proxies.Header != "" && !h.proxies.TrustsAny() {
		return errors.New("ProxyHeader has no effect without TrustProxies")
	}
	for i, l := range h.layers {
		l.countsFailures = l.countsFailures || h.layers[0].countsFailures
		if err := h.validateLayer(l); err != nil {
			return fmt.Errorf("%q %w", l.limiter.name, err)
		}
		for _, previous := range h.layers[:i] {
			if err := h.validatePair(previous.limiter, l.limiter); err != nil {
				return fmt.Errorf("%q and %q %w", previous.limiter.name, l.limiter.name, err)
			}
		}
	}
	return nil
}

func (h *HTTPEnforcer) validateLayer(l *httpLayer) error {
	const remedy = ", so say what happens when Redis fails: FailLocal(instances), FailOpen() or FailClosed()"
	switch {
	case l.countsFailures && l.limiter.rule.algorithm == leakyBucket:
		return errors.New("is a leaky bucket, which has no refund and so cannot count only failures")
	case h.enforcer.failureMode.name != "":
		return nil
	case l.countsFailures:
		return errors.New("counts failures" + remedy)
	case l.limiter.rule.calendar != nil:
		return errors.New("is a quota" + remedy)
	case l.getRule != nil:
		return errors.New("may get a quota from RuleBy" + remedy)
	}
	return nil
}

func (h *HTTPEnforcer) validatePair(a, b *Limiter) error {
	switch {
	case a.client != b.client:
		return errors.New("are on different clients")
	case a.name == b.name && a.rule.tag == b.rule.tag:
		return errors.New("could share a key, so they need different names")
	case isShardedClient(h.enforcer.client) && !h.allowsCrossSlot && h.getGroup == nil && !shareSlot(a, b):
		return fmt.Errorf("need GroupBy, a common InGroup or AllowCrossSlot: %w", loader.ErrCrossSlot)
	}
	return nil
}
