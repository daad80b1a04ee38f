package cli

import (
	"errors"
	"strings"
	"time"

	"github.com/sluice/sluice/ratelimit"
)

// Duration is a flag that is written as a rule's period is, so that users have one form to learn.
type Duration time.Duration

// Type implements pflag.Value.
func (*Duration) Type() string { return "duration" }

// String is empty for zero, which help would otherwise call the default.
func (d *Duration) String() string {
	if *d == 0 {
		return ""
	}
	return time.Duration(*d).String()
}

// Set implements pflag.Value.
func (d *Duration) Set(text string) error {
	if length, err := time.ParseDuration(text); err == nil && length == 0 {
		*d = 0
		return nil
	}
	rule, err := ratelimit.ParseRule("sliding log 1/" + text) // a log has no options that the text could add
	if err != nil {
		return errors.New("write a duration such as 30s, 5m or 7d, from 1ms to 366 days")
	}
	*d = Duration(rule.Period())
	return nil
}

// WaitTimeout is a duration, or forever.
type WaitTimeout struct {
	Duration
	Forever bool
}

// Set implements pflag.Value.
func (p *WaitTimeout) Set(text string) error {
	if p.Forever = strings.EqualFold(strings.TrimSpace(text), "forever"); p.Forever {
		return nil
	}
	return p.Duration.Set(text)
}
