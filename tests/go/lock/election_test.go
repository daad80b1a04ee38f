package lock_test

import (
	"context"
	"iter"
	"strings"
	"testing"

	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

func TestElection(t *testing.T) {
	server, ctx := startServer(t), t.Context()
	client := server.Client()
	first, second := lock.NewElection(server.Client(), "e", noTimeouts...), lock.NewElection(server.Client(), "e", noTimeouts...)
	observeNext, stopObserving := iter.Pull2(lock.NewElection(client, "e").Observe(ctx))
	defer stopObserving()
	expectLeader := func(value string, expectedErr error) lock.Leader {
		t.Helper()
		leader, err, _ := observeNext()
		if expectError(t, err, expectedErr); leader.Value != value {
			t.Fatalf("the leader is %+v, expected %q", leader, value)
		}
		return leader
	}
	expectLeader("", lock.ErrNoLeader)
	expectError(t, first.Resign(ctx), nil)
	expectError(t, getError(first.Campaign(ctx, strings.Repeat("v", 129))), loader.ErrBadArgument)

	firstTerm := must(first.Campaign(ctx, "10.0.0.1:80 a"))(t)
	expectError(t, getError(first.Campaign(ctx, "again")), lock.ErrReentry)
	campaign := enqueueWaiter(t, client, "e", func(ctx context.Context) (*lock.Held, error) { return second.Campaign(ctx, "b") })
	if leader := expectLeader("10.0.0.1:80 a", nil); leader.Fence != firstTerm.Fence() || !first.IsLeader() || second.IsLeader() {
		t.Fatalf("the leader is %+v; IsLeader is %v and %v", leader, first.IsLeader(), second.IsLeader())
	}

	expectError(t, first.Resign(ctx), nil)
	secondTerm := campaign.expectHeld(t)
	if leader := expectLeader("b", nil); leader.Fence <= firstTerm.Fence() || first.IsLeader() || !second.IsLeader() {
		t.Fatalf("the leader is %+v; IsLeader is %v and %v", leader, first.IsLeader(), second.IsLeader())
	}

	must(lock.Break(ctx, client, "e"))(t)
	expectLost(secondTerm.Context(), t)
	expectLeader("", lock.ErrNoLeader)
	must(second.Campaign(ctx, "b"))(t)
	expectLeader("b", nil)

	server.Kill()
	if _, err, _ := observeNext(); err == nil {
		t.Fatal("the outage was not reported")
	}
	expectError(t, client.Close(), nil)
	expectLeader("", loader.ErrClosed)
	if _, _, hasMore := observeNext(); hasMore {
		t.Fatal("Observe continues on a closed client")
	}
}
