package policystore

import (
	"context"
	"strconv"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/internal/keyname"
)

// maxPendingSubjects bounds memory and the size of a call. A subject that is refused often is likely to be among
// the first that are refused after a flush.
const maxPendingSubjects = 1000

// refusalCounter counts refusals in memory between two flushes.
type refusalCounter struct {
	mu     sync.Mutex
	counts map[Subject]int64
}

func (c *refusalCounter) add(subject Subject, count int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.counts == nil {
		c.counts = map[Subject]int64{}
	}
	if len(c.counts) < maxPendingSubjects || c.counts[subject] > 0 {
		c.counts[subject] += count
	}
}

// flush drops the counts if the call fails, since they are only statistics.
func (c *refusalCounter) flush(ctx context.Context, store Store) {
	c.mu.Lock()
	counts := c.counts
	c.counts = nil
	c.mu.Unlock()
	args := []any{"ADD"}
	for subject, count := range counts {
		args = append(args, "SUBJECT", subject.String(), count)
	}
	if len(counts) > 0 {
		_, _ = store.client.Call(ctx, "refusals", []string{store.buildRefusalsKey(0)}, args...)
	}
}

func (s Store) buildRefusalsKey(age time.Duration) string {
	hour := s.client.GetClock().Now().Add(-age).Unix() / 3600
	return keyname.BuildKeyPrefix(s.client.GetPrefix(), "refusals", "", s.name) + ":" + strconv.FormatInt(hour, 10)
}

// ReadRefusals returns the sum of the highest refusal counts of the current and the previous hour.
func (s Store) ReadRefusals(ctx context.Context) (map[Subject]int64, error) {
	counts := map[Subject]int64{}
	for _, key := range []string{s.buildRefusalsKey(time.Hour), s.buildRefusalsKey(0)} {
		reply, err := s.client.Call(ctx, "refusals", []string{key}, "TOP")
		if err != nil {
			return nil, err
		}
		for list := reply.List(field.RankingCounts); len(list) >= 2; list = list[2:] {
			subject, _ := list[0].(string)
			count, _ := list[1].(int64)
			counts[parseSubject(subject)] += count
		}
	}
	return counts, nil
}
