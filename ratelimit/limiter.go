// Package ratelimit limits how often a subject, such as a user or an address, may do something, across all
// processes that share a Redis.
//
// A Limiter has a name and a Rule. Use Allow to refuse what is over the limit, and Wait to slow down instead.
// AllowAll checks several limiters at once, and Reserve charges a cost that is known only afterwards. An Enforcer
// adds timeouts and failure modes, and Middleware applies one to an HTTP handler.
package ratelimit

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/loader"
)

// Limiter applies a rule to each subject separately. It is safe for concurrent use.
type Limiter struct {
	client    *loader.Client
	name      string
	group     string
	rule      Rule
	keyPrefix string // up to the rule's tag
	// Why the argument of the latest WithRule or InGroup is invalid.
	ruleErr, groupErr error
	// clockSkew is how far Redis's clock is ahead of ours. It is learnt when Redis refuses a quota's window.
	clockSkew *atomic.Int64

	policy *policyReplica // nil without StoredPolicy
	ban    *banRule       // nil without Ban
	cache  *localCache    // nil without LocalCache
	// isResolved says that the stored policy must not replace rule.
	isResolved      bool
	ignoresRefusals bool
}

// Option configures a Limiter.
type Option func(*Limiter) error

// New returns a limiter. Processes that use the same name, algorithm and period share its state.
func New(client *loader.Client, name string, rule Rule, options ...Option) (*Limiter, error) {
	if client == nil {
		return nil, fmt.Errorf("%w: the client is nil", loader.ErrBadArgument)
	}
	if err := keyname.ValidatePart("name", name); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalidRule, err)
	}
	if err := rule.Err(); err != nil {
		return nil, err
	}
	l := &Limiter{client: client, name: name, rule: rule, clockSkew: new(atomic.Int64)}
	l.keyPrefix = keyname.BuildKeyPrefix(l.getCore().GetPrefix(), "limit", "", name)
	for _, option := range options {
		if err := option(l); err != nil {
			return nil, err
		}
	}
	return l, nil
}

func (l *Limiter) getCore() *core.Client { return (*core.Client)(l.client) }

// WithRule returns the limiter under another rule, such as that of a customer's plan. It is cheap enough to
// call per request. A subject keeps the units that it has used, if the algorithm and period are the same.
func (l *Limiter) WithRule(rule Rule) *Limiter {
	derived := *l
	derived.rule, derived.ruleErr = rule, rule.Err()
	return &derived
}

// InGroup returns the limiter for subjects within a group, such as an organisation. Keys of one group share
// a cluster slot, which AllowAll and Reserve need. The group is part of a subject's identity.
func (l *Limiter) InGroup(group string) *Limiter {
	derived := *l
	derived.group, derived.groupErr = group, nil
	derived.keyPrefix = keyname.BuildKeyPrefix(l.getCore().GetPrefix(), "limit", group, l.name)
	if err := keyname.ValidatePart("group", group); err != nil {
		derived.groupErr = fmt.Errorf("%w: %w", ErrInvalidSubject, err)
	}
	return &derived
}

// Name returns the limiter's name.
func (l *Limiter) Name() string { return l.name }

// Rule returns the limiter's rule.
func (l *Limiter) Rule() Rule { return l.rule }

// getConfigError returns why WithRule or InGroup made the limiter unusable, or nil.
func (l *Limiter) getConfigError() error {
	if l.ruleErr != nil {
		return l.ruleErr
	}
	return l.groupErr
}

// Key returns the Redis key that holds a subject's state.
func (l *Limiter) Key(subject string) (string, error) {
	if err := l.getConfigError(); err != nil {
		return "", err
	}
	if err := keyname.ValidatePart("subject", subject); err != nil {
		return "", fmt.Errorf("%w: %w", ErrInvalidSubject, err)
	}
	return l.keyPrefix + ":" + l.rule.tag + ":" + keyname.EscapeSubject(subject), nil
}

// Allow takes one unit, if the subject has one. A refusal is a Result, not an error, and costs nothing.
func (l *Limiter) Allow(ctx context.Context, subject string) (Result, error) {
	return l.AllowN(ctx, subject, 1)
}

// AllowN takes n units, or none. With n = 0 it only reports the subject's state.
func (l *Limiter) AllowN(ctx context.Context, subject string, n int64) (Result, error) {
	return l.takeUnits(ctx, subject, n, Forever)
}

// Peek says whether Allow would pass, and takes nothing. The other fields describe the state as it is.
func (l *Limiter) Peek(ctx context.Context, subject string) (Result, error) {
	return l.PeekN(ctx, subject, 1)
}

// PeekN is Peek for AllowN.
func (l *Limiter) PeekN(ctx context.Context, subject string, n int64) (Result, error) {
	if l.policy != nil || l.ban != nil || l.rule.holdsSlots() {
		return l.decideAsSet(ctx, subject, n, setCall{operation: "PEEK"})
	}
	key, err := l.validateCost(subject, n)
	switch {
	case err != nil:
		return Result{}, err
	case !l.rule.isStored():
		return l.rule.getStaticResult(), nil
	}
	result, _, err := l.callScript(ctx, key, "PEEK", n)
	return result, err
}

// Reset deletes what the subject has used. Under InFlight it frees every slot.
func (l *Limiter) Reset(ctx context.Context, subject string) error {
	l, err := l.resolveRule(ctx, subject)
	if err != nil {
		return err
	}
	key, err := l.Key(subject)
	switch {
	case err != nil || !l.rule.isStored():
	case l.rule.holdsSlots():
		_, err = l.SetUsed(ctx, subject, 0)
	default:
		if _, err = l.client.Call(ctx, l.rule.algorithm, []string{key}, "RESET"); err == nil {
			l.notifyReset(ctx, subject)
		}
	}
	return err
}

// SetUsed replaces the subject's usage, as if exactly these units had just been taken. They may exceed the capacity.
// It restores a quota from billing records, for example.
func (l *Limiter) SetUsed(ctx context.Context, subject string, units int64) (Result, error) {
	result, err := l.decideAsSet(ctx, subject, units, setCall{operation: "SETUSED", mayExceedCapacity: true})
	if err == nil {
		l.notifyReset(ctx, subject)
	}
	return result, err
}

// validateCost returns the subject's key, if the rule could ever allow n units.
func (l *Limiter) validateCost(subject string, n int64) (string, error) {
	key, err := l.Key(subject)
	switch {
	case err != nil:
		return "", err
	case n < 0:
		return "", fmt.Errorf("%w: %d is negative", ErrInvalidCost, n)
	case l.rule.isStored() && n > l.rule.getMaxCost():
		return "", fmt.Errorf("%w: %d units, and %q allows %d at once", ErrExceedsCapacity, n, l.name, l.rule.getMaxCost())
	}
	return key, nil
}
