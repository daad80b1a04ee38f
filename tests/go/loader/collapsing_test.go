package loader_test

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
)

func TestIdenticalCallsGetTheRepliesOfSequentialOnes(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	rdb := redis.NewClient(server.Options())
	repeatCount, client := testredis.CountCommands(rdb, "REPEAT"), testredis.Wrap(t, rdb)
	server.Admin.HSet(t.Context(), "hash", "field", "value")

	const callCount, capacity = 300, 40
	for _, keys := range [][]string{{"only"}, {"a", "hash", "b"}} {
		var mu sync.Mutex
		remainders := map[string][]int64{}
		repeatCount.Store(0)
		runConcurrently(callCount, func(index int) {
			key := keys[index%len(keys)]
			reply, err := client.Call(t.Context(), "fixed_window", []string{key}, "TAKE", capacity, period, "WITHTIME")
			if key == "hash" && errors.Is(err, loader.ErrBadState) {
				return
			}
			if err != nil || key == "hash" || reply.Len() != field.DecisionFieldCount+1 || reply.Int(field.DecisionFieldCount) < 1e12 {
				t.Errorf("%s: got %+v, %v", key, reply, err)
			} else if reply.Int(field.DecisionAllowed) == 1 {
				mu.Lock()
				defer mu.Unlock()
				remainders[key] = append(remainders[key], reply.Int(field.DecisionRemaining))
			}
		})
		for _, key := range slices.DeleteFunc(keys, func(key string) bool { return key == "hash" }) {
			sorted := slices.Sorted(slices.Values(remainders[key]))
			if len(sorted) != capacity || len(slices.Compact(sorted)) != capacity {
				t.Errorf("%s: remainders are %v, expected %d distinct ones", key, remainders[key], capacity)
			}
		}
		if repeatCount.Load() == 0 {
			t.Error("no command used REPEAT")
		}
	}
}

func TestIdenticalReadOnlyCallsShareOneItem(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	client := server.Client()
	expectUsedAfterTake(t, client, "key", 1)
	server.Admin.ConfigResetStat(t.Context())
	runConcurrently(500, func(int) {
		reply, err := client.Call(t.Context(), "fixed_window", []string{"key"}, "PEEK", limit, period)
		if err != nil || reply.Int(field.DecisionRemaining) != limit-1 {
			t.Errorf("got %+v, %v", reply, err)
		}
	})
	hitCount := server.Admin.InfoMap(t.Context(), "stats").Item("Stats", "keyspace_hits")
	if callCount := countScriptCalls(t, server); hitCount != fmt.Sprint(callCount) || callCount > 250 {
		t.Errorf("500 calls became %d script calls with %s reads", callCount, hitCount)
	}
}

func TestCallsMergeAcrossTheSlotsOfANode(t *testing.T) {
	t.Parallel()
	cluster := testredis.StartCluster(t, false, "cluster-node-timeout 60000")
	rdb := redis.NewClusterClient(cluster.Options())
	mergedCount, client := testredis.CountCommands(rdb, "MOREKEYS"), testredis.Wrap(t, rdb)
	rdb.HSet(t.Context(), "key7", "field", "value")

	const keyCount = 300
	round := 0
	testredis.WaitUntil(t, "calls have merged across slots", func() bool {
		round++
		runConcurrently(keyCount, func(index int) {
			used, err := takeUnits(t.Context(), client, fmt.Sprint("key", index), index+1)
			if index == 7 && !errors.Is(err, loader.ErrBadState) || index != 7 && (err != nil || used != round*(index+1)) {
				t.Errorf("round %d, key %d: %d used, %v", round, index, used, err)
			}
		})
		return round > 2 && mergedCount.Load() > 0
	})
	// A server that stored an undeclared key under the declared key's slot would not find it now.
	for index := range keyCount {
		if key := fmt.Sprint("key", index); rdb.Exists(t.Context(), key).Val() != 1 {
			t.Fatalf("%s is not in its slot", key)
		}
	}
}
