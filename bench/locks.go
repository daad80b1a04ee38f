package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/sluice/sluice/internal/testredis"
)

func lockSuite(s *session) {
	s.table("Uncontended: 64 callers lock and unlock a name each", func() { s.uncontendedLocks(64, 1) })
	s.table("Uncontended: 64 callers lock and unlock 100,000 names", func() { s.uncontendedLocks(64, 100_000/64) })
	s.table("Uncontended: one caller", func() { s.uncontendedLocks(1, 1) })
	s.table("Contended: 32 callers on 8 clients hold one name for 1 ms", s.contendedLock)
	s.table("From a release to the next holder, on another client", s.lockHandOff)
	s.table("A hand-off and a new waiter, by the length of the queue", s.longLockQueues)
}

func (s *session) lockContenders(op func(name string, server *testredis.Server) contender) (contenders []contender) {
	for _, name := range lockLibraries {
		if s.wants(name) {
			server := testredis.Start(s)
			c := op(name, server)
			c.name, c.servers = name, []*testredis.Server{server}
			contenders = append(contenders, c)
		}
	}
	return contenders
}

func (s *session) uncontendedLocks(callers, namesEach int) {
	names := subjectNames(callers*namesEach, 12)
	s.compare(comparison{callers: callers, contenders: s.lockContenders(func(name string, server *testredis.Server) contender {
		runLocked := s.newLocker(name, server)
		return contender{op: func(ctx context.Context, caller int, random uint64) error {
			return runLocked(ctx, names[caller*namesEach+int(random%uint64(namesEach))], func() {})
		}}
	})})
}

func (s *session) contendedLock() {
	const callers, clients = 32, 8
	contenders := s.lockContenders(func(name string, server *testredis.Server) contender {
		var lockers []locker
		for range clients {
			lockers = append(lockers, s.newLocker(name, server))
		}
		waits := make([][]float64, callers)
		return contender{
			op: func(ctx context.Context, caller int, _ uint64) error {
				startedAt := time.Now()
				return lockers[caller%clients](ctx, "hot", func() {
					waits[caller] = append(waits[caller], microseconds(time.Since(startedAt))/1000)
					time.Sleep(time.Millisecond)
				})
			},
			extra: func() string {
				all := slices.Concat(waits...)
				return fmt.Sprintf("%.1f, %.1f, %.1f", percentile(all, 50), percentile(all, 99), slices.Max(all))
			},
		}
	})
	s.compare(comparison{callers: callers, contenders: contenders, extraTitle: "every wait, ms: p50, p99, longest"})
}

func (s *session) lockHandOff() {
	latencies := map[string][]float64{}
	contenders := s.lockContenders(func(name string, server *testredis.Server) contender {
		holder, waiter := s.newLocker(name, server), s.newLocker(name, server)
		return contender{op: func(ctx context.Context, _ int, _ uint64) error {
			var released, taken time.Time
			done := make(chan error, 1)
			err := holder(ctx, "hot", func() {
				go func() { done <- waiter(ctx, "hot", func() { taken = time.Now() }) }()
				sleepUntilWaiterBlocks()
				released = time.Now()
			})
			if err != nil {
				return err
			}
			err = <-done
			latencies[name] = append(latencies[name], microseconds(taken.Sub(released)))
			return err
		}}
	})
	const baseline = "a bare PUBLISH, for scale"
	contenders = append(contenders, contender{name: baseline, op: s.newPublishOperation(func(latency float64) { latencies[baseline] = append(latencies[baseline], latency) })})
	s.race(comparison{callers: 1, contenders: contenders})
	header("", "hand-offs", "p50 µs", "p99 µs")
	for _, c := range contenders {
		row(c.name, len(latencies[c.name]), fixed(percentile(latencies[c.name], 50), 0), fixed(percentile(latencies[c.name], 99), 0))
	}
}

// sleepUntilWaiterBlocks is long enough for that, and out of step with any poll.
func sleepUntilWaiterBlocks() { time.Sleep(2*time.Millisecond + rand.N(lockRetry)) }

// newPublishOperation is the lower bound for a hand-off through Redis: one command in, and one message out.
func (s *session) newPublishOperation(record func(microseconds float64)) operation {
	server := testredis.Start(s)
	subscription := server.Admin.Subscribe(context.Background(), "wake")
	_, err := subscription.Receive(context.Background())
	s.must(err)
	return func(ctx context.Context, _ int, _ uint64) error {
		var receivedAt time.Time
		done := make(chan error, 1)
		go func() {
			_, err := subscription.ReceiveMessage(ctx)
			receivedAt = time.Now()
			done <- err
		}()
		sleepUntilWaiterBlocks()
		sent := time.Now()
		s.must(server.Admin.Publish(ctx, "wake", "go").Err())
		err := <-done
		record(microseconds(receivedAt.Sub(sent)))
		return err
	}
}

// longLockQueues calls the script itself, so that no waiter's heartbeat is counted.
func (s *session) longLockQueues() {
	var contenders []contender
	for _, waiters := range []int{10, 10_000} {
		server := testredis.Start(s)
		client, key, joined := server.Client(), []string{"hot"}, 0
		token := func(number int) string { return fmt.Sprintf("%026d", number) }
		join := func(ctx context.Context) error {
			joined++
			_, err := client.Call(ctx, "mutex", key, "ACQUIRE", token(joined), 3_600_000, "WAIT", 3_600_000, "CHANNEL", "wake")
			return err
		}
		for range 1 + waiters {
			s.must(join(context.Background()))
		}
		contenders = append(contenders, contender{
			name: "sluice, " + strconv.Itoa(waiters) + " waiters", servers: []*testredis.Server{server},
			op: func(ctx context.Context, _ int, _ uint64) error {
				reply, err := client.Call(ctx, "mutex", key, "RELEASE", token(joined-waiters))
				if err == nil && reply.Int(0) != 1 {
					err = errors.New("the first waiter was not handed the lock")
				}
				return errors.Join(err, join(ctx))
			},
		})
	}
	s.compare(comparison{callers: 1, contenders: contenders})
}
