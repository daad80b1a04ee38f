package dedupe

import (
	"bytes"
	"encoding/json/jsontext"
	"strings"
)

// maxJSONDepth bounds normalization, which may copy the body once for each level of nesting.
const maxJSONDepth = 64

// computeJSONFingerprint returns the fingerprint of a JSON request with sorted members, no whitespace and the
// shortest string escapes. Numbers keep their text. ok is false if the body is already in that form, is not valid
// JSON, has duplicate member names, or is nested deeper than maxJSONDepth.
func computeJSONFingerprint(r request) (fingerprint string, ok bool) {
	if !isJSONType(r.Header.Get("Content-Type")) || exceedsMaxDepth(r.body) {
		return "", false
	}
	normalized := jsontext.Value(r.body).Clone()
	if normalized.Format(jsontext.ReorderRawObjects(true)) != nil || bytes.Equal(normalized, r.body) {
		return "", false
	}
	fingerprint, err := computeFingerprint(r.Request, normalized)
	return fingerprint, err == nil
}

func isJSONType(contentType string) bool {
	mediaType, _, _ := strings.Cut(contentType, ";")
	mediaType = strings.ToLower(strings.TrimSpace(mediaType))
	return mediaType == "application/json" || strings.HasSuffix(mediaType, "+json")
}

func exceedsMaxDepth(body []byte) bool {
	if bytes.Count(body, []byte("{")) <= maxJSONDepth {
		return false
	}
	for decoder := jsontext.NewDecoder(bytes.NewBuffer(body)); decoder.StackDepth() <= maxJSONDepth; {
		if _, err := decoder.ReadToken(); err != nil {
			return false
		}
	}
	return true
}
