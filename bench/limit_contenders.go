package main

import (
	"context"
	"fmt"
	"hash/crc32"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"
	"github.com/throttled/throttled/v2"
	throttledstore "github.com/throttled/throttled/v2/store/goredisstore.v9"
	ulule "github.com/ulule/limiter/v3"
	ululestore "github.com/ulule/limiter/v3/drivers/store/redis"

	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/sha"
)

// A limitWorkload is the same job for every limiter library.
type limitWorkload struct {
	// deploy starts the servers of one contender, so that each has only its own keys, and connects to them.
	deploy   func() ([]*testredis.Server, redis.UniversalClient)
	subjects []string
	// limit is the units per day for a subject.
	limit func(subject int) int64
	// admitted is the answer that every measured call must get.
	admitted bool
}

// A limiter is one library behind a common face. Its keys are stem + subject.
type limiter struct {
	stem  string
	allow func(ctx context.Context, subject string, limit int64) (bool, error)
}

var algorithms = map[string]func(int64, time.Duration, ...ratelimit.RuleOption) ratelimit.Rule{
	"token_bucket":    ratelimit.TokenBucket,
	"fixed_window":    ratelimit.FixedWindow,
	"leaky_bucket":    ratelimit.LeakyBucket,
	"sliding_counter": ratelimit.SlidingCounter,
	"sliding_log":     ratelimit.SlidingLog,
}

const limitPeriod = 24 * time.Hour

func subjectNames(count, length int) []string {
	names := make([]string, count)
	for i := range names {
		names[i] = fmt.Sprintf("user:%0*d", length-5, i)
	}
	return names
}

func (s *session) sluiceLimiter(rdb redis.UniversalClient, algorithm string, usual int64) limiter {
	rule := algorithms[algorithm]
	l, err := ratelimit.New(testredis.Wrap(s, rdb), "api", rule(usual, limitPeriod))
	s.must(err)
	key, err := l.Key("?")
	s.must(err)
	return limiter{strings.TrimSuffix(key, "?"), func(ctx context.Context, subject string, limit int64) (bool, error) {
		plan := l
		if limit != usual {
			plan = l.WithRule(rule(limit, limitPeriod))
		}
		result, err := plan.Allow(ctx, subject)
		return result.Allowed, err
	}}
}

// grouped names the token bucket with its subjects spread over a few groups, whose calls can merge on a cluster.
const grouped = "sluice, 12 groups"

func (s *session) groupedLimiter(rdb redis.UniversalClient, limit int64) limiter {
	l, err := ratelimit.New(testredis.Wrap(s, rdb), "api", ratelimit.TokenBucket(limit, limitPeriod))
	s.must(err)
	var groups [12]*ratelimit.Limiter
	for i := range groups {
		groups[i] = l.InGroup(strconv.Itoa(i))
	}
	return limiter{allow: func(ctx context.Context, subject string, _ int64) (bool, error) {
		result, err := groups[crc32.ChecksumIEEE([]byte(subject))%12].Allow(ctx, subject)
		return result.Allowed, err
	}}
}

// peerStem makes the peers' keys as long as Sluice's.
const peerStem = "rate:0123456789012345678901:"

var peerLimiters = []string{
	"redis_rate", "ulule/limiter", "throttled",
	"redis_rate on AutoPipeline", "ulule/limiter on AutoPipeline", "throttled on AutoPipeline",
}

// newLimiter takes one of peerLimiters, grouped, or "sluice" and an algorithm.
func (s *session) newLimiter(name string, rdb redis.UniversalClient, usualLimit int64) limiter {
	library, algorithm, _ := strings.Cut(name, " ")
	rdb = s.variant(name, rdb)
	switch library {
	case "redis_rate":
		return redisRate(rdb, peerStem)
	case "ulule/limiter":
		return s.ululeLimiter(rdb, peerStem)
	case "throttled":
		return s.throttledLimiter(rdb, peerStem)
	case "sluice,":
		return s.groupedLimiter(rdb, usualLimit)
	}
	if script, isRaw := strings.CutSuffix(algorithm, rawSuffix); isRaw {
		return s.newRawLimiter(rdb, script)
	}
	return s.sluiceLimiter(rdb, algorithm, usualLimit)
}

// rawSuffix marks a contender that sends one EVALSHA per decision, as a client in another language does.
const rawSuffix = ", raw"

func (s *session) newRawLimiter(rdb redis.UniversalClient, script string) limiter {
	s.must(errorOf(testredis.Wrap(s, rdb).Load(context.Background())))
	digest := sha.Read().Script(script).SHA1
	return limiter{peerStem, func(ctx context.Context, subject string, limit int64) (bool, error) {
		reply, err := rdb.EvalSha(ctx, digest, []string{peerStem + subject}, "TAKE", limit, limitPeriod.Milliseconds()).Int64Slice()
		return err == nil && reply[field.DecisionAllowed] == 1, err
	}}
}

func redisRate(rdb redis.UniversalClient, stem string) limiter {
	l, ownPart := redis_rate.NewLimiter(rdb), strings.TrimPrefix(stem, "rate:")
	return limiter{stem, func(ctx context.Context, subject string, limit int64) (bool, error) {
		result, err := l.Allow(ctx, ownPart+subject, redis_rate.Limit{Rate: int(limit), Burst: int(limit), Period: limitPeriod})
		return err == nil && result.Allowed > 0, err
	}}
}

func (s *session) ululeLimiter(rdb redis.UniversalClient, stem string) limiter {
	store, err := ululestore.NewStoreWithOptions(rdb, ulule.StoreOptions{Prefix: strings.TrimSuffix(stem, ":")})
	s.must(err)
	return limiter{stem, func(ctx context.Context, subject string, limit int64) (bool, error) {
		result, err := store.Get(ctx, subject, ulule.Rate{Limit: limit, Period: limitPeriod})
		return !result.Reached, err
	}}
}

func (s *session) throttledLimiter(rdb redis.UniversalClient, stem string) limiter {
	store, err := throttledstore.NewCtx(rdb, stem)
	s.must(err)
	var byLimit sync.Map
	return limiter{stem, func(ctx context.Context, subject string, limit int64) (bool, error) {
		l, known := byLimit.Load(limit)
		if !known {
			made, err := throttled.NewGCRARateLimiterCtx(store, throttled.RateQuota{MaxRate: throttled.PerDay(int(limit)), MaxBurst: int(limit) - 1})
			if err != nil {
				return false, err
			}
			l, _ = byLimit.LoadOrStore(limit, made)
		}
		limited, _, err := l.(*throttled.GCRARateLimiterCtx).RateLimitCtx(ctx, subject, 1)
		return !limited, err
	}}
}

// limitContenders makes every subject live under each limiter, which under a limit of 1 exhausts it.
func (s *session) limitContenders(w limitWorkload, names ...string) (contenders []contender) {
	for _, name := range names {
		if !s.wants(name) {
			continue
		}
		servers, rdb := w.deploy()
		s.Cleanup(func() { _ = rdb.Close() })
		l := s.newLimiter(name, rdb, w.limit(0))
		s.fill(len(w.subjects), func(ctx context.Context, i int) error {
			_, err := l.allow(ctx, w.subjects[i], w.limit(i))
			return err
		})
		contenders = append(contenders, contender{
			name: name, servers: servers,
			op: func(ctx context.Context, _ int, random uint64) error {
				i := int(random % uint64(len(w.subjects)))
				allowed, err := l.allow(ctx, w.subjects[i], w.limit(i))
				if err == nil && allowed != w.admitted {
					return fmt.Errorf("%s answered allowed=%t", name, allowed)
				}
				return err
			},
			extra: func() string {
				return strconv.FormatInt(rdb.MemoryUsage(context.Background(), l.stem+w.subjects[0]).Val(), 10)
			},
		})
	}
	return contenders
}
