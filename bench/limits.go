package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/sha"
)

// liveSubjects is the usual workload: one server, and many subjects, none near its limit.
func (s *session) liveSubjects(count int) limitWorkload {
	return limitWorkload{
		deploy: func() ([]*testredis.Server, redis.UniversalClient) {
			server := testredis.Start(s)
			return []*testredis.Server{server}, redis.NewClient(server.Options())
		},
		subjects: subjectNames(count, 12),
		limit:    func(int) int64 { return 1000 },
		admitted: true,
	}
}

func limitSuite(s *session) {
	beside := func(ours ...string) []string { return append(ours, peerLimiters...) }
	s.table("256 callers, 100,000 live subjects, all admitted", func() {
		s.compare(comparison{callers: 256, extraTitle: "bytes per subject", contenders: s.limitContenders(s.liveSubjects(100_000),
			beside("sluice token_bucket", "sluice fixed_window", "sluice leaky_bucket", "sluice sliding_counter", "sluice sliding_log")...)})
	})
	fastest := []string{"sluice token_bucket", "sluice fixed_window", "ulule/limiter", "redis_rate on AutoPipeline", "ulule/limiter on AutoPipeline"}
	s.table("16 callers, 100,000 live subjects", func() {
		s.compare(comparison{callers: 16, contenders: s.limitContenders(s.liveSubjects(100_000), fastest...)})
	})
	s.table("256 callers, a cluster of three masters, ungrouped subjects", func() {
		w := s.liveSubjects(100_000)
		w.deploy = s.deployCluster
		s.compare(comparison{callers: 256, contenders: s.limitContenders(w, fastest...)})
	})
	s.table("64 callers on one exhausted subject", func() {
		w := s.liveSubjects(1)
		w.limit, w.admitted = func(int) int64 { return 1 }, false
		s.compare(comparison{callers: 64, contenders: s.limitContenders(w, beside("sluice token_bucket", "sluice fixed_window")...)})
	})
	s.table("One caller", func() {
		contenders := s.limitContenders(s.liveSubjects(10_000), beside("sluice token_bucket")...)
		for _, c := range contenders {
			if op := c.op; c.name == "sluice token_bucket" || c.name == "redis_rate" || c.name == "ulule/limiter" {
				c.name += ", context.Background"
				c.op = func(_ context.Context, caller int, random uint64) error {
					return op(context.Background(), caller, random)
				}
				contenders = append(contenders, c)
			}
		}
		s.compare(comparison{callers: 1, contenders: contenders, baseline: "redis_rate"})
	})
	s.table("A raw one-key EVALSHA on a plain client, 16 callers", func() {
		contenders := s.limitContenders(s.liveSubjects(10_000), "sluice token_bucket"+rawSuffix, "sluice fixed_window"+rawSuffix, "redis_rate", "ulule/limiter")
		s.compare(comparison{callers: 16, contenders: contenders, baseline: "redis_rate"})
	})
	s.table("Reserve and Settle of two rules, 256 callers", s.compareReservations)
	s.table("A full sliding log, one entry in and one out per call", s.longLogs)
	for _, callers := range []int{1, 16, 256} {
		s.table(fmt.Sprintf("Several rules, 100,000 live subjects, %d at a time", callers), func() { s.severalRules(callers) })
	}
}

func (s *session) compareReservations() {
	server, subjects := testredis.Start(s), subjectNames(100_000, 12)
	operations := s.goOperations(server.Client())
	reserve := operations[slices.IndexFunc(operations, func(o goOperation) bool { return o.title == reserveTitle })]
	s.compare(comparison{servers: []*testredis.Server{server}, callers: 256, contenders: []contender{{
		name: "sluice",
		op: func(ctx context.Context, _ int, random uint64) error {
			return reserve.run(ctx, subjects[random%uint64(len(subjects))], "")
		},
	}}})
}

func (s *session) longLogs() {
	server := testredis.Start(s)
	client := server.Client()
	var contenders []contender
	for _, entries := range []int64{100, 100_000, 1_000_000} {
		key, now := []string{fmt.Sprint("log", entries)}, int64(1_800_000_000_000)
		take := func(ctx context.Context, _ int, _ uint64) error {
			now++
			reply, err := client.Call(ctx, "sliding_log", key, "TAKE", entries, entries, "NOW", now)
			if err == nil && reply.Int(0) != 1 {
				return fmt.Errorf("a log of %d refused", entries)
			}
			return err
		}
		script := []any{"evalsha", sha.Read().Script("sliding_log").SHA1, 1, key[0], "TAKE", entries, entries, "NOW"}
		s.must(take(context.Background(), 0, 0))
		for range entries / 100 {
			_, err := server.Admin.Pipelined(context.Background(), func(p redis.Pipeliner) error {
				for range 100 {
					now++
					p.Do(context.Background(), append(script[:len(script):len(script)], now)...)
				}
				return nil
			})
			s.must(err)
		}
		contenders = append(contenders, contender{name: fmt.Sprintf("sluice, %d entries", entries), op: take, extra: func() string {
			return fixed(float64(server.Admin.MemoryUsage(context.Background(), key[0], 0).Val())/float64(entries), 1)
		}})
	}
	s.compare(comparison{servers: []*testredis.Server{server}, callers: 1, contenders: contenders, extraTitle: "bytes per entry"})
}

func (s *session) severalRules(callers int) {
	server := testredis.Start(s)
	client, subjects := server.Client(), subjectNames(100_000, 12)
	var limiters [3]*ratelimit.Limiter
	for i, rule := range []ratelimit.Rule{
		ratelimit.TokenBucket(1000, limitPeriod), ratelimit.FixedWindow(1000, limitPeriod), ratelimit.SlidingCounter(1000, limitPeriod),
	} {
		var err error
		limiters[i], err = ratelimit.New(client, "api", rule)
		s.must(err)
	}
	together := func(ctx context.Context, i int) error {
		subject := subjects[i]
		_, err := ratelimit.AllowAll(ctx, limiters[0].Charge(subject, 1), limiters[1].Charge(subject, 1), limiters[2].Charge(subject, 1))
		return err
	}
	s.fill(len(subjects), together)
	s.compare(comparison{servers: []*testredis.Server{server}, callers: callers, contenders: []contender{
		{name: "sluice, three rules together", op: func(ctx context.Context, _ int, random uint64) error {
			return together(ctx, int(random%100_000))
		}},
		{name: "sluice, two separate calls", op: func(ctx context.Context, _ int, random uint64) error {
			if _, err := limiters[0].Allow(ctx, subjects[random%100_000]); err != nil {
				return err
			}
			_, err := limiters[1].Allow(ctx, subjects[random%100_000])
			return err
		}},
	}})
}
