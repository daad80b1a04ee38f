package requestlog

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A role is what a field is used for.
type role int

const (
	roleTime role = iota
	roleSubject
	roleCost
	roleMethod
	rolePath
	roleDate // a CSV column that has the date, where the time column has only the time of day
	roleCount
)

// A selection has the field index of each role, or -1.
type selection [roleCount]int

var roles = [roleCount]struct {
	name string
	// pattern matches the usual field names, after normalizeName.
	pattern *regexp.Regexp
}{
	{"time", regexp.MustCompile(`^(?:(?:unix|request|event|start)?(?:timestamp|time|ts|datetime|epoch)|(?:created|requested|received)?at|t|when)(s|ms|us|ns|utc)?$`)},
	{"subject", regexp.MustCompile(`^(?:subject|user|client|customer|account|tenant|caller|key|apikey|ip|(?:client|remote|source)(?:ip|addr)|ipaddress)(?:id|name)?$`)},
	{"cost", regexp.MustCompile(`^(?:cost|units|weight|tokens)$`)},
	{"method", regexp.MustCompile(`^(?:http)?(?:request)?method$`)},
	{"path", regexp.MustCompile(`^(?:http)?(?:request)?(?:path|uri|url|urlpath)$`)},
	{"date", regexp.MustCompile(`^(?:date|day)$`)},
}

var punctuationPattern = regexp.MustCompile(`[^\pL\pN]`)

func normalizeName(name string) string {
	return punctuationPattern.ReplaceAllString(strings.ToLower(name), "")
}

// findFields returns the indexes of the fields that match the user's choice or, without one, the role's usual names.
func findFields(names []string, fieldRole role, choice string) (indexes []int) {
	for index, name := range names {
		if choice != "" && name == choice {
			return []int{index}
		}
		name = normalizeName(name)
		if choice == "" && roles[fieldRole].pattern.MatchString(name) || name != "" && name == normalizeName(choice) {
			indexes = append(indexes, index)
		}
	}
	return indexes
}

func (o Options) getChoices() [roleCount]string {
	return [roleCount]string{o.TimeColumn, o.SubjectColumn, o.CostColumn, o.MethodColumn, o.PathColumn}
}

// selectFields assigns a field to each role that options need. An ambiguous choice is an error.
func (l *layout) selectFields(options Options) (selected selection, err error) {
	isNeeded := [roleCount]bool{true, !options.NoSubject, true, len(options.Methods) > 0, len(options.Paths) > 0, l.isCSV}
	for fieldRole, choice := range options.getChoices() {
		selected[fieldRole] = -1
		if isNeeded[fieldRole] {
			if selected[fieldRole], err = l.selectField(role(fieldRole), choice, options); err != nil {
				return selected, err
			}
		}
	}
	if selected[roleSubject] >= 0 || options.NoSubject {
		return selected, nil
	}
	var unused []int
	for index, name := range l.names {
		if !slices.Contains(selected[:], index) && name+getField(l.examples, index) != "" {
			unused = append(unused, index)
		}
	}
	if len(unused) == 1 && l.names[unused[0]] == "" {
		selected[roleSubject] = unused[0] // a file without a header has a time and a subject
	} else if len(unused) > 0 {
		err = fmt.Errorf("which field is the subject? Give --subject-column with one of %s, or --no-subject for one shared limit", l.listFields(unused))
	}
	return selected, err
}

func (l *layout) selectField(fieldRole role, choice string, options Options) (int, error) {
	if position, err := strconv.Atoi(choice); err == nil && l.isCSV && position >= 1 && position <= len(l.names) {
		return position - 1, nil
	}
	if index, hasDefault := l.defaults[fieldRole]; hasDefault && choice == "" {
		return index, nil
	}
	indexes, roleName := findFields(l.names, fieldRole, choice), roles[fieldRole].name
	if len(indexes) > 1 && fieldRole == roleTime {
		// nginx's request_time, for one, is a duration.
		if valid := slices.DeleteFunc(slices.Clone(indexes), func(index int) bool {
			_, err := newTimeParser(options).parseTime(getField(l.examples, index))
			return err != nil
		}); len(valid) > 0 {
			indexes = valid
		}
	}
	if len(indexes) == 0 && choice == "" && (fieldRole == roleMethod || fieldRole == rolePath) {
		indexes = findFields(l.names, fieldRole, "request") // a request line has both
	}
	switch {
	case len(indexes) == 1:
		return indexes[0], nil
	case fieldRole == roleDate:
		return -1, nil
	case len(indexes) > 1:
		return -1, fmt.Errorf("several fields could be the %s: give --%[1]s-column with one of %s", roleName, l.listFields(indexes))
	case choice != "":
		return -1, fmt.Errorf("--%s-column %q is not among the fields, which are %s", roleName, choice, l.listFields(nil))
	case fieldRole == roleSubject || fieldRole == roleCost:
		return -1, nil
	}
	return -1, fmt.Errorf("which field is the %s? Give --%[1]s-column with one of %s", roleName, l.listFields(nil))
}

const maxListedFields = 40

// listFields names the fields at indexes, or all fields if indexes is nil.
func (l *layout) listFields(indexes []int) string {
	var labels []string
	for index, name := range l.names {
		switch {
		case indexes != nil && !slices.Contains(indexes, index):
		case len(labels) == maxListedFields:
			return strings.Join(labels, ", ") + " and more"
		case name == "":
			labels = append(labels, fmt.Sprintf("column %d", index+1))
		default:
			labels = append(labels, fmt.Sprintf("%.60q", name))
		}
	}
	return strings.Join(labels, ", ")
}

func getField(fields []string, index int) string {
	if index < 0 || index >= len(fields) {
		return ""
	}
	return fields[index]
}
