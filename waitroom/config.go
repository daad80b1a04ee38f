package waitroom

import (
	"cmp"
	"fmt"
	"time"

	"github.com/sluice/sluice/loader"
)

// Config is a room's limits. Only Capacity is required. It is sent with every call, so a new one takes effect as
// it is deployed, except for a capacity or a rate that an operator has set.
type Config struct {
	// Capacity is the maximum number of sessions.
	Capacity int
	// Rate is the maximum number of slots offered in one RatePeriod. Zero means no limit.
	Rate int
	// RatePeriod is a minute by default.
	RatePeriod time.Duration
	// MaxQueue is the maximum number of waiters. The default, and the maximum, is 5,000,000.
	MaxQueue int
	// Session is how long an admitted visitor stays: 10 minutes by default.
	Session time.Duration
	// MaxSession, if set, makes activity extend the session, up to this total length.
	MaxSession time.Duration
	// ClaimWindow is how long an offer lasts after its visitor's poll was due: 20 seconds by default.
	// The poll interval is a tenth of it at the head of the queue, and rises to all of it.
	ClaimWindow time.Duration
	// MaxAway is how long a waiter who has stopped polling keeps their position: 10 minutes by default.
	MaxAway time.Duration
	// OpensAt, if set, is when the first visitor gets in. Those who come earlier are shuffled.
	OpensAt time.Time
}

// DefaultSession is the length of a session unless Config.Session says otherwise.
const DefaultSession = 10 * time.Minute

// The script's bounds. They are repeated here so that New can name a field without asking Redis.
const (
	maxCapacity    = 10_000_000
	maxQueueLength = 5_000_000
	maxRatePeriod  = 24 * time.Hour
	maxDuration    = 30 * 24 * time.Hour
	maxOpensAtMs   = 9_000_000_000_000
)

func validateRange[T int | time.Duration](field string, value, minValue, maxValue T) error {
	if value < minValue || value > maxValue {
		return fmt.Errorf("%w: %s must be from %v to %v, not %v", loader.ErrBadArgument, field, minValue, maxValue, value)
	}
	return nil
}

func validateOptionalRange[T int | time.Duration](field string, value, minValue, maxValue T) error {
	if value == 0 {
		return nil
	}
	return validateRange(field, value, minValue, maxValue)
}

func (c Config) getSession() time.Duration { return cmp.Or(c.Session, DefaultSession) }

// Validate returns the error that New would, which names the field.
func (c Config) Validate() error {
	if !c.OpensAt.IsZero() && (c.OpensAt.Unix() < 0 || c.OpensAt.Unix() >= maxOpensAtMs/1000) {
		return fmt.Errorf("%w: OpensAt must be in the years 1970 to 2254, not %d", loader.ErrBadArgument, c.OpensAt.Year())
	}
	if c.RatePeriod != 0 && c.Rate == 0 {
		return fmt.Errorf("%w: RatePeriod is set, and Rate is not", loader.ErrBadArgument)
	}
	return cmp.Or(
		validateRange("Capacity", c.Capacity, 1, maxCapacity),
		validateRange("Rate", c.Rate, 0, maxCapacity),
		validateOptionalRange("RatePeriod", c.RatePeriod, time.Millisecond, maxRatePeriod),
		validateRange("MaxQueue", c.MaxQueue, 0, maxQueueLength),
		validateOptionalRange("Session", c.Session, time.Millisecond, maxDuration),
		validateOptionalRange("MaxSession", c.MaxSession, c.getSession(), maxDuration),
		validateOptionalRange("ClaimWindow", c.ClaimWindow, 10*time.Millisecond, time.Hour),
		validateOptionalRange("MaxAway", c.MaxAway, time.Millisecond, maxDuration),
	)
}

// buildArguments returns what follows the visitor in JOIN and CHECK. Defaults are left to the script.
func (c Config) buildArguments() []any {
	arguments := []any{c.Capacity}
	add := func(keyword string, value int64) {
		if value > 0 {
			arguments = append(arguments, keyword, value)
		}
	}
	add("RATE", int64(c.Rate))
	add("PERIOD", c.RatePeriod.Milliseconds())
	add("QUEUE", int64(c.MaxQueue))
	add("SESSION", c.Session.Milliseconds())
	add("LONGEST", c.MaxSession.Milliseconds())
	add("CLAIM", c.ClaimWindow.Milliseconds())
	add("AWAY", c.MaxAway.Milliseconds())
	add("OPENS", c.OpensAt.UnixMilli())
	return arguments
}
