package limit_test

import (
	"flag"
	"fmt"
	"math/big"
	"os"
	"testing"

	"pgregory.net/rapid"

	"github.com/sluice/sluice/internal/testredis"
)

func TestMain(m *testing.M) {
	// Defaults, which the command line can replace.
	_ = flag.Set("rapid.seed", "20270104")
	_ = flag.Set("rapid.nofailfile", "true")
	os.Exit(m.Run())
}

const epoch = int64(1_800_000_000_000)

// drawMagnitude draws numbers of every order of magnitude.
func drawMagnitude(t *rapid.T, label string, maxValue int64) int64 {
	return rapid.OneOf(rapid.Int64Range(1, min(12, maxValue)), rapid.Int64Range(1, maxValue), rapid.Int64Range((maxValue+1)/2, maxValue)).Draw(t, label)
}

// drawRule returns a script, its arguments, its capacity and its model.
func drawRule(t *rapid.T, variant string, limit, period int64) (string, []any, int64, model) {
	args, size := []any{limit, period}, drawMagnitude(t, "size", min(99*limit, 1e12))
	switch variant {
	case "token_bucket":
		return variant, append(args, "BURST", size), size, &bucketModel{limit, period, size, 0, big.NewRat(size, 1)}
	case "leaky_bucket":
		return variant, append(args, "QUEUE", size-1), size, &bucketModel{limit, period, size, 0, big.NewRat(size, 1)}
	case "interval":
		return "token_bucket", append(args, "BURST", size, "REFILL", "INTERVAL"), size, &intervalModel{limit, period, size, size, 0}
	case "fixed_window":
		return variant, args, limit, &windowModel{limit: limit, period: period}
	case "aligned":
		align := rapid.Int64Range(-period, period).Draw(t, "align")
		return "fixed_window", append(args, "ALIGN", align), limit, &windowModel{limit: limit, period: period, align: &align}
	case "sliding_log":
		return variant, args, limit, &logModel{limit: limit, period: period}
	}
	return variant, args, limit, &counterModel{logModel{limit: limit, period: period}}
}

func TestScriptsAgreeWithExactModels(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	for _, variant := range []string{"token_bucket", "interval", "leaky_bucket", "fixed_window", "aligned", "sliding_log", "sliding_counter"} {
		t.Run(variant, func(t *testing.T) {
			runs := 0
			rapid.Check(t, func(t *rapid.T) {
				runs++
				limit, period := drawMagnitude(t, "limit", 1e12), drawMagnitude(t, "period", 366*86400000)
				script, rule, capacity, m := drawRule(t, variant, limit, period)
				key, now, lastWait := []string{fmt.Sprint(variant, runs)}, epoch, int64(0)
				for range 30 {
					step := rapid.SampledFrom([]int64{0, 0, 1, period / 7, period - 1, period, max(0, lastWait-1), lastWait}).Draw(t, "step")
					now = min(now+step, 9e12)
					cost := drawMagnitude(t, "cost", capacity)
					operation := rapid.SampledFrom([]string{"TAKE", "TAKE", "TAKE", "PEEK", "REFUND"}).Draw(t, "operation")
					if operation == "REFUND" && script == "leaky_bucket" {
						operation = "TAKE"
					}

					expected := [4]int64{0: 1}
					switch {
					case operation == "REFUND":
						m.(refundingModel).refund(now, cost)
					case m.remaining(now) < cost:
						expected[0], expected[2] = 0, findMinWait(m, now, cost)
					case script == "leaky_bucket":
						expected[2] = findMinWait(m, now, capacity)
					}
					if operation == "TAKE" && expected[0] == 1 {
						m.take(now, cost)
					}
					expected[1], expected[3], lastWait = max(0, m.remaining(now)), findMinWait(m, now, capacity), expected[2]

					args := append(append([]any{operation}, rule...), "COST", cost, "NOW", now)
					reply, err := client.Call(t.Context(), script, key, args...)
					if err != nil {
						t.Fatalf("%v: %v", args, err)
					}
					if got := [4]int64{reply.Int(0), reply.Int(1), reply.Int(2), reply.Int(3)}; got != expected {
						t.Fatalf("%v: got %v, expected %v", args, got, expected)
					}
				}
			})
		})
	}
}

// A refund that names its take may never leave more than if that take had not happened. For the windows it
// leaves exactly that.
func TestRefundUndoesNoMoreThanItsTake(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	for _, variant := range []string{"token_bucket", "aligned", "sliding_log", "sliding_counter"} {
		t.Run(variant, func(t *testing.T) {
			runs := 0
			rapid.Check(t, func(t *rapid.T) {
				runs++
				period := drawMagnitude(t, "period", 100000)
				script, rule, capacity, without := drawRule(t, variant, drawMagnitude(t, "limit", 1000), period)
				now := epoch
				call := func(operation string, options ...any) (allowed bool, remaining int64) {
					args := append(append(append([]any{operation}, rule...), options...), "NOW", now)
					reply, err := client.Call(t.Context(), script, []string{fmt.Sprint(variant, runs)}, args...)
					if err != nil {
						t.Fatalf("%v: %v", args, err)
					}
					return reply.Int(0) == 1, reply.Int(1)
				}
				var refunded []admission
				for range rapid.IntRange(1, 12).Draw(t, "takes") {
					now += rapid.Int64Range(0, period/3+1).Draw(t, "step")
					cost := drawMagnitude(t, "cost", (capacity+2)/3)
					if allowed, _ := call("TAKE", "COST", cost); allowed && rapid.Bool().Draw(t, "refund") {
						refunded = append(refunded, admission{now, cost})
					} else if allowed {
						without.take(now, cost)
					}
				}
				for _, take := range rapid.Permutation(refunded).Draw(t, "order") {
					call("REFUND", "COST", take.units, "AT", take.at)
				}
				_, got := call("PEEK")
				if expected := max(0, without.remaining(now)); got > expected || got < expected && variant != "token_bucket" {
					t.Fatalf("%d remain, and %d would without those takes", got, expected)
				}
			})
		})
	}
}
