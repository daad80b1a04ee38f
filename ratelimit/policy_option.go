package ratelimit

import (
	"context"
	"slices"

	"github.com/sluice/sluice/internal/policystore"
)

// StoredPolicy makes a limiter obey the overrides, plans and grants that Policy and scriptctl store under its name.
// The order is: override, plan, WithRule, the rule given to New.
//
// New starts to load the policy in the background, and a goroutine keeps that copy current until the client closes.
// Decisions wait for the first load, and fail if it fails. Afterwards the last known policy holds while Redis is down.
func StoredPolicy() Option {
	return func(l *Limiter) error {
		l.policy = startReplica(l.getCore(), l.name)
		l.policy.follower.RegisterDefault(l.rule.String())
		return nil
	}
}

// SyncPolicy returns once the limiter obeys every change that was stored before the call. Call it at startup, so that
// the first requests do not wait for a large policy to load. It does nothing without StoredPolicy.
func (l *Limiter) SyncPolicy(ctx context.Context) error {
	if l.policy == nil {
		return nil
	}
	return l.policy.follower.Sync(ctx)
}

// resolveRule returns the limiter under the rule that applies to subject. It does I/O only before the first load.
func (l *Limiter) resolveRule(ctx context.Context, subject string) (*Limiter, error) {
	if l.policy != nil && !l.isResolved && !l.policy.follower.IsLoaded() {
		if err := l.policy.follower.Sync(ctx); err != nil {
			return l, err
		}
	}
	return l.resolveCached(subject), nil
}

// resolveCached is resolveRule by the last known policy, which is empty before the first load.
func (l *Limiter) resolveCached(subject string) *Limiter {
	if l.policy == nil || l.isResolved {
		return l
	}
	if entry := l.policy.findRule(l.group, subject); entry != nil {
		return entry.pinLimiter(l)
	}
	return l
}

// pinRule returns the limiter under rule, whatever the policy says later.
func (l *Limiter) pinRule(rule Rule) *Limiter {
	pinned := *l
	pinned.rule, pinned.isResolved = rule, true
	return &pinned
}

// resolveLimiter is resolveRule within the enforcer's timeout. If the policy has never been loaded, a stored rule's take
// fails in the same way and gets the failure mode. Unlimited and Blocked are decided without a timeout, so they are pinned.
func (e *Enforcer) resolveLimiter(l *Limiter, subject string) *Limiter {
	follower := l.policy.follower
	if !follower.IsLoaded() && !follower.IsFailing() {
		_ = follower.Sync(e.timeouts.getContext())
	}
	if !follower.IsLoaded() && !l.rule.isStored() {
		return l.pinRule(l.rule)
	}
	return l.resolveCached(subject)
}

func (c Charge) hasPolicy() bool { return c.limiter != nil && c.limiter.policy != nil }

// resolveCharges returns a copy of charges, each under the rule that applies to its subject.
func resolveCharges(ctx context.Context, charges []Charge) (resolved []Charge, err error) {
	resolved = slices.Clone(charges)
	for i, charge := range charges {
		if charge.hasPolicy() {
			if resolved[i].limiter, err = charge.limiter.resolveRule(ctx, charge.subject); err != nil {
				return nil, err
			}
		}
	}
	return resolved, nil
}

// ignoreRefusals returns a limiter whose refusals count neither toward a ban nor in ListRefusals. It is for a caller
// that retries by design, such as Wait. A ban that is in force still applies.
func (l *Limiter) ignoreRefusals() *Limiter {
	if l.policy == nil && l.ban == nil {
		return l
	}
	derived := *l
	derived.ignoresRefusals = true
	return &derived
}

// countRefusals adds to the statistics of Policy.ListRefusals.
func (l *Limiter) countRefusals(subject string, count int64) {
	if l.policy != nil && !l.ignoresRefusals {
		l.policy.follower.CountRefusals(policystore.Subject{Group: l.group, Name: subject}, count)
	}
}

// watchPolicy has listener called after a change that concerns a subject, or with "" after one that may concern any.
// The listener must not block, and is never removed.
func (l *Limiter) watchPolicy(listener func(subject string)) {
	if l.policy != nil {
		l.policy.mu.Lock()
		defer l.policy.mu.Unlock()
		l.policy.listeners = append(l.policy.listeners, listener)
	}
}

// notifyReset invalidates the local cache, and calls the listeners of watchPolicy in every process.
func (l *Limiter) notifyReset(ctx context.Context, subject string) {
	if l.cache != nil {
		l.cache.invalidateSubject(subject)
	}
	if l.policy != nil {
		l.policy.store.NotifyReset(ctx, policystore.Subject{Group: l.group, Name: subject})
	}
}
