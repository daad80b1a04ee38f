package ratelimit

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/loader"
)

const (
	maxLedgerEntries = 1 << 16
	// Usage is summed per subject over this fraction of the rule's period.
	ledgerSlotsPerPeriod = 16
	maxConcurrentCharges = 256
)

// A usageLedger holds the units that were admitted without Redis, until they have been charged to it.
type usageLedger struct {
	client   *core.Client
	fallback *fallbackLimiter

	mutex      sync.Mutex
	entries    map[usageKey]usageEntry
	isFlushing bool
}

// A usageKey never spans two windows of the rule.
type usageKey struct {
	bucketID  uint64
	slot      int64
	windowEnd time.Duration
}

type usageEntry struct {
	Charge
	usedAt time.Time // of the earliest unit
}

func newUsageLedger(client *core.Client, fallback *fallbackLimiter) *usageLedger {
	return &usageLedger{client: client, fallback: fallback, entries: map[usageKey]usageEntry{}}
}

func (l *usageLedger) addUsage(check *layerCheck, units int64, usedAt time.Time) {
	rule := &check.Limiter.rule
	if units <= 0 || !rule.isStored() || rule.holdsSlots() {
		return
	}
	key := usageKey{check.getBucketID(), usedAt.UnixNano() / int64(rule.period/ledgerSlotsPerPeriod), check.windowEnd}
	l.fallback.addPendingCount(key.bucketID, 1)
	l.storeEntry(key, usageEntry{check.Limiter.Charge(check.Subject, units), usedAt})
}

// storeEntry takes over one pendingCount of the entry's bucket.
func (l *usageLedger) storeEntry(key usageKey, entry usageEntry) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	stored, isStored := l.entries[key]
	if isStored || len(l.entries) == maxLedgerEntries {
		l.fallback.addPendingCount(key.bucketID, -1)
		if !isStored {
			return
		}
		entry.units = min(entry.units+stored.units, maxUnits)
		entry.usedAt = slices.MinFunc([]time.Time{entry.usedAt, stored.usedAt}, time.Time.Compare)
	}
	l.entries[key] = entry
	if !l.isFlushing {
		l.isFlushing = true
		go l.flushUntilEmpty()
	}
}

func (l *usageLedger) flushUntilEmpty() {
	for {
		select {
		case <-time.After(probeInterval):
		case <-l.client.GetClosedChannel():
			return
		}
		l.mutex.Lock()
		entries := maps.Clone(l.entries)
		l.isFlushing = len(entries) > 0
		l.mutex.Unlock()
		if len(entries) == 0 {
			return
		}
		l.flushEntries(entries)
	}
}

// flushEntries charges the entries of every node that answers. It probes each node with a read first, because
// a charge whose outcome is unknown cannot be sent again.
func (l *usageLedger) flushEntries(entries map[usageKey]usageEntry) {
	ctx, cancel := context.WithTimeout(context.Background(), core.CleanupTimeout)
	defer cancel()
	keysByNode := map[redis.UniversalClient][]usageKey{}
	now := l.client.GetClock().Now()
	for key, entry := range entries {
		if rule := &entry.limiter.rule; now.Sub(entry.usedAt) > 2*max(rule.period, rule.getRefillTime(float64(rule.capacity))) {
			l.removeEntry(key) // no longer counts under any algorithm
			l.fallback.addPendingCount(key.bucketID, -1)
			continue
		}
		node := locateNode(ctx, l.client, entry.Charge)
		keysByNode[node] = append(keysByNode[node], key)
	}
	var nodes sync.WaitGroup
	for _, keys := range keysByNode {
		nodes.Go(func() {
			probe := entries[keys[0]]
			if _, err := probe.limiter.Peek(ctx, probe.subject); !isRedisFailure(err) {
				l.chargeEntries(keys)
			}
		})
	}
	nodes.Wait()
}

// chargeEntries stops after the first chunk of keys in which Redis fails.
func (l *usageLedger) chargeEntries(keys []usageKey) {
	for chunk := range slices.Chunk(keys, maxConcurrentCharges) {
		errs := make([]error, len(chunk))
		var calls sync.WaitGroup
		for i, key := range chunk {
			calls.Go(func() { errs[i] = l.chargeEntry(key) })
		}
		if calls.Wait(); slices.ContainsFunc(errs, isRedisFailure) {
			return
		}
	}
}

func (l *usageLedger) chargeEntry(key usageKey) error {
	entry := l.removeEntry(key)
	_, err := chargePastUsage(context.Background(), entry.Charge, entry.usedAt)
	if isRedisFailure(err) && !errors.Is(err, loader.ErrUnknownOutcome) {
		l.storeEntry(key, entry)
	} else {
		l.fallback.addPendingCount(key.bucketID, -1)
	}
	return err
}

func (l *usageLedger) removeEntry(key usageKey) usageEntry {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	defer delete(l.entries, key)
	return l.entries[key]
}

// isRedisFailure reports whether a later attempt may succeed.
func isRedisFailure(err error) bool {
	return err != nil && !isMisuse(err) && !errors.Is(err, loader.ErrBadState)
}
