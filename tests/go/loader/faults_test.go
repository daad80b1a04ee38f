package loader_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
)

func TestALostReplyIsChargedOnceAndReportedAsUnknown(t *testing.T) {
	t.Parallel()
	proxy := testredis.Start(t).StartProxy()
	client := proxy.Client()
	expectUsedAfterTake(t, client, "k", 1)
	proxy.LoseReply("TAKE")
	if _, err := takeUnits(t.Context(), client, "k", 1); !errors.Is(err, loader.ErrUnknownOutcome) {
		t.Fatalf("got %v", err)
	}
	expectUsedAfterTake(t, client, "k", 3)

	proxy.LoseReply("PEEK")
	if _, err := client.Call(t.Context(), "fixed_window", []string{"k"}, "PEEK", limit, period); err != nil {
		t.Errorf("a call that is safe to resend failed: %v", err)
	}
}

func TestServiceResumesAfterARestart(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	client := server.Client()
	expectUsedAfterTake(t, client, "k", 1)
	server.Kill()
	for _, timeout := range []time.Duration{50 * time.Millisecond, time.Hour} {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		if _, err := takeUnits(ctx, client, "k", 1); err == nil {
			t.Error("a dead server answered")
		}
		cancel()
	}
	server.Restart()
	testredis.WaitUntil(t, "calls succeed", func() bool {
		used, _ := takeUnits(t.Context(), client, "k", 1)
		return used == 1
	})
}

// newBlockedClient returns a client that gets no connection until unblock is called.
func newBlockedClient(t *testing.T, server *testredis.Server, options ...loader.Option) (client *loader.Client, unblock func()) {
	unblocked, connection := make(chan struct{}), server.StartProxy().Options()
	connection.DialTimeout = time.Minute
	connection.Dialer = func(_ context.Context, network, addr string) (net.Conn, error) {
		<-unblocked
		return net.Dial(network, addr)
	}
	return testredis.Wrap(t, redis.NewClient(connection), options...), func() { close(unblocked) }
}

func TestACallThatWasCancelledIsNeverSent(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	client, unblock := newBlockedClient(t, server)
	var timeoutCount atomic.Int64
	runConcurrently(200, func(i int) {
		if i%2 == 0 {
			if used, err := takeUnits(t.Context(), client, fmt.Sprint("no-deadline", i), 1); err != nil || used != 1 {
				t.Errorf("a caller without a deadline got %d, %v", used, err)
			}
			return
		}
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		if _, err := takeUnits(ctx, client, "deadline", 1); !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, loader.ErrUnknownOutcome) {
			t.Errorf("a caller with a deadline got %v", err)
		}
		if timeoutCount.Add(1) == 100 {
			unblock()
		}
	})
	expectUsedAfterTake(t, client, "deadline", 1)
}

func TestAFullQueueRefusesAllButUrgentCalls(t *testing.T) {
	t.Parallel()
	client, unblock := newBlockedClient(t, testredis.Start(t), loader.MaxQueue(5))
	outcomes := make(chan error, 500)
	for range cap(outcomes) {
		go func() {
			_, err := takeUnits(t.Context(), client, "k", 1)
			outcomes <- err
		}()
	}
	if err := <-outcomes; !errors.Is(err, loader.ErrQueueFull) {
		t.Fatalf("got %v", err)
	}
	time.AfterFunc(20*time.Millisecond, unblock)
	if _, err := client.Call(t.Context(), "fixed_window", []string{"k"}, "REFUND", limit, period); err != nil {
		t.Errorf("an urgent call failed: %v", err)
	}
}

func TestCloseEndsUnsentCallsWithoutWaitingForRedis(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	expectUsedAfterTake(t, server.Client(), "k", 1)
	client, unblock := newBlockedClient(t, server, loader.MaxQueue(5))
	defer unblock()
	outcomes := make(chan error, 500)
	for range cap(outcomes) {
		go func() {
			_, err := takeUnits(t.Context(), client, "k", 1)
			outcomes <- err
		}()
	}
	<-outcomes //nolint:errcheck // the queue is full, so some calls wait in it and some for a connection
	_ = client.Close()
	testredis.WaitUntil(t, "every call has returned", func() bool { return len(outcomes) == cap(outcomes)-1 })
	for len(outcomes) > 0 {
		err := <-outcomes
		if !errors.Is(err, loader.ErrClosed) && !errors.Is(err, loader.ErrQueueFull) || errors.Is(err, loader.ErrUnknownOutcome) {
			t.Fatalf("got %v", err)
		}
	}
}

func TestACallThatGetsItsConnectionAfterCloseIsNotSent(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	expectUsedAfterTake(t, server.Client(), "k", 1)
	var client *loader.Client
	connection := server.Options()
	connection.OnConnect = func(context.Context, *redis.Conn) error { return client.Close() }
	client = testredis.Wrap(t, redis.NewClient(connection))
	if _, err := takeUnits(context.WithoutCancel(t.Context()), client, "k", 1); !errors.Is(err, loader.ErrClosed) {
		t.Errorf("got %v", err)
	}
	expectUsedAfterTake(t, server.Client(), "k", 2)
}

// Not parallel: it inspects the whole process.
func TestAnUnresponsiveServerCostsNoMemoryAndCloseLeavesNoGoroutine(t *testing.T) {
	server := testredis.Start(t)
	client := server.Client()
	expectUsedAfterTake(t, client, "k", 1)
	server.Pause()
	measureHeapAfterLoad := func() uint64 {
		runConcurrently(200, func(int) {
			for range 50 {
				ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
				if _, err := takeUnits(ctx, client, strings.Repeat("k", 1000)+fmt.Sprint(time.Now()), 1); err == nil {
					t.Error("a paused server answered")
				}
				cancel()
			}
		})
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // empties the pools
		runtime.ReadMemStats(&stats)
		return stats.HeapAlloc
	}
	if before, after := measureHeapAfterLoad(), measureHeapAfterLoad(); after > before+3<<20 {
		t.Errorf("10,000 calls with 10 MB of keys grew the heap from %d to %d", before, after)
	}
	server.Resume()
	expectUsedAfterTake(t, client, "k", 2)

	_ = client.Close()
	if _, err := takeUnits(t.Context(), client, "k", 1); !errors.Is(err, loader.ErrClosed) {
		t.Errorf("after Close: %v", err)
	}
	testredis.WaitUntil(t, "the senders have ended", func() bool {
		stacks := make([]byte, 1<<20)
		return !strings.Contains(string(stacks[:runtime.Stack(stacks, true)]), "internal/core/batch")
	})
}

func TestOverMaxmemoryNothingIsHalfWritten(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t), t.Context()
	client := server.Client()
	if _, err := client.Load(ctx); err != nil {
		t.Fatal(err)
	}
	server.Admin.ConfigSet(ctx, "maxmemory", "1")
	for script, args := range map[string][]any{
		"token_bucket": {"TAKE", 5, period},
		"sliding_log":  {"TAKE", 5, period},
		"multi_limit":  {"RESERVE", "RULE", "sliding_log", 5, period},
	} {
		if _, err := client.Call(ctx, script, []string{"a", "b"}, args...); err == nil || !strings.Contains(err.Error(), "maxmemory") {
			t.Errorf("%s: %v", script, err)
		}
	}
	if keys := server.Admin.DBSize(ctx).Val(); keys != 0 {
		t.Errorf("%d keys were written", keys)
	}
}
