package dedupe

import (
	"bytes"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/sluice/sluice/loader"
)

// A response is what a handler answered, in the form that is stored:
//
//	response1 201
//	=Content-Type:application/json
//	+Vary:Accept
//
//	{"order":17}
//
// One whose body was not kept starts with "summary1".
type response struct {
	status  int
	partial bool
	edits   []edit
	body    []byte
}

const wholeFormat, partialFormat = "response1", "summary1"

// unobservedStatus is the status of a summary whose response bypassed the middleware.
const unobservedStatus = 0

// An edit is one change that the handler made to the headers. Storing those, and not the outcome, lets middleware
// further out give a replay its own request id, rate limit and CORS headers.
type edit struct {
	action      byte
	name, value string
}

const setHeader, addHeader, dropHeader = '=', '+', '-'

func diffHeaders(before, after http.Header) (edits []edit) {
	for name := range before {
		if _, stays := after[name]; !stays && isReplayedHeader(name) {
			edits = append(edits, edit{dropHeader, name, ""})
		}
	}
	for name, values := range after {
		if !isReplayedHeader(name) {
			continue
		}
		old, action := before[name], byte(setHeader)
		if len(values) == 0 {
			edits = append(edits, edit{dropHeader, name, ""})
		} else if len(old) > 0 && len(old) <= len(values) && slices.Equal(old, values[:len(old)]) {
			values, action = values[len(old):], addHeader
		}
		for _, value := range values {
			edits = append(edits, edit{action, name, value})
			action = addHeader
		}
	}
	return edits
}

// isReplayedHeader is false of cookies, of headers about one connection or moment, and of names that net/http would not send.
func isReplayedHeader(name string) bool {
	switch http.CanonicalHeaderKey(name) {
	case "Set-Cookie", "Set-Cookie2", "Connection", "Keep-Alive", "Transfer-Encoding", "Upgrade", "Trailer", "Content-Length",
		"Date", "Ratelimit", "X-Ratelimit-Remaining", "X-Ratelimit-Reset":
		return false
	}
	return name != "" && !strings.ContainsAny(name, ": \t\r\n")
}

func (r response) applyHeaders(header http.Header) {
	for _, edit := range r.edits {
		switch edit.action {
		case setHeader:
			header[edit.name] = []string{edit.value}
		case addHeader:
			header[edit.name] = append(slices.Clip(header[edit.name]), edit.value)
		case dropHeader:
			header[edit.name] = nil // which also keeps net/http from making one up
		}
	}
}

func (r response) encode() []byte {
	format := wholeFormat
	if r.partial {
		format = partialFormat
	}
	stored := fmt.Appendf(make([]byte, 0, 16+48*len(r.edits)+len(r.body)), "%s %d\n", format, r.status)
	for _, edit := range r.edits {
		// net/http sends a line break in a value as a space too.
		stored = fmt.Appendf(stored, "%c%s:%s\n", edit.action, edit.name, strings.ReplaceAll(edit.value, "\n", " "))
	}
	return append(append(stored, '\n'), r.body...)
}

var errUnreadable = fmt.Errorf("%w: the stored response is of an unknown format", loader.ErrBadState)

func parseResponse(stored []byte) (response, error) {
	head, body, complete := bytes.Cut(stored, []byte("\n\n"))
	if !complete {
		return response{}, errUnreadable
	}
	lines := strings.Split(string(head), "\n") // none after the first is empty
	format, code, _ := strings.Cut(lines[0], " ")
	status, err := strconv.Atoi(code)
	r := response{status: status, partial: format == partialFormat, body: body}
	if err != nil || !r.partial && (format != wholeFormat || status < http.StatusOK || status > 999) {
		return response{}, errUnreadable
	}
	for _, line := range lines[1:] {
		name, value, found := strings.Cut(line[1:], ":")
		if action := line[0]; !found || action != setHeader && action != addHeader && action != dropHeader {
			return response{}, errUnreadable
		}
		if isReplayedHeader(name) {
			r.edits = append(r.edits, edit{line[0], name, value})
		}
	}
	return r, nil
}
