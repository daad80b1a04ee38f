// Package calendar finds the day, week, month or other wall-clock period that contains an instant in a time zone.
//
// A window is half-open, and starts at the first instant at which the zone's clock reads its start time or later.
// So windows neither overlap nor leave gaps where daylight saving skips or repeats that time.
package calendar

import (
	"errors"
	"time"
)

// Day is the wall-clock length of a day.
const Day = 24 * time.Hour

// CheckZone returns an error for a zone that may differ between hosts.
func CheckZone(zone *time.Location) error {
	if zone == nil || zone == time.Local {
		return errors.New("zone must be time.UTC or a named zone, the same on every host")
	}
	return nil
}

// FindWindow returns the window that contains t, for the unit "day", "week" or "month". startDay is the
// time.Weekday on which a week starts, or the day on which a month starts; a shorter month uses its last day.
func FindWindow(t time.Time, zone *time.Location, unit string, startDay int) (from, until time.Time) {
	switch unit {
	case "day":
		return FindPeriod(t, zone, Day, 0)
	case "week":
		return FindPeriod(t, zone, 7*Day, time.Duration(startDay-int(time.Thursday))*Day)
	}
	year, month, _ := t.In(zone).Date()
	return findEnclosing(t, func(index int) time.Time {
		lastDay := time.Date(year, month+time.Month(index)+1, 0, 0, 0, 0, 0, time.UTC)
		return resolveWallTime(lastDay.Add(time.Duration(min(0, startDay-lastDay.Day()))*Day), zone)
	})
}

// FindPeriod returns the period that contains t. Periods start when the zone's clock reads midnight of Thursday,
// 1 January 1970, plus offset, plus a multiple of length.
func FindPeriod(t time.Time, zone *time.Location, length, offset time.Duration) (from, until time.Time) {
	wallTime := t.Add(getUTCOffset(t, zone))
	wallStart := wallTime.Add(-(wallTime.Sub(time.Unix(0, 0)) - offset) % length)
	return findEnclosing(t, func(index int) time.Time {
		return resolveWallTime(wallStart.Add(time.Duration(index)*length), zone)
	})
}

// findEnclosing returns the consecutive boundaries around t. The boundary with index 0 must be near t.
func findEnclosing(t time.Time, getBoundary func(index int) time.Time) (from, until time.Time) {
	from, until = getBoundary(0), getBoundary(1)
	for index := -1; from.After(t); index-- {
		from, until = getBoundary(index), from
	}
	for index := 2; !until.After(t); index++ {
		from, until = until, getBoundary(index)
	}
	return from, until
}

// resolveWallTime returns the first instant at which the zone's clock reads wallTime (given as UTC) or later.
// time.Date leaves the result unspecified for a time that is skipped or repeated.
func resolveWallTime(wallTime time.Time, zone *time.Location) time.Time {
	offsetBefore := getUTCOffset(wallTime.Add(-Day), zone)
	instant := wallTime.Add(-offsetBefore).In(zone)
	offsetAfter := getUTCOffset(instant, zone)
	if offsetAfter == offsetBefore {
		return instant
	}
	transition, _ := instant.ZoneBounds()
	if instant = instant.Add(offsetBefore - offsetAfter); instant.Before(transition) {
		return transition
	}
	return instant
}

func getUTCOffset(t time.Time, zone *time.Location) time.Duration {
	_, seconds := t.In(zone).Zone()
	return time.Duration(seconds) * time.Second
}
