package faults

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

// newBurstLimiters returns limiters whose keys are in different slots of the configured master.
func (p loadConfig) newBurstLimiters(client *loader.Client) (meteredLimiters []meteredLimiter) {
	for index := range 5 {
		limiter := mustGet(ratelimit.New(client, fmt.Sprint("burst", index), ratelimit.FixedWindow(1_000_000, 24*time.Hour)))
		meteredLimiters = append(meteredLimiters, meteredLimiter{limiter, p.findName("subject", func(subject string) string { return mustGet(limiter.Key(subject)) })})
	}
	return meteredLimiters
}

// startBurstWorker takes from every limiter twice at once, so that the calls merge with MOREKEYS and REPEAT.
func (l *load) startBurstWorker(client *loader.Client) {
	l.meteredLimiters = l.newBurstLimiters(client)
	meteredLimiters := slices.Repeat(l.meteredLimiters, 2)
	l.startWorkers(1, func() {
		var takes sync.WaitGroup
		for _, m := range meteredLimiters {
			takes.Go(func() {
				l.recordTake(m, func(ctx context.Context) (ratelimit.Result, error) { return m.Allow(ctx, m.subject) })
			})
		}
		takes.Wait()
	})
}

// startBursts starts one load that merges across slots, and one whose user may access only its exact keys, and so
// must not. finishBursts passes each load to finishLoad.
func startBursts(t *testing.T, cluster *testredis.Cluster, name string, deadline time.Duration) (finishBursts func(finishLoad func(*load))) {
	merging := loadConfig{name: name + "-merging", deadline: deadline, isBurst: true}
	restricted := loadConfig{name: name + "-restricted", deadline: deadline, isBurst: true}

	rules := []string{"on", ">secret", "+@all"}
	for _, m := range restricted.newBurstLimiters(cluster.Client()) {
		rules = append(rules, "~"+mustGet(m.Key(m.subject)))
	}
	for _, node := range slices.Concat(cluster.Masters, cluster.Replicas) {
		requireNoError(t, node.Admin.ACLSetUser(t.Context(), "restricted", rules...).Err())
	}
	options := cluster.Options()
	options.Username, options.Password = "restricted", "secret"
	mergingRedis, restrictedRedis := redis.NewClusterClient(cluster.Options()), redis.NewClusterClient(options)
	mergedCount, restrictedMergedCount := testredis.CountCommands(mergingRedis, "MOREKEYS"), testredis.CountCommands(restrictedRedis, "MOREKEYS")
	merging.clients = []*loader.Client{testredis.Wrap(t, mergingRedis)}
	restricted.clients = []*loader.Client{testredis.Wrap(t, restrictedRedis)}

	loads := []*load{merging.start(t), restricted.start(t)}
	testredis.WaitUntil(t, "calls merge across slots", func() bool { return mergedCount.Load() > 0 })
	return func(finishLoad func(*load)) {
		for _, l := range loads {
			finishLoad(l)
		}
		if count := restrictedMergedCount.Load(); count > 0 {
			t.Errorf("%d commands used MOREKEYS under an exact-key ACL", count)
		}
	}
}
