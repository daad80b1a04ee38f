package ratelimit

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// String returns the rule's canonical text, such as "100/min burst 20". ParseRule reads the text of any valid
// rule back as the same rule.
func (r Rule) String() string {
	switch {
	case r.algorithm == "" || r.algorithm == unlimited || r.algorithm == blocked:
		return r.algorithm
	case r.algorithm == inFlight && r.period == defaultSlotLease:
		return fmt.Sprint("in flight ", r.limit)
	case r.algorithm == inFlight:
		return fmt.Sprintf("in flight %d lease %s", r.limit, formatDuration(r.period))
	case r.calendar != nil:
		return r.formatLimit() + "/" + formatCalendar(r.calendar)
	}
	text := r.formatLimit() + "/" + formatPeriod(r.period)
	if r.algorithm != tokenBucket {
		text = strings.ReplaceAll(r.algorithm, "_", " ") + " " + text
	}
	switch {
	case r.algorithm == tokenBucket && r.capacity != r.limit:
		text += fmt.Sprintf(" burst %d", r.capacity)
	case r.algorithm == leakyBucket && r.capacity-1 != r.limit:
		text += fmt.Sprintf(" queue %d", r.capacity-1)
	}
	switch {
	case strings.HasPrefix(r.tag, "ti"):
		text += " refill interval"
	case r.alignOffset != 0:
		text += " align " + formatDuration(r.alignOffset)
	case strings.HasPrefix(r.tag, "fa"):
		text += " aligned"
	}
	return text
}

func (r Rule) formatLimit() string {
	if r.limit == MaxLimit && r.algorithm != tokenBucket && r.algorithm != leakyBucket {
		return unlimited
	}
	return strconv.FormatInt(r.limit, 10)
}

var periodNames = map[time.Duration]string{time.Second: "s", time.Minute: "min", time.Hour: "h", day: "day", 7 * day: "week"}

func formatPeriod(period time.Duration) string {
	if name, found := periodNames[period]; found {
		return name
	}
	return formatDuration(period)
}

// formatDuration uses the largest unit that divides duration.
func formatDuration(duration time.Duration) string {
	for i, unit := range []time.Duration{day, time.Hour, time.Minute, time.Second, time.Millisecond} {
		if duration%unit == 0 {
			return fmt.Sprintf("%d%s", duration/unit, []string{"d", "h", "m", "s", "ms"}[i])
		}
	}
	return duration.String()
}

func formatCalendar(c *calendar) string {
	text := c.unit + " in " + formatZone(c.zone)
	switch {
	case c.unit == "week" && c.startDay != int(time.Monday):
		return text + " from " + strings.ToLower(time.Weekday(c.startDay).String())
	case c.unit == "month" && c.startDay != 1:
		return fmt.Sprintf("%s from %d", text, c.startDay)
	}
	return text
}

// formatZone writes a time.FixedZone as its offset, because its name is arbitrary and may be that of another zone.
func formatZone(zone *time.Location) string {
	if zone == nil {
		return "UTC"
	}
	instant := time.Unix(0, 0).In(zone)
	_, offsetSeconds := instant.Zone()
	start, end := instant.ZoneBounds()
	switch {
	case !start.IsZero() || !end.IsZero() || strings.HasPrefix(zone.String(), "Etc/"):
		return zone.String()
	case offsetSeconds == 0:
		return "UTC"
	case offsetSeconds%60 == 0:
		return instant.Format("UTC-07:00")
	}
	return instant.Format("UTC-07:00:00")
}
