package requestlog

import (
	"compress/gzip"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

// Each file has ada at 08:00:00 UTC on 15 January 2027, and bob 1.5 s later.
var validFiles = []struct {
	text    string
	options Options
}{
	{text: "time,user\n46402.3333333333,ada\n46402.3333506944,bob\n"},
	{text: "time;user\n46402,3333333333;ada\n46402,3333506944;bob\n"},
	{text: "1800000000,ada\n1800000001.5,bob"},
	{text: "1800000001500\tbob\r1800000000000\tada\r"},
	{text: "1800000000000000 ada\n1800000001500000000 bob\n"},
	{text: "1800000000,0;ada\n1.800.000.001,5;bob\n"},
	{text: "1.8000000000E+09,ada\n1.8000000015E+09,bob\n"},
	{text: "\ufeffsep=;\r\nTraffic;;\r\nExported;2027-02-01 09:00\r\n\r\nUser ID;Timestamp;\r\nada;2027-01-15 08:00:00;\r\n;;\r\nbob;2027-01-15 08:00:01,5;\r\n"},
	{text: "# log\ntime, path, user\n2027-01-15T08:00:00Z, \"/a,b\", ada\ntime, path, user\n2027-01-15t09:00:01.5+01:00, /, \"bob\"\n"},
	{text: "Date,Time,Client\n15.01.2027,08:00,ada\n15.01.2027,8:00:01.5 AM,bob\n"},
	{options: Options{SubjectColumn: "kunde"}, text: "Zeit|Kunde\n[15/Jan/2027:03:00:00 -0500]|ada\n2027/01/15 08:00:01.500 UTC|bob\n"},
	{text: "time_ms,user\n1800000000000,ada\n1800000001500,bob\n"},
	{"1/15/27 8:00 AM,ada\n1/15/2027 08:00:01.5,bob\n", Options{DateOrder: "MDY"}},
	{"id,seen,who,ip\n1,1800000000,ada,x\n2,1800000001.5,bob,y\n", Options{TimeColumn: "Seen", SubjectColumn: "3"}},
}

var invalidFiles = map[string]string{
	"time,user,cost\n1800000000,ada,1,000\n":                                       "line 2: it has more fields than the header",
	"time,prompt\n1800000000,6\n":                                                  `which field is the subject? Give --subject-column with one of "prompt"`,
	"created_at,timestamp,user\n1800000000,1800000007,a\n":                         "several fields could be the time",
	"time,user,cost,tokens\n1800000000,a,1,2\n":                                    "several fields could be the cost",
	"time,user\n43200.125,a\n":                                                     "give --time-unit d, s",
	"[{\"time\":1800000000}]":                                                      "JSON array",
	`{"time":1800000000,"user_id":7,"remote_addr":"192.0.2.1"}`:                    "several fields could be the subject",
	`{"seen":1800000000,"user":"a"}`:                                               `which field is the time? Give --time-column with one of "seen", "user"`,
	`{"time":1800000000,"user":"a"}{"time":1800000001,"user":"b"}`:                 "line 1: expected the end of the line",
	"{\"time\":1800000000,\"user\":\"a\"}\n{\"time\":18":                           "line 2: expected a complete JSON object",
	`192.0.2.1, 10.0.0.1 - - [15/Jan/2027:08:00:00 +0000] "GET / HTTP/1.1" 200 5`:  "first_address or last_address",
	"192.0.2.1 - - [15/Jan/2027:08:00:00 +0000] \"GET / HTTP/1.1\" 200 5\n192.0.2": "line 2: expected ADDRESS",
	"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x00":                                     "unexpected EOF",
	"":                                     "has no requests",
	"hello\n":                              "no row has a time",
	"PK\x03\x04\x00":                       "not text",
	"0,ada\n":                              `line 1: "0" is not a Unix time of this century: if it counts from some start, give --time-unit`,
	"time,user\n\n01/02/2027 08:00,ada\n":  "line 3: \"01/02/2027 08:00\" could have the day or the month first",
	"time,user\n2027-02-30 08:00,ada\n":    "line 2: \"2027-02-30 08:00\" is not a valid date",
	"time,user\n2027-02-03 08:00 PST,a\n":  "with an offset",
	"time,user\n1.8E+12,ada\n":             "line 2: \"1.8E+12\" has lost digits",
	"time,user\nsoon,ada\n1800000000,b\n":  "line 2: \"soon\" is not a time",
	"n/a,ada\n1800000000,ada\n":            "line 1: \"n/a\" is not a time",
	"1800000000,ada\n1800000001,\n":        "line 2: the subject is empty",
	"1800000000,ada\n1800000001,a,b\n":     "line 2: it has more fields than the first row",
	"1800000000,ada\n1800000001,\"bob\n":   "line 2: extraneous or missing",
	"1800000000,GET,ada\n":                 "--subject-column",
	"time,ip,user\n1800000000,x,ada\n":     "--subject-column",
	"time,user,cost\n1800000000,a,1.000\n": "line 2: the cost \"1.000\"",
}

func readFiles(options Options, texts ...string) (requests []Request, description string, err error) {
	reader, err := NewReader(options)
	if err != nil {
		return nil, "", err
	}
	for _, text := range texts {
		if err := reader.ReadFile("file", strings.NewReader(text)); err != nil {
			return nil, "", err
		}
	}
	requests, err = reader.GetRequests()
	return requests, strings.Join(reader.DescribeInput(), " "), err
}

// expectRequests reads text as it is, as Windows saves it, and compressed.
func expectRequests(t *testing.T, options Options, text, expected string) {
	t.Helper()
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(strings.ReplaceAll(strings.TrimPrefix(text, "\ufeff"), "\n", "\r\n"))
	var compressed strings.Builder
	writer := gzip.NewWriter(&compressed)
	_, _ = io.WriteString(writer, text)
	_ = writer.Close()
	for _, variant := range []string{text, utf16, compressed.String()} {
		if requests, _, err := readFiles(options, variant); err != nil || fmt.Sprint(requests) != expected {
			t.Errorf("%q: got %v, %v; expected %s", variant, requests, err, expected)
		}
	}
}

func TestCSVDialectsGiveTheSameRequests(t *testing.T) {
	for _, file := range validFiles {
		expectRequests(t, file.options, file.text, "[{1800000000000 ada 1} {1800000001500 bob 1}]")
	}
	expectRequests(t, Options{}, "time (s),cost\n0,3.0\n0.25,\n1,0\n", "[{0 everyone 3} {250 everyone 1} {1000 everyone 0}]")
	expectRequests(t, Options{NoSubject: true, CostColumn: "prompt"}, "time,prompt,reply\n1800000000,6,1\n", "[{1800000000000 everyone 6}]")
	expectRequests(t, Options{TimeUnit: "d"}, "46402.5,ada", "[{1800014400000 ada 1}]")
}

// Each line is a POST to /login from 2001:db8::7, at 08:00:00 UTC on 15 January 2027.
var serverLines = []string{
	`2001:db8::7 - - [15/Jan/2027:08:00:00 +0000] "POST /login HTTP/1.0" 200 -`,
	`2001:db8::7 - a [b] c [15/Jan/2027:09:00:00 +0100] "POST //login?a=\"b,c\" HTTP/1.1" 401 9 "-" "agent; \"x\"" "-"`,
	`shop.test:443 2001:db8::7 - - [15/Jan/2027:08:00:00 +0000] "POST /%6Cogin/ HTTP/2.0" 200 9 "-" "agent"`,
	`h2 2027-01-15T08:00:00.000400Z app/a/1 2001:db8::7:5012 - -1 -1 -1 503 - 9 9 "POST https://shop.test:443/login?x HTTP/2.0" "agent" - -`,
	`wss 2027-01-15T08:09:00.000000Z app/a/1 [2001:db8::7]:5012 10.0.0.1:80 0 0 0 101 101 9 9 "POST https://shop.test:443/login HTTP/1.1" "a b" c p arn "Root=1" "-" "-" 0 2027-01-15T08:00:00.000000Z "forward"`,
	`{"msec":"1800000000.000","time_local":"15/Jan/2027:08:00:00 +0000","remote_addr":"2001:db8::7","remote_user":"","request":"POST /login HTTP/1.1","agent":"\x22\\x"}`,
	`{"@timestamp":"2027-01-15T08:00:00Z","request_time":0.004,"client":{"ip":"2001:db8::7"},"http.request.method":"POST","url":{"path":"/login"}}`,
	`{"ts":1800000000.0004,"request":{"remote_ip":"10.0.0.1","client_ip":"2001:db8::7","method":"POST","uri":"/login","headers":{"A":[]}},"user_id":""}`,
	`{"ts":1.8000000000004e+09,"request":{"remote_addr":"[2001:db8::7]:5012","method":"POST","uri":"/login"}}`,
	`{"ClientAddr":"10.0.0.1:9","ClientHost":"2001:db8::7","RequestMethod":"POST","RequestPath":"/login","StartUTC":"2027-01-15T08:00:00.0004Z","time":"2027-01-15T08:00:09Z"}`,
}

func TestServerFormatsNeedNoOptions(t *testing.T) {
	for _, line := range serverLines {
		const expected = "[{1800000000000 2001:db8::7 1}]"
		expectRequests(t, Options{}, line+"\n", expected)
		otherRequests := strings.ReplaceAll(line, "POST", "GET") + "\n" + strings.ReplaceAll(line, "ogin", "ogin-help")
		expectRequests(t, Options{Methods: []string{"put", "post"}, Paths: []string{"/login"}}, line+"\n"+otherRequests, expected)
	}
}

func TestAnyFieldCanBeChosen(t *testing.T) {
	expectRequests(t, Options{SubjectColumn: "request.headers.x-api-key", CostColumn: "usage.total"},
		`{"ts":1800000000,"request":{"headers":{"X-Api-Key":["k1","k2"]}},"usage":{"total":70}}`, "[{1800000000000 k1 70}]")
	expectRequests(t, Options{SubjectColumn: "user", CostColumn: "bytes"}, serverLines[1], "[{1800000000000 a [b] c 9}]")
	expectRequests(t, Options{SubjectColumn: "first_address"}, "192.0.2.1, "+serverLines[0], "[{1800000000000 192.0.2.1 1}]")
	if _, _, err := readFiles(Options{CostColumn: "9"}, "1800000000,ada"); err == nil {
		t.Error("--cost-column beyond the last column was accepted")
	}
}

func TestFilesAreMergedAndSkippedRowsAreCounted(t *testing.T) {
	requests, description, err := readFiles(Options{SkipInvalid: true}, "", "1800000009,ada\ntruncated\n", "1800000001,ada\n")
	if err != nil || fmt.Sprint(requests) != "[{1800000001000 ada 1} {1800000009000 ada 1}]" ||
		!strings.Contains(description, "time from column 1, subject from column 2, cost 1 per request. Skipped 1 invalid row(s). The first is file: line 2") {
		t.Errorf("got %v, %q, %v", requests, description, err)
	}
}

func TestErrorsNameTheLineAndTheCause(t *testing.T) {
	for text, expected := range invalidFiles {
		if _, _, err := readFiles(Options{}, text); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("%q: got %v, expected %s", text, err, expected)
		}
	}
	if _, _, err := readFiles(Options{SkipInvalid: true}, serverLines[0]+"\n"+strings.Repeat("x", 2*maxLineSize)); err == nil {
		t.Error("a line above maxLineSize was accepted")
	}
}

func FuzzReadFile(f *testing.F) {
	for _, file := range validFiles {
		f.Add(file.text, file.options.TimeColumn, file.options.SubjectColumn, false)
	}
	for _, text := range slices.AppendSeq(slices.Clone(serverLines), maps.Keys(invalidFiles)) {
		f.Add(text, "", "", true)
	}
	f.Fuzz(func(t *testing.T, text, timeColumn, subjectColumn string, isFiltered bool) {
		options := Options{TimeColumn: timeColumn, SubjectColumn: subjectColumn, SkipInvalid: isFiltered}
		if isFiltered {
			options.Paths = []string{"/login"}
		}
		requests, _, _ := readFiles(options, text)
		for _, request := range requests {
			if request.AtMs < 0 || request.AtMs > maxTimeMs || request.Subject == "" || request.Cost < 0 {
				t.Fatalf("no script accepts %+v", request)
			}
		}
	})
}
