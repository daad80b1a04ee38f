// Package problem writes the refusals of Sluice's middleware, as RFC 9457 problem details.
package problem

import (
	"encoding/json"
	"net/http"
	"strconv"
	"time"
)

// With the type left out, which means about:blank, the title has to be the status's usual phrase.
type details struct {
	Title  string `json:"title,omitempty"`
	Status int    `json:"status"`
	Detail string `json:"detail,omitempty"`
}

// Write sends a whole reply. It concerns one caller at one moment, so no cache may keep it.
func Write(w http.ResponseWriter, status int, detail string) {
	body, _ := json.Marshal(details{http.StatusText(status), status, detail}) // strings and an int always encode
	header := w.Header()
	header.Del("Content-Length")
	header.Set("Content-Type", "application/problem+json")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	_, _ = w.Write(append(body, '\n')) // a client that has left needs no refusal
}

// RetryAfter sets that header to d in whole seconds: rounded up, so that a client which obeys is not early,
// and at least 1, so that it does not spin.
func RetryAfter(h http.Header, d time.Duration) {
	seconds := (max(d, 1)-1)/time.Second + 1
	h.Set("Retry-After", strconv.FormatInt(int64(seconds), 10))
}
