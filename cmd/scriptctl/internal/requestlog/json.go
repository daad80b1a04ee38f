package requestlog

import (
	"bytes"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/netip"
	"slices"
	"strings"
)

// serverFields has the fields that Traefik, Caddy and nginx write, in order of preference. Each writes several that fit a role.
var serverFields = map[role][]string{
	roleTime:    {"StartUTC", "msec", "time_iso8601", "time_local"},
	roleSubject: {"ClientHost", "request.client_ip", "request.remote_ip", "request.remote_addr"},
	rolePath:    {"request_uri"},
}

// newJSONLayout reads one object per line. A field's name is its dotted path.
func newJSONLayout(sample []byte, options Options) *layout {
	fileLayout, indexes := &layout{format: "JSON Lines", defaults: map[role]int{}}, map[string]int{}
	addField := func(path, example string) {
		if _, isKnown := indexes[path]; !isKnown {
			indexes[path] = len(fileLayout.names)
			fileLayout.names, fileLayout.examples = append(fileLayout.names, path), append(fileLayout.examples, example)
		}
	}
	walker := &jsonWalker{visit: func(path []byte, value jsontext.Value) { addField(string(path), decodeScalar(value)) }}
	for line := range strings.Lines(string(sample)) {
		_ = walker.walkLine(line) // readRows reports an invalid line
	}
	// In a file longer than the sample, a chosen field may first occur later.
	for _, choice := range options.getChoices() {
		if len(sample) == sampleSize && choice != "" && findFields(fileLayout.names, roleSubject, choice) == nil {
			addField(choice, "")
		}
	}
	for fieldRole, paths := range serverFields {
		if index := slices.IndexFunc(paths, func(path string) bool { return slices.Contains(fileLayout.names, path) }); index >= 0 {
			fileLayout.defaults[fieldRole] = indexes[paths[index]]
		}
	}
	fileLayout.readRows = func(text io.Reader, selected selection) iter.Seq[row] {
		fields := make([]string, len(fileLayout.names))
		walker.visit = func(path []byte, value jsontext.Value) {
			for _, index := range selected {
				if index >= 0 && fields[index] == "" && fileLayout.names[index] == string(path) {
					fields[index] = decodeScalar(value)
				}
			}
		}
		return readLines(text, func(line string) ([]string, error) {
			clear(fields)
			err := walker.walkLine(line)
			if index := selected[roleSubject]; strings.Contains(getField(fields, index), ":") {
				if address, err := netip.ParseAddrPort(fields[index]); err == nil {
					fields[index] = address.Addr().String() // each connection has another port
				}
			}
			return fields, err
		})
	}
	return fileLayout
}

// A jsonWalker calls visit for each scalar. The elements of an array have the array's path, as Caddy's headers need.
type jsonWalker struct {
	visit   func(path []byte, value jsontext.Value)
	decoder jsontext.Decoder
	input   bytes.Buffer
	path    []byte
}

var (
	// Without escape=json, nginx writes \xHH, which JSON lacks.
	hexEscapeReplacer = strings.NewReplacer(`\\`, `\\`, `\x`, `\u00`)
	decoderOptions    = []jsontext.Options{jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)}
)

func (w *jsonWalker) walkLine(line string) error {
	if strings.Contains(line, `\x`) {
		line = hexEscapeReplacer.Replace(line)
	}
	w.input.Reset()
	w.input.WriteString(line)
	w.decoder.Reset(&w.input, decoderOptions...)
	if w.path = w.path[:0]; w.decoder.PeekKind() != '{' {
		return errors.New("expected a JSON object")
	}
	if err := w.walkValue(); err != nil {
		return fmt.Errorf("expected a complete JSON object on one line: %w", err)
	}
	if len(bytes.TrimSpace(w.decoder.UnreadBuffer())) > 0 {
		return errors.New("expected the end of the line after the JSON object")
	}
	return nil
}

func (w *jsonWalker) walkValue() error {
	kind := w.decoder.PeekKind()
	if kind != '{' && kind != '[' {
		value, err := w.decoder.ReadValue()
		if err == nil {
			w.visit(w.path, value)
		}
		return err
	}
	if _, err := w.decoder.ReadToken(); err != nil {
		return err
	}
	parentLength := len(w.path)
	for next := w.decoder.PeekKind(); next != '}' && next != ']'; next = w.decoder.PeekKind() {
		if w.path = w.path[:parentLength]; kind == '{' {
			name, err := w.decoder.ReadValue()
			if err != nil {
				return err
			}
			if parentLength > 0 {
				w.path = append(w.path, '.')
			}
			w.path, _ = jsontext.AppendUnquote(w.path, name) // fails only for invalid UTF-8, which it replaces
		}
		if err := w.walkValue(); err != nil {
			return err
		}
	}
	_, err := w.decoder.ReadToken()
	return err
}

func decodeScalar(value jsontext.Value) string {
	switch value.Kind() {
	case 'n':
		return ""
	case '"':
		if text, err := jsontext.AppendUnquote(nil, value); err == nil {
			return string(bytes.TrimSpace(text))
		}
	}
	return string(value) // with invalid UTF-8 kept, so that distinct subjects stay distinct
}
