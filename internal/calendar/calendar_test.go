package calendar

import (
	"testing"
	"time"
	_ "time/tzdata"
)

func loadZone(t *testing.T, name string) *time.Location {
	t.Helper()
	zone, err := time.LoadLocation(name)
	if err != nil {
		t.Fatal(err)
	}
	return zone
}

func TestPeriodsFollowTheWallClock(t *testing.T) {
	for _, c := range []struct {
		zone            string
		length, offset  time.Duration
		at, from, until string
	}{
		// 02:30 is skipped on 28 March, and repeated on 31 October.
		{"Europe/Berlin", Day, 150 * time.Minute, "2027-03-28T12:00:00+02:00", "2027-03-28T03:00:00+02:00", "2027-03-29T02:30:00+02:00"},
		{"Europe/Berlin", Day, 150 * time.Minute, "2027-10-31T02:15:00+02:00", "2027-10-30T02:30:00+02:00", "2027-10-31T02:30:00+02:00"},
		{"Europe/Berlin", Day, 150 * time.Minute, "2027-10-31T02:15:00+01:00", "2027-10-31T02:30:00+02:00", "2027-11-01T02:30:00+01:00"},
		{"Europe/Berlin", 6 * time.Hour, 0, "2027-03-28T05:00:00+02:00", "2027-03-28T00:00:00+01:00", "2027-03-28T06:00:00+02:00"},
		{"Europe/Berlin", 7 * Day, 4 * Day, "2027-03-28T23:59:59+02:00", "2027-03-22T00:00:00+01:00", "2027-03-29T00:00:00+02:00"},
		// Samoa had no 30 December 2011.
		{"Pacific/Apia", Day, 0, "2011-12-29T12:00:00-10:00", "2011-12-29T00:00:00-10:00", "2011-12-31T00:00:00+14:00"},
		// The clock went back from 00:01 to 23:01 of the previous date.
		{"America/St_Johns", Day, 0, "2010-11-06T23:30:00-03:30", "2010-11-07T00:00:00-02:30", "2010-11-08T00:00:00-03:30"},
	} {
		at, _ := time.Parse(time.RFC3339, c.at)
		from, until := FindPeriod(at, loadZone(t, c.zone), c.length, c.offset)
		if from.Format(time.RFC3339) != c.from || until.Format(time.RFC3339) != c.until {
			t.Errorf("%+v: got %v to %v", c, from, until)
		}
	}
}

// These zones skip midnight, repeat it, or change by half an hour or by two hours.
func TestDayContainsExactlyTheInstantsOfItsDate(t *testing.T) {
	for _, name := range []string{
		"America/Havana", "America/Santiago", "Asia/Beirut", "Atlantic/Azores", "Africa/Cairo",
		"Australia/Lord_Howe", "America/Nuuk", "Antarctica/Troll", "Pacific/Kiritimati",
	} {
		zone := loadZone(t, name)
		getDate := func(t time.Time) int { return t.In(zone).YearDay() }
		for at := time.Date(2028, 1, 1, 0, 0, 0, 0, time.UTC); at.Year() == 2028; at = at.Add(30 * time.Minute) {
			from, until := FindWindow(at, zone, "day", 0)
			date := getDate(at)
			if getDate(from) != date || getDate(from.Add(-1)) == date || getDate(until.Add(-1)) != date || getDate(until) == date {
				t.Fatalf("%s at %v: got %v to %v", name, at, from, until)
			}
		}
	}
}
