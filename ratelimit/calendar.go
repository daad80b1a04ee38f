package ratelimit

import (
	"time"

	zoned "github.com/sluice/sluice/internal/calendar"
)

// WeekStart is the day on which a Weekly quota starts again. The default is Monday.
func WeekStart(weekday time.Weekday) RuleOption { return RuleOption{"WeekStart", int64(weekday)} }

// BillingDay is the day of the month, 1 to 31, on which a Monthly quota starts again. A month that is too
// short uses its last day. The default is 1.
func BillingDay(dayOfMonth int) RuleOption { return RuleOption{"BillingDay", int64(dayOfMonth)} }

// Daily allows limit per calendar day in zone, however long daylight saving makes the day.
func Daily(limit int64, zone *time.Location, options ...RuleOption) Rule {
	return newQuota(limit, &calendar{unit: "day", zone: zone}, day, options)
}

// Weekly allows limit per calendar week in zone. Its option is WeekStart.
func Weekly(limit int64, zone *time.Location, options ...RuleOption) Rule {
	r := newQuota(limit, &calendar{unit: "week", zone: zone, startDay: int(time.Monday)}, 7*day, options, "WeekStart")
	if weekday, given := getOptionValue(options, "WeekStart"); given {
		r.checkRange("week start", weekday, int64(time.Sunday), int64(time.Saturday))
		r.calendar.startDay = int(weekday)
	}
	return r
}

// Monthly allows limit per calendar month in zone. Its option is BillingDay.
func Monthly(limit int64, zone *time.Location, options ...RuleOption) Rule {
	r := newQuota(limit, &calendar{unit: "month", zone: zone, startDay: 1}, 31*day, options, "BillingDay")
	if dayOfMonth, given := getOptionValue(options, "BillingDay"); given {
		r.checkRange("billing day", dayOfMonth, 1, 31)
		r.calendar.startDay = int(dayOfMonth)
	}
	return r
}

// A quota is a fixed window whose bounds the client supplies, since Redis has no time zone data.
func newQuota(limit int64, c *calendar, nominal time.Duration, options []RuleOption, accepted ...string) Rule {
	r := newRule(fixedWindow, "", limit, nominal, options, accepted...)
	r.tag, r.calendar = c.unit, c
	if err := zoned.CheckZone(c.zone); err != nil {
		r.recordError(err)
	}
	return r
}

type calendar struct {
	unit     string
	zone     *time.Location
	startDay int // of the week or month
}

// appendWindow appends the script's arguments for the window that contains t.
func (c *calendar) appendWindow(args []any, t time.Time) []any {
	from, until := c.window(t)
	return append(args, "FROM", from.UnixMilli(), "UNTIL", until.UnixMilli())
}

// window returns the day, week or month that contains t.
func (c *calendar) window(t time.Time) (from, until time.Time) {
	return zoned.FindWindow(t, c.zone, c.unit, c.startDay)
}
