package dedupe

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/uploads"
)

const maxKeyLength = 255

// readKey returns a request's idempotency key, which is "" if it has none and needs none, or refuses the request.
func (m *middleware) readKey(w http.ResponseWriter, r *http.Request) (key string, ok bool) {
	values := r.Header["Idempotency-Key"]
	if len(values) == 0 && m.keyFrom != nil {
		if value, err := m.findKey(w, r); err != nil {
			m.refuse(w, r, m.newBodyRefusal(err))
			return "", false
		} else if value != "" {
			values = []string{value}
		}
	}
	key, err := m.selectKey(values)
	if err != nil {
		m.refuse(w, r, Refusal{http.StatusBadRequest, "The Idempotency-Key " + err.Error() + ".", newArgumentError("the key %v", err)})
	}
	return key, err == nil
}

// findKey runs KeyFrom on a copy of the request, so that MaxBody holds for what it reads, and the fingerprint
// and the handler still get the whole body.
func (m *middleware) findKey(w http.ResponseWriter, r *http.Request) (key string, err error) {
	copied := r.WithContext(r.Context())
	copied.Body = io.NopCloser(&lazyReader{open: func() io.Reader {
		var body []byte
		// A body that was not read to its end stays in place, so that the server does not reuse the connection.
		if body, err = readBody(w, r, int64(m.maxBody)); err == nil {
			r.Body = io.NopCloser(bytes.NewReader(body))
		}
		return bytes.NewReader(body)
	}})
	defer uploads.Remove(copied, r)
	key = m.keyFrom(copied)
	return key, err
}

// A lazyReader leaves alone a body that nobody reads, which may be a large one with no key.
type lazyReader struct {
	open   func() io.Reader
	opened io.Reader
}

func (l *lazyReader) Read(into []byte) (int, error) {
	if l.opened == nil {
		l.opened = l.open()
	}
	return l.opened.Read(into)
}

func (m *middleware) selectKey(values []string) (string, error) {
	switch {
	case len(values) == 0 && m.requireKey:
		return "", errors.New("is missing")
	case len(values) == 0:
		return "", nil
	case slices.ContainsFunc(values, func(value string) bool { return value != values[0] }):
		return "", errors.New("is given twice")
	}
	return parseKey(values[0])
}

// parseKey reads a key in quotes, as the IETF draft has it, or bare, as Stripe's clients send it.
func parseKey(value string) (string, error) {
	key := strings.TrimSpace(value)
	if strings.HasPrefix(key, `"`) {
		var ok bool
		if key, ok = unquoteString(key); !ok {
			return "", errors.New("starts with a quote, and is not a well-formed string")
		}
	}
	if key == "" || len(key) > maxKeyLength {
		return "", fmt.Errorf("must be 1 to %d characters long", maxKeyLength)
	}
	if strings.ContainsFunc(key, func(c rune) bool { return c < ' ' || c > '~' }) {
		return "", errors.New("must be printable ASCII")
	}
	return key, nil
}

// unquoteString reads a Structured Field string, and ignores any parameters after it.
func unquoteString(field string) (text string, ok bool) {
	var unquoted strings.Builder
	for i := 1; i < len(field); i++ {
		switch field[i] {
		case '"':
			return unquoted.String(), i+1 == len(field) || field[i+1] == ';'
		case '\\':
			if i++; i == len(field) || field[i] != '"' && field[i] != '\\' {
				return "", false
			}
		}
		unquoted.WriteByte(field[i])
	}
	return "", false
}
