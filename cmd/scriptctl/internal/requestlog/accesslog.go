package requestlog

import (
	"errors"
	"fmt"
	"io"
	"iter"
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

var (
	commonLogPattern = regexp.MustCompile(`^[\w.:%-]+,? .*\[\d\d/\w{3}/\d{4}:[^\]]+\] "[^"]`)
	albPattern       = regexp.MustCompile(`^(?:https?|h2|grpcs|wss?) \d{4}-\S+ \S+ \S+:\d+ `)
)

// The first three are the same, unless the server logs a chain of proxies where the client's address belongs.
var commonLogFields = []string{
	"address", "first_address", "last_address", "vhost", "user",
	"time", "request", "status", "bytes", "referer", "user_agent", "forwarded_for",
}

// newCommonLogLayout reads the common, combined and vhost_combined formats, with any fields appended.
func newCommonLogLayout() *layout {
	defaults := map[role]int{roleSubject: 0, roleTime: slices.Index(commonLogFields, "time")}
	readRows := func(text io.Reader, selected selection) iter.Seq[row] {
		// The fields after the last selected one are most of a line, and are not split.
		fieldCount := max(slices.Max(selected[:]), defaults[roleTime]) + 1
		var fields []string
		return readLines(text, func(line string) (_ []string, err error) {
			if fields, err = splitCommonLogLine(fields[:0], line, fieldCount); err == nil && selected[roleSubject] == 0 && fields[0] != fields[1] {
				err = fmt.Errorf("%.80q is several addresses: give --subject-column first_address or last_address", fields[0])
			}
			return fields, err
		})
	}
	return &layout{format: "common or combined log", names: commonLogFields, defaults: defaults, readRows: readRows}
}

func splitCommonLogLine(fields []string, line string, fieldCount int) ([]string, error) {
	// The client chooses the user name, which can contain spaces and brackets. A quote in it is escaped.
	head, tail, hasRequest := strings.Cut(line, `] "`)
	timeIndex := strings.LastIndex(head, " [")
	if !hasRequest || timeIndex < 0 {
		return fields, errors.New(`expected ADDRESS - USER [TIME] "REQUEST", as in the common log format`)
	}
	address, user, hasNoIdent := strings.Cut(head[:timeIndex], " - ")
	if !hasNoIdent {
		address, user, _ = strings.Cut(head[:timeIndex], " ")
		_, user, _ = strings.Cut(user, " ")
	}
	vhost, first, last := "", address, address
	if strings.ContainsAny(address, " ,") {
		words := strings.FieldsFunc(address, func(character rune) bool { return strings.ContainsRune(` ,"`, character) })
		if len(words) == 0 {
			return fields, errors.New("the address is empty")
		}
		first, last = words[0], words[len(words)-1]
		if _, err := netip.ParseAddr(first); err != nil && len(words) == 2 && !strings.Contains(address, ",") {
			vhost, first, address = first, last, last
		}
	}
	fields = append(fields, address, first, last, vhost, user, head[timeIndex+len(" ["):])
	return appendWords(fields, line[len(line)-len(tail)-len(`"`):], fieldCount), nil
}

// The names are AWS's, but for client and target, which it calls client:port and target:port.
var albFields = strings.Fields(`type time elb client target request_processing_time target_processing_time response_processing_time
	elb_status_code target_status_code received_bytes sent_bytes request user_agent ssl_cipher ssl_protocol target_group_arn trace_id
	domain_name chosen_cert_arn matched_rule_priority request_creation_time`)

func newALBLayout(firstLine string) *layout {
	clientIndex, requestIndex := slices.Index(albFields, "client"), slices.Index(albFields, "request")
	defaults := map[role]int{roleSubject: clientIndex, roleTime: slices.Index(albFields, "time")}
	// "time" is when the response was sent, or a WebSocket closed. A limiter decides on arrival.
	if fields := appendWords(nil, firstLine, len(albFields)); len(fields) == len(albFields) && fields[len(fields)-1] != "-" {
		defaults[roleTime] = len(albFields) - 1
	}
	readRows := func(text io.Reader, _ selection) iter.Seq[row] {
		var fields []string
		return readLines(text, func(line string) ([]string, error) {
			if fields = appendWords(fields[:0], line, len(albFields)); len(fields) <= requestIndex {
				return nil, fmt.Errorf("it has %d fields, and an ALB log entry has at least %d", len(fields), requestIndex+1)
			}
			if portIndex := strings.LastIndexByte(fields[clientIndex], ':'); portIndex >= 0 {
				fields[clientIndex] = strings.Trim(fields[clientIndex][:portIndex], "[]")
			}
			return fields, nil
		})
	}
	return &layout{format: "AWS ALB log", names: albFields, defaults: defaults, readRows: readRows}
}

// appendWords splits text at spaces outside double quotes, until fields has maxCount entries. Escapes stay as written.
func appendWords(fields []string, text string, maxCount int) []string {
	for len(fields) < maxCount {
		var word string
		if text = strings.TrimLeft(text, " "); text == "" {
			break
		} else if text[0] != '"' {
			word, text, _ = strings.Cut(text, " ")
		} else {
			end := 1
			for ; end < len(text) && text[end] != '"'; end++ {
				if text[end] == '\\' {
					end++
				}
			}
			word, text = text[1:min(end, len(text))], text[min(end+1, len(text)):]
		}
		fields = append(fields, word)
	}
	return fields
}
