package simulate

import (
	"context"
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/sluice/sluice/ratelimit"
)

// ErrNoLimit means that no limit of a rule refuses few enough subjects.
var ErrNoLimit = errors.New("no limit refuses so few subjects")

var percentagePattern = regexp.MustCompile(`^(\d{1,2}(?:\.\d{1,9})?) ?%$`)

// ParseShare parses a percentage such as 0.5%.
func ParseShare(text string) (*big.Rat, error) {
	match := percentagePattern.FindStringSubmatch(strings.TrimSpace(text))
	if match == nil {
		return nil, fmt.Errorf("--suggest must be a percentage of subjects below 100%%, such as 1%% or 0.5%%, not %q", text)
	}
	share, _ := new(big.Rat).SetString(match[1])
	return share.Quo(share, big.NewRat(100, 1)), nil
}

// replaceLimit returns the candidate with another limit, and whether that rule is valid.
func (c Candidate) replaceLimit(limit int64) (Candidate, bool) {
	text := strings.Replace(c.Rule.String(), strconv.FormatInt(c.Rule.Limit(), 10), strconv.FormatInt(limit, 10), 1)
	if text[0] <= '9' && strings.HasPrefix(c.Label, "token bucket") { // the canonical text omits the default algorithm
		text = "token bucket " + text
	}
	rule, err := ratelimit.ParseRule(text)
	return Candidate{text, rule}, err == nil
}

// Suggest returns template with the lowest limit under which at most share of the subjects have a request refused.
//
// A subject that has no refusal under one limit has none under a higher limit. So this is a binary search, and each
// step replays only the subjects whose own lowest limit is still between the bounds.
func (r *Replayer) Suggest(ctx context.Context, traffic *Traffic, template Candidate, share *big.Rat) (Candidate, error) {
	quota := new(big.Rat).Mul(share, big.NewRat(int64(traffic.countSubjects()), 1))
	allowedRefusedCount := int(new(big.Int).Quo(quota.Num(), quota.Denom()).Int64())
	limit := template.Rule.Limit()
	maxLimit := limit // the highest that is valid for this algorithm and period
	for step := int64(1) << 40; step > 0; step /= 2 {
		if _, isValid := template.replaceLimit(maxLimit + step); isValid {
			maxLimit += step
		}
	}

	best, failingLimit, undecided := Candidate{}, int64(0), traffic.requests
	for {
		candidate, isValid := template.replaceLimit(limit)
		if !isValid {
			failingLimit = limit
		} else if delaysMs, err := r.decideAll(ctx, undecided, candidate.Rule); err != nil {
			return Candidate{}, err
		} else if withRefusal, without, refusedCount := splitByRefusal(undecided, delaysMs); refusedCount > allowedRefusedCount {
			failingLimit, undecided = limit, withRefusal
		} else {
			best, undecided, allowedRefusedCount = candidate, without, allowedRefusedCount-refusedCount
		}
		switch {
		case failingLimit == maxLimit:
			return Candidate{}, fmt.Errorf("%w under %q, up to a limit of %d", ErrNoLimit, template.Label, maxLimit)
		case best.Label == "":
			limit = min(4*limit, maxLimit)
		case best.Rule.Limit() == failingLimit+1:
			return best, nil
		default:
			limit = (failingLimit + best.Rule.Limit()) / 2
		}
	}
}

// splitByRefusal separates the requests of the subjects that had a refusal from those of the others.
func splitByRefusal(requests []Request, delaysMs []int64) (withRefusal, without []Request, refusedSubjectCount int) {
	for start, end := range iterateSubjects(requests) {
		if slices.Contains(delaysMs[start:end], refused) {
			withRefusal = append(withRefusal, requests[start:end]...)
			refusedSubjectCount++
		} else {
			without = append(without, requests[start:end]...)
		}
	}
	return withRefusal, without, refusedSubjectCount
}
