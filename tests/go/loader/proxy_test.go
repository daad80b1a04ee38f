package loader_test

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
)

func TestLimitsAreExactBehindAShardingProxy(t *testing.T) {
	t.Parallel()
	servers := []*testredis.Server{testredis.Start(t), testredis.Start(t)}
	client := testredis.Wrap(t, testredis.StartTwemproxy(t, "", servers...)())
	const capacity = 60
	var allowedCounts [8]atomic.Int64
	runConcurrently(len(allowedCounts)*2*capacity, func(index int) {
		subject := index % len(allowedCounts)
		reply, err := client.Call(t.Context(), "fixed_window", []string{fmt.Sprint("subject", subject)}, "TAKE", capacity, period)
		if err != nil {
			t.Error(err)
			return
		}
		allowedCounts[subject].Add(reply.Int(field.DecisionAllowed))
	})
	for subject := range allowedCounts {
		if count := allowedCounts[subject].Load(); count != capacity {
			t.Errorf("subject %d: %d allowed, expected %d", subject, count, capacity)
		}
	}
	for _, server := range servers {
		if server.Admin.DBSize(t.Context()).Val() == 0 {
			t.Errorf("%s has no keys", server.Addr)
		}
	}
}

func TestSeveralKeysBehindAShardingProxyNeedAHashTag(t *testing.T) {
	t.Parallel()
	servers := []*testredis.Server{testredis.Start(t), testredis.Start(t)}
	for _, c := range []struct{ proxyHashTag, keys, expectedErr string }{
		{"{}", "{org}a {org}b", ""},
		{"{}", "a b", "need a group"},
		{"", "{org}c {org}d", "set hash_tag"},
	} {
		client := testredis.Wrap(t, testredis.StartTwemproxy(t, c.proxyHashTag, servers...)())
		keys := strings.Fields(c.keys)
		_, err := client.Call(t.Context(), "fixed_window", keys, "TAKE", limit, period)
		if c.expectedErr == "" && err == nil {
			expectUsedAfterTake(t, client, keys[1], 2)
		} else if c.expectedErr == "" || !errors.Is(err, loader.ErrCrossSlot) || !strings.Contains(err.Error(), c.expectedErr) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}
