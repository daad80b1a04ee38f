package batch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/observe"
)

// ErrNotReplicated is the error of a call that ran, but whose writes too few replicas confirmed.
var ErrNotReplicated = errors.New("sluice: too few replicas acknowledged the write")

// A roundTrip sends one batch. Its queue reuses it for later batches.
type roundTrip struct {
	queue *SendQueue
	merger

	// Guarded by the queue's mutex, under which the sender alone modifies calls.
	calls                        []*call
	isSent, isAborted, isSampled bool
}

// sendBatch sends t.calls and delivers their results.
func (t *roundTrip) sendBatch() {
	q := t.queue
	var startedAt time.Time
	if q.Observer != nil {
		startedAt = time.Now()
	}
	replicationErr, err := t.sendWaitingCalls()
	if q.Observer != nil && len(t.calls) > 0 {
		q.Observer(observe.Event{Kind: observe.Batch, Count: len(t.calls), Duration: time.Since(startedAt), Err: err})
	}
	if err != nil {
		t.loadMissingScripts()
	}
	isSent := t.markCompleted()
	for _, g := range t.groups {
		g.deliverResults(isSent, replicationErr)
	}
	t.resetGroups()
}

// markCompleted makes the calls unreachable from the queue, before their callers wake and reuse them.
func (t *roundTrip) markCompleted() (isSent bool) {
	q := t.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	q.inFlightBatches = slices.DeleteFunc(q.inFlightBatches, func(other *roundTrip) bool { return other == t })
	q.hasCompletedBatch = true
	clear(t.calls)
	t.calls = t.calls[:0]
	return t.isSent
}

// sendWaitingCalls sends the calls whose callers are still waiting when a connection is ready.
func (t *roundTrip) sendWaitingCalls() (replicationErr, err error) {
	for len(t.calls) > 0 {
		t.mergeCalls(t.calls, t.getMergeScope())
		for _, g := range t.groups {
			g.buildCommand(t)
		}
		if err = ErrClosed; !t.queue.isRefusingCalls() {
			replicationErr, err = t.executeCommands()
		}
		if !t.isAborted {
			for _, g := range t.groups {
				if !t.isSent && g.command.Err() == nil {
					g.command.SetErr(err)
				}
			}
			return replicationErr, err
		}
		t.resetGroups()
		t.queue.mu.Lock()
		t.calls, t.isAborted = slices.DeleteFunc(t.calls, isAbandoned), false
		t.queue.mu.Unlock()
	}
	return nil, nil
}

// getMergeScope asks the server only about a scope that this batch could use, since the answer may need a probe.
func (t *roundTrip) getMergeScope() MergeScope {
	first, desired := t.calls[0], ScopeKey
	probeKey := first.keys[0]
	for _, c := range t.calls[1:] {
		if c.Slot != first.Slot && c.Operation.hasMoreKeys && !t.queue.IsAsking {
			desired, probeKey = ScopeNode, c.keys[0]
			break
		}
		if desired == ScopeKey && c.keys[0] != probeKey {
			desired = ScopeSlot
		}
	}
	if desired == ScopeKey {
		return ScopeKey
	}
	return t.queue.Server.GetMergeScope(desired, probeKey)
}

func (t *roundTrip) executeCommands() (replicationErr, err error) {
	q, ctx := t.queue, context.Background()
	if len(t.groups) == 1 && q.Ack.Replicas == 0 && !q.IsAsking {
		return nil, q.Server.ProcessCommand(t.groups[0].command)
	}
	commands := make([]redis.Cmder, 0, len(t.groups)+1)
	for _, g := range t.groups {
		if q.IsAsking {
			commands = append(commands, redis.NewStatusCmd(ctx, "asking"))
		}
		commands = append(commands, g.command)
	}
	if q.Ack.Replicas == 0 {
		return nil, q.Server.ProcessPipeline(commands)
	}
	// WAIT counts only the writes of its own connection, so it must be in the same pipeline.
	wait := redis.NewIntCmd(ctx, "wait", q.Ack.Replicas, max(1, q.Ack.Timeout.Milliseconds()))
	err = q.Server.ProcessPipeline(append(commands, wait))
	if replicaCount := int(wait.Val()); replicaCount < q.Ack.Replicas {
		replicationErr = errors.Join(fmt.Errorf("%w: %d of %d within %v", ErrNotReplicated, replicaCount, q.Ack.Replicas, q.Ack.Timeout), wait.Err())
	}
	return replicationErr, err
}

// loadMissingScripts runs before callers get NOSCRIPT, so that their next attempt succeeds.
func (t *roundTrip) loadMissingScripts() {
	missing := map[string][]*group{} // by script name
	for _, g := range t.groups {
		if redis.HasErrorPrefix(g.command.Err(), "NOSCRIPT") {
			name := g.items[0].first.Operation.Script.Name
			missing[name] = append(missing[name], g)
		}
	}
	for name, groups := range missing {
		var keys []string
		for _, g := range groups {
			keys = append(keys, g.items[0].first.keys[0])
		}
		if err := t.queue.Server.LoadScript(name, keys); redis.IsPermissionError(err) || redis.IsOOMError(err) {
			for _, g := range groups {
				g.command.SetErr(err)
			}
		}
	}
}
