package dedupe_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
)

func TestJSONBodiesAreComparedByValue(t *testing.T) {
	t.Parallel()
	s := newTestServer(t, dedupe.Idempotency, testredis.Start(t).Client())
	const jsonType = "application/json"
	deepValue := strings.Repeat(`{"a":`, 100) + "1" + strings.Repeat("}", 100)
	for key, c := range map[string]struct {
		contentType, first, retry string
		expected                  int
	}{
		"member order":      {jsonType, `{"a":1,"b":[{"c":2,"d":3}]}`, `{"b":[{"d":3,"c":2}],"a":1}`, 201},
		"spaces and escape": {"Application/Merge-Patch+JSON; charset=utf-8", `{"b": "\u00e9", "a": 1}`, `{"a":1,"b":"é"}`, 201},
		"array order":       {jsonType, `[1,2]`, `[2,1]`, 422},
		"number text":       {jsonType, `{"a":1}`, `{"a":1.0}`, 422},
		"large integers":    {jsonType, `{"b":0,"a":9007199254740993}`, `{"b":0,"a":9007199254740992}`, 422},
		"duplicate members": {jsonType, `{"a":1,"a":2}`, `{"a":2,"a":1}`, 422},
		"same duplicates":   {jsonType, `{"a":2,"a":1}`, `{"a":2,"a":1}`, 201},
		"invalid UTF-8":     {jsonType, "[\"\xff\"]", "[\"\xfe\"]", 422},
		"trailing value":    {jsonType, `{"b":1,"a":1} 1`, `{"b":1,"a":1} 2`, 422},
		"too deep":          {jsonType, `{"a":1,"b":` + deepValue + `}`, `{"b":` + deepValue + `,"a":1}`, 422},
		"another type":      {"text/plain", `{"a":1,"b":2}`, `{"b":2,"a":1}`, 422},
	} {
		header := http.Header{"Content-Type": {c.contentType}}
		s.runs.Store(0)
		s.send(testRequest{key: key, body: c.first, header: header})
		assertEqual(t, key, s.send(testRequest{key: key, body: c.retry, header: header}).status, c.expected)
		assertEqual(t, key+": runs", s.runs.Load(), 1)
	}
}
