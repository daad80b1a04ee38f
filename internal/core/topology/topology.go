// Package topology finds the server that holds a key, behind any kind of go-redis client.
package topology

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/singleflight"

	"github.com/sluice/sluice/internal/keyname"
)

// ErrCrossSlot is the error for keys that cannot be reached in one atomic call.
var ErrCrossSlot = errors.New("sluice: the keys of one call must share a cluster slot")

// Topology maps keys to nodes.
type Topology struct {
	rdb       redis.UniversalClient
	refresher *slotRefresher // nil unless rdb is a cluster client

	// isDiscovered is set once go-redis has read the cluster's slots. From then on a lookup does not block.
	isDiscovered atomic.Bool
	discovery    singleflight.Group
}

// New does no I/O.
func New(rdb redis.UniversalClient) *Topology {
	t := &Topology{rdb: rdb}
	if cluster, isCluster := rdb.(*redis.ClusterClient); isCluster {
		t.refresher = &slotRefresher{cluster: cluster}
	}
	return t
}

// IsCluster reports whether the go-redis client is a cluster client.
func (t *Topology) IsCluster() bool { return t.refresher != nil }

// LocateKeys returns the node that serves keys, and their slot, which is 0 outside a cluster.
func (t *Topology) LocateKeys(ctx context.Context, keys []string) (node redis.UniversalClient, slot int, err error) {
	switch rdb := t.rdb.(type) {
	case *redis.ClusterClient:
		if slot, err = getCommonSlot(keys); err == nil && !t.isDiscovered.Load() {
			err = t.discoverSlots(ctx, rdb)
		}
		if err != nil {
			return nil, 0, err
		}
		if slots := t.refresher.current.Load(); slots != nil && slots.masters[slot] != nil {
			return slots.masters[slot], slot, nil
		}
		node, err = rdb.MasterForKey(ctx, keys[0])
		return node, slot, err
	case *redis.Ring:
		if err := CheckSameHashTag(keys); err != nil {
			return nil, 0, err
		}
		node, err = rdb.GetShardClientForKey(keys[0])
		return node, 0, err
	default:
		return rdb, 0, nil
	}
}

// GetKnownMaster returns the cluster master that serves key, without I/O. It returns nil if the client is not a
// cluster client or the master is unknown.
func (t *Topology) GetKnownMaster(key string) redis.UniversalClient {
	if !t.isDiscovered.Load() {
		return nil
	}
	node, _, err := t.LocateKeys(context.Background(), []string{key})
	if err != nil {
		return nil
	}
	return node
}

func getCommonSlot(keys []string) (int, error) {
	slot := keyname.GetSlot(keys[0])
	for _, key := range keys[1:] {
		if keyname.GetSlot(key) != slot {
			return 0, fmt.Errorf("%w: %q and %q", ErrCrossSlot, keys[0], key)
		}
	}
	return slot, nil
}

// CheckSameHashTag returns ErrCrossSlot unless all keys have the same hash tag.
func CheckSameHashTag(keys []string) error {
	for _, key := range keys[1:] {
		if keyname.GetHashTag(key) != keyname.GetHashTag(keys[0]) {
			return fmt.Errorf("%w: %q and %q", ErrCrossSlot, keys[0], key)
		}
	}
	return nil
}

// discoverSlots reads the cluster's slots on another goroutine, because go-redis does not return when ctx ends.
func (t *Topology) discoverSlots(ctx context.Context, cluster *redis.ClusterClient) error {
	finished := t.discovery.DoChan("", func() (any, error) {
		_, err := cluster.MasterForKey(context.Background(), "")
		if err == nil {
			t.isDiscovered.Store(true)
		}
		return nil, err
	})
	select {
	case result := <-finished:
		return result.Err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// RequestRefresh has a cluster's slots read again, in the background.
func (t *Topology) RequestRefresh() {
	if t.isDiscovered.Load() {
		t.refresher.requestRefresh()
	}
}

// OwnsNoSlots reports whether the latest refresh found that node serves no slot of the cluster.
func (t *Topology) OwnsNoSlots(node redis.UniversalClient) bool {
	if !t.IsCluster() || node == t.rdb {
		return false
	}
	slots := t.refresher.current.Load()
	return slots != nil && slots.isComplete && !slots.isMaster[node]
}

// FindNode returns the node at the address in a MOVED or ASK reply, or nil if go-redis does not list it.
func (t *Topology) FindNode(address string) *redis.Client {
	if !t.isDiscovered.Load() {
		return nil
	}
	// Redis writes an IPv6 address without brackets.
	if host, port, hasPort := strings.CutLast(address, ":"); hasPort {
		address = net.JoinHostPort(strings.Trim(host, "[]"), port)
	}
	if slots := t.refresher.current.Load(); slots != nil {
		return slots.nodes[address]
	}
	return t.refresher.listKnownNodes()[address]
}

// Node is one server.
type Node struct {
	Client  redis.UniversalClient
	Address string
}

// ListNodes returns, in order of address, every master of a cluster, every live shard of a ring, or the one server.
func (t *Topology) ListNodes(ctx context.Context) ([]Node, error) {
	var mu sync.Mutex
	var nodes []Node
	appendNode := func(_ context.Context, client *redis.Client) error {
		mu.Lock()
		defer mu.Unlock()
		nodes = append(nodes, Node{client, client.Options().Addr})
		return nil
	}
	var err error
	switch rdb := t.rdb.(type) {
	case *redis.ClusterClient:
		err = rdb.ForEachMaster(ctx, appendNode)
	case *redis.Ring:
		err = rdb.ForEachShard(ctx, appendNode)
	case *redis.Client:
		err = appendNode(ctx, rdb)
	default:
		nodes = []Node{{rdb, "redis"}}
	}
	if err == nil && nodes == nil {
		err = errors.New("sluice: no Redis node is up")
	}
	slices.SortFunc(nodes, func(a, b Node) int { return cmp.Compare(a.Address, b.Address) })
	return nodes, err
}
