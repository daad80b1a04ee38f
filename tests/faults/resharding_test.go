package faults

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

// A migration moves one slot in the steps that redis-cli takes.
type migration struct {
	t        *testing.T
	slot     int
	from, to *testredis.Server
}

func beginMigration(t *testing.T, slot int, from, to *testredis.Server) migration {
	m := migration{t, slot, from, to}
	m.setSlotState(to, "importing", from)
	m.setSlotState(from, "migrating", to)
	return m
}

func (m migration) setSlotState(on *testredis.Server, state string, node *testredis.Server) {
	requireNoError(m.t, on.Admin.Do(m.t.Context(), "cluster", "setslot", m.slot, state, node.NodeID()).Err())
}

func (m migration) moveKeys() {
	host, port, _ := net.SplitHostPort(m.to.Addr)
	for {
		keys, err := m.from.Admin.ClusterGetKeysInSlot(m.t.Context(), m.slot, 1).Result()
		if requireNoError(m.t, err); len(keys) == 0 {
			return
		}
		requireNoError(m.t, m.from.Admin.Migrate(m.t.Context(), host, port, keys[0], 0, longTimeout).Err())
	}
}

func (m migration) end() {
	m.moveKeys()
	m.setSlotState(m.to, "node", m.to)
	m.setSlotState(m.from, "node", m.to)
}

func TestReshardingUnderLoad(t *testing.T) {
	t.Parallel()
	cluster := testredis.StartCluster(t, false, "cluster-node-timeout 15000")
	clients := []*loader.Client{cluster.Client(), cluster.Client()}
	moving := loadConfig{clients: clients, name: "moving", deadline: longTimeout}.start(t)
	unaffected := loadConfig{clients: clients, name: "beside", deadline: longTimeout}.start(t)
	finishBursts := startBursts(t, cluster, "moving", longTimeout)
	from, to := cluster.Masters[0], cluster.Masters[1]

	slots := map[int]bool{}
	for _, key := range from.Admin.Keys(t.Context(), "*moving*").Val() {
		slots[keyname.GetSlot(key)] = true
	}
	for slot := range slots {
		m := beginMigration(t, slot, from, to)
		time.Sleep(60 * time.Millisecond)
		m.moveKeys()
		time.Sleep(60 * time.Millisecond)
		m.end()
	}
	finishBursts((*load).finishWithoutFailures)
	unaffected.finishWithoutFailures()
	moving.finish()
	for _, c := range moving.listFailures() {
		// Redis runs nothing on several keys while some have moved, which can outlast a call's retry timeout.
		if !strings.Contains(c.err.Error(), "TRYAGAIN") {
			t.Errorf("%s: %v", c.family, c.err)
		}
	}
	t.Logf("%d slots moved, and %d of %d calls to them failed", len(slots), len(moving.listFailures()), len(moving.calls))
}

// The node that a slot is leaving lets no script write a key that it has just deleted.
func TestLockChangesStoredFormInAMigratingSlot(t *testing.T) {
	t.Parallel()
	cluster, ctx := testredis.StartCluster(t, false, "cluster-node-timeout 15000"), t.Context()
	client := cluster.Client()
	newMutex := func(baseName string) *lock.Mutex {
		return lock.NewMutex(client, loadConfig{}.findName(baseName, buildLockKey), lock.Lease(time.Minute))
	}
	migrate := func(m *lock.Mutex) migration {
		return beginMigration(t, keyname.GetSlot(buildLockKey(m.Name())), cluster.Masters[0], cluster.Masters[1])
	}

	mutex := newMutex("gains a waiter")
	held, err := mutex.Lock(ctx)
	requireNoError(t, err)
	m := migrate(mutex)
	next := make(chan error, 1)
	go func() { next <- mutex.Do(ctx, func(context.Context) error { return nil }) }()
	if err := <-next; err == nil || !strings.Contains(err.Error(), "TRYAGAIN") {
		t.Fatalf("a second caller got %v", err)
	}
	m.end()
	if _, err := mutex.TryLock(ctx); !errors.Is(err, lock.ErrHeld) {
		t.Fatalf("the holder was lost in the migration: %v", err)
	}
	requireNoError(t, held.Unlock(ctx))

	mutex = newMutex("loses its last waiter")
	held, err = mutex.Lock(ctx)
	requireNoError(t, err)
	go func() { next <- mutex.Do(ctx, func(context.Context) error { return nil }) }()
	testredis.WaitUntil(t, "the waiter is queued", func() bool {
		status, _ := lock.Inspect(ctx, client, mutex.Name())
		return status.WaiterCount == 1
	})
	migrate(mutex)
	requireNoError(t, errors.Join(held.Unlock(ctx), <-next))
}

func TestAcknowledgedCallsFollowAMigratingSlot(t *testing.T) {
	t.Parallel()
	cluster, ctx := testredis.StartCluster(t, true, "cluster-node-timeout 15000"), t.Context()
	name := loadConfig{}.findName("acked", buildLockKey)
	mutex := lock.NewMutex(cluster.Client(), name, lock.Replicas(1, 3*time.Second))
	beginMigration(t, keyname.GetSlot(buildLockKey(name)), cluster.Masters[0], cluster.Masters[1])
	requireNoError(t, mutex.Do(ctx, func(context.Context) error { return nil }))

	cluster.Replicas[1].Pause()
	_, err := lock.NewMutex(cluster.Client(), name, lock.Replicas(1, 50*time.Millisecond)).Lock(ctx)
	if !errors.Is(err, loader.ErrNotReplicated) {
		t.Errorf("without the replica of the slot's new master: %v", err)
	}
}
