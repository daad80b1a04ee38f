package faults

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

// maxRecoveryTime bounds the time from a promotion to the first successful call, with a margin for a loaded machine.
const maxRecoveryTime = 4 * time.Second

// A deployment is a master that will fail, and the replica that will replace it.
type deployment struct {
	master, replica *testredis.Server
	client          func(...loader.Option) *loader.Client
	cluster         *testredis.Cluster // nil under Sentinel
}

func TestFailover(t *testing.T) {
	t.Parallel()
	for kind, deploy := range map[string]func(*testing.T) deployment{
		"sentinel": func(t *testing.T) deployment {
			f := testredis.StartFailover(t)
			return deployment{f.Master, f.Replica, f.Client, nil}
		},
		"cluster": func(t *testing.T) deployment {
			c := testredis.StartCluster(t, true, "cluster-node-timeout 2000", "cluster-replica-validity-factor 0")
			// A cluster tells clients of a replica only once that has been sent something.
			requireNoError(t, c.Masters[0].Admin.Set(t.Context(), "b", "", time.Minute).Err())
			for _, node := range append(c.Masters, c.Replicas...) {
				testredis.WaitUntil(t, "the replica is announced", func() bool {
					//nolint:staticcheck // Redis 6.2 has no CLUSTER SHARDS
					return strings.Contains(fmt.Sprint(node.Admin.ClusterSlots(t.Context()).Val()), c.Replicas[0].Addr)
				})
			}
			return deployment{c.Masters[0], c.Replicas[0], c.Client, c}
		},
	} {
		for fault, fail := range map[string]func(*testredis.Server){"killed": (*testredis.Server).Kill, "frozen": (*testredis.Server).Pause} {
			t.Run(kind+"/"+fault, func(t *testing.T) {
				t.Parallel()
				deploy(t).failOver(t, fail)
			})
		}
	}
}

func (d deployment) failOver(t *testing.T, fail func(*testredis.Server)) {
	ctx := t.Context()
	loads := map[string]*load{
		"with deadlines": loadConfig{clients: []*loader.Client{d.client(), d.client()}, name: "deadline", deadline: shortTimeout}.start(t),
		// Nothing times out here, so nothing but Sluice itself can notice a frozen master.
		"without": loadConfig{clients: []*loader.Client{d.client()}, name: "endless"}.start(t),
	}
	finishBursts := func(func(*load)) {}
	if d.cluster != nil {
		finishBursts = startBursts(t, d.cluster, "failover", shortTimeout)
	}
	handOff := queueBehindHolder(t, d)
	checkGrants := collectAcknowledgedGrants(t, d.client())

	// The replica misses the master's last writes.
	disconnectedAt := time.Now()
	d.replica.Pause()
	requireNoError(t, d.master.Admin.ClientKillByFilter(ctx, "type", "replica").Err())
	time.Sleep(200 * time.Millisecond)
	fail(d.master)
	d.replica.Resume()
	testredis.WaitUntil(t, "the replica is promoted", func() bool {
		return strings.Contains(d.replica.Admin.Info(ctx, "replication").Val(), "role:master")
	})
	promoted := time.Now()

	for name, load := range loads {
		elapsed := load.waitUntilServed(promoted)
		t.Logf("calls %s succeed after the new master: %v", name, elapsed)
		if maxDuration := slices.Max(slices.Collect(maps.Values(elapsed))); maxDuration > maxRecoveryTime {
			t.Errorf("calls %s took %v to find the new master", name, maxDuration)
		}
	}
	t.Log("a waiter from before woke after", handOff())
	checkGrants()
	finishAfterDataLoss := func(l *load) {
		l.dataLoss = &interval{disconnectedAt.Add(-lease), promoted}
		l.finish()
	}
	for _, load := range loads {
		finishAfterDataLoss(load)
	}
	finishBursts(finishAfterDataLoss)
}

// queueBehindHolder leaves a waiter behind a holder. handOff unlocks, and returns the time until the waiter acquired.
// Its heartbeat is too long for polling to do that: it needs a message, or to detect that its subscription is down.
func queueBehindHolder(t *testing.T, d deployment) (handOff func() time.Duration) {
	ctx, name := t.Context(), loadConfig{}.findName("queue", buildLockKey)
	options := []lock.Option{lock.Lease(5 * time.Minute), lock.Heartbeat(5 * time.Minute)}
	holder, waiter := d.client(), d.client()
	held, err := lock.NewMutex(holder, name, options...).Lock(ctx)
	requireNoError(t, err)
	acquired := make(chan error, 1)
	go func() {
		acquired <- lock.NewMutex(waiter, name, options...).Do(ctx, func(context.Context) error { return nil })
	}()
	testredis.WaitUntil(t, "the waiter is queued", func() bool {
		status, _ := lock.Inspect(ctx, holder, name)
		return status.WaiterCount == 1
	})
	return func() time.Duration {
		testredis.WaitUntil(t, "the holder has unlocked", func() bool {
			ctx, cancel := context.WithTimeout(ctx, shortTimeout)
			defer cancel()
			return held.Unlock(ctx) == nil
		})
		unlocked := time.Now()
		select {
		case err := <-acquired:
			requireNoError(t, err)
		case <-time.After(longTimeout):
			t.Error("the waiter did not acquire the lock within longTimeout")
		}
		return time.Since(unlocked).Round(time.Millisecond)
	}
}

// collectAcknowledgedGrants keeps taking new locks and claims that the replica must confirm. check expects each
// that was granted to be held still.
func collectAcknowledgedGrants(t *testing.T, client *loader.Client) (check func()) {
	const longDuration, ackTimeout = 10 * time.Minute, 50 * time.Millisecond
	guard := mustGet(dedupe.New(client, "acked", dedupe.Lease(longDuration), dedupe.Replicas(1, ackTimeout)))
	var locks, claims []string
	grant := func(ctx context.Context, number int) {
		ctx, cancel := context.WithTimeout(ctx, shortTimeout)
		defer cancel()
		name := loadConfig{}.findName(fmt.Sprint("acked", number), buildLockKey)
		if _, err := lock.NewMutex(client, name, lock.FixedLease(longDuration), lock.Replicas(1, ackTimeout)).TryLock(ctx); err == nil {
			locks = append(locks, name)
		}
		id := loadConfig{}.findName(name, func(id string) string { return dedupe.Key(loader.DefaultPrefix, "acked", id) })
		if _, err := guard.Claim(ctx, id, nil); err == nil {
			claims = append(claims, id)
		}
	}
	number := 0
	testredis.WaitUntil(t, "the replica confirms grants", func() bool {
		number++
		grant(t.Context(), number)
		return len(locks) > 5 && len(claims) > 5
	})
	collecting, stop := context.WithCancel(t.Context())
	var collector sync.WaitGroup
	collector.Go(func() {
		for collecting.Err() == nil {
			number++
			grant(collecting, number)
			sleepRandomDuration()
		}
	})
	return func() {
		stop()
		collector.Wait()
		for _, name := range locks {
			if status, err := lock.Inspect(t.Context(), client, name); status.HolderCount != 1 {
				t.Errorf("the lock %s was confirmed, and is lost: %v", name, err)
			}
		}
		for _, id := range claims {
			if _, err := mustGet(dedupe.New(client, "acked")).Claim(t.Context(), id, nil); !errors.Is(err, dedupe.ErrInProgress) {
				t.Errorf("the claim %s was confirmed, and is lost: %v", id, err)
			}
		}
	}
}
