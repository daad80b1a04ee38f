package ratelimit_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/ratelimit"
)

// Each text, and its script call on Friday 15 January 2027 at 08:00 UTC.
var ruleTexts = map[string]string{
	"100/min":                         "token_bucket [100 60000]",
	"5 per 10s":                       "token_bucket [5 10000]",
	"1000/H":                          "token_bucket [1000 3600000]",
	"1000-M":                          "token_bucket [1000 60000]",
	"10r/s":                           "token_bucket [10 1000]",
	"\t2K / 1h30m\r\n":                "token_bucket [2000 5400000]",
	"10,000 Requests every 1.5 Days":  "token_bucket [10000 129600000]",
	"3 an hour":                       "token_bucket [3 3600000]",
	"7/250ms":                         "token_bucket [7 250]",
	"100/min, burst=20":               "token_bucket [100 60000 BURST 20]",
	"3/w refill interval burst 1,000": "token_bucket [3 604800000 BURST 1000 REFILL INTERVAL]",
	"Leaky Bucket 10/s queue 0":       "leaky_bucket [10 1000 QUEUE 0]",
	"fixed-window: 5/h aligned":       "fixed_window [5 3600000 ALIGN 0]",
	"5/h align 15 min fixed_window":   "fixed_window [5 3600000 ALIGN 900000]",
	"5/15m, sliding log":              "sliding_log [5 900000]",
	"sliding_counter 9 per 1m0s":      "sliding_counter [9 60000]",
	"9/day in Europe/Berlin":          "fixed_window [9 86400000 FROM 1799967600000 UNTIL 1800054000000]",
	"9/week in utc from Fri":          "fixed_window [9 604800000 FROM 1799971200000 UNTIL 1800576000000]",
	"9 per month in UTC from 15":      "fixed_window [9 2678400000 FROM 1799971200000 UNTIL 1802649600000]",
	"1M/month in UTC":                 "fixed_window [1000000 2678400000 FROM 1798761600000 UNTIL 1801440000000]",
	"2.5m tokens per day burst 10k":   "token_bucket [2500000 86400000 BURST 10000]",
	"Unlimited per hour":              "fixed_window [1000000000000 3600000]",
	"010/s":                           "token_bucket [10 1000]",
	"1B/day in UTC+05:30":             "fixed_window [1000000000 86400000 FROM 1799951400000 UNTIL 1800037800000]",
	"Unlimited":                       " []",
}

var invalidRuleTexts = map[string]string{
	"":                         "such as 100/min",
	"100":                      "such as 100/min",
	"100/60":                   "such as 100/min",
	"1.5/s":                    "whole number",
	"1.0005k/s":                "whole number",
	"token bucket unlimited/s": "counts nothing",
	"0 In-Flight":              "limit must be from 1",
	"1,5/s":                    "whole number",
	"-1/s":                     "whole number",
	"0/s":                      "limit must be from 1",
	"99999999999999999999/s":   "above the maximum",
	"1/0s":                     "period must be",
	"1/1.5ms":                  "whole milliseconds",
	"1/99999999999 weeks":      "over 366 days",
	"1/fortnight":              "not a period",
	"1/month":                  "name a zone",
	"1/h in UTC":               "a day, a week or a month",
	"1/day in Mars/Olympus":    "not a time zone",
	"1/day in Local":           "named zone",
	"sliding log 1/day in UTC": "is a fixed window",
	"sliding log 1/s burst 2":  "does not apply",
	"1/s burst 2 burst 3":      "given twice",
	"1/s burst 2.5":            "not an option",
	"1/s quickly":              `"quickly" is not an option`,
	strings.Repeat("1", 300):   "over 256 bytes",
}

func TestParseRule(t *testing.T) {
	for text, expected := range ruleTexts {
		rule, err := ratelimit.ParseRule(text)
		script, args := rule.Script(time.UnixMilli(1_800_000_000_000))
		if got := fmt.Sprint(script, " ", args); err != nil || got != expected {
			t.Errorf("%q: got %s, %v; expected %s", text, got, err, expected)
		}
	}
	for text, expected := range invalidRuleTexts {
		if _, err := ratelimit.ParseRule(text); !errors.Is(err, ratelimit.ErrInvalidRule) || !strings.Contains(err.Error(), expected) {
			t.Errorf("%q: got %v, expected an ErrInvalidRule with %q", text, err, expected)
		}
	}
}

// describeRule returns everything that determines a rule's decisions, in winter and in summer.
func describeRule(rule ratelimit.Rule) string {
	script, winterArgs := rule.Script(time.UnixMilli(1_800_000_000_000))
	_, summerArgs := rule.Script(time.UnixMilli(1_815_000_000_000))
	return fmt.Sprint(script, winterArgs, summerArgs, rule.Limit(), rule.Capacity(), rule.Period())
}

func TestRuleStringRoundTrips(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	berlin, err := time.LoadLocation("Europe/Berlin")
	if err != nil {
		t.Fatal(err)
	}
	zones := []*time.Location{time.UTC, berlin, time.FixedZone("CET", 3600), time.FixedZone("", -12600), time.FixedZone("my zone", 3723)}
	units := []time.Duration{time.Millisecond, time.Second, time.Minute, time.Hour, 24 * time.Hour}
	for range 300 {
		limit := 1 + random.Int64N(1<<random.IntN(40))
		period := time.Duration(1+random.IntN(1<<random.IntN(9))) * units[random.IntN(len(units))]
		size, zone := 1+random.Int64N(min(2*limit, 1e12)), zones[random.IntN(len(zones))]
		for _, rule := range []ratelimit.Rule{
			ratelimit.Unlimited(), ratelimit.Blocked(),
			ratelimit.TokenBucket(limit, period),
			ratelimit.TokenBucket(limit, period, ratelimit.Burst(size)),
			ratelimit.TokenBucket(limit, period, ratelimit.Burst(size), ratelimit.RefillInterval()),
			ratelimit.LeakyBucket(limit, period),
			ratelimit.LeakyBucket(limit, period, ratelimit.Queue(size-1)),
			ratelimit.FixedWindow(limit, period),
			ratelimit.FixedWindow(limit, period, ratelimit.Align(time.Duration(random.IntN(7)-3)*17*time.Minute)),
			ratelimit.SlidingLog(min(limit, 1000), period),
			ratelimit.SlidingCounter(limit, period),
			ratelimit.InFlight(min(limit, 1e6)),
			ratelimit.InFlight(min(limit, 1e6), ratelimit.SlotLease(max(period, time.Second))),
			ratelimit.Daily(limit, zone),
			ratelimit.Weekly(limit, zone, ratelimit.WeekStart(time.Weekday(random.IntN(7)))),
			ratelimit.Monthly(limit, zone, ratelimit.BillingDay(1+random.IntN(31))),
		} {
			if parsed, err := ratelimit.ParseRule(rule.String()); err != nil || describeRule(parsed) != describeRule(rule) {
				t.Fatalf("%q: got %s, %v; expected %s", rule, describeRule(parsed), err, describeRule(rule))
			}
		}
	}
}

func TestRuleStringKeepsCanonicalText(t *testing.T) {
	for _, text := range []string{
		"100/min burst 20", "3/week refill interval", "leaky bucket 10/s queue 0", "fixed window 5/h aligned", "sliding log 5/15m",
		"fixed window 5/day align 90m", "1000/month in Europe/Berlin from 15", "7/week in UTC-03:30 from sunday", "7/day in Etc/GMT+5",
		"in flight 4", "in flight 4 lease 30s", "unlimited/month in UTC", "sliding counter unlimited/h", "1000000000000/s",
	} {
		if rule, err := ratelimit.ParseRule(text); err != nil || rule.String() != text {
			t.Errorf("got %q, %v; expected %q", rule, err, text)
		}
	}
}

func FuzzParseRule(f *testing.F) {
	for _, texts := range []map[string]string{ruleTexts, invalidRuleTexts} {
		for text := range texts {
			f.Add(text)
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		rule, err := ratelimit.ParseRule(text)
		if err != nil {
			if !errors.Is(err, ratelimit.ErrInvalidRule) {
				t.Fatalf("not an ErrInvalidRule: %v", err)
			}
			return
		}
		again, err := ratelimit.ParseRule(rule.String())
		if rule.Err() != nil || err != nil || describeRule(again) != describeRule(rule) {
			t.Fatalf("%v (%v) reads back as %v (%v)", rule, rule.Err(), again, err)
		}
	})
}

func ExampleParseRule() {
	rule, err := ratelimit.ParseRule("100/min burst 20")
	fmt.Println(rule.Limit(), rule.Period(), rule.Capacity(), err)
	// Output: 100 1m0s 20 <nil>
}
