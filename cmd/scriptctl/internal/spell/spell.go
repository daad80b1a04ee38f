// Package spell writes quantities for people.
package spell

import (
	"fmt"
	"strings"
	"time"
)

// Milliseconds writes milliseconds as "1m30s", and an hour as "1h".
func Milliseconds(ms int64) string {
	const dayMs = 86_400_000
	if ms >= 2*dayMs {
		return strings.TrimSuffix(fmt.Sprintf("%dd %s", ms/dayMs, Milliseconds(ms%dayMs)), " 0s")
	}
	text := (time.Duration(ms) * time.Millisecond).String()
	if strings.HasSuffix(text, "m0s") {
		text = strings.TrimSuffix(text, "0s")
	}
	if strings.HasSuffix(text, "h0m") {
		text = strings.TrimSuffix(text, "0m")
	}
	return text
}
