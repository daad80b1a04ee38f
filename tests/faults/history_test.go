package faults

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice/loader"
)

// maxDeadlineOverrun is how long after its deadline a call may return on a busy machine. It is well below go-redis's read
// timeout, which is what a call that ignored its deadline would wait for.
const maxDeadlineOverrun = 2 * time.Second

type interval struct{ from, to time.Time }

func (s interval) overlaps(other interval) bool {
	return !s.to.Before(other.from) && !other.to.Before(s.from)
}

// A call is one use of the public API. A refusal is not an error.
type call struct {
	interval
	family    string
	isCleanup bool
	err       error
}

// A hold is a time during which a worker held weight units of a capacity.
type hold struct {
	interval
	requestedAt      time.Time
	weight, capacity int
}

// A sequenceSample is a number that must exceed every one whose call ended before its own began: a fencing token, or a limiter's count.
type sequenceSample struct {
	interval
	number int64
}

// A history is what the workers of one load saw, by the name of the limiter, lock, room or piece of work.
type history struct {
	mu       sync.Mutex
	calls    []call
	holds    map[string][]hold
	counts   map[string][]sequenceSample
	fences   map[string][]sequenceSample
	unknown  map[string]int64     // takes that may have been charged
	finished map[string]time.Time // when a piece of work was known to be recorded
	// dataLoss is when the server lost data, if it did. Only fencing tokens must increase across it.
	dataLoss *interval
}

func newHistory() *history {
	return &history{
		holds: map[string][]hold{}, counts: map[string][]sequenceSample{}, fences: map[string][]sequenceSample{},
		unknown: map[string]int64{}, finished: map[string]time.Time{},
	}
}

func (h *history) record(change func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	change()
}

// splitByDataLoss splits records into those from before and after the data loss, and drops those that overlap it.
func splitByDataLoss[T any](h *history, records []T, getInterval func(T) interval) [2][]T {
	var split [2][]T
	for _, record := range records {
		switch s := getInterval(record); {
		case h.dataLoss == nil || s.to.Before(h.dataLoss.from):
			split[0] = append(split[0], record)
		case s.from.After(h.dataLoss.to):
			split[1] = append(split[1], record)
		}
	}
	return split
}

// findViolations lists what the history shows that must never happen.
func (h *history) findViolations() (found []string) {
	for name, holds := range h.holds {
		for _, segment := range splitByDataLoss(h, holds, func(x hold) interval { return interval{x.requestedAt, x.to} }) {
			if exceedsCapacity(segment) {
				found = append(found, name+" had too many holders at once")
			}
		}
		for _, run := range holds {
			finished, ok := h.finished[name]
			if ok && run.requestedAt.After(finished) && (h.dataLoss == nil || !h.dataLoss.overlaps(interval{holds[0].requestedAt, run.to})) {
				found = append(found, name+" ran again after it was recorded")
			}
		}
	}
	for name, counts := range h.counts {
		for _, segment := range splitByDataLoss(h, counts, func(s sequenceSample) interval { return s.interval }) {
			if !isMonotonic(segment) {
				found = append(found, name+" lost a charge")
			}
		}
	}
	for name, fences := range h.fences {
		if !isMonotonic(fences) {
			found = append(found, name+" returned a fencing token that did not increase")
		}
	}
	return found
}

func exceedsCapacity(holds []hold) bool {
	slices.SortFunc(holds, func(a, b hold) int { return a.from.Compare(b.from) })
	var open []hold
	for _, next := range holds {
		open = append(slices.DeleteFunc(open, func(x hold) bool { return x.to.Before(next.from) }), next)
		weight := 0
		for _, x := range open {
			weight += x.weight
		}
		if weight > next.capacity {
			return true
		}
	}
	return false
}

// isMonotonic is true if the numbers differ, and their order is one in which the calls could have taken effect.
func isMonotonic(sequenceSamples []sequenceSample) bool {
	slices.SortFunc(sequenceSamples, func(a, b sequenceSample) int { return cmp.Compare(a.number, b.number) })
	var latestStart time.Time
	for i, s := range sequenceSamples {
		if i > 0 && s.number == sequenceSamples[i-1].number || s.to.Before(latestStart) {
			return false
		}
		if s.from.After(latestStart) {
			latestStart = s.from
		}
	}
	return true
}

// listFailures returns the calls that failed.
func (h *history) listFailures() (failed []call) {
	h.record(func() {
		failed = slices.DeleteFunc(slices.Clone(h.calls), func(c call) bool { return c.err == nil })
	})
	return failed
}

// getFirstSuccessDelays returns, by family, how long after since the first call that was made from then on had succeeded.
func (h *history) getFirstSuccessDelays(since time.Time) map[string]time.Duration {
	first := map[string]time.Duration{}
	h.record(func() {
		for _, c := range h.calls {
			if _, seen := first[c.family]; !seen && c.err == nil && !c.isCleanup && c.from.After(since) {
				first[c.family] = c.to.Sub(since).Round(time.Millisecond)
			}
		}
	})
	return first
}

func (h *history) checkCalls(t *testing.T, deadline time.Duration) {
	t.Helper()
	for _, c := range h.calls {
		if elapsed := c.to.Sub(c.from); deadline > 0 && elapsed > deadline+maxDeadlineOverrun {
			t.Fatalf("a %s call with a timeout of %v took %v: %v", c.family, deadline, elapsed, c.err)
		}
		if errors.Is(c.err, loader.ErrBadState) || errors.Is(c.err, loader.ErrBadArgument) {
			t.Fatalf("%s: %v", c.family, c.err)
		}
	}
}

func TestTheCheckerFindsEachViolation(t *testing.T) {
	at := func(from, to int64) interval { return interval{time.Unix(from, 0), time.Unix(to, 0)} }
	held := func(from, to int64) hold { return hold{at(from, to), time.Unix(from, 0), 1, 1} }
	for name, addViolation := range map[string]func(*history){
		"two holders":                func(h *history) { h.holds["x"] = append(h.holds["x"], held(2, 5)) },
		"a second run":               func(h *history) { h.finished["x"] = time.Unix(4, 0) },
		"a repeated count":           func(h *history) { h.counts["x"] = append(h.counts["x"], sequenceSample{at(1, 9), 2}) },
		"a decreasing fencing token": func(h *history) { h.fences["x"] = []sequenceSample{{at(1, 2), 8}, {at(3, 4), 7}} },
	} {
		h := newHistory()
		h.holds["x"], h.counts["x"] = []hold{held(1, 3), held(6, 7)}, []sequenceSample{{at(1, 4), 2}, {at(2, 3), 1}}
		before := h.findViolations()
		if addViolation(h); len(before) != 0 || len(h.findViolations()) != 1 {
			t.Errorf("%s: found %q before and %q after", name, before, h.findViolations())
		}
	}
}
