package main

import (
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
)

// scaleSuite takes the token bucket and the two peers that can be fastest away from the usual workload.
func scaleSuite(s *session) {
	variation := func(title string, callers, subjects int, vary func(*limitWorkload), others ...string) {
		s.table(title, func() {
			w := s.liveSubjects(subjects)
			vary(&w)
			names := []string{"sluice token_bucket", "ulule/limiter on AutoPipeline", "redis_rate on AutoPipeline"}
			s.compare(comparison{callers: callers, contenders: s.limitContenders(w, append(names, others...)...)})
		})
	}
	variation("4096 callers", 4096, 100_000, func(*limitWorkload) {})
	variation("256 callers, 1,000,000 subjects", 256, 1_000_000, func(*limitWorkload) {})
	variation("256 callers, subjects of 400 bytes", 256, 100_000, func(w *limitWorkload) {
		w.subjects = subjectNames(len(w.subjects), 400)
	})
	variation("256 callers, 1,000 different limits", 256, 100_000, func(w *limitWorkload) {
		w.limit = func(subject int) int64 { return 1000 + int64(subject%1000) }
	})
	variation("4096 callers, 1 ms added to each round trip", 4096, 100_000, func(w *limitWorkload) {
		w.deploy = func() ([]*testredis.Server, redis.UniversalClient) {
			server := testredis.Start(s)
			options := server.Options()
			options.Dialer = delayedDialer(time.Millisecond)
			return []*testredis.Server{server}, redis.NewClient(options)
		}
	})
	variation("4096 callers, a cluster of three masters", 4096, 100_000, func(w *limitWorkload) { w.deploy = s.deployCluster }, grouped)
}

func (s *session) deployCluster() ([]*testredis.Server, redis.UniversalClient) {
	cluster := testredis.StartCluster(s, false)
	return cluster.Masters, redis.NewClusterClient(cluster.Options())
}
