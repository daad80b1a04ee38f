package simulate

import (
	"cmp"
	"slices"
)

// Report compares the candidates on the same traffic. Its counts are in units, which are requests if each costs 1.
type Report struct {
	Requests int       `json:"requests"`
	Units    int64     `json:"units"`
	Subjects int       `json:"subjects"`
	FromMs   int64     `json:"from_ms"`
	UntilMs  int64     `json:"until_ms"`
	Outcomes []Outcome `json:"rules"`

	traffic *Traffic
}

// Outcome is the result of one candidate.
type Outcome struct {
	Rule            string `json:"rule"`
	Passed          int64  `json:"passed"`
	Refused         int64  `json:"refused"`
	RefusedSubjects int    `json:"refused_subjects"`
	// MaxBurst is the most units that one subject passed in any interval of the rule's period.
	MaxBurst int64 `json:"worst_burst"`
	// MaxDelayMs is the longest that a leaky bucket delayed a request.
	MaxDelayMs  int64     `json:"longest_hold_ms"`
	MostRefused []Refusal `json:"most_refused"`

	delaysMs []int64
}

// Refusal is the number of units of one subject that were refused.
type Refusal struct {
	Subject string `json:"subject"`
	Refused int64  `json:"refused"`
}

const maxListedSubjects = 3

// NewReport combines the outcomes of traffic.
func NewReport(traffic *Traffic, outcomes []Outcome) *Report {
	report := &Report{Requests: traffic.Len(), Subjects: traffic.countSubjects(), FromMs: traffic.requests[0].AtMs, Outcomes: outcomes, traffic: traffic}
	for _, request := range traffic.requests {
		report.Units += request.Cost
		report.FromMs, report.UntilMs = min(report.FromMs, request.AtMs), max(report.UntilMs, request.AtMs)
	}
	return report
}

func newOutcome(traffic *Traffic, candidate Candidate, delaysMs []int64) Outcome {
	outcome, refusals := Outcome{Rule: candidate.Label, delaysMs: delaysMs}, []Refusal{}
	periodMs := candidate.Rule.Period().Milliseconds()
	for start, end := range iterateSubjects(traffic.requests) {
		var refusedUnits, windowUnits int64
		oldest := start // the first request that may have passed within the last period
		for index := start; index < end; index++ {
			request := traffic.requests[index]
			if delaysMs[index] == refused {
				refusedUnits += request.Cost
				continue
			}
			windowUnits += request.Cost
			for ; traffic.requests[oldest].AtMs+delaysMs[oldest] <= request.AtMs+delaysMs[index]-periodMs; oldest++ {
				if delaysMs[oldest] != refused {
					windowUnits -= traffic.requests[oldest].Cost
				}
			}
			outcome.Passed += request.Cost
			outcome.MaxBurst, outcome.MaxDelayMs = max(outcome.MaxBurst, windowUnits), max(outcome.MaxDelayMs, delaysMs[index])
		}
		if outcome.Refused += refusedUnits; refusedUnits > 0 {
			refusals = append(refusals, Refusal{traffic.requests[start].Subject, refusedUnits})
		}
	}
	slices.SortFunc(refusals, func(a, b Refusal) int {
		return cmp.Or(cmp.Compare(b.Refused, a.Refused), cmp.Compare(a.Subject, b.Subject))
	})
	outcome.RefusedSubjects, outcome.MostRefused = len(refusals), refusals[:min(maxListedSubjects, len(refusals))]
	return outcome
}
