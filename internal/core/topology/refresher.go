package topology

import (
	"context"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/keyname"
)

const (
	minRefreshInterval = 200 * time.Millisecond
	// If a node has not replied after hedgeDelay, the next node is queried too.
	hedgeDelay = 100 * time.Millisecond
	// After slotMapTTL go-redis's own map is current. It closes its client of a removed node only after a minute.
	slotMapTTL = 30 * time.Second
)

// A slotMap is one node's reply to CLUSTER SLOTS.
type slotMap struct {
	nodes map[string]*redis.Client // by address
	// masters is nil for a slot that has no master, or whose master go-redis does not list.
	masters    [keyname.SlotCount]*redis.Client
	isMaster   map[redis.UniversalClient]bool
	isComplete bool // every slot has a master
}

// A slotRefresher reads a cluster's slots for as long as refreshes are requested. go-redis does so too, but queries
// one node at a time, so an unresponsive master hides its successor for a whole read timeout.
type slotRefresher struct {
	cluster *redis.ClusterClient
	// current is nil unless a refresh was requested within slotMapTTL.
	current                atomic.Pointer[slotMap]
	isRequested, isRunning atomic.Bool
	pendingQueries         sync.Map    // by node
	reloadTimer            *time.Timer // owned by the goroutine that set isRunning
}

func (s *slotRefresher) requestRefresh() {
	s.isRequested.Store(true)
	if s.isRunning.CompareAndSwap(false, true) {
		go s.runRefreshLoop()
	}
}

func (s *slotRefresher) runRefreshLoop() {
	for s.isRequested.Swap(false) {
		s.cluster.ReloadState(context.Background())
		s.publishSlotMap(s.querySlotMap())
		time.Sleep(minRefreshInterval)
	}
	s.isRunning.Store(false)
	if s.isRequested.Load() {
		s.requestRefresh()
	}
}

// publishSlotMap makes go-redis reload once more before slots expires, because its last reload may have been too early.
func (s *slotRefresher) publishSlotMap(slots *slotMap) {
	s.current.Store(slots)
	if s.reloadTimer != nil {
		s.reloadTimer.Stop()
	}
	s.reloadTimer = time.AfterFunc(slotMapTTL/2, func() {
		s.cluster.ReloadState(context.Background())
		time.AfterFunc(slotMapTTL/2, func() { s.current.CompareAndSwap(slots, nil) })
	})
}

// querySlotMap returns the first reply that it gets, or nil.
func (s *slotRefresher) querySlotMap() *slotMap {
	if s.cluster.Options().ClusterSlots != nil {
		return nil // the program assigns the slots, and the servers may not know them
	}
	nodes := s.listKnownNodes()
	replies := make(chan []redis.ClusterSlot, len(nodes))
	for node := range maps.Values(nodes) { // in random order
		if _, isPending := s.pendingQueries.LoadOrStore(node, true); isPending {
			continue
		}
		go func() {
			defer s.pendingQueries.Delete(node)
			replies <- node.ClusterSlots(context.Background()).Val() //nolint:staticcheck // Redis 6.2 has no CLUSTER SHARDS
		}()
		select {
		case ranges := <-replies:
			if len(ranges) > 0 {
				return newSlotMap(nodes, ranges)
			}
		case <-time.After(hedgeDelay):
		}
	}
	return nil
}

// listKnownNodes returns go-redis's clients by address. It does no I/O: under a context that has cancelled, go-redis
// answers from what it knows.
func (s *slotRefresher) listKnownNodes() map[string]*redis.Client {
	cancelled, cancel := context.WithCancel(context.Background())
	cancel()
	var mu sync.Mutex
	nodes := map[string]*redis.Client{}
	_ = s.cluster.ForEachShard(cancelled, func(_ context.Context, node *redis.Client) error {
		mu.Lock()
		defer mu.Unlock()
		nodes[node.Options().NodeAddress] = node
		return nil
	})
	return nodes
}

func newSlotMap(nodes map[string]*redis.Client, ranges []redis.ClusterSlot) *slotMap {
	slots, assignedCount := &slotMap{nodes: nodes, isMaster: map[redis.UniversalClient]bool{}}, 0
	for _, r := range ranges {
		if len(r.Nodes) == 0 || nodes[r.Nodes[0].Addr] == nil {
			continue
		}
		master := nodes[r.Nodes[0].Addr]
		slots.isMaster[master] = true
		for slot := max(r.Start, 0); slot <= min(r.End, keyname.SlotCount-1); slot++ {
			slots.masters[slot] = master
			assignedCount++
		}
	}
	slots.isComplete = assignedCount == keyname.SlotCount
	return slots
}
