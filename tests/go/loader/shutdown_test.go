package loader_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/pprof"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/observe"
)

func TestTheLateReplyOfATimedOutCallIsAvailable(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	client := server.Client()
	expectUsedAfterTake(t, client, "key", 1)
	server.Pause()
	var pending *core.PendingCall
	testredis.WaitUntil(t, "a call times out after it was sent", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		_, err := takeUnits(ctx, client, "key", 5)
		return errors.As(err, &pending) && errors.Is(err, loader.ErrUnknownOutcome) && errors.Is(err, context.DeadlineExceeded)
	})
	server.Resume()
	for range 2 {
		if reply, err := pending.AwaitReply(t.Context()); err != nil || reply.Int(field.DecisionRemaining) != limit-6 {
			t.Fatalf("got %+v, %v", reply, err)
		}
	}
}

func TestOnlyCleanupRunsAfterClose(t *testing.T) {
	t.Parallel()
	rdb := redis.NewClient(testredis.Start(t).Options())
	client := testredis.Wrap(t, rdb)
	_ = client.Close()
	if _, err := takeUnits(t.Context(), client, "key", 1); !errors.Is(err, loader.ErrClosed) {
		t.Errorf("new work: got %v", err)
	}
	if _, err := client.Call(t.Context(), "fixed_window", []string{"key"}, "REFUND", limit, period); err != nil {
		t.Errorf("an urgent operation: got %v", err)
	}
	takeDetached := func(ctx context.Context) (int, error) { return takeUnits(ctx, client, "key", 1) }
	if used, err := core.RunDetached(t.Context(), takeDetached); err != nil || used != 1 {
		t.Errorf("a detached call: got %d, %v", used, err)
	}
	_ = rdb.Close()
	if _, err := core.RunDetached(t.Context(), takeDetached); !errors.Is(err, redis.ErrClosed) || core.IsRetryable(err) {
		t.Errorf("on a closed go-redis client: got %v", err)
	}
}

func TestAPanickingObserverFailsNoCall(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client(loader.Logger(slog.New(slog.DiscardHandler)), loader.Observer(func(observe.Event) { panic("observer bug") }))
	expectUsedAfterTake(t, client, "key", 1)
}

func TestSubscriptionsAreIndependentAndReportAClosedRedis(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t, "user narrow on >secret ~* resetchannels &allowed &sluice:* +@all")
	options := server.Options()
	options.Username, options.Password = "narrow", "secret"
	rdb := redis.NewClient(options)
	client := (*core.Client)(testredis.Wrap(t, rdb, loader.Logger(slog.New(slog.DiscardHandler))))
	var isLive, isDeniedLive atomic.Bool
	var payload atomic.Value
	client.GetSubscriber().Subscribe("denied", core.ChannelHandler{OnStateChange: isDeniedLive.Store})
	client.GetSubscriber().Subscribe("allowed", core.ChannelHandler{OnStateChange: isLive.Store, OnMessage: func(text string) { payload.Store(text) }})
	testredis.WaitUntil(t, "a message arrives", func() bool {
		server.Admin.Publish(t.Context(), "allowed", "text")
		return isLive.Load() && payload.Load() == "text"
	})
	_ = rdb.Close()
	testredis.WaitUntil(t, "the closed client is reported", func() bool { return !isLive.Load() && errors.Is(client.GetCloseError(), redis.ErrClosed) })
	if isDeniedLive.Load() {
		t.Error("the denied channel is live")
	}
}

// Not parallel: it inspects the whole process.
func TestAClosedClientLeaksNoGoroutine(t *testing.T) {
	t.Run("load", func(t *testing.T) {
		client := testredis.Start(t).Client()
		(*core.Client)(client).GetSubscriber().Subscribe("channel", core.ChannelHandler{})
		runConcurrently(300, func(index int) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Duration(index)*50*time.Microsecond)
			defer cancel()
			_, _ = takeUnits(ctx, client, fmt.Sprint("key", index), 1) // some calls time out at each stage
		})
	})
	// The leak profile has the goroutines that can never wake. The other has those that could, and should have ended.
	for _, name := range []string{"goroutineleak", "goroutine"} {
		testredis.WaitUntil(t, "the "+name+" profile has no goroutine of the core", func() bool {
			var stacks strings.Builder
			return pprof.Lookup(name).WriteTo(&stacks, 1) == nil && !strings.Contains(stacks.String(), "sluice/internal/core")
		})
	}
}
