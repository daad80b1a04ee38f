package loader_test

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
)

const limit, period = 1_000_000, 3_600_000

// takeUnits returns how many units the key has used, after taking cost more.
func takeUnits(ctx context.Context, client *loader.Client, key string, cost int) (used int, err error) {
	reply, err := client.Call(ctx, "fixed_window", []string{key}, "TAKE", limit, period, "COST", cost)
	if err != nil {
		return 0, err
	}
	return limit - int(reply.Int(1)), nil
}

func expectUsedAfterTake(t *testing.T, client *loader.Client, key string, expectedUsed int) {
	t.Helper()
	if used, err := takeUnits(t.Context(), client, key, 1); err != nil || used != expectedUsed {
		t.Fatalf("%s: %d used, %v; expected %d", key, used, err, expectedUsed)
	}
}

func runConcurrently(count int, work func(i int)) {
	var workers sync.WaitGroup
	for i := range count {
		workers.Go(func() { work(i) })
	}
	workers.Wait()
}

func countScriptCalls(t *testing.T, server *testredis.Server) int {
	stats := server.Admin.InfoMap(t.Context(), "commandstats").Item("Commandstats", "cmdstat_evalsha")
	text, _, _ := strings.Cut(strings.TrimPrefix(stats, "calls="), ",")
	calls, _ := strconv.Atoi(text)
	return calls
}

func TestConcurrentCallsAreMergedAndEachGetsItsOwnReply(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	client := server.Client()
	runConcurrently(500, func(i int) {
		for round := 1; round <= 4; round++ {
			reply, err := client.Call(t.Context(), "fixed_window", []string{fmt.Sprint(i)}, "take", 10_000+i, period, "cost", i+1, "WITHTIME")
			if err != nil || reply.Len() != 5 || reply.Int(1) != int64(10_000+i-round*(i+1)) || reply.Int(4) < 1e12 {
				t.Errorf("caller %d, round %d: %+v, %v", i, round, reply, err)
			}
		}
	})
	if calls := countScriptCalls(t, server); calls > 1000 {
		t.Errorf("2,000 calls became %d script calls", calls)
	}
}

func TestOneCallersFaultFailsNoOther(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t, "user narrow on >secret ~ok* +@all")
	options := server.Options()
	options.Username, options.Password = "narrow", "secret"
	client := testredis.Wrap(t, redis.NewClient(options))
	server.Admin.HSet(t.Context(), "ok-foreign", "field", "value")
	runConcurrently(400, func(i int) {
		key, cost, isExpected := fmt.Sprint("ok", i), 1, func(err error) bool { return err == nil }
		switch i % 40 {
		case 10:
			cost, isExpected = limit+1, func(err error) bool { return errors.Is(err, loader.ErrBadArgument) }
		case 20:
			key, isExpected = "ok-foreign", func(err error) bool { return errors.Is(err, loader.ErrBadState) }
		case 30:
			key, isExpected = "forbidden", func(err error) bool { return redis.HasErrorPrefix(err, "NOPERM") }
		}
		if used, err := takeUnits(t.Context(), client, key, cost); !isExpected(err) || used > 1 {
			t.Errorf("caller %d: %d used, %v", i, used, err)
		}
	})
	if got := server.Admin.HGet(t.Context(), "ok-foreign", "field").Val(); got != "value" {
		t.Errorf("the foreign key holds %q", got)
	}
}

func TestACallWithSeveralItemsIsNotMerged(t *testing.T) {
	t.Parallel()
	client := testredis.Start(t).Client()
	runConcurrently(100, func(i int) {
		reply, err := client.Call(t.Context(), "fixed_window", []string{fmt.Sprint("a", i), fmt.Sprint("b", i)}, "TAKE", 500, period, "EACH", "COST", 1, i+1)
		if err != nil || reply.Len() != 8 || reply.Int(1) != 499 || reply.Int(5) != int64(499-i) {
			t.Errorf("caller %d: %+v, %v", i, reply, err)
		}
	})
}

func TestCallsThatLackKeysDoNotAddUpToAValidOne(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	client := server.Client()
	runConcurrently(400, func(i int) {
		_, err := client.Call(t.Context(), "multi_limit", []string{fmt.Sprint(i)},
			"TAKE", "RULE", "fixed_window", limit, period, "RULE", "token_bucket", limit, period)
		if !errors.Is(err, loader.ErrBadArgument) {
			t.Errorf("caller %d: %v", i, err)
		}
	})
	if keys := server.Admin.DBSize(t.Context()).Val(); keys != 0 {
		t.Errorf("%d keys were written", keys)
	}
}

func TestInvalidCallsNameTheirCause(t *testing.T) {
	t.Parallel()
	client, key := testredis.Start(t).Client(), []string{"k"}
	for expected, call := range map[string]func() (loader.Reply, error){
		"no script is named": func() (loader.Reply, error) { return client.Call(t.Context(), "gcra", key, "TAKE") },
		"has no operation":   func() (loader.Reply, error) { return client.Call(t.Context(), "sliding_log", key, "GIVE") },
		"needs a key":        func() (loader.Reply, error) { return client.Call(t.Context(), "sliding_log", nil, "TAKE") },
		"argument 2 is not":  func() (loader.Reply, error) { return client.Call(t.Context(), "sliding_log", key, "TAKE", 1.5, 1) },
		"limit must be":      func() (loader.Reply, error) { return client.Call(t.Context(), "sliding_log", key, "TAKE", 0, 1) },
	} {
		if _, err := call(); !errors.Is(err, loader.ErrBadArgument) || !strings.Contains(err.Error(), expected) {
			t.Errorf("expected an error with %q, got %v", expected, err)
		}
	}
}
