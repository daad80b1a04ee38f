// Package simulate replays traffic through the real limiter scripts on a simulated clock, and draws what they decide.
package simulate

import (
	"fmt"
	"iter"
	"strings"

	"github.com/sluice/sluice/cmd/scriptctl/internal/requestlog"
	"github.com/sluice/sluice/ratelimit"
)

// Request is one request of a subject.
type Request = requestlog.Request

// Traffic is at least one request. Subjects do not affect each other, so it is sorted by subject and then by time.
type Traffic struct{ requests []Request }

// NewTraffic takes requests that are already sorted.
func NewTraffic(requests []Request) *Traffic { return &Traffic{requests} }

// Len returns the number of requests.
func (t *Traffic) Len() int { return len(t.requests) }

func (t *Traffic) countSubjects() (count int) {
	for range iterateSubjects(t.requests) {
		count++
	}
	return count
}

// iterateSubjects yields the start and end index of each subject's requests.
func iterateSubjects(requests []Request) iter.Seq2[int, int] {
	return func(yield func(start, end int) bool) {
		for start, end := 0, 1; start < len(requests); end++ {
			if end == len(requests) || requests[end].Subject != requests[start].Subject {
				if !yield(start, end) {
					return
				}
				start = end
			}
		}
	}
}

// A segment is limitMultiple × the limit in requests, spread evenly over an interval that is given in periods.
type segment struct{ from, until, limitMultiple float64 }

// Each shape starts with a window, and ends when a limiter's state has expired.
var shapes = map[string]struct {
	periods  float64
	segments []segment
}{
	// One request opens a window. Then the limit arrives just before its end, and again just after.
	"edge":   {4, []segment{{0, 0, 0}, {0.9, 0.9, 1}, {1.1, 1.1, 1}}},
	"burst":  {3, []segment{{0, 0.3, 3}}},
	"steady": {5, []segment{{0, 3, 6}}},
}

// ShapeNames lists what GenerateTraffic takes.
var ShapeNames = []string{"edge", "burst", "steady"}

const (
	shapeEpochMs = 1_800_000_000_000
	// A larger limit is spent in requests that cost more than 1.
	maxRequestsPerLimit = 200
	maxShapeRequests    = 1_000_000
)

// GenerateTraffic returns the shapes one after another, for one subject, at the scale of the first rule.
func GenerateTraffic(names []string, candidates []Candidate) (*Traffic, error) {
	limit, periodMs := candidates[0].Rule.Limit(), candidates[0].Rule.Period().Milliseconds()
	cost := (limit + maxRequestsPerLimit - 1) / maxRequestsPerLimit
	for _, candidate := range candidates {
		cost = min(cost, candidate.Rule.Capacity())
	}
	var requests []Request
	startMs := shapeEpochMs - shapeEpochMs%periodMs
	for _, name := range names {
		name = strings.ToLower(strings.TrimSpace(name))
		shape, known := shapes[strings.TrimLeft(strings.TrimPrefix(name, "window"), " -_")]
		if !known {
			return nil, fmt.Errorf("no shape is named %q: there are %s", name, strings.Join(ShapeNames, ", "))
		}
		for _, s := range shape.segments {
			count := max(1, int64(s.limitMultiple*float64(limit/cost)))
			if count+int64(len(requests)) > maxShapeRequests {
				return nil, fmt.Errorf("at this limit and capacity the shape is over %d requests: scale the rule down", maxShapeRequests)
			}
			for i := range count {
				periods := s.from + (s.until-s.from)*float64(i)/float64(count)
				requests = append(requests, Request{AtMs: startMs + int64(periods*float64(periodMs)+0.5), Subject: "caller", Cost: cost})
			}
		}
		startMs += int64(shape.periods) * periodMs
	}
	if len(requests) == 0 {
		return nil, fmt.Errorf("name a shape: there are %s", strings.Join(ShapeNames, ", "))
	}
	return NewTraffic(requests), nil
}

// Candidate is a rule to try.
type Candidate struct {
	Label string
	Rule  ratelimit.Rule
}

// ParseCandidates reads rules. One that names no algorithm stands for each that it fits.
func ParseCandidates(texts []string) (candidates []Candidate, err error) {
	for _, text := range texts {
		text = strings.Join(strings.Fields(text), " ")
		rule, err := ratelimit.ParseRule(text)
		if err != nil {
			return nil, err
		}
		if rule.Period() == 0 {
			return nil, fmt.Errorf("the rule %q has no limit to simulate", text)
		}
		previousCount := len(candidates)
		for _, algorithm := range []string{"token bucket", "leaky bucket", "fixed window", "sliding log", "sliding counter"} {
			if variant, err := ratelimit.ParseRule(algorithm + " " + text); err == nil {
				candidates = append(candidates, Candidate{algorithm + " " + text, variant})
			}
		}
		if len(candidates) == previousCount {
			candidates = append(candidates, Candidate{text, rule})
		}
	}
	return candidates, nil
}
