package loader_test

// These tests cover behaviour that the core relies on and that go-redis does not promise.

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
)

type noRetryCommand struct{ *redis.IntCmd }

func (noRetryCommand) NoRetry() bool { return true }

func TestGoRedisDoesNotResendANoRetryCommand(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t), t.Context()
	proxy := server.StartProxy()
	rdb := redis.NewClient(proxy.Options())
	defer rdb.Close()
	pipeline := rdb.Pipeline()
	_ = pipeline.Process(ctx, noRetryCommand{redis.NewIntCmd(ctx, "incr", "pipelined")})
	proxy.LoseReply("pipelined")
	_, pipelineErr := pipeline.Exec(ctx)
	proxy.LoseReply("single")
	singleErr := rdb.Process(ctx, noRetryCommand{redis.NewIntCmd(ctx, "incr", "single")})
	if counts := server.Admin.MGet(ctx, "pipelined", "single").Val(); pipelineErr == nil || singleErr == nil || counts[0] != "1" || counts[1] != "1" {
		t.Errorf("the commands ran %v times, with errors %v and %v", counts, pipelineErr, singleErr)
	}
}

type marshalFunc func() ([]byte, error)

func (f marshalFunc) MarshalBinary() ([]byte, error) { return f() }

func TestGoRedisMarshalsAfterConnectingAndCanAbortTheWrite(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t), t.Context()
	options, connectionCount := server.Options(), 0
	options.OnConnect = func(context.Context, *redis.Conn) error { connectionCount++; return nil }
	rdb := redis.NewClient(options)
	defer rdb.Close()
	err := rdb.Do(ctx, "incr", marshalFunc(func() ([]byte, error) {
		if connectionCount == 0 {
			t.Error("the argument was marshalled before a connection was ready")
		}
		return nil, redis.ErrCrossSlot // any redis.Error
	})).Err()
	if count := rdb.Incr(ctx, "key").Val(); !errors.Is(err, redis.ErrCrossSlot) || count != 1 || connectionCount != 1 {
		t.Errorf("got %v; the next command got %d on connection %d", err, count, connectionCount)
	}
}

func TestGoRedisListsKnownNodesUnderACancelledContext(t *testing.T) {
	t.Parallel()
	cluster := testredis.StartCluster(t, false, "cluster-node-timeout 60000")
	rdb := redis.NewClusterClient(cluster.Options())
	defer rdb.Close()
	if _, err := rdb.MasterForKey(t.Context(), "key"); err != nil {
		t.Fatal(err)
	}
	for _, master := range cluster.Masters {
		master.Pause()
	}
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	var nodeCount atomic.Int64
	_ = rdb.ForEachShard(cancelled, func(context.Context, *redis.Client) error { nodeCount.Add(1); return nil })
	if _, err := rdb.MasterForKey(t.Context(), "key"); err != nil || nodeCount.Load() != 3 {
		t.Errorf("got %d nodes and %v, expected 3 nodes without I/O", nodeCount.Load(), err)
	}
}
