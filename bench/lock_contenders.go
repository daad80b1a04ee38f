package main

import (
	"context"
	"math"
	"strings"
	"time"

	"github.com/bsm/redislock"
	"github.com/go-redsync/redsync/v4"
	redsyncpool "github.com/go-redsync/redsync/v4/redis/goredis/v9"
	"github.com/redis/go-redis/v9"
	"github.com/redis/rueidis"
	"github.com/redis/rueidis/rueidislock"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/lock"
)

// A locker is one library's client behind a common interface. It waits for the lock, and runs work under it.
type locker func(ctx context.Context, name string, work func()) error

var lockLibraries = []string{
	"sluice", "redsync", "bsm/redislock", "rueidislock", "redsync on AutoPipeline", "bsm/redislock on AutoPipeline",
}

const (
	lockLease = 10 * time.Second
	lockRetry = 10 * time.Millisecond
)

// newLocker connects one of lockLibraries to a server.
func (s *session) newLocker(name string, server *testredis.Server) locker {
	library, _, _ := strings.Cut(name, " ")
	if library == "rueidislock" {
		return s.newRueidisLocker(server)
	}
	var rdb redis.UniversalClient = redis.NewClient(server.Options())
	client := testredis.Wrap(s, rdb)
	rdb = s.variant(name, rdb)
	switch library {
	case "redsync":
		return newRedsyncLocker(rdb)
	case "bsm/redislock":
		return newBSMLocker(rdb)
	}
	return func(ctx context.Context, name string, work func()) error {
		held, err := lock.NewMutex(client, name, lock.Lease(lockLease)).Lock(ctx)
		if err != nil {
			return err
		}
		work()
		return held.Unlock(ctx)
	}
}

func newRedsyncLocker(rdb redis.UniversalClient) locker {
	client := redsync.New(redsyncpool.NewPool(rdb))
	options := []redsync.Option{redsync.WithExpiry(lockLease), redsync.WithRetryDelay(lockRetry), redsync.WithTries(math.MaxInt32)}
	return func(ctx context.Context, name string, work func()) error {
		mutex := client.NewMutex(name, options...)
		if err := mutex.LockContext(ctx); err != nil {
			return err
		}
		work()
		_, err := mutex.UnlockContext(ctx)
		return err
	}
}

func newBSMLocker(rdb redis.UniversalClient) locker {
	client, options := redislock.New(rdb), &redislock.Options{RetryStrategy: redislock.LinearBackoff(lockRetry)}
	return func(ctx context.Context, name string, work func()) error {
		held, err := client.Obtain(ctx, name, lockLease, options)
		if err != nil {
			return err
		}
		work()
		return held.Release(ctx)
	}
}

// newRueidisLocker has the settings that the library advises for one server, which are also its fastest.
func (s *session) newRueidisLocker(server *testredis.Server) locker {
	client, err := rueidislock.NewLocker(rueidislock.LockerOption{
		ClientOption: rueidis.ClientOption{InitAddress: []string{server.Addr}},
		KeyValidity:  lockLease, KeyMajority: 1, NoLoopTracking: true,
	})
	s.must(err)
	s.Cleanup(client.Close)
	return func(ctx context.Context, name string, work func()) error {
		_, release, err := client.WithContext(ctx, name)
		if err != nil {
			return err
		}
		work()
		release()
		return nil
	}
}
