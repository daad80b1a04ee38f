package envoy

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	rlspb "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sluice/sluice/ratelimit"
)

type (
	// limitDescription is the current_limit field of a response.
	limitDescription = rlspb.RateLimitResponse_RateLimit
	timeUnit         = rlspb.RateLimitResponse_RateLimit_Unit
)

const (
	day       = 24 * time.Hour
	maxPeriod = 366 * day
)

// unitPeriods has envoyproxy/ratelimit's lengths: its months and years are not those of the calendar.
var unitPeriods = map[timeUnit]time.Duration{
	rlspb.RateLimitResponse_RateLimit_SECOND: time.Second,
	rlspb.RateLimitResponse_RateLimit_MINUTE: time.Minute,
	rlspb.RateLimitResponse_RateLimit_HOUR:   time.Hour,
	rlspb.RateLimitResponse_RateLimit_DAY:    day,
	rlspb.RateLimitResponse_RateLimit_WEEK:   7 * day,
	rlspb.RateLimitResponse_RateLimit_MONTH:  30 * day,
	rlspb.RateLimitResponse_RateLimit_YEAR:   365 * day,
}

func parseUnit(text string) (unit timeUnit, ok bool) {
	unit = timeUnit(rlspb.RateLimitResponse_RateLimit_Unit_value[strings.ToUpper(text)])
	return unit, unitPeriods[unit] != 0
}

func getMultiplier(description *limitDescription) time.Duration {
	return time.Duration(max(1, description.GetUnitMultiplier().GetValue()))
}

func (s *Server) isCalendarMonth(description *limitDescription) bool {
	return s.options.CalendarMonths && description.Unit == rlspb.RateLimitResponse_RateLimit_MONTH && getMultiplier(description) == 1
}

// buildAlignedRule returns the fixed window, aligned to the Unix epoch, that description stands for.
func (s *Server) buildAlignedRule(description *limitDescription) (ratelimit.Rule, error) {
	unitPeriod, multiplier, count := unitPeriods[description.Unit], getMultiplier(description), int64(description.RequestsPerUnit)
	switch {
	case unitPeriod == 0:
		return ratelimit.Rule{}, fmt.Errorf("unit %v is not a unit of time", description.Unit)
	case multiplier > maxPeriod/unitPeriod:
		return ratelimit.Rule{}, fmt.Errorf("unit_multiplier %d with unit %v is a period over 366 days", multiplier, description.Unit)
	case count == 0:
		return ratelimit.Blocked(), nil
	case s.isCalendarMonth(description):
		return ratelimit.Monthly(count, time.UTC), nil
	}
	return ratelimit.FixedWindow(count, unitPeriod*multiplier, ratelimit.Align(0)), nil
}

// computeWindowRemainder returns the time from now to the end of the aligned window that description stands for.
func (s *Server) computeWindowRemainder(description *limitDescription, now time.Time) time.Duration {
	if s.isCalendarMonth(description) {
		year, month, _ := now.UTC().Date()
		return time.Date(year, month+1, 1, 0, 0, 0, 0, time.UTC).Sub(now)
	}
	period := unitPeriods[description.Unit] * getMultiplier(description)
	return period - time.Duration(now.UnixNano())%period
}

// parseRule reads the text of a rule key. The description is nil for "unlimited".
func parseRule(text string) (ratelimit.Rule, *limitDescription, error) {
	rule, err := ratelimit.ParseRule(text)
	if err != nil {
		return rule, nil, err
	}
	switch script, _ := rule.Script(time.Now()); {
	case slices.Contains([]string{"token_bucket", "fixed_window", "sliding_log", "sliding_counter"}, script):
		return rule, describeRule(rule), nil
	case rule.Limit() == ratelimit.Blocked().Limit():
		return rule, &limitDescription{}, nil
	case rule.Limit() == ratelimit.Unlimited().Limit():
		return rule, nil, nil
	}
	return rule, nil, fmt.Errorf("rule %q must delay a request or observe its end, and Envoy's protocol can do neither", text)
}

// describeRule expresses the period as a multiple of the longest unit that divides it. If none does, the unit is UNKNOWN.
func describeRule(rule ratelimit.Rule) *limitDescription {
	description := &limitDescription{RequestsPerUnit: clampToUint32(rule.Limit())}
	period := rule.Period()
	if period == 31*day { // the nominal period of a calendar month
		period = 30 * day
	}
	for unit, unitPeriod := range unitPeriods {
		if period%unitPeriod == 0 && unitPeriod > unitPeriods[description.Unit] {
			description.Unit = unit
		}
	}
	if unitPeriod := unitPeriods[description.Unit]; unitPeriod != 0 && unitPeriod != period {
		description.UnitMultiplier = wrapperspb.UInt32(uint32(period / unitPeriod))
	}
	return description
}

func clampToUint32(value int64) uint32 { return uint32(min(max(value, 0), math.MaxUint32)) }
