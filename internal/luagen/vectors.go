package main

import (
	"time"
	_ "time/tzdata" // for hosts without a time zone database

	"github.com/sluice/sluice/internal/calendar"
	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/sha"
)

// keyVectors applies the rule for key names to inputs with and without characters that need escaping.
func keyVectors() []sha.KeyVector {
	var vectors []sha.KeyVector
	for _, in := range []struct{ prefix, group, name, subject string }{
		{"sluice", "", "login", "user:42"},
		{"shop", "org:7", "api:v2", "{ada} 100% é"},
	} {
		vectors = append(vectors, sha.KeyVector{
			Family: "limit",
			Input: map[string]string{
				"prefix": in.prefix, "group": in.group, "name": in.name,
				"algorithm": "tb", "period_ms": "60000", "subject": in.subject,
			},
			Keys: []string{keyname.BuildKeyPrefix(in.prefix, "limit", in.group, in.name) + ":tb60000:" + keyname.EscapeSubject(in.subject)},
		}, sha.KeyVector{
			Family: "dedupe",
			Input:  map[string]string{"prefix": in.prefix, "name": in.name, "id": in.subject},
			Keys:   []string{keyname.BuildKeyPrefix(in.prefix, "dedupe", "", in.name) + ":" + keyname.EscapeSubject(in.subject)},
		})
	}
	for _, name := range []string{"goal:7", "{ada} 100% é"} {
		vectors = append(vectors, sha.KeyVector{
			Family: "lock",
			Input:  map[string]string{"prefix": "sluice", "name": name},
			Keys:   []string{keyname.BuildKeyPrefix("sluice", "lock", "", name)},
		}, sha.KeyVector{
			Family: "room",
			Input:  map[string]string{"prefix": "sluice", "name": name},
			Keys:   keyname.BuildRoomKeys("sluice", name),
		})
	}
	return vectors
}

// buildCalendarVectors uses past dates only, so that a new release of the time zone database changes no result.
func buildCalendarVectors() []sha.CalendarVector {
	var vectors []sha.CalendarVector
	for _, in := range []struct {
		description, zone, unit string
		startDay                int
		now                     string
	}{
		{"the first millisecond of a day", "UTC", "day", 0, "2024-06-01T00:00:00Z"},
		{"the last millisecond of a day", "UTC", "day", 0, "2024-06-01T23:59:59.999Z"},
		{"a local date ahead of the UTC date", "Asia/Kathmandu", "day", 0, "2024-12-31T18:15:00Z"},
		{"a day of 23 hours", "America/New_York", "day", 0, "2024-03-10T12:00:00-04:00"},
		{"a day of 25 hours, in its last hour", "America/New_York", "day", 0, "2024-11-03T23:30:00-05:00"},
		{"a day of 23.5 hours", "Australia/Lord_Howe", "day", 0, "2024-10-06T12:00:00+11:00"},
		{"a day without a midnight", "America/Santiago", "day", 0, "2024-09-08T01:00:00-03:00"},
		{"the day before a missing midnight", "America/Santiago", "day", 0, "2024-09-07T23:59:59-04:00"},
		{"a day without a midnight, east of UTC", "Asia/Beirut", "day", 0, "2024-03-31T12:00:00+03:00"},
		{"a day with two midnights, after the second", "America/Havana", "day", 0, "2024-11-03T00:30:00-05:00"},
		{"a day whose last hour repeats", "America/Santiago", "day", 0, "2024-04-06T23:30:00-04:00"},
		{"a clock that went back across midnight", "America/St_Johns", "day", 0, "2010-11-06T23:30:00-03:30"},
		{"the day before a skipped date", "Pacific/Apia", "day", 0, "2011-12-29T12:00:00-10:00"},
		{"a week from Monday, across a new year", "UTC", "week", 1, "2025-01-05T23:00:00Z"},
		{"a week from Sunday, on its first day", "UTC", "week", 0, "2025-01-05T00:00:00Z"},
		{"a week from Saturday with a change of offset", "Europe/Berlin", "week", 6, "2024-11-01T12:00:00+01:00"},
		{"a week that starts without a midnight", "America/Santiago", "week", 0, "2024-09-10T12:00:00-03:00"},
		{"a local month behind the UTC month", "America/New_York", "month", 1, "2025-01-01T02:00:00Z"},
		{"a month of 31 days and one hour", "Europe/Berlin", "month", 1, "2024-10-31T23:30:00+01:00"},
		{"before the billing day, across a new year", "UTC", "month", 15, "2025-01-14T00:00:00Z"},
		{"billing day 31, before the end of February", "UTC", "month", 31, "2025-02-27T00:00:00Z"},
		{"billing day 31, on the last day of February", "UTC", "month", 31, "2025-02-28T00:00:00Z"},
		{"billing day 31, after a month of 30 days", "Asia/Tokyo", "month", 31, "2024-05-30T12:00:00+09:00"},
		{"billing day 30, after a leap day", "UTC", "month", 30, "2024-03-01T00:00:00Z"},
		{"a billing day without a midnight", "America/Santiago", "month", 8, "2024-09-20T12:00:00-03:00"},
	} {
		zone, err := time.LoadLocation(in.zone)
		if err != nil {
			panic(err)
		}
		now, err := time.Parse(time.RFC3339, in.now)
		if err != nil {
			panic(err)
		}
		from, until := calendar.FindWindow(now, zone, in.unit, in.startDay)
		vectors = append(vectors, sha.CalendarVector{
			Description: in.description, Zone: in.zone, Unit: in.unit, StartDay: in.startDay,
			NowMS: now.UnixMilli(), FromMS: from.UnixMilli(), UntilMS: until.UnixMilli(),
		})
	}
	return vectors
}
