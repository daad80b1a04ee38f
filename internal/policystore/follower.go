package policystore

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/core"
)

// pollInterval alone meets the promised delay of 1 s, because pub/sub messages can be lost.
const pollInterval = 500 * time.Millisecond

// DefaultField holds the rule that a service passed to ratelimit.New. Only tools read it.
var DefaultField = Field{KindDefault, Subject{Name: "rule"}}

// Follower keeps an in-process copy of a store current, until the client closes.
type Follower struct {
	store Store
	// apply receives changed entries, or with isSnapshot all entries. Calls do not overlap.
	apply     func(entries []Entry, isSnapshot bool)
	refusals  refusalCounter
	isLoaded  atomic.Bool
	isFailing atomic.Bool
	// clockOffsetMs is the server's time minus the client's.
	clockOffsetMs atomic.Int64
	wake          chan struct{}
	stopped       chan struct{}

	mu        sync.Mutex
	nextRound *syncRound
	// defaultRule is written once per process and per lost store, so that two deployments do not compete.
	defaultRule     string
	isDefaultStored bool

	cursor string // only run uses it
}

// A syncRound is one attempt to catch up. err is valid once done is closed.
type syncRound struct {
	done chan struct{}
	err  error
}

// NewFollower returns a follower that does nothing until Start.
func (s Store) NewFollower(apply func(entries []Entry, isSnapshot bool)) *Follower {
	return &Follower{
		store: s, apply: apply, wake: make(chan struct{}, 1), stopped: make(chan struct{}),
		nextRound: &syncRound{done: make(chan struct{})},
	}
}

// Start loads and follows the store in the background.
func (f *Follower) Start() { go f.run() }

// IsLoaded reports whether apply has received a snapshot.
func (f *Follower) IsLoaded() bool { return f.isLoaded.Load() }

// IsFailing reports whether the last attempt to read the store failed.
func (f *Follower) IsFailing() bool { return f.isFailing.Load() }

// GetServerTimeMs estimates the server's Unix time without I/O.
func (f *Follower) GetServerTimeMs() int64 {
	return f.store.client.GetClock().Now().UnixMilli() + f.clockOffsetMs.Load()
}

// CountRefusals adds count to the refusals of subject. They reach Redis with the next poll.
func (f *Follower) CountRefusals(subject Subject, count int64) { f.refusals.add(subject, count) }

// RegisterDefault stores ruleText under DefaultField, in the background.
func (f *Follower) RegisterDefault(ruleText string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.defaultRule != ruleText {
		f.defaultRule, f.isDefaultStored = ruleText, false
		f.requestRound()
	}
}

// Sync returns once the copy has every change that was made before the call.
func (f *Follower) Sync(ctx context.Context) error {
	f.mu.Lock()
	round := f.nextRound
	f.mu.Unlock()
	f.requestRound()
	select {
	case <-round.done:
		return round.err
	case <-f.stopped:
		return core.ErrClosed
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (f *Follower) requestRound() {
	select {
	case f.wake <- struct{}{}:
	default:
	}
}

func (f *Follower) run() {
	defer close(f.stopped)
	client, ctx := f.store.client, context.Background()
	defer client.GetSubscriber().Subscribe(f.store.key, core.ChannelHandler{
		OnMessage:     func(string) { f.requestRound() },
		OnStateChange: func(bool) { f.requestRound() },
	})()
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	for {
		if err := f.runRound(ctx); errors.Is(err, redis.ErrClosed) && client.GetCloseError() != nil {
			return
		}
		select {
		case <-f.wake:
		case <-ticker.C:
			if !f.IsFailing() {
				f.refusals.flush(ctx, f.store)
			}
		case <-client.GetClosedChannel():
			return
		}
	}
}

func (f *Follower) runRound(ctx context.Context) error {
	f.mu.Lock()
	round := f.nextRound
	f.nextRound = &syncRound{done: make(chan struct{})}
	f.mu.Unlock()
	defer close(round.done)

	err := f.catchUp(ctx)
	if err == nil {
		f.storeDefault(ctx)
	} else {
		round.err = fmt.Errorf("reading the policy of %q: %w", f.store.name, err)
		if !f.IsFailing() && f.store.client.GetCloseError() == nil {
			f.store.client.GetLogger().Warn("sluice: cannot read the stored policy; the last known policy applies", "limiter", f.store.name, "error", err)
		}
	}
	f.isFailing.Store(err != nil)
	return err
}

func (f *Follower) catchUp(ctx context.Context) error {
	startedAtMs := f.store.client.GetClock().Now().UnixMilli()
	if f.IsLoaded() {
		changes, err := f.store.readChanges(ctx, f.cursor)
		if err != nil {
			return err
		}
		if changes.status == statusCurrent {
			f.updateClockOffset(startedAtMs, changes.timeMs)
			if f.cursor = changes.cursor; len(changes.entries) > 0 {
				f.apply(changes.entries, false)
			}
			return nil
		}
	}
	snapshot, err := f.store.ReadSnapshot(ctx)
	if err != nil {
		return err
	}
	_, hasDefault := snapshot.Entries[DefaultField]
	if delete(snapshot.Entries, DefaultField); len(snapshot.Entries) == 0 && f.cursor != "0" && f.IsLoaded() && f.store.client.IsRing() {
		return errors.New("the ring has moved the policy's key to a shard that does not have it")
	}
	f.mu.Lock()
	isLost := f.isDefaultStored && !hasDefault
	f.isDefaultStored = f.isDefaultStored && hasDefault
	f.mu.Unlock()
	if isLost {
		f.store.client.GetLogger().Warn("sluice: Redis has lost the stored policy", "limiter", f.store.name, "key", f.store.key)
	}
	f.updateClockOffset(startedAtMs, snapshot.TimeMs)
	f.apply(slices.Collect(maps.Values(snapshot.Entries)), true)
	f.cursor = snapshot.cursor
	f.isLoaded.Store(true)
	return nil
}

// updateClockOffset makes the least change that places serverTimeMs between startedAtMs and now.
func (f *Follower) updateClockOffset(startedAtMs, serverTimeMs int64) {
	nowMs := f.store.client.GetClock().Now().UnixMilli()
	f.clockOffsetMs.Store(min(max(f.clockOffsetMs.Load(), serverTimeMs-nowMs), serverTimeMs-startedAtMs))
}

// storeDefault leaves a failure to the next round: no decision depends on the entry.
func (f *Follower) storeDefault(ctx context.Context) {
	f.mu.Lock()
	ruleText, isStored := f.defaultRule, f.isDefaultStored
	f.mu.Unlock()
	if isStored || ruleText == "" {
		return
	}
	if _, err := f.store.Apply(ctx, Write{Entry: Entry{Field: DefaultField, Value: ruleText}}); err == nil {
		f.mu.Lock()
		f.isDefaultStored = f.defaultRule == ruleText
		f.mu.Unlock()
	}
}
