package limit_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/lua"
)

// One key is served by the scripts of format version 1 throughout, and another by today's from halfway on.
func TestStateOfVersion1Continues(t *testing.T) {
	t.Parallel()
	rdb := testredis.Start(t).Admin
	runScript := func(isCurrent bool, name string, keys []string, args ...any) []int64 {
		source := testredis.ReadVersion1Script(t, name)
		if isCurrent {
			source, _ = lua.Source(name)
		}
		reply, err := rdb.Eval(t.Context(), source, keys, args...).Int64Slice()
		if err != nil {
			t.Fatalf("%s %v: %v", name, args, err)
		}
		return reply
	}
	for _, rule := range []string{
		"token_bucket 50 1000 BURST 70", "token_bucket 50 1000 REFILL INTERVAL", "leaky_bucket 50 1000", "fixed_window 50 1000",
		"fixed_window 50 1000 ALIGN 7", "sliding_log 50 1000", "sliding_counter 50 1000",
	} {
		var words []any
		for word := range strings.FieldsSeq(rule) {
			words = append(words, word)
		}
		name, random, now := words[0].(string), rand.New(rand.NewPCG(1, 1)), epoch
		for step := range 60 {
			now += random.Int64N(150)
			args := slices.Concat([]any{"TAKE"}, words[1:], []any{"COST", 1 + random.Int64N(12), "NOW", now})
			script, reservation := name, []string(nil)
			if step == 29 || step == 30 { // a reservation that spans the upgrade
				script, reservation = "multi_limit", []string{"reservation"}
				args = slices.Concat([]any{[]string{"RESERVE", "SETTLE"}[step-29], "RULE"}, words, []any{"COST", 2 * (30 - step), "NOW", now})
			}
			var replies [2][]int64
			for side := range replies {
				keys := append([]string{rule}, reservation...)
				for i := range keys {
					keys[i] = fmt.Sprint(side, rule, keys[i])
				}
				replies[side] = runScript(side == 1 && step >= 30, script, keys, args...)
			}
			if !slices.Equal(replies[0], replies[1]) {
				t.Fatalf("%s, step %d, %v: got %v, and version 1 answers %v", rule, step, args, replies[1], replies[0])
			}
		}
	}
}
