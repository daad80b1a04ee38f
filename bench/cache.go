package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/lock"
	"github.com/sluice/sluice/ratelimit"
)

// cacheSuite compares LocalCache with the peers on one subject.
func cacheSuite(s *session) {
	for _, test := range []struct {
		outcome string
		limit   int64
	}{{"admitted", 1_000_000_000}, {"refused", 1}} {
		s.table(fmt.Sprintf("LocalCache, 64 callers on one hot subject, all %s", test.outcome), func() {
			workload := s.liveSubjects(1)
			workload.limit, workload.admitted = func(int) int64 { return test.limit }, test.limit > 1
			contenders := []contender{s.newCacheContender("token_bucket", workload), s.newCacheContender("fixed_window", workload)}
			// throttled cannot admit concurrent requests for one subject: its compare-and-swap fails after 10 attempts.
			names := slices.DeleteFunc(append([]string{"sluice token_bucket"}, peerLimiters...), func(name string) bool {
				return workload.admitted && strings.HasPrefix(name, "throttled")
			})
			for _, uncached := range s.limitContenders(workload, names...) {
				uncached.extra = nil
				contenders = append(contenders, uncached)
			}
			s.compare(comparison{callers: 64, contenders: contenders, extraTitle: "script calls per 100 decisions"})
		})
	}
}

func (s *session) newCacheContender(algorithm string, workload limitWorkload) contender {
	server, subject := testredis.Start(s), workload.subjects[0]
	limiter, err := ratelimit.New(server.Client(), "api", algorithms[algorithm](workload.limit(0), limitPeriod), ratelimit.LocalCache(time.Second))
	s.must(err)
	s.must(errorOf(limiter.Allow(context.Background(), subject)))
	return s.addScriptCallCount(server, 100, contender{
		name: "sluice " + algorithm + ", LocalCache",
		op: func(ctx context.Context, _ int, _ uint64) error {
			result, err := limiter.Allow(ctx, subject)
			if err == nil && result.Allowed != workload.admitted {
				return fmt.Errorf("%s answered allowed=%t", algorithm, result.Allowed)
			}
			return err
		},
	})
}

// addScriptCallCount runs c on server, and makes its extra cell the script calls per operationCount operations.
func (s *session) addScriptCallCount(server *testredis.Server, operationCount float64, c contender) contender {
	countCalls := func() float64 {
		stats := server.Admin.InfoMap(context.Background(), "commandstats").Item("Commandstats", "cmdstat_evalsha")
		text, _, _ := strings.Cut(strings.TrimPrefix(stats, "calls="), ",")
		count, err := strconv.ParseFloat(text, 64)
		s.must(err)
		return count
	}
	var completedCount atomic.Int64
	run, initialCallCount := c.op, countCalls()
	c.servers = []*testredis.Server{server}
	c.op = func(ctx context.Context, caller int, random uint64) error {
		completedCount.Add(1)
		return run(ctx, caller, random)
	}
	c.extra = func() string {
		return fixed(operationCount*(countCalls()-initialCallCount)/float64(completedCount.Load()), 4)
	}
	return c
}

// inFlightSuite compares one set of two rate rules and InFlight with separate calls. With one caller, each script call
// is one round trip.
func inFlightSuite(s *session) {
	for _, callers := range []int{1, 256} {
		s.table(fmt.Sprintf("Two rate rules and InFlight, take and finish, %d at a time", callers), func() {
			s.compare(comparison{callers: callers, extraTitle: "script calls per request", contenders: []contender{
				s.newInFlightContender("sluice, AllowAll and Done", true),
				s.newInFlightContender("sluice, two limiters and a semaphore", false),
			}})
		})
	}
}

func (s *session) newInFlightContender(name string, isOneSet bool) contender {
	const slotCount = 256
	server, subjects := testredis.Start(s), subjectNames(10_000, 12)
	client, errRefused := server.Client(), errors.New("a request was refused")
	var limiters [3]*ratelimit.Limiter
	for i, rule := range []ratelimit.Rule{
		ratelimit.TokenBucket(100_000, limitPeriod), ratelimit.FixedWindow(100_000, limitPeriod), ratelimit.InFlight(slotCount),
	} {
		var err error
		limiters[i], err = ratelimit.New(client, "api", rule)
		s.must(err)
	}
	runRequest := func(ctx context.Context, index int) error {
		subject := subjects[index]
		if isOneSet {
			verdict, err := ratelimit.AllowAll(ctx, limiters[0].Charge(subject, 1), limiters[1].Charge(subject, 1), limiters[2].Charge(subject, 1))
			if err != nil || !verdict.Allowed {
				return errors.Join(err, errRefused)
			}
			return verdict.Done(ctx)
		}
		for _, limiter := range limiters[:2] {
			if result, err := limiter.Allow(ctx, subject); err != nil || !result.Allowed {
				return errors.Join(err, errRefused)
			}
		}
		held, err := lock.NewSemaphore(client, subject, slotCount).TryAcquire(ctx, 1)
		if err != nil {
			return err
		}
		return held.Unlock(ctx)
	}
	s.fill(len(subjects), runRequest)
	return s.addScriptCallCount(server, 1, contender{name: name, op: func(ctx context.Context, _ int, random uint64) error {
		return runRequest(ctx, int(random%uint64(len(subjects))))
	}})
}
