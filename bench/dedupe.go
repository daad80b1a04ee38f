package main

import (
	"context"
	"crypto/rand"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
)

// A deduper does the work with this id unless it has been done, and says which.
type deduper func(ctx context.Context, id string) (duplicate bool, err error)

const dedupeLease, dedupeRetention = 30 * time.Second, time.Hour

var dedupeResult = []byte(strings.Repeat("r", 100))

var dedupers = []string{
	"sluice", "SET NX + SET", "SET NX + SET on AutoPipeline", "SET NX + checked SET", "SET NX + checked SET on AutoPipeline",
}

func dedupeSuite(s *session) {
	s.table("256 callers, new work with a result of 100 bytes", func() {
		s.compare(comparison{callers: 256, contenders: s.newDedupeContenders(0)})
	})
	s.table("256 callers, duplicates of 10,000 finished pieces", func() {
		s.compare(comparison{callers: 256, contenders: s.newDedupeContenders(10_000)})
	})
	s.table("One caller, new work", func() {
		s.compare(comparison{callers: 1, contenders: s.newDedupeContenders(0)})
	})
}

// newDedupeContenders repeat this many finished pieces of work, or with none always ask for new work.
func (s *session) newDedupeContenders(finished int) (contenders []contender) {
	for _, name := range dedupers {
		if !s.wants(name) {
			continue
		}
		server := testredis.Start(s)
		do := s.newDeduper(name, redis.NewClient(server.Options()))
		s.fill(finished, func(ctx context.Context, i int) error {
			_, err := do(ctx, strconv.Itoa(i))
			return err
		})
		contenders = append(contenders, contender{name: name, servers: []*testredis.Server{server}, op: func(ctx context.Context, _ int, id uint64) error {
			if finished > 0 {
				id %= uint64(finished)
			}
			duplicate, err := do(ctx, strconv.FormatUint(id, 10))
			if err == nil && duplicate != (finished > 0) {
				return errors.New(name + " returned the wrong result")
			}
			return err
		}})
	}
	return contenders
}

func (s *session) newDeduper(name string, rdb redis.UniversalClient) deduper {
	client := testredis.Wrap(s, rdb)
	rdb = s.variant(name, rdb)
	if name != "sluice" {
		s.must(setIfOwner.Load(context.Background(), rdb).Err())
		return newSetRecipe(rdb, strings.Contains(name, "checked"))
	}
	guard, err := dedupe.New(client, "jobs", dedupe.Lease(dedupeLease), dedupe.Remember(dedupeRetention))
	s.must(err)
	return func(ctx context.Context, id string) (bool, error) {
		result, err := guard.Do(ctx, id, nil, func(context.Context) ([]byte, error) { return dedupeResult, nil })
		return result.Duplicate, err
	}
}

var setIfOwner = redis.NewScript(`
if redis.call("GET", KEYS[1]) == ARGV[1] then return redis.call("SET", KEYS[1], ARGV[2], "PX", ARGV[3]) end`)

// newSetRecipe is the usual hand-written guard. It renews nothing, and treats its own resent claim as a duplicate.
// Unless it is checked, a late owner overwrites its successor.
func newSetRecipe(rdb redis.UniversalClient, checked bool) deduper {
	return func(ctx context.Context, id string) (bool, error) {
		key, token := "sluice:dedupe:jobs:"+id, "running"
		if checked {
			token = rand.Text()
		}
		switch won, err := rdb.SetNX(ctx, key, token, dedupeLease).Result(); {
		case err != nil:
			return false, err
		case !won:
			return true, rdb.Get(ctx, key).Err()
		case checked:
			return false, setIfOwner.EvalSha(ctx, rdb, []string{key}, token, dedupeResult, dedupeRetention.Milliseconds()).Err()
		}
		return false, rdb.Set(ctx, key, dedupeResult, dedupeRetention).Err()
	}
}
