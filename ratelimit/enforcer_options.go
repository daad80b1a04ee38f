package ratelimit

import (
	"errors"
	"fmt"
	"time"
)

// EnforcerOption configures an Enforcer. It is also a MiddlewareOption.
type EnforcerOption struct {
	name  string
	apply func(*Enforcer) error
}

func (o EnforcerOption) applyToEnforcer(e *Enforcer) error {
	if o.apply == nil {
		return errors.New("an option is the zero EnforcerOption")
	}
	return o.apply(e)
}

// Budget is the timeout for Redis, after which the failure mode decides. The default is 100 ms, and a minute
// on a client from sluicetest.New. Time during which this process itself is stalled does not count.
func Budget(timeout time.Duration) EnforcerOption {
	return EnforcerOption{"Budget", func(e *Enforcer) error {
		if e.timeouts.timeout = timeout; timeout < time.Millisecond {
			return fmt.Errorf("the Budget must be at least 1ms, not %v", timeout)
		}
		return nil
	}}
}

// FailLocal decides in process while Redis fails. It continues from each subject's last known state, and
// admits a share of 1/instanceCount. FailLocal(1) is the default, but Middleware has no default for quotas,
// RuleBy and CountFailures.
func FailLocal(instanceCount int) EnforcerOption {
	return newFailureOption(failureMode{failLocal, int64(instanceCount)})
}

// FailOpen allows requests while Redis fails, except those of subjects that are known to be exhausted.
func FailOpen() EnforcerOption { return newFailureOption(failureMode{failOpen, 1}) }

// FailClosed refuses requests with status 503 while Redis fails.
func FailClosed() EnforcerOption { return newFailureOption(failureMode{failClosed, 1}) }

// ShadowAll makes every Decision allowed and never delays a request. Layers are charged as they would be
// otherwise, and Decision.Refusal says what would have happened.
func ShadowAll() EnforcerOption {
	return EnforcerOption{"ShadowAll", func(e *Enforcer) error {
		e.isShadow = true
		return nil
	}}
}

const (
	failLocal  = "FailLocal"
	failOpen   = "FailOpen"
	failClosed = "FailClosed"
)

// A failureMode has the name of the option that selected it, which is empty for the default.
type failureMode struct {
	name          string
	instanceCount int64
}

func (m failureMode) isLocal() bool { return m.name == "" || m.name == failLocal }

func newFailureOption(mode failureMode) EnforcerOption {
	return EnforcerOption{mode.name, func(e *Enforcer) error {
		if mode.instanceCount < 1 {
			return fmt.Errorf("FailLocal needs at least 1 instance, not %d", mode.instanceCount)
		}
		if e.failureMode.name != "" && e.failureMode.name != mode.name {
			return fmt.Errorf("%s and %s contradict each other", e.failureMode.name, mode.name)
		}
		e.failureMode = mode
		return nil
	}}
}
