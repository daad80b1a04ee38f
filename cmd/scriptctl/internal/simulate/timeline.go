package simulate

import (
	"fmt"
	"strings"

	"github.com/sluice/sluice/cmd/scriptctl/internal/spell"
)

// A timeline is a report in columns of equal time, on one scale.
type timeline struct {
	columnMs int64
	maxUnits int64
	series   []chartSeries // the arrivals, and then each outcome
}

// A chartSeries has the units that passed in each column, after any delay, and those that were refused.
type chartSeries struct {
	title           string
	passed, refused []int64
}

func (r *Report) buildTimeline(maxColumns int64) timeline {
	var spanMs int64
	for _, outcome := range r.Outcomes {
		for i, request := range r.traffic.requests {
			spanMs = max(spanMs, request.AtMs+max(0, outcome.delaysMs[i])-r.FromMs)
		}
	}
	t := timeline{columnMs: roundSpan(spanMs/maxColumns + 1)}
	columns := spanMs/t.columnMs + 1
	arrivals := Outcome{Rule: "arrivals", delaysMs: make([]int64, r.Requests)}
	for _, outcome := range append([]Outcome{arrivals}, r.Outcomes...) {
		l := chartSeries{outcome.Rule, make([]int64, columns), make([]int64, columns)}
		for i, request := range r.traffic.requests {
			column, counts := (request.AtMs+max(0, outcome.delaysMs[i])-r.FromMs)/t.columnMs, l.passed
			if outcome.delaysMs[i] == refused {
				counts = l.refused
			}
			counts[column] += request.Cost
			t.maxUnits = max(t.maxUnits, l.passed[column]+l.refused[column])
		}
		t.series = append(t.series, l)
	}
	return t
}

// roundSpan returns the shortest span of at least ms that reads well on an axis.
func roundSpan(ms int64) int64 {
	const second, minute, hour, day = 1000, 60_000, 3_600_000, 86_400_000
	for _, span := range []int64{
		1, 2, 5, 10, 20, 50, 100, 200, 500, second, 2 * second, 3 * second, 6 * second, 12 * second, 30 * second,
		minute, 2 * minute, 3 * minute, 6 * minute, 12 * minute, 30 * minute, hour, 2 * hour, 3 * hour, 6 * hour, 12 * hour,
	} {
		if span >= ms {
			return span
		}
	}
	return (ms + day - 1) / day * day
}

// RenderText draws the units that passed over time, for a terminal.
func (r *Report) RenderText() string {
	t, bars, width := r.buildTimeline(70), []rune("▁▂▃▄▅▆▇█"), 0
	for _, l := range t.series {
		width = max(width, len(l.title))
	}
	var text strings.Builder
	for _, l := range t.series {
		fmt.Fprintf(&text, "%-*s  ", width, l.title)
		for _, units := range l.passed {
			if units == 0 {
				text.WriteRune('·')
			} else {
				text.WriteRune(bars[max(0, int(float64(units)/float64(t.maxUnits)*8+0.5)-1)])
			}
		}
		text.WriteByte('\n')
	}
	fmt.Fprintf(&text, "%-*s  A column is %s, and a full bar is %d.\n", width, "", spell.Milliseconds(t.columnMs), t.maxUnits)
	return text.String()
}
