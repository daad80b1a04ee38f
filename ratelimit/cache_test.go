package ratelimit

import (
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
)

func TestLocalCacheIsBoundedUnderDistinctSubjects(t *testing.T) {
	t.Parallel()
	const maxEntryCount, callerCount = cacheShardCount * maxEntriesPerShard, 128
	limiter, err := New(testredis.Start(t).Client(), "api", FixedWindow(1, time.Hour), LocalCache(time.Minute))
	if err != nil {
		t.Fatal(err)
	}
	var group sync.WaitGroup
	for caller := range callerCount {
		group.Go(func() {
			for i := caller; i < 2*maxEntryCount; i += callerCount {
				for _, isAllowed := range []bool{true, false} {
					if result, err := limiter.Allow(t.Context(), strconv.Itoa(i)); err != nil || result.Allowed != isAllowed {
						t.Errorf("subject %d: got %+v, %v; expected Allowed %v", i, result, err, isAllowed)
						return
					}
				}
			}
		})
	}
	group.Wait()
	entryCount := 0
	limiter.cache.visitEntries("", func(*cacheEntry) { entryCount++ })
	if entryCount != maxEntryCount {
		t.Errorf("the cache has %d entries, expected %d", entryCount, maxEntryCount)
	}
}
