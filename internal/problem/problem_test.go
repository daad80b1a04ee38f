package problem

import (
	"math"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"
)

func TestWrite(t *testing.T) {
	w := httptest.NewRecorder()
	Write(w, http.StatusConflict, `<b>"twice"`)
	expected := `{"title":"Conflict","status":409,"detail":"\u003cb\u003e\"twice\""}` + "\n"
	if w.Code != http.StatusConflict || w.Body.String() != expected || w.Header().Get("Content-Type") != "application/problem+json" {
		t.Errorf("got %d %v %s", w.Code, w.Header(), w.Body)
	}
}

func TestRetryAfter(t *testing.T) {
	for wait, expected := range map[time.Duration]string{
		-time.Hour: "1", 0: "1", time.Second: "1", 1200 * time.Millisecond: "2", 2 * time.Second: "2",
		2*time.Second + 1: "3", math.MaxInt64: "9223372037",
	} {
		header := http.Header{}
		if RetryAfter(header, wait); header.Get("Retry-After") != expected {
			t.Errorf("%v: got %q, expected %s", wait, header.Get("Retry-After"), expected)
		}
	}
}
