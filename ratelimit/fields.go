package ratelimit

import (
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"
)

// FieldStyle is a way of telling clients about their limits in the response header.
type FieldStyle int

const (
	// IETFFields is the default. It follows draft-ietf-httpapi-ratelimit-headers, and sends both the parameters
	// r and t, which existing clients read, and a and w of revision 12:
	//
	//	RateLimit-Policy: "api";q=100;w=60
	//	RateLimit: "api";r=99;t=1;a=99;w=1
	IETFFields FieldStyle = iota
	// IETFDraft11Fields omits a and w.
	IETFDraft11Fields
	// XRateLimitFields has X-RateLimit-Limit, X-RateLimit-Remaining and X-RateLimit-Reset, a Unix time in
	// seconds. They describe one limiter: that which refused, or else that with the fewest remaining units.
	XRateLimitFields
	// NoFields leaves only the Retry-After of a refusal.
	NoFields
)

// Fields sets how responses describe the limits.
func Fields(style FieldStyle) MiddlewareOption {
	return newGlobalOption("Fields", func(h *HTTPEnforcer) error {
		if h.fieldStyle = style; style < IETFFields || style > NoFields {
			return fmt.Errorf("%d is not a FieldStyle", style)
		}
		return nil
	})
}

// labelLayers names each layer's policy, as a structured-field string that no other layer has. Clients
// compare the names without regard to case.
func (h *HTTPEnforcer) labelLayers() {
	isUsed := map[string]bool{}
	for _, l := range h.layers {
		escaped := url.PathEscape(l.limiter.name)
		name := escaped
		for n := 2; isUsed[strings.ToLower(name)]; n++ {
			name = escaped + "-" + strconv.Itoa(n)
		}
		isUsed[strings.ToLower(name)] = true
		l.label = `"` + name + `"`
	}
}

func (h *HTTPEnforcer) writeFields(header http.Header, checks []layerCheck, sources []*httpLayer) {
	switch h.fieldStyle {
	case IETFFields, IETFDraft11Fields:
		h.writeIETFFields(header, checks, sources)
	case XRateLimitFields:
		writeXFields(header, checks, h.enforcer.client.GetClock().Now())
	}
}

func (h *HTTPEnforcer) writeIETFFields(header http.Header, checks []layerCheck, sources []*httpLayer) {
	var policyBuffer, stateBuffer [128]byte
	policy, state := policyBuffer[:0], stateBuffer[:0]
	for i := range checks {
		check := &checks[i]
		if !check.hasFields() {
			continue
		}
		if len(state) > 0 {
			policy, state = append(policy, ", "...), append(state, ", "...)
		}
		policy = appendPolicy(append(policy, sources[i].label...), &check.Limiter.rule)
		window := check.getWindow()
		state = appendState(append(state, sources[i].label...), ";r=", ";t=", check.result.Remaining, window)
		if h.fieldStyle == IETFFields {
			state = appendState(state, ";a=", ";w=", check.result.Remaining, window)
		}
	}
	if len(state) == 0 {
		return
	}
	// One string and one array serve both fields.
	both := string(append(policy, state...))
	values := []string{both[:len(policy)], both[len(policy):]}
	addField(header, "Ratelimit-Policy", values[:1:1])
	addField(header, "Ratelimit", values[1:])
}

// addField keeps what an outer middleware wrote. The name must be in canonical case.
func addField(header http.Header, name string, values []string) {
	if existing := header[name]; existing != nil {
		values = append(existing, values...)
	}
	header[name] = values
}

func appendState(text []byte, remainingName, windowName string, remaining int64, window time.Duration) []byte {
	if text = strconv.AppendInt(append(text, remainingName...), remaining, 10); window == Forever {
		return text
	}
	return strconv.AppendInt(append(text, windowName...), roundUpToSeconds(window), 10)
}

// appendPolicy omits a window that is not a fixed number of whole seconds, since the field cannot express it.
func appendPolicy(text []byte, rule *Rule) []byte {
	text = strconv.AppendInt(append(text, ";q="...), rule.limit, 10)
	switch {
	case rule.holdsSlots():
		return append(text, `;qu="concurrent-requests"`...)
	case !rule.isStored() || rule.period%time.Second != 0 || rule.calendar != nil && rule.period > 7*day:
		return text
	}
	return strconv.AppendInt(append(text, ";w="...), roundUpToSeconds(rule.period), 10)
}

func writeXFields(header http.Header, checks []layerCheck, now time.Time) {
	var tightest *layerCheck
	for i := range checks {
		check := &checks[i]
		if check.hasFields() && (tightest == nil || check.result.RetryAfter > tightest.result.RetryAfter ||
			tightest.result.Allowed && check.result.Remaining < tightest.result.Remaining) {
			tightest = check
		}
	}
	if tightest == nil {
		return
	}
	if outerValues := header["X-Ratelimit-Remaining"]; len(outerValues) > 0 && tightest.result.Allowed {
		if outerRemaining, err := strconv.ParseInt(outerValues[0], 10, 64); err == nil && outerRemaining < tightest.result.Remaining {
			return
		}
	}
	header.Set("X-Ratelimit-Limit", strconv.FormatInt(tightest.Limiter.rule.capacity, 10))
	header.Set("X-Ratelimit-Remaining", strconv.FormatInt(tightest.result.Remaining, 10))
	if tightest.getWindow() == Forever {
		header.Del("X-Ratelimit-Reset")
		return
	}
	header.Set("X-Ratelimit-Reset", strconv.FormatInt(now.Add(tightest.result.ResetAfter).Add(time.Second-1).Unix(), 10))
}

func (c *layerCheck) hasFields() bool {
	return c.source != sourceNone && !c.Shadow && c.Limiter.rule.algorithm != unlimited
}

// getWindow returns how long the remaining units have to last, or Forever if the rule has no such time. With
// none remaining it is the wait for the next unit: a client told to wait for a full bucket would idle too long.
func (c *layerCheck) getWindow() time.Duration {
	rule := &c.Limiter.rule
	switch {
	case !c.result.Allowed:
		return c.result.RetryAfter
	case rule.holdsSlots():
		return Forever
	}
	if units, wait := getShortage(rule, c.Cost, c.result); units > 0 && c.source == sourceRule {
		return wait
	}
	return c.result.ResetAfter
}

// roundUpToSeconds rounds up, so that a client which obeys is not early.
func roundUpToSeconds(d time.Duration) int64 { return int64((d + time.Second - 1) / time.Second) }
