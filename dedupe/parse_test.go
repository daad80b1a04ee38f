package dedupe

import (
	"errors"
	"net/http"
	"reflect"
	"strconv"
	"testing"

	"github.com/sluice/sluice/loader"
)

var keyFields = map[string]string{
	`a-1`: "a-1", ` "a-1" `: "a-1", `"a\"b\\"`: `a"b\`, `"a";v=1`: "a", `a b`: "a b",
	``: "", `""`: "", `"a`: "", `"a"b`: "", `"a\b"`: "", `"a\`: "", "é": "", "a\x00": "",
}

func TestParseKey(t *testing.T) {
	for field, expected := range keyFields {
		if got, err := parseKey(field); got != expected || (err != nil) != (expected == "") {
			t.Errorf("%q: got %q, %v; expected %q", field, got, err, expected)
		}
	}
}

func FuzzParseKey(f *testing.F) {
	for field := range keyFields {
		f.Add(field)
	}
	f.Fuzz(func(t *testing.T, field string) {
		key, err := parseKey(field)
		if err != nil {
			return
		}
		if again, err := parseKey(strconv.Quote(key)); again != key {
			t.Errorf("%q reads as %q, and that in quotes as %q, %v", field, key, again, err)
		}
	})
}

// Released versions have stored these. Add to them, and never change one.
const (
	storedWhole   = "response1 201\n=Location:http://a/1\n+Vary:Accept\n-Etag:\n\nbody\n\nmore"
	storedSummary = "summary1 200\n\n"
)

func TestStoredFormats(t *testing.T) {
	whole, err := parseResponse([]byte(storedWhole))
	header := http.Header{"Vary": {"Origin"}, "Etag": {"x"}}
	whole.applyHeaders(header)
	expected := http.Header{"Vary": {"Origin", "Accept"}, "Etag": nil, "Location": {"http://a/1"}}
	if err != nil || whole.partial || whole.status != 201 || string(whole.body) != "body\n\nmore" || !reflect.DeepEqual(header, expected) {
		t.Errorf("got %+v, %v, %v", whole, header, err)
	}
	if summary, err := parseResponse([]byte(storedSummary)); err != nil || !summary.partial || summary.status != 200 {
		t.Errorf("got %+v, %v", summary, err)
	}
	for _, unknown := range []string{"", "response2 200\n\n", "response1 0\n\n", "response1 200\n?A:b\n\n", "response1 200\n"} {
		if _, err := parseResponse([]byte(unknown)); !errors.Is(err, loader.ErrBadState) {
			t.Errorf("%q: got %v", unknown, err)
		}
	}
}

func FuzzParseResponse(f *testing.F) {
	f.Add([]byte(storedWhole))
	f.Add([]byte(storedSummary))
	f.Add([]byte("summary1 200\n"))
	f.Fuzz(func(t *testing.T, stored []byte) {
		first, err := parseResponse(stored)
		if err != nil {
			return
		}
		if second, err := parseResponse(first.encode()); err != nil || !reflect.DeepEqual(first, second) {
			t.Errorf("%q reads as %+v, and that as %+v, %v", stored, first, second, err)
		}
	})
}
