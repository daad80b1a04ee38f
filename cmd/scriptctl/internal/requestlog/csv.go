package requestlog

import (
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// The first request must be within this many rows of the start.
const maxLeadingRows = 30

// A table is the location of the requests in a CSV file.
type table struct {
	delimiter     rune
	header, first row
	timeIndex     int
	times         *timeParser
}

// newCSVLayout tries each delimiter, and keeps the one with the highest score.
func newCSVLayout(sample []byte, options Options) (*layout, error) {
	var best *table
	for _, delimiter := range ";\t|, " { // in order of preference: a comma may be part of a number, and a space of a date
		if t := findTable(sample, delimiter, options); t != nil && (best == nil || t.computeScore() > best.computeScore()) {
			best = t
		}
	}
	if best == nil {
		return nil, errors.New("no row has a time: expected an access log, JSON Lines, or CSV rows such as 2027-01-15T08:00:00Z,user:42; " +
			"--time-column names the column")
	}
	fileLayout := &layout{
		format: fmt.Sprintf("CSV from line %d", best.first.lineNumber), isCSV: true,
		names: best.header.fields, examples: best.first.fields, readRows: best.readRows,
	}
	if findFields(best.header.fields, roleTime, "") == nil {
		fileLayout.defaults = map[role]int{roleTime: best.timeIndex}
		if options.TimeColumn == "" {
			if err := best.checkHeader(sample); err != nil {
				return nil, err
			}
		}
	}
	if fileLayout.names == nil {
		fileLayout.names = make([]string, len(best.first.fields))
	}
	return fileLayout, nil
}

// findTable looks for the first row that has a time, and takes the row before it as the header.
func findTable(sample []byte, delimiter rune, options Options) *table {
	t := &table{delimiter: delimiter, times: newTimeParser(options)}
	var rows []row
	for r := range readCSV(bytes.NewReader(sample), delimiter) {
		if rows = append(rows, r); len(rows) == maxLeadingRows {
			break
		}
	}
	for index, r := range rows {
		t.first, t.timeIndex = r, -1
		if position, err := strconv.Atoi(options.TimeColumn); err == nil {
			t.timeIndex = position - 1
		} else if indexes := findFields(t.header.fields, roleTime, options.TimeColumn); indexes != nil {
			t.timeIndex = indexes[0]
		}
		if t.timeIndex >= 0 && len(t.header.fields) > 1 && len(r.fields) > 0 &&
			(options.TimeColumn == "" || t.timeIndex >= len(r.fields) || t.resemblesTime(r.fields[t.timeIndex])) {
			return t
		}
		if options.TimeColumn == "" {
			t.timeIndex = slices.IndexFunc(r.fields, t.resemblesTime)
		}
		// A title such as "Exported,2027-01-15 08:00" has a time too, but is followed by the header.
		if t.resemblesTime(getField(r.fields, t.timeIndex)) && !slices.ContainsFunc(rows[index+1:], t.isNewHeader) {
			if len(t.header.fields) < len(r.fields) && (len(t.header.fields) < 2 || delimiter == ' ') {
				t.header = row{} // it was a title
			}
			return t
		}
		t.header = r
	}
	return nil
}

func (t *table) isNewHeader(r row) bool {
	return len(r.fields) > 1 && !slices.Equal(r.fields, t.header.fields) &&
		findFields(r.fields, roleTime, "") != nil && !slices.ContainsFunc(r.fields, t.resemblesTime)
}

func (t *table) resemblesTime(text string) bool {
	_, err := t.times.parseTime(text)
	return !errors.Is(err, errNotTime)
}

func (t *table) computeScore() (score int) {
	for _, fieldRole := range []role{roleTime, roleSubject} {
		if findFields(t.header.fields, fieldRole, "") != nil {
			score += 2
		}
	}
	if _, err := t.times.parseTime(getField(t.first.fields, t.timeIndex)); err == nil && t.delimiter != ' ' {
		score += 2
	}
	if len(t.first.fields) > 1 {
		score++
	}
	return score
}

// checkHeader detects a first request with an invalid time, which would otherwise be dropped as the header.
func (t *table) checkHeader(sample []byte) error {
	timeName := getField(t.header.fields, t.timeIndex)
	isRequest := strings.ContainsFunc(timeName, unicode.IsDigit)
	for r := range t.readRows(bytes.NewReader(sample), selection{}) {
		for index, name := range t.header.fields {
			isRequest = isRequest || name != "" && name == getField(r.fields, index)
		}
	}
	if isRequest {
		return fmt.Errorf("line %d: %.60q %w", t.header.lineNumber, timeName, errNotTime)
	}
	return nil
}

func (t *table) readRows(text io.Reader, _ selection) iter.Seq[row] {
	columnCount, source := len(t.header.fields), "header"
	if columnCount == 0 {
		columnCount, source = len(t.first.fields), "first row"
	}
	return func(yield func(row) bool) {
		for r := range readCSV(text, t.delimiter) {
			// The header occurs again where files were concatenated.
			if r.lineNumber > 0 && r.lineNumber < t.first.lineNumber || r.err == nil && slices.Equal(r.fields, t.header.fields) {
				continue
			}
			if len(r.fields) > columnCount {
				r.err = fmt.Errorf("it has more fields than the %s (%d, not %d): quote any value that contains %q", source, len(r.fields), columnCount, t.delimiter)
			}
			if !yield(r) {
				return
			}
		}
	}
}

// readCSV returns the rows that are not blank, without their trailing empty fields.
func readCSV(text io.Reader, delimiter rune) iter.Seq[row] {
	return func(yield func(row) bool) {
		reader := csv.NewReader(text)
		reader.Comma, reader.FieldsPerRecord, reader.TrimLeadingSpace = delimiter, -1, delimiter != '\t'
		for {
			fields, err := reader.Read()
			if parseErr, isSyntaxError := errors.AsType[*csv.ParseError](err); isSyntaxError {
				err = parseErr.Err
				switch {
				case parseErr.Line > parseErr.StartLine: // skipping the row would drop all those lines
					err = fmt.Errorf("line %d: %w, up to line %d", parseErr.StartLine, err, parseErr.Line)
				case yield(row{lineNumber: parseErr.StartLine, err: err}):
					continue
				default:
					return
				}
			}
			if err != nil {
				if !errors.Is(err, io.EOF) {
					yield(row{err: err})
				}
				return
			}
			for index, field := range fields {
				fields[index] = strings.TrimSpace(strings.TrimPrefix(field, "\ufeff"))
			}
			for len(fields) > 0 && fields[len(fields)-1] == "" {
				fields = fields[:len(fields)-1]
			}
			if lineNumber, _ := reader.FieldPos(0); len(fields) > 0 && !yield(row{fields: fields, lineNumber: lineNumber}) {
				return
			}
		}
	}
}
