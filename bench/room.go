package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/waitroom"
)

// A queue is one waiting room behind a common interface.
type queue struct {
	join, poll func(ctx context.Context, visitor string) error
}

// The recipe only keeps a queue: it admits nobody, and never learns who has walked away. Its last variant at least
// notes when each waiter was seen.
var queues = []string{"sluice", "ZADD + ZRANK", "ZADD + ZRANK on AutoPipeline", "ZADD + ZRANK + last seen on AutoPipeline"}

func visitorName(number uint64) string {
	const digits = "0123456789abcdef"
	name := []byte("visitor-0000-0000-00................") // as long as a UUID
	for i := range 16 {
		name[len(name)-1-i] = digits[number>>(4*i)&15]
	}
	return string(name)
}

func roomSuite(s *session) {
	s.table("256 callers join", func() {
		s.compare(comparison{callers: 256, contenders: s.queueContenders(0, queues...)})
	})
	s.table("256 callers poll, 10,000 waiting", func() {
		s.compare(comparison{callers: 256, contenders: s.queueContenders(10_000, queues...)})
	})
	s.table("One caller polls", func() {
		s.compare(comparison{callers: 1, contenders: s.queueContenders(10_000, queues[:2]...)})
	})
	s.table("256 callers poll, 1,000,000 waiting", func() {
		contenders := s.queueContenders(1_000_000, queues[0], queues[2])
		for _, small := range s.queueContenders(10_000, queues[0]) {
			small.name += " with 10,000 waiting"
			contenders = append(contenders, small)
		}
		s.compare(comparison{callers: 256, extraTitle: "bytes per waiter", contenders: contenders})
	})
	s.table("The longest command, as SLOWLOG times it", s.longestRoomCalls)
}

// queueContenders poll this many waiters, or with none always join anew.
func (s *session) queueContenders(waiting int, names ...string) (contenders []contender) {
	for _, name := range names {
		if !s.wants(name) {
			continue
		}
		server := testredis.Start(s)
		q := s.newQueue(name, redis.NewClient(server.Options()))
		s.must(q.join(context.Background(), "the first, who loads the script"))
		empty := s.info(server, "Memory", "used_memory")
		s.fill(waiting, func(ctx context.Context, i int) error { return q.join(ctx, visitorName(uint64(i))) })
		contenders = append(contenders, contender{
			name: name, servers: []*testredis.Server{server},
			op: func(ctx context.Context, _ int, random uint64) error {
				if waiting == 0 {
					return q.join(ctx, visitorName(random))
				}
				return q.poll(ctx, visitorName(random%uint64(waiting)))
			},
			extra: func() string { return fixed((s.info(server, "Memory", "used_memory")-empty)/float64(waiting), 0) },
		})
	}
	return contenders
}

func (s *session) newQueue(name string, rdb redis.UniversalClient) queue {
	client := testredis.Wrap(s, rdb)
	rdb = s.variant(name, rdb)
	if name != "sluice" {
		return sortedSetRecipe(rdb, strings.Contains(name, "last seen"))
	}
	room, err := waitroom.New(client, "tickets", waitroom.Config{Capacity: 100})
	s.must(err)
	for i := range 100 {
		_, err := room.Join(context.Background(), fmt.Sprint("inside", i))
		s.must(err)
	}
	join := func(ctx context.Context, visitor string) error {
		ticket, err := room.Join(ctx, visitor)
		if err == nil && ticket.State != waitroom.Waiting {
			return fmt.Errorf("a visitor is %v", ticket.State)
		}
		return err
	}
	return queue{join, join}
}

func sortedSetRecipe(rdb redis.UniversalClient, notesSeen bool) queue {
	now := func(visitor string) redis.Z { return redis.Z{Score: float64(time.Now().UnixMilli()), Member: visitor} }
	poll := func(ctx context.Context, visitor string) error {
		if notesSeen {
			if err := rdb.ZAdd(ctx, "room:seen", now(visitor)).Err(); err != nil {
				return err
			}
		}
		return rdb.ZRank(ctx, "room:queue", visitor).Err()
	}
	return queue{poll: poll, join: func(ctx context.Context, visitor string) error {
		if err := rdb.ZAddNX(ctx, "room:queue", now(visitor)).Err(); err != nil {
			return err
		}
		return poll(ctx, visitor)
	}}
}
