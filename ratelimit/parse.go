package ratelimit

import (
	"cmp"
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

const maxRuleTextLength = 256

// MaxLimit is the highest limit of a rule. A window with this limit, such as Monthly(MaxLimit, time.UTC), counts
// usage and in practice refuses nothing. Its text is "unlimited/month in UTC".
const MaxLimit int64 = maxUnits

// ParseRule reads a rule as people write it, in a flag or a configuration file:
//
//	100/min                     a token bucket; also 5 per 10s, 1000/H, 10,000 requests every 2 hours
//	100/min burst 20            and, for RefillInterval, "refill interval"
//	leaky bucket 10/s queue 3
//	fixed window 5/h aligned    or, with an offset, "align 15m"
//	sliding log 5/15m           the algorithm may also come last
//	1000/day in Europe/Berlin   also "/week in UTC from sunday" and "/month in UTC+05:30 from 15"
//	1M/month in UTC             k, M and B multiply a count by 10^3, 10^6 and 10^9
//	in flight 4                 and, for SlotLease, "lease 30s"
//	unlimited/month in UTC      a fixed window of MaxLimit, which only counts
//	unlimited, blocked
//
// Letter case matters only in a zone's name. The error is an ErrInvalidRule.
func ParseRule(text string) (Rule, error) {
	if len(text) > maxRuleTextLength {
		return Rule{}, fmt.Errorf("%w: its text is over %d bytes long", ErrInvalidRule, maxRuleTextLength)
	}
	rule, err := parseRuleText(strings.Join(strings.Fields(text), " "))
	if err = cmp.Or(err, rule.err); err != nil {
		return Rule{}, fmt.Errorf("%w %q: %w", ErrInvalidRule, text, err)
	}
	return rule, nil
}

const (
	countPattern    = `\d+\.\d+[kmb]|(?:\d{1,3}(?:[,_]\d{3})+|\d+)[kmb]?`
	durationPattern = `(?:\d+(?:\.\d+)?[a-z]+){2,}|(?:\d+(?:\.\d+)? ?)?[a-z]+`
)

// Compiled on first use, since most programs never parse a rule.
var (
	algorithmRegexp = compileLazily(`(?:^|,? )(token[ _-]?bucket|leaky[ _-]?bucket|fixed[ _-]?window|sliding[ _-]?log|sliding[ _-]?counter)[:,]?(?: |$)`)
	inFlightRegexp  = compileLazily(`^(?:in[ _-]?flight:? (` + countPattern + `)|(` + countPattern + `) in[ _-]?flight)(?:,? lease[ =](` + durationPattern + `))?$`)
	rateRegexp      = compileLazily(`^(unlimited|` + countPattern + `)(?: ?(?:r|reqs?|requests?|calls?|units?|tokens?))?(?: ?/ ?|-| per | every | an? )(` + durationPattern + `)`)
	optionRegexp    = compileLazily(`^,? (?:(burst|queue)[ =](` + countPattern + `)|(align)[ =](0\b|` + durationPattern + `)|(in|from|refill)[ =]([^ ,]+)|(aligned)())`)
)

func compileLazily(pattern string) func() *regexp.Regexp {
	return sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile("(?i)" + pattern) })
}

var constructors = map[string]func(int64, time.Duration, ...RuleOption) Rule{
	"": TokenBucket, "tokenbucket": TokenBucket, "leakybucket": LeakyBucket, "fixedwindow": FixedWindow,
	"slidinglog": SlidingLog, "slidingcounter": SlidingCounter,
}

func parseRuleText(text string) (Rule, error) {
	switch strings.ToLower(text) {
	case unlimited:
		return Unlimited(), nil
	case blocked:
		return Blocked(), nil
	}
	if match := inFlightRegexp().FindStringSubmatch(text); match != nil {
		count, countErr := parseCount(match[1] + match[2])
		lease, leaseErr := parseDuration(cmp.Or(strings.ToLower(match[3]), defaultSlotLease.String()))
		return InFlight(count, SlotLease(lease)), cmp.Or(countErr, leaseErr)
	}
	algorithm := ""
	if match := algorithmRegexp().FindStringSubmatch(text); match != nil {
		algorithm = strings.NewReplacer(" ", "", "_", "", "-", "").Replace(strings.ToLower(match[1]))
		text = strings.TrimSpace(strings.Replace(text, match[0], " ", 1))
	}
	rate := rateRegexp().FindStringSubmatch(text)
	if rate != nil && strings.EqualFold(rate[1], unlimited) {
		if algorithm = cmp.Or(algorithm, "fixedwindow"); strings.HasSuffix(algorithm, "bucket") {
			return Rule{}, errors.New("an unlimited bucket refills at once and counts nothing: use a fixed window")
		}
		rate[1] = strconv.FormatInt(MaxLimit, 10)
	}
	construct := constructors[algorithm]
	if rate == nil || construct == nil {
		return Rule{}, errors.New("write a whole number per period, such as 100/min or sliding log 5 per 10s")
	}
	limit, err := parseCount(rate[1])
	if err != nil {
		return Rule{}, err
	}
	options, zone, err := parseOptions(text[len(rate[0]):])
	if err != nil {
		return Rule{}, err
	}
	duration := strings.ToLower(rate[2])
	if zone != nil {
		return buildQuota(algorithm, limit, duration, zone, options)
	}
	period, err := parseDuration(duration)
	return construct(limit, period, options...), err
}

func buildQuota(algorithm string, limit int64, duration string, zone *time.Location, options []RuleOption) (Rule, error) {
	if algorithm != "" && algorithm != "fixedwindow" {
		return Rule{}, errors.New("a quota in a time zone is a fixed window")
	}
	switch strings.TrimSpace(strings.TrimPrefix(duration, "1")) {
	case "d", "day":
		return Daily(limit, zone, options...), nil
	case "w", "wk", "week":
		return Weekly(limit, zone, options...), nil
	case "mo", "month":
		return Monthly(limit, zone, options...), nil
	}
	return Rule{}, errors.New("a time zone goes with a day, a week or a month")
}

func parseOptions(text string) (options []RuleOption, zone *time.Location, err error) {
	var seen []string
	for text != "" {
		match := optionRegexp().FindStringSubmatch(text)
		if match == nil {
			return nil, nil, fmt.Errorf("%q is not an option: the options are burst, refill, queue, align, aligned, in and from", strings.TrimSpace(text))
		}
		text = text[len(match[0]):]
		name, value := strings.ToLower(match[1]+match[3]+match[5]+match[7]), match[2]+match[4]+match[6]
		if name == "aligned" {
			name, value = "align", "0"
		}
		if slices.Contains(seen, name) {
			return nil, nil, fmt.Errorf("%s is given twice", name)
		}
		seen = append(seen, name)
		var option RuleOption
		if name == "in" {
			zone, err = parseZone(value)
		} else if option, err = parseOption(name, strings.ToLower(value)); option.name != "" {
			options = append(options, option)
		}
		if err != nil {
			return nil, nil, err
		}
	}
	return options, zone, nil
}

// parseOption returns the zero RuleOption for one that only states the default.
func parseOption(name, value string) (RuleOption, error) {
	switch name {
	case "burst":
		units, err := parseCount(value)
		return Burst(units), err
	case "queue":
		units, err := parseCount(value)
		return Queue(units), err
	case "align":
		if value == "0" {
			return Align(0), nil
		}
		offset, err := parseDuration(value)
		return Align(offset), err
	case "from":
		for weekday := time.Sunday; weekday <= time.Saturday; weekday++ {
			if len(value) >= 3 && strings.HasPrefix(strings.ToLower(weekday.String()), value) {
				return WeekStart(weekday), nil
			}
		}
		if dayOfMonth, err := strconv.Atoi(value); err == nil {
			return BillingDay(dayOfMonth), nil
		}
		return RuleOption{}, fmt.Errorf("from takes a weekday or a day of the month, not %q", value)
	}
	if value == "interval" {
		return RefillInterval(), nil
	} else if value != "continuous" {
		return RuleOption{}, fmt.Errorf("refill is interval or continuous, not %q", value)
	}
	return RuleOption{}, nil
}

func parseZone(name string) (*time.Location, error) {
	if strings.EqualFold(name, "UTC") {
		return time.UTC, nil
	}
	for _, layout := range []string{"UTC-07:00:00", "UTC-07:00", "UTC-07"} {
		if parsed, err := time.Parse(layout, strings.ToUpper(name)); err == nil {
			_, offsetSeconds := parsed.Zone()
			return time.FixedZone(name, offsetSeconds), nil
		}
	}
	zone, err := time.LoadLocation(name)
	if err != nil {
		return nil, fmt.Errorf("%q is not a time zone, such as UTC or Europe/Berlin", name)
	}
	return zone, nil
}

var countNormalizer = strings.NewReplacer(",", "", "_", "", "k", "e3", "m", "e6", "b", "e9")

// parseCount reads text that matches countPattern: "20", "10,000" or "2.5M".
func parseCount(text string) (int64, error) {
	count, ok := new(big.Rat).SetString(countNormalizer.Replace(strings.ToLower(text)))
	switch {
	case !ok || !count.IsInt():
		return 0, fmt.Errorf("%s is not a whole number", text)
	case !count.Num().IsInt64():
		return 0, fmt.Errorf("%s is above the maximum, %d", text, MaxLimit)
	}
	return count.Num().Int64(), nil
}

// parseDuration reads "min", "10s", "1.5 hours" or "1h30m".
func parseDuration(text string) (time.Duration, error) {
	if duration, err := time.ParseDuration(text); err == nil {
		return duration, nil
	}
	word := strings.TrimLeft(text, "0123456789. ")
	unit, multiplier := "h", time.Duration(1)
	switch word {
	case "ms", "msec", "millisecond", "milliseconds":
		unit = "ms"
	case "s", "sec", "secs", "second", "seconds":
		unit = "s"
	case "m", "min", "mins", "minute", "minutes":
		unit = "m"
	case "h", "hr", "hrs", "hour", "hours":
	case "d", "day", "days":
		multiplier = 24
	case "w", "wk", "week", "weeks":
		multiplier = 7 * 24
	case "mo", "month", "months":
		return 0, errors.New("months differ in length: write 30 days, or name a zone, as in 1000/month in UTC")
	default:
		return 0, fmt.Errorf("%q is not a period: the units are ms, s, min, h, day and week", text)
	}
	duration, err := time.ParseDuration(cmp.Or(strings.TrimSpace(strings.TrimSuffix(text, word)), "1") + unit)
	if err != nil || duration > maxPeriod/multiplier {
		return 0, fmt.Errorf("%s is over 366 days", text)
	}
	return duration * multiplier, nil
}
