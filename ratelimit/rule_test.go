package ratelimit

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/loader"
)

func TestAWrongRuleFailsInNewNamingTheField(t *testing.T) {
	for expected, rule := range map[string]Rule{
		"zero Rule":                   {},
		"limit must be from 1":        TokenBucket(0, time.Second),
		"not 1000000000001":           SlidingLog(1e12+1, time.Second),
		"period must be from 1ms":     FixedWindow(1, 60, Align(time.Hour)),
		"366 days":                    SlidingCounter(1, 367*day),
		"period must be whole":        FixedWindow(1, 1500*time.Microsecond),
		"burst must be":               TokenBucket(1, time.Second, Burst(0)),
		"queue must be":               LeakyBucket(1, time.Second, Queue(-1)),
		"burst is so large":           TokenBucket(1, day, Burst(36526)),
		"align offset must be whole":  FixedWindow(1, time.Second, Align(1)),
		"option Burst does not apply": FixedWindow(1, time.Second, Burst(2)),
		"zone must be":                Daily(1, nil),
		"the same on every host":      Daily(1, time.Local),
		"week start must be":          Weekly(1, time.UTC, WeekStart(7)),
		"billing day must be":         Monthly(1, time.UTC, BillingDay(32)),
	} {
		if _, err := New(loader.New(nil), "api", rule); !errors.Is(err, ErrInvalidRule) || !strings.Contains(err.Error(), expected) {
			t.Errorf("expected an error with %q, got %v", expected, err)
		}
		if script, args := rule.Script(time.Now()); script != "" {
			t.Errorf("%s: the wrong rule runs %s %v", expected, script, args)
		}
	}
	if _, err := New(loader.New(nil), "", Unlimited()); err == nil || !strings.Contains(err.Error(), "name is empty") {
		t.Errorf("an empty name: %v", err)
	}
	if err := TokenBucket(1, day, Burst(36525)).Err(); err != nil {
		t.Errorf("exactly 100 years: %v", err)
	}
}
