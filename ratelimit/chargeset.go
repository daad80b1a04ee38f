package ratelimit

import (
	"iter"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/core"
)

// A chargeSet is the layers of a request that one atomic call decides.
type chargeSet struct {
	checks  []*layerCheck
	call    *takeCall // nil if Redis was not called
	refusal Refusal
	delay   time.Duration
	// isGranted means that Redis took the charges and answered in time.
	isGranted bool
}

func (s *chargeSet) isShadow() bool { return s.checks[0].Shadow }

// getStoredCheck returns a check whose rule has a key in Redis, or nil.
func (s *chargeSet) getStoredCheck() *layerCheck {
	for _, check := range s.checks {
		if check.Limiter.rule.isStored() {
			return check
		}
	}
	return nil
}

// canAdd keeps each shadow layer alone, because its refusal must not stop the charges of other layers.
func (s *chargeSet) canAdd(added *layerCheck, isSharded bool) bool {
	if added.Shadow || s.isShadow() || len(s.checks) == MaxCharges {
		return false
	}
	return !slices.ContainsFunc(s.checks, func(check *layerCheck) bool {
		return check.hasSameKey(&added.Layer) || isSharded && !shareSlot(check.Limiter, added.Limiter)
	})
}

func shareSlot(a, b *Limiter) bool { return a.group != "" && a.group == b.group }

func isShardedClient(client *core.Client) bool {
	_, isCluster := client.GetRedis().(*redis.ClusterClient)
	return isCluster || client.IsRing()
}

func (d *Decision) partitionChecks(isSharded bool) {
	d.sets = d.inlineSets[:0]
	for i := range d.checks {
		check := &d.checks[i]
		if check.isExcluded {
			continue
		}
		index := slices.IndexFunc(d.sets, func(set chargeSet) bool { return set.canAdd(check, isSharded) })
		if index < 0 {
			index, d.sets = len(d.sets), append(d.sets, chargeSet{})
			if index == 0 {
				d.sets[0].checks = d.inlineMembers[:0]
			}
		}
		d.sets[index].checks = append(d.sets[index].checks, check)
	}
}

func (d *Decision) selectSets(hasLeakyBucket bool) iter.Seq[*chargeSet] {
	return func(yield func(*chargeSet) bool) {
		for i := range d.sets {
			if set := &d.sets[i]; slices.ContainsFunc(set.checks, isLeakyBucket) == hasLeakyBucket && !yield(set) {
				return
			}
		}
	}
}

func isLeakyBucket(check *layerCheck) bool { return check.Limiter.rule.algorithm == leakyBucket }
