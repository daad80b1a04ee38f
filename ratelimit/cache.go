package ratelimit

import (
	"context"
	"fmt"
	"hash/maphash"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/clock"
	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/keyname"
)

const (
	cacheShardCount    = 64
	maxEntriesPerShard = 256
	evictionSampleSize = 8
	maxCacheStaleness  = time.Minute
	cacheCloseTimeout  = time.Second
)

// LocalCache decides the requests of a hot subject in process, from state that is at most maxStaleness old (1ms to 1m).
//
// A refusal is repeated until its RetryAfter or maxStaleness has passed. A subject with frequent allowed requests leases
// a block of units, which Redis charges in advance; the unused units are refunded when the lease expires or the client
// closes. FixedWindow and quotas still never admit more than their limit. TokenBucket and SlidingCounter can admit a unit
// up to maxStaleness after it was charged, and at most a tenth of the period. SlidingLog and LeakyBucket cache only
// refusals, and InFlight caches nothing.
func LocalCache(maxStaleness time.Duration) Option {
	return func(l *Limiter) error {
		if maxStaleness < time.Millisecond || maxStaleness > maxCacheStaleness {
			return fmt.Errorf("%w: the local cache's maxStaleness must be from 1ms to 1m, not %v", ErrInvalidRule, maxStaleness)
		}
		l.cache = getLocalCache(l.getCore(), cacheID{l.name, maxStaleness})
		return nil
	}
}

// A localCache holds leases and refusals. A request never waits for it: a miss is an ordinary call, and the cache's own
// calls run in the background.
type localCache struct {
	client       *core.Client
	clock        clock.Clock
	maxStaleness time.Duration
	// epoch is the origin of the cache's timestamps, which are monotonic.
	epoch    time.Time
	hashSeed maphash.Seed

	watchOnce       sync.Once
	isClosed        atomic.Bool
	backgroundCalls sync.WaitGroup
	shards          [cacheShardCount]cacheShard
}

// A cacheShard has all the entries of a subject. Its mutex also guards their fields.
type cacheShard struct {
	mutex   sync.Mutex
	entries map[cacheKey]*cacheEntry
}

// A cacheKey includes the rule, so that state is never reused after WithRule or the stored policy has changed the rule.
type cacheKey struct {
	subject, group, tag string
	limit, capacity     int64
	alignOffset         time.Duration
	hasBan              bool
}

// A cacheID identifies the cache that limiters of one client share, so that calling New again does not leak one.
type cacheID struct {
	name         string
	maxStaleness time.Duration
}

type cacheRegistry struct {
	mutex  sync.Mutex
	caches map[cacheID]*localCache
}

func getLocalCache(client *core.Client, id cacheID) *localCache {
	registry := core.GetShared(client, func() *cacheRegistry { return &cacheRegistry{caches: map[cacheID]*localCache{}} })
	registry.mutex.Lock()
	defer registry.mutex.Unlock()
	cache := registry.caches[id]
	if cache == nil {
		cache = &localCache{
			client: client, clock: client.GetClock(), maxStaleness: id.maxStaleness,
			epoch: client.GetClock().Now(), hashSeed: maphash.MakeSeed(),
		}
		registry.caches[id] = cache
		client.AddCloseHook(cache.closeCache)
	}
	return cache
}

func (c *localCache) getTime() time.Duration { return c.clock.Now().Sub(c.epoch) }

func (c *localCache) getShard(subject string) *cacheShard {
	return &c.shards[maphash.String(c.hashSeed, subject)%cacheShardCount]
}

// lockEntry returns the entry of subject under l with its shard locked. It returns nil, without a lock, if the subject is
// invalid, the cache is closed, or no entry can be evicted.
func (c *localCache) lockEntry(l *Limiter, subject string, now time.Duration) *cacheEntry {
	if l.policy != nil {
		c.watchOnce.Do(func() { l.watchPolicy(c.invalidateSubject) })
	}
	key := cacheKey{subject, l.group, l.rule.tag, l.rule.limit, l.rule.capacity, l.rule.alignOffset, l.ban != nil}
	shard := c.getShard(subject)
	shard.mutex.Lock()
	entry := shard.entries[key]
	if c.isClosed.Load() || entry == nil && (keyname.ValidatePart("subject", subject) != nil || !shard.makeRoom()) {
		shard.mutex.Unlock()
		return nil
	}
	if entry == nil {
		// The caller's strings may be slices of a large or reused buffer.
		key.subject, key.group = strings.Clone(subject), strings.Clone(l.group)
		entry = &cacheEntry{cache: c, shard: shard, subject: key.subject, demand: demandMeter{startedAt: now}}
		shard.entries[key] = entry
	}
	entry.lastUsedAt = now
	return entry
}

// makeRoom reports whether an entry can be added. A full shard evicts the least recently used idle entry of a sample.
func (s *cacheShard) makeRoom() bool {
	if s.entries == nil {
		s.entries = map[cacheKey]*cacheEntry{}
	}
	if len(s.entries) < maxEntriesPerShard {
		return true
	}
	var oldest *cacheEntry
	var oldestKey cacheKey
	sampleCount := 0
	for key, entry := range s.entries {
		if entry.isIdle() && (oldest == nil || entry.lastUsedAt < oldest.lastUsedAt) {
			oldest, oldestKey = entry, key
		}
		if sampleCount++; sampleCount == evictionSampleSize {
			break
		}
	}
	if oldest == nil {
		return false
	}
	oldest.isEvicted = true
	delete(s.entries, oldestKey)
	return true
}

// visitEntries calls visit, with the shard locked, for each entry of subject, or for every entry if subject is empty.
func (c *localCache) visitEntries(subject string, visit func(*cacheEntry)) {
	visitShard := func(shard *cacheShard) {
		shard.mutex.Lock()
		defer shard.mutex.Unlock()
		for _, entry := range shard.entries {
			if subject == "" || entry.subject == subject {
				visit(entry)
			}
		}
	}
	if subject != "" {
		visitShard(c.getShard(subject))
		return
	}
	for i := range c.shards {
		visitShard(&c.shards[i])
	}
}

// invalidateSubject discards the leases and refusals of subject, or of every subject if it is empty.
func (c *localCache) invalidateSubject(subject string) {
	c.visitEntries(subject, func(entry *cacheEntry) {
		if entry.invalidateState(); subject != "" {
			entry.pendingRefusalCount = 0 // or they could start a new ban right after Unban
		}
	})
}

// startCall runs call in the background. The caller holds a shard's mutex, which orders it before the wait in closeCache.
func (c *localCache) startCall(call func(context.Context)) {
	c.backgroundCalls.Go(func() {
		ctx, cancel := context.WithTimeout(core.Detach(context.Background()), core.CleanupTimeout)
		defer cancel()
		call(ctx)
	})
}

// closeCache refunds every lease and reports the pending refusals. It waits for the replies, because a program usually
// closes its go-redis client next.
func (c *localCache) closeCache() {
	c.isClosed.Store(true)
	c.visitEntries("", func(entry *cacheEntry) {
		entry.invalidateState()
		entry.flushRefusals()
	})
	done := make(chan struct{})
	go func() {
		defer close(done)
		c.backgroundCalls.Wait()
	}()
	select {
	case <-done:
	case <-time.After(cacheCloseTimeout):
	}
}
