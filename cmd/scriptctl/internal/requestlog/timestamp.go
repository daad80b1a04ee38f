package requestlog

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	maxTimeMs = 9_000_000_000_000 // the largest NOW that a script accepts

	// A spreadsheet's serial date counts days from 1899-12-30.
	serialDateUnit  = "d"
	unixEpochSerial = 25569
	// Without --time-unit, only the years 2000 to 2099 are recognised, and only if some value resolves seconds.
	minSerial, maxSerial, minSerialDecimals = 36526, 73050, 5
)

// errNotTime is for text that does not even resemble a time, such as a title.
var errNotTime = errors.New("is not a time: expected Unix time, or a date and time such as 2027-01-15T08:00:00Z")

var (
	groupedPattern    = regexp.MustCompile(`^(\d{1,3}(?:(?:,\d{3}){3,}|(?:\.\d{3}){3,}|(?:['’ ]\d{3}){3,}))([.,]\d+)?$`)
	scientificPattern = regexp.MustCompile(`^(\d)(?:[.,](\d+))?[eE]\+?(\d{1,2})$`)
	datePattern       = regexp.MustCompile(`^(\d{1,4})([-/.])(\d{1,2})[-/.](\d{1,4})(?:(?:T|,? )(.+))?$`)
	separatorRemover  = strings.NewReplacer(",", "", ".", "", "'", "", "’", "", " ", "")

	// One unit is 10^exponent milliseconds.
	millisecondExponents = map[string]int{"s": 3, "ms": 0, "us": -3, "ns": -6}
	// The digit count of a Unix time identifies its unit from 2001 to 2255.
	unitsByDigitCount = map[int]string{10: "s", 13: "ms", 16: "us", 19: "ns"}
)

// A timeParser parses the times of one file.
type timeParser struct {
	unit, dateOrder string
	// layoutIndex is the entry of dateLayouts that matched last, which is tried first.
	layoutIndex int

	hasSerialDates bool
	serialDecimals int
}

func newTimeParser(options Options) *timeParser {
	return &timeParser{unit: options.TimeUnit, dateOrder: options.DateOrder}
}

// parseTime returns Unix milliseconds. Its error continues a sentence that starts with text.
func (p *timeParser) parseTime(text string) (int64, error) {
	// The forms that servers write come first, since they need no regular expression.
	if whole, fraction, isNumber := splitNumber(text); isNumber {
		return p.parseNumber(whole, fraction)
	}
	serverLayout := time.RFC3339
	if strings.IndexByte(text, '/') == len("02") {
		serverLayout = "02/Jan/2006:15:04:05 -0700"
	}
	parsed, err := time.Parse(serverLayout, text)
	if err != nil {
		text = strings.Join(strings.Fields(strings.Trim(text, "[]")), " ")
		if grouped := groupedPattern.FindStringSubmatch(text); grouped != nil {
			text = separatorRemover.Replace(grouped[1]) + grouped[2]
		}
		if whole, fraction, isNumber := splitNumber(expandExponent(text)); isNumber {
			return p.parseNumber(whole, fraction)
		}
		if scientificPattern.MatchString(text) {
			return 0, errors.New("has lost digits to exponent notation: save the column as plain numbers")
		}
		parsed, err = p.parseDate(strings.ToUpper(text))
	}
	if err == nil && (parsed.UnixMilli() < 0 || parsed.UnixMilli() > maxTimeMs) {
		err = errors.New("is not between 1970 and 2255")
	}
	return parsed.UnixMilli(), err
}

// splitNumber accepts digits with an optional decimal point or comma.
func splitNumber(text string) (whole, fraction string, isNumber bool) {
	isNotDigit := func(character rune) bool { return character < '0' || character > '9' }
	text = strings.TrimPrefix(text, "+")
	index := strings.IndexFunc(text, isNotDigit)
	if index < 0 {
		return text, "", text != ""
	}
	whole, fraction = text[:index], text[index+1:]
	return whole, fraction, index > 0 && (text[index] == '.' || text[index] == ',') && fraction != "" && !strings.ContainsFunc(fraction, isNotDigit)
}

// expandExponent writes 1.25E+02 as 125. It leaves a number whose last whole digits were rounded away.
func expandExponent(text string) string {
	parts := scientificPattern.FindStringSubmatch(text)
	if parts == nil {
		return text
	}
	exponent, _ := strconv.Atoi(parts[3])
	if len(parts[2]) < exponent {
		return text
	}
	return strings.TrimSuffix(parts[1]+parts[2][:exponent]+"."+strings.TrimRight(parts[2][exponent:], "0"), ".")
}

func (p *timeParser) parseNumber(whole, fraction string) (int64, error) {
	unit := cmp.Or(p.unit, unitsByDigitCount[len(strings.TrimLeft(whole, "0"))])
	if unit == "" || unit == serialDateUnit {
		return p.parseSerialDate(whole, fraction)
	}
	// Moving the decimal point in the text is exact, where a float64 is not.
	digits := "0000000" + whole + fraction + "000"
	ms, err := strconv.ParseInt(digits[:len("0000000")+len(whole)+millisecondExponents[unit]], 10, 64)
	if err != nil || ms > maxTimeMs {
		return 0, fmt.Errorf("is after the year 2255, read in %s", unit)
	}
	return ms, nil
}

func (p *timeParser) parseSerialDate(whole, fraction string) (int64, error) {
	days, _ := strconv.ParseFloat(whole+"."+fraction, 64) // an overflow is infinity, which is out of range
	ms := math.Round((days - unixEpochSerial) * float64(24*time.Hour/time.Millisecond))
	switch {
	case p.unit == "" && (days < minSerial || days > maxSerial):
		return 0, errors.New("is not a Unix time of this century: if it counts from some start, give --time-unit s, ms, us or ns")
	case ms < 0 || ms > maxTimeMs:
		return 0, errors.New("is not between 1970 and 2255, read as a spreadsheet serial date")
	}
	p.hasSerialDates, p.serialDecimals = true, max(p.serialDecimals, len(fraction))
	return int64(ms), nil
}

// checkSerialDates rejects a file whose serial dates could as well be seconds since midnight.
func (p *timeParser) checkSerialDates() error {
	if p.hasSerialDates && p.unit == "" && p.serialDecimals < minSerialDecimals {
		return errors.New("the times could be spreadsheet serial dates, or count from some start: give --time-unit d, s, ms, us or ns")
	}
	return nil
}

// Go reads a fraction after the seconds of any layout.
var dateLayouts = func() (all []string) {
	for _, date := range []string{"2006-1-2 ", "02/Jan/2006:", "Mon, 2 Jan 2006 ", "2 Jan 2006 ", "2-Jan-2006 ", "Jan 2, 2006 ", "January 2, 2006 ", "2 January 2006 "} {
		for _, clock := range []string{"15:04:05", "3:04:05 PM", "15:04", "3:04 PM"} {
			for _, zone := range []string{"Z07:00", "", " Z0700", " Z07:00", "Z0700", "Z07", " UTC", " GMT", " Z0700 MST"} {
				all = append(all, date+clock+zone)
			}
		}
	}
	return all
}()

func (p *timeParser) parseDate(text string) (time.Time, error) {
	parts := datePattern.FindStringSubmatch(text)
	if parts != nil {
		year, month, day := parts[1], parts[3], parts[4]
		switch {
		case parts[5] == "":
			return time.Time{}, errors.New("has no time of day")
		case len(year) == 4:
		case p.dateOrder == "dmy", p.dateOrder == "" && parts[2] == "." && len(day) == 4:
			year, day = day, year
		case p.dateOrder == "mdy":
			year, month, day = day, year, month
		default:
			return time.Time{}, errors.New("could have the day or the month first: give --date-order dmy or mdy")
		}
		if short, _ := strconv.Atoi(year); len(year) == 2 {
			year = strconv.Itoa(2000 + short)
		}
		text = year + "-" + month + "-" + day + " " + parts[5]
	}
	for attempt := 0; strings.Contains(text, ":") && attempt < len(dateLayouts); attempt++ {
		index := (p.layoutIndex + attempt) % len(dateLayouts)
		if parsed, err := time.Parse(dateLayouts[index], text); err == nil {
			p.layoutIndex = index
			return parsed, nil
		}
	}
	if parts != nil {
		return time.Time{}, errors.New("is not a valid date and time, with an offset such as +01:00 or none")
	}
	return time.Time{}, errNotTime
}
