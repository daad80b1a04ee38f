package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
	"github.com/sluice/sluice/ratelimit"
	"github.com/sluice/sluice/waitroom"
)

// A goOperation is one public call, or a pair that belongs together. name picks one of 100,000 subjects,
// and fresh is a name that nobody has used.
type goOperation struct {
	title string
	run   func(ctx context.Context, name, fresh string) error
}

const reserveTitle = "Reserve, Settle of two"

func errorOf[T any](_ T, err error) error { return err }

func (s *session) goOperations(client *loader.Client) []goOperation {
	limiter := func(rule ratelimit.Rule) *ratelimit.Limiter {
		l, err := ratelimit.New(client, "api", rule)
		s.must(err)
		return l
	}
	bucket, quota := limiter(ratelimit.TokenBucket(1e6, 366*limitPeriod)), limiter(ratelimit.Monthly(1e6, time.UTC))
	guard, err := dedupe.New(client, "jobs")
	s.must(err)
	room, err := waitroom.New(client, "sale", waitroom.Config{Capacity: 100})
	s.must(err)
	nothing := func(context.Context) error { return nil }
	work := func(context.Context) ([]byte, error) { return []byte("done"), nil }

	return []goOperation{
		{"Allow", func(ctx context.Context, name, _ string) error { return errorOf(bucket.Allow(ctx, name)) }},
		{"Allow, monthly quota", func(ctx context.Context, name, _ string) error { return errorOf(quota.Allow(ctx, name)) }},
		{"Wait, with room", func(ctx context.Context, name, _ string) error { return errorOf(bucket.Wait(ctx, name)) }},
		{"Peek", func(ctx context.Context, name, _ string) error { return errorOf(bucket.Peek(ctx, name)) }},
		{"Reset", func(ctx context.Context, name, _ string) error { return bucket.Reset(ctx, name) }},
		{"Allow, Refund", func(ctx context.Context, name, _ string) error {
			taken, err := bucket.Allow(ctx, name)
			return errors.Join(err, errorOf(bucket.Refund(ctx, taken)))
		}},
		{"AllowAll of two", func(ctx context.Context, name, _ string) error {
			return errorOf(ratelimit.AllowAll(ctx, bucket.Charge(name, 1), quota.Charge(name, 1)))
		}},
		{reserveTitle, func(ctx context.Context, name, _ string) error {
			estimate := int64(name[len(name)-1]) // costs differ from call to call
			reservation, err := ratelimit.Reserve(ctx, bucket.Charge(name, 1), quota.Charge(name, estimate))
			return errors.Join(err, reservation.Settle(ctx, 1, estimate/2))
		}},
		{"Mutex.Do", func(ctx context.Context, name, _ string) error { return lock.NewMutex(client, name).Do(ctx, nothing) }},
		{"RWMutex.RDo", func(ctx context.Context, name, _ string) error {
			return lock.NewRWMutex(client, name).RDo(ctx, nothing)
		}},
		{"Semaphore.Do", func(ctx context.Context, name, _ string) error {
			return lock.NewSemaphore(client, "s"+name, 8).Do(ctx, 1, nothing)
		}},
		{"RWMutex.RDo, one name for all", func(ctx context.Context, _, _ string) error {
			return lock.NewRWMutex(client, "catalog").RDo(ctx, nothing)
		}},
		{"MultiMutex.Do of two", func(ctx context.Context, name, fresh string) error {
			return lock.NewMultiMutex(client, []string{name, fresh}).Do(ctx, nothing)
		}},
		{"dedupe Do", func(ctx context.Context, _, fresh string) error { return errorOf(guard.Do(ctx, fresh, nil, work)) }},
		{"room Join", func(ctx context.Context, name, _ string) error { return errorOf(room.Join(ctx, name)) }},
		{"room Join, Leave", func(ctx context.Context, _, fresh string) error {
			return errors.Join(errorOf(room.Join(ctx, fresh)), room.Leave(ctx, fresh))
		}},
	}
}

func operationSuite(s *session) {
	s.table("Every Go operation: thousands per second (Redis CPU µs)", func() {
		server := testredis.Start(s)
		columns := []struct{ callers, nameBytes int }{{1, 12}, {16, 12}, {256, 12}, {4096, 12}, {256, 400}}
		header("", "1 caller", "16", "256", "4,096", "256, names of 400 bytes")
		for _, operation := range s.goOperations(server.Client()) {
			if !s.wants(operation.title) {
				continue
			}
			cells := []any{operation.title}
			for _, column := range columns {
				s.must(server.Admin.FlushAll(context.Background()).Err())
				names, padding := subjectNames(100_000, column.nameBytes), strings.Repeat("f", column.nameBytes-12)
				result := s.measureOnce(server, column.callers, func(ctx context.Context, _ int, random uint64) error {
					return operation.run(ctx, names[random%100_000], padding+strconv.FormatUint(random, 36))
				})
				cells = append(cells, thousands(result))
			}
			row(cells...)
		}
	})
	s.table("Raw scripts, one item per call, through plain go-redis: thousands per second (Redis CPU µs)", s.rawScripts)
	s.table("scriptctl, from start to exit", s.commandLines)
}

func thousands(result sample) string {
	return fmt.Sprintf("%.0f (%.1f)", result.perSecond/1000, result.redisCPU)
}
