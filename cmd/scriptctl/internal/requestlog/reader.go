// Package requestlog reads the time, subject and cost of each request from access logs, JSON Lines and CSV files.
package requestlog

import (
	"bufio"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"iter"
	"maps"
	"slices"
	"strings"
)

// Request is one request of a subject, at a Unix time in milliseconds.
type Request struct {
	AtMs    int64
	Subject string
	Cost    int64
}

// Options settles what a file leaves open. Its zero value suits most files.
type Options struct {
	// Each column is a field name, a dotted path in JSON, or a position from 1 in CSV.
	TimeColumn, SubjectColumn, CostColumn, MethodColumn, PathColumn string
	// NoSubject puts all requests under one limit.
	NoSubject bool
	// TimeUnit is s, ms, us or ns, or d for spreadsheet serial dates.
	TimeUnit string
	// DateOrder is dmy or mdy, for dates that end with the year.
	DateOrder string
	// Methods and Paths, if not empty, select the requests to keep. A path also selects the paths below it.
	Methods, Paths []string
	// SkipInvalid counts and skips the rows that would otherwise be an error.
	SkipInvalid bool
}

// A Reader collects the requests of any number of files. It streams each, and retains only the requests.
type Reader struct {
	options   Options
	bySubject map[string]*[]Request

	descriptions                           []string
	keptCount, filteredCount, invalidCount int
	firstInvalid                           error
}

// A row is one record of a file. If err is set and lineNumber is 0, the rest of the file is unreadable.
type row struct {
	fields     []string
	lineNumber int
	err        error
}

// A layout is a file's format and fields, as detected from its first sampleSize bytes.
type layout struct {
	format string
	// names and examples have one entry for each field. A CSV file without a header has empty names.
	names, examples []string
	// defaults has the index of the field that the format itself assigns to a role.
	defaults map[role]int
	isCSV    bool
	readRows func(text io.Reader, selected selection) iter.Seq[row]
}

// NewReader validates options.
func NewReader(options Options) (*Reader, error) {
	options.TimeUnit, options.DateOrder = strings.ToLower(options.TimeUnit), strings.ToLower(options.DateOrder)
	_, isDecimalUnit := millisecondExponents[options.TimeUnit]
	switch {
	case !isDecimalUnit && options.TimeUnit != "" && options.TimeUnit != serialDateUnit:
		return nil, fmt.Errorf("--time-unit must be s, ms, us, ns or d, not %q", options.TimeUnit)
	case !slices.Contains([]string{"", "dmy", "mdy"}, options.DateOrder):
		return nil, fmt.Errorf("--date-order must be dmy or mdy, not %q", options.DateOrder)
	case options.NoSubject && options.SubjectColumn != "":
		return nil, errors.New("give --subject-column or --no-subject, not both")
	case slices.ContainsFunc(options.Paths, func(path string) bool { return !strings.HasPrefix(path, "/") }):
		return nil, fmt.Errorf("each --path must start with /: %q", options.Paths)
	}
	return &Reader{options: options, bySubject: map[string]*[]Request{}}, nil
}

// ReadFile adds the requests of one file, which may be compressed with gzip. Errors start with name.
func (r *Reader) ReadFile(name string, file io.Reader) error {
	text, sample, err := openText(file)
	if err == nil && len(bytes.TrimSpace(sample)) > 0 { // a log that has just been rotated is empty
		err = r.readText(name, text, sample)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

func (r *Reader) readText(name string, text *bufio.Reader, sample []byte) error {
	fileLayout, err := detectLayout(sample, r.options)
	if err != nil {
		return err
	}
	parser, err := newRowParser(fileLayout, r.options)
	if err != nil {
		return err
	}
	for row := range fileLayout.readRows(text, parser.selected) {
		request, isKept, err := parser.parseRow(row)
		switch {
		case err != nil && row.lineNumber == 0:
			return err
		case err != nil && !r.options.SkipInvalid:
			return fmt.Errorf("line %d: %w (--skip-invalid skips such rows)", row.lineNumber, err)
		case err != nil:
			if r.invalidCount++; r.firstInvalid == nil {
				r.firstInvalid = fmt.Errorf("%s: line %d: %w", name, row.lineNumber, err)
			}
		case isKept:
			r.addRequest(request)
		default:
			r.filteredCount++
		}
	}
	if description := parser.describeFields(); !slices.Contains(r.descriptions, description) {
		r.descriptions = append(r.descriptions, description)
	}
	return parser.times.checkSerialDates()
}

func detectLayout(sample []byte, options Options) (*layout, error) {
	for line := range strings.Lines(string(sample)) {
		switch line = strings.TrimSpace(line); {
		case strings.HasPrefix(line, "{") && strings.Contains(line, `":`):
			return newJSONLayout(sample, options), nil
		case line == "[" || strings.HasPrefix(line, "[{"):
			return nil, errors.New("the file is a JSON array: convert it to one object per line, as jq -c '.[]' does")
		case albPattern.MatchString(line):
			return newALBLayout(line), nil
		case commonLogPattern.MatchString(line):
			return newCommonLogLayout(), nil
		}
	}
	return newCSVLayout(sample, options)
}

func (r *Reader) addRequest(request Request) {
	requests := r.bySubject[request.Subject]
	if requests == nil {
		request.Subject = strings.Clone(request.Subject) // a substring would retain its whole line
		r.bySubject[request.Subject] = &[]Request{request}
	} else {
		request.Subject = (*requests)[0].Subject
		*requests = append(*requests, request)
	}
	r.keptCount++
}

// GetRequests returns at least one request, sorted by subject and then by time.
func (r *Reader) GetRequests() ([]Request, error) {
	switch {
	case r.keptCount > 0:
	case r.filteredCount > 0:
		return nil, fmt.Errorf("none of the %d requests matches --method and --path", r.filteredCount)
	default:
		return nil, cmp.Or(r.firstInvalid, errors.New("the input has no requests"))
	}
	sorted := make([]Request, 0, r.keptCount)
	for _, subject := range slices.Sorted(maps.Keys(r.bySubject)) {
		requests := *r.bySubject[subject]
		slices.SortStableFunc(requests, func(a, b Request) int { return cmp.Compare(a.AtMs, b.AtMs) })
		sorted = append(sorted, requests...)
	}
	return sorted, nil
}

// DescribeInput returns sentences that name the fields that were used and count the rows that were not.
func (r *Reader) DescribeInput() []string {
	sentences := slices.Clone(r.descriptions)
	if r.filteredCount > 0 {
		sentences = append(sentences, fmt.Sprintf("Left out %d request(s) that do not match --method and --path.", r.filteredCount))
	}
	if r.invalidCount > 0 {
		sentences = append(sentences, fmt.Sprintf("Skipped %d invalid row(s). The first is %v.", r.invalidCount, r.firstInvalid))
	}
	return sentences
}
