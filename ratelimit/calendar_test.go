package ratelimit

import (
	"testing"
	"time"
	_ "time/tzdata"
)

func zone(t *testing.T, name string) *time.Location {
	location, err := time.LoadLocation(name)
	if err != nil {
		t.Fatal(err)
	}
	return location
}

func TestCalendarWindows(t *testing.T) {
	newYork := zone(t, "America/New_York")
	for _, c := range []struct {
		rule            Rule
		at, from, until string
	}{
		{Daily(1, newYork), "2027-03-14T12:00:00-04:00", "2027-03-14T00:00:00-05:00", "2027-03-15T00:00:00-04:00"},
		{Daily(1, newYork), "2027-11-07T23:59:59-05:00", "2027-11-07T00:00:00-04:00", "2027-11-08T00:00:00-05:00"},
		{Weekly(1, time.UTC), "2027-01-03T23:00:00Z", "2026-12-28T00:00:00Z", "2027-01-04T00:00:00Z"},
		{Weekly(1, time.UTC, WeekStart(time.Sunday)), "2027-01-03T00:00:00Z", "2027-01-03T00:00:00Z", "2027-01-10T00:00:00Z"},
		{Monthly(1, newYork), "2027-01-01T02:00:00Z", "2026-12-01T00:00:00-05:00", "2027-01-01T00:00:00-05:00"},
		{Monthly(1, time.UTC, BillingDay(31)), "2027-02-27T00:00:00Z", "2027-01-31T00:00:00Z", "2027-02-28T00:00:00Z"},
		{Monthly(1, time.UTC, BillingDay(31)), "2027-03-01T00:00:00Z", "2027-02-28T00:00:00Z", "2027-03-31T00:00:00Z"},
		{Monthly(1, time.UTC, BillingDay(15)), "2027-01-14T00:00:00Z", "2026-12-15T00:00:00Z", "2027-01-15T00:00:00Z"},
	} {
		at, _ := time.Parse(time.RFC3339, c.at)
		if from, until := c.rule.calendar.window(at); from.Format(time.RFC3339) != c.from || until.Format(time.RFC3339) != c.until {
			t.Errorf("%v at %s: got %v to %v", c.rule, c.at, from, until)
		}
	}
}
