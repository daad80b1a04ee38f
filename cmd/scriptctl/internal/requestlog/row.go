package requestlog

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const (
	sharedSubject = "everyone"
	maxCost       = 1_000_000_000_000
)

// A rowParser converts the rows of one file to requests.
type rowParser struct {
	layout   *layout
	options  Options
	selected selection
	times    *timeParser
}

func newRowParser(fileLayout *layout, options Options) (*rowParser, error) {
	selected, err := fileLayout.selectFields(options)
	if err != nil {
		return nil, err
	}
	// A field name such as time_ms states its unit.
	if match := roles[roleTime].pattern.FindStringSubmatch(normalizeName(getField(fileLayout.names, selected[roleTime]))); match != nil && match[1] != "utc" {
		options.TimeUnit = cmp.Or(options.TimeUnit, match[1])
	}
	return &rowParser{fileLayout, options, selected, newTimeParser(options)}, nil
}

func (p *rowParser) parseRow(r row) (request Request, isKept bool, err error) {
	getValue := func(fieldRole role) string { return getField(r.fields, p.selected[fieldRole]) }
	if r.err != nil || !matchMethod(p.options.Methods, getValue(roleMethod)) || !matchPath(p.options.Paths, getValue(rolePath)) {
		return request, false, r.err
	}
	timestamp := getValue(roleTime)
	if request.AtMs, err = p.times.parseTime(timestamp); errors.Is(err, errNotTime) && getValue(roleDate) != "" {
		timestamp = getValue(roleDate) + " " + timestamp
		request.AtMs, err = p.times.parseTime(timestamp)
	}
	if err != nil {
		return request, false, fmt.Errorf("%.60q %w", timestamp, err)
	}
	request.Subject, request.Cost = sharedSubject, 1
	if p.selected[roleSubject] >= 0 {
		// A web server logs "-" for a value that is absent.
		if request.Subject = getValue(roleSubject); request.Subject == "" || request.Subject == "-" && !p.layout.isCSV {
			return request, false, fmt.Errorf("the subject is empty in %s", p.describeField(roleSubject))
		}
	}
	if text := getValue(roleCost); text == "-" && !p.layout.isCSV {
		request.Cost = 0
	} else if text != "" {
		request.Cost, err = parseCost(text)
	}
	return request, err == nil, err
}

// A spreadsheet may write 3 as 3.0 or 3,00. Three zeros could also be a thousand.
var costPattern = regexp.MustCompile(`^\+?(\d{1,13})(?:[.,]00?)?$`)

func parseCost(text string) (int64, error) {
	cost, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		if match := costPattern.FindStringSubmatch(expandExponent(text)); match != nil {
			cost, err = strconv.ParseInt(match[1], 10, 64)
		}
	}
	if err != nil || cost < 0 || cost > maxCost {
		return 0, fmt.Errorf("the cost %.60q is not an integer from 0 to 10^12, in plain digits", text)
	}
	return cost, nil
}

// matchMethod takes a method or a request line.
func matchMethod(methods []string, value string) bool {
	value, _, _ = strings.Cut(value, " ")
	return len(methods) == 0 || slices.ContainsFunc(methods, func(method string) bool { return strings.EqualFold(strings.TrimSpace(method), value) })
}

// matchPath takes a path, a URL or a request line.
func matchPath(prefixes []string, value string) bool {
	if len(prefixes) == 0 {
		return true
	}
	if _, target, isRequestLine := strings.Cut(value, " "); isRequestLine && !strings.HasPrefix(value, "/") {
		value, _, _ = strings.Cut(target, " HTTP/")
	}
	value, _, _ = strings.Cut(value, "?")
	if _, location, isURL := strings.Cut(value, "://"); isURL && !strings.HasPrefix(value, "/") {
		_, value, _ = strings.Cut(location, "/")
		value = "/" + value
	}
	value = normalizePath(value)
	return slices.ContainsFunc(prefixes, func(prefix string) bool {
		rest, hasPrefix := strings.CutPrefix(value, normalizePath(prefix))
		return hasPrefix && (rest == "" || rest[0] == '/' || prefix == "/")
	})
}

// normalizePath does what a server does before routing, so that //login and /%6Cogin match /login.
func normalizePath(text string) string {
	if decoded, err := url.PathUnescape(text); err == nil {
		text = decoded
	}
	return path.Clean(text)
}

func (p *rowParser) describeField(fieldRole role) string {
	return p.layout.listFields([]int{p.selected[fieldRole]})
}

func (p *rowParser) describeFields() string {
	var parts []string
	for fieldRole := range roleCount {
		switch {
		case fieldRole == roleTime && p.times.hasSerialDates:
			parts = append(parts, "time from "+p.describeField(fieldRole)+" (spreadsheet serial dates)")
		case p.selected[fieldRole] >= 0:
			parts = append(parts, roles[fieldRole].name+" from "+p.describeField(fieldRole))
		case fieldRole == roleSubject:
			parts = append(parts, "no subject (one shared limit)")
		case fieldRole == roleCost:
			parts = append(parts, "cost 1 per request")
		}
	}
	return fmt.Sprintf("Read as %s: %s.", p.layout.format, strings.Join(parts, ", "))
}
