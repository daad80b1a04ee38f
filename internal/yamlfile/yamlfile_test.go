package yamlfile_test

import (
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/sluice/sluice/internal/yamlfile"
)

type item struct {
	Name    string
	Count   uint32
	Enabled bool
	Items   []yamlfile.Located[item]
}

func decodeItem(text string) (decoded item, err error) {
	file, err := yamlfile.Parse("a.yaml", []byte(text))
	if err == nil {
		err = file.Decode(&decoded)
	}
	return decoded, err
}

func TestEncodingsDecodeAlike(t *testing.T) {
	const text = "name: café\nitems:\n  - name: 007\n    count: 3\n    enabled: yes\n"
	expected := item{Name: "café", Items: []yamlfile.Located[item]{{Value: item{Name: "007", Count: 3, Enabled: true}, Line: 3}}}
	utf16Text, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	for name, variant := range map[string]string{
		"plain": text, "BOM": "\ufeff" + text, "CRLF": strings.ReplaceAll(text, "\n", "\r\n"), "UTF-16": utf16Text,
		"trailing separator": text + "---\n",
	} {
		if actual, err := decodeItem(variant); err != nil || !reflect.DeepEqual(actual, expected) {
			t.Errorf("%s: decoded %+v, error %v", name, actual, err)
		}
	}
}

func TestErrorsNameFileAndLine(t *testing.T) {
	for text, expected := range map[string]string{
		"# only a comment\n":                   "a.yaml: the file is empty",
		"items:\n\t- name: a\n":                `a.yaml:2: found character that cannot start any token, in "\t- name: a"`,
		"- a\n":                                "a.yaml:1: expected a mapping",
		"name: a\n---\nname: b\n":              "a.yaml:3: a second YAML document",
		"name: a\nname: b\n":                   `a.yaml:2: mapping key "name" already defined`,
		"name: a\n\tcount: 1\n":                "a.yaml:2: found a tab character",
		"items:\n  - name: a\n    size: b\n":   `a.yaml:3: unknown key "size"`,
		"items:\n  - count: -1\n":              `a.yaml:2: expected an integer from 0 to 4294967295, not "-1"`,
		"items:\n  - count: 1.5\n":             `a.yaml:2: expected an integer from 0 to 4294967295, not "1.5"`,
		"items:\n  name: a\n":                  "a.yaml:2: expected a list, not a mapping",
		"items:\n  - text\n":                   `a.yaml:2: expected a mapping, not "text"`,
		"a: 1\nb: 2\n":                         "a.yaml:1: unknown key \"a\"\na.yaml:2: unknown key \"b\"",
		"items: &cycle\n  - items: *cycle\n":   "a.yaml:2: anchor 'cycle' value contains itself",
		"name: a\nitems:\n  - name: caf\xe9\n": "a.yaml: ",
	} {
		if _, err := decodeItem(text); err == nil || !strings.HasPrefix(err.Error(), expected) {
			t.Errorf("%q: error %v, expected %s", text, err, expected)
		}
	}
}

func FuzzDecode(f *testing.F) {
	f.Add("name: a\nitems:\n  - &x {count: 1}\n  - <<: *x\n")
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := decodeItem(text); err != nil && !strings.HasPrefix(err.Error(), "a.yaml") {
			t.Errorf("error %q does not name the file", err)
		}
	})
}
