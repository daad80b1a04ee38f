package simulate

import (
	"cmp"
	"context"
	"errors"
	"math/big"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/internal/testredis"
)

// generateRequests straddles a midnight, so that a daily quota starts again.
func generateRequests(count, subjectCount int) *Traffic {
	random := rand.New(rand.NewPCG(1, 2))
	var requests []Request
	for range count {
		subject := strconv.Itoa(random.IntN(1 + random.IntN(subjectCount)))
		requests = append(requests, Request{AtMs: 1_800_057_590_000 + random.Int64N(20_000), Subject: subject, Cost: random.Int64N(8)})
	}
	slices.SortStableFunc(requests, func(a, b Request) int { return cmp.Or(cmp.Compare(a.Subject, b.Subject), cmp.Compare(a.AtMs, b.AtMs)) })
	return NewTraffic(requests)
}

var testRules = []string{"6/s", "4/s burst 9 refill interval", "50/day in UTC"}

func TestReplayAgreesWithOneCallPerRequest(t *testing.T) {
	t.Parallel()
	client, traffic := testredis.Start(t).Client(), generateRequests(2*maxBatchSize, 3)
	secondClient := testredis.Start(t).Client()
	candidates, err := ParseCandidates(testRules)
	if err != nil || len(candidates) != 7 {
		t.Fatalf("got %v, %v", candidates, err)
	}
	for _, candidate := range candidates {
		outcome, err := NewReplayer(func(int) {}, client, secondClient).Run(t.Context(), traffic, candidate)
		if err != nil {
			t.Fatal(err)
		}
		for index, request := range traffic.requests {
			expected := int64(refused)
			if script, args := candidate.Rule.Script(time.UnixMilli(request.AtMs)); request.Cost == 0 {
				expected = 0
			} else if request.Cost <= candidate.Rule.Capacity() {
				args = append(append([]any{"TAKE"}, args...), "COST", request.Cost, "NOW", request.AtMs)
				reply, err := client.Call(t.Context(), script, []string{candidate.Label + request.Subject}, args...)
				if err != nil {
					t.Fatal(err)
				}
				if reply.Int(field.DecisionAllowed) == 1 {
					expected = reply.Int(field.DecisionWaitMs)
				}
			}
			if actual := outcome.delaysMs[index]; actual != expected {
				t.Fatalf("%s, %+v: got %d, expected %d", candidate.Label, request, actual, expected)
			}
		}
	}
}

func TestReusedKeysStartEmpty(t *testing.T) {
	t.Parallel()
	const subjectCount = 3 * maxBatchSize
	requests := []Request{{Subject: "0", Cost: 1}}
	for subject := range subjectCount {
		requests = append(requests, Request{Subject: strconv.Itoa(subject), Cost: 1})
	}
	candidates, _ := ParseCandidates([]string{"fixed window 1/h"})
	outcome, err := NewReplayer(func(int) {}, testredis.Start(t).Client()).Run(t.Context(), NewTraffic(requests), candidates[0])
	if err != nil || outcome.Passed != subjectCount || outcome.Refused != 1 {
		t.Errorf("%d passed and %d were refused: %v", outcome.Passed, outcome.Refused, err)
	}
}

func TestSuggestFindsTheLowestLimit(t *testing.T) {
	t.Parallel()
	replayer, traffic := NewReplayer(func(int) {}, testredis.Start(t).Client()), generateRequests(300, 20)
	templates, _ := ParseCandidates([]string{"6/s", "50/day in UTC"})
	for _, template := range templates {
		for _, percent := range []int{0, 25} {
			suggested, err := replayer.Suggest(t.Context(), traffic, template, big.NewRat(int64(percent), 100))
			if err != nil {
				t.Fatal(err)
			}
			for limit := suggested.Rule.Limit(); limit > max(0, suggested.Rule.Limit()-3); limit-- {
				candidate, _ := template.replaceLimit(limit)
				outcome, err := replayer.Run(t.Context(), traffic, candidate)
				if isEnough := 100*outcome.RefusedSubjects <= percent*traffic.countSubjects(); err != nil || isEnough != (limit == suggested.Rule.Limit()) {
					t.Fatalf("suggested %s for %d%%, and %s refuses %d subjects: %v", suggested.Label, percent, candidate.Label, outcome.RefusedSubjects, err)
				}
			}
		}
	}
}

func TestAnInterruptedRunLeavesNoKey(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	candidates, _ := ParseCandidates([]string{"100/h"})
	ctx, cancel := context.WithCancel(t.Context())
	_, err := NewReplayer(func(int) { cancel() }, server.Client()).Run(ctx, generateRequests(3*maxBatchSize, 1), candidates[0])
	if keyCount := server.Admin.DBSize(t.Context()).Val(); !errors.Is(err, context.Canceled) || keyCount != 0 {
		t.Errorf("%d keys remain, and the error is %v", keyCount, err)
	}
}
