package loader_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
)

func TestEveryKindOfClientLoadsWhatIsMissing(t *testing.T) {
	t.Parallel()
	for name, deploy := range map[string]func(*testing.T) (*loader.Client, []*testredis.Server){
		"standalone": func(t *testing.T) (*loader.Client, []*testredis.Server) {
			server := testredis.Start(t)
			return server.Client(), []*testredis.Server{server}
		},
		"sentinel": func(t *testing.T) (*loader.Client, []*testredis.Server) {
			failover := testredis.StartFailover(t)
			return failover.Client(), []*testredis.Server{failover.Master}
		},
		"cluster": func(t *testing.T) (*loader.Client, []*testredis.Server) {
			cluster := testredis.StartCluster(t, false)
			return cluster.Client(), cluster.Masters
		},
		"ring": func(t *testing.T) (*loader.Client, []*testredis.Server) {
			a, b := testredis.Start(t), testredis.Start(t)
			ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": a.Addr, "b": b.Addr}})
			return testredis.Wrap(t, ring), []*testredis.Server{a, b}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client, servers := deploy(t)
			for round := 1; round <= 3; round++ {
				runConcurrently(100, func(i int) {
					if used, err := takeUnits(t.Context(), client, fmt.Sprint("key", i), 1); err != nil || used != round {
						t.Errorf("round %d: %d used, %v", round, used, err)
					}
				})
				for _, server := range servers {
					if server.Admin.ScriptFlush(t.Context()); server.Admin.DBSize(t.Context()).Val() == 0 {
						t.Errorf("%s got no keys", server.Addr)
					}
				}
			}
			for _, expectsMissing := range []bool{true, false} {
				statuses, err := client.Verify(t.Context())
				if err != nil || len(statuses) != len(servers) {
					t.Fatalf("got %+v, %v", statuses, err)
				}
				for _, status := range statuses {
					if (len(status.Missing) > 0) != expectsMissing {
						t.Errorf("%s lacks %v", status.Address, status.Missing)
					}
				}
				if _, err := client.Load(t.Context()); err != nil {
					t.Fatal(err)
				}
			}
		})
	}
}

func TestSlotsAreThoseOfTheServer(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t, "cluster-enabled yes")
	for _, key := range []string{"", "a", "{a}b", "a{b}{c}", "{}a{b}", "a{b", "}{a}", "{{a}}", "\xff\x00é", "sluice:limit:api:tb1000:user:42"} {
		if expected := server.Admin.ClusterKeySlot(t.Context(), key).Val(); int64(keyname.GetSlot(key)) != expected {
			t.Errorf("%q is in slot %d, not %d", key, expected, keyname.GetSlot(key))
		}
	}
}

func TestAClusterBehindAPlainClientRefusesKeysOfTwoSlots(t *testing.T) {
	t.Parallel()
	client := testredis.StartCluster(t, false).Masters[0].Client()
	_, err := client.Call(t.Context(), "fixed_window", []string{"b", "f"}, "TAKE", limit, period) // both in the first third
	if !errors.Is(err, loader.ErrCrossSlot) {
		t.Errorf("got %v", err)
	}
}

func TestCallsFollowASlotThatMoves(t *testing.T) {
	t.Parallel()
	cluster, ctx := testredis.StartCluster(t, false), t.Context()
	client, slot := cluster.Client(), keyname.GetSlot("{b}") // in the first third
	from, to := cluster.Masters[0], cluster.Masters[1]
	runRound := func(number, keys int) {
		runConcurrently(keys, func(i int) {
			expected := number - i/20 // twenty more keys join in each round
			if used, err := takeUnits(ctx, client, fmt.Sprint("{b}", i), 1); err != nil || used != expected {
				t.Errorf("round %d, key %d: %d used, %v", number, i, used, err)
			}
		})
	}
	runCommand := func(server *testredis.Server, args ...any) {
		if err := server.Admin.Do(ctx, args...).Err(); err != nil {
			t.Fatal(args, err)
		}
	}
	migrateKeys := func(count int) {
		for _, key := range from.Admin.ClusterGetKeysInSlot(ctx, slot, count).Val() {
			runCommand(from, "migrate", "127.0.0.1", to.Addr[len("127.0.0.1:"):], key, 0, 5000)
		}
	}
	runRound(1, 20)
	runCommand(to, "cluster", "setslot", slot, "importing", from.NodeID())
	runCommand(from, "cluster", "setslot", slot, "migrating", to.NodeID())
	migrateKeys(10)
	runRound(2, 40)
	migrateKeys(100)
	for _, server := range []*testredis.Server{to, from, cluster.Masters[2]} {
		runCommand(server, "cluster", "setslot", slot, "node", to.NodeID())
	}
	runRound(3, 60)
}

func TestHooksSeeEveryCommandOnceOnAClusterAndARing(t *testing.T) {
	t.Parallel()
	for name, rdb := range map[string]redis.UniversalClient{
		"cluster": redis.NewClusterClient(testredis.StartCluster(t, false, "cluster-node-timeout 60000").Options()),
		"ring":    redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": testredis.Start(t).Addr}}),
	} {
		earlyCount, client := testredis.CountCommands(rdb, "key"), testredis.Wrap(t, rdb)
		expectUsedAfterTake(t, client, "key", 1)
		earlyCount.Store(0)
		lateCount := testredis.CountCommands(rdb, "key")
		expectUsedAfterTake(t, client, "key", 2)
		_, err := client.CallAcked(t.Context(), loader.Ack{Replicas: 1}, "fixed_window", []string{"key"}, "PEEK", limit, period)
		if earlyCount.Load() != 2 || lateCount.Load() != 2 || !errors.Is(err, loader.ErrNotReplicated) {
			t.Errorf("%s: the hooks saw %d and %d commands, expected 2; the pipeline got %v", name, earlyCount.Load(), lateCount.Load(), err)
		}
	}
}

func TestNoReplicasIsRetried(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	rdb := redis.NewClient(server.Options())
	client := testredis.Wrap(t, rdb)
	expectUsedAfterTake(t, client, "key", 1)
	server.Admin.ConfigSet(t.Context(), "min-replicas-to-write", "1")
	attemptCount := 0
	rdb.AddHook(testredis.CommandHook(func(redis.Cmder) error {
		if attemptCount++; attemptCount == 2 {
			server.Admin.ConfigSet(t.Context(), "min-replicas-to-write", "0")
		}
		return nil
	}))
	expectUsedAfterTake(t, client, "key", 2)
	expectedCount := 2
	if !server.Has("fcall") {
		expectedCount = 1 // Redis 6.2 does not apply min-replicas-to-write to scripts
	}
	if attemptCount != expectedCount {
		t.Errorf("got %d attempts, expected %d", attemptCount, expectedCount)
	}
}

func TestAnAcknowledgedCallFollowsAskToAnIPv6Address(t *testing.T) {
	t.Parallel()
	cluster, ctx := testredis.StartCluster(t, false, "cluster-node-timeout 60000", "bind 127.0.0.1 ::1", "cluster-announce-ip ::1"), t.Context()
	source, target, slot := cluster.Masters[0], cluster.Masters[1], keyname.GetSlot("b")
	target.Admin.Do(ctx, "cluster", "setslot", slot, "importing", source.NodeID())
	source.Admin.Do(ctx, "cluster", "setslot", slot, "migrating", target.NodeID())
	testredis.WaitUntil(t, "ASK names an IPv6 address", func() bool { return strings.Contains(fmt.Sprint(source.Admin.Get(ctx, "b").Err()), " ::1:") })

	_, err := cluster.Client().CallAcked(ctx, loader.Ack{Replicas: 1}, "fixed_window", []string{"b"}, "TAKE", limit, period)
	if keyCount := target.Admin.DBSize(ctx).Val(); keyCount != 1 || !errors.Is(err, loader.ErrNotReplicated) {
		t.Errorf("the target has %d keys, and the call got %v", keyCount, err)
	}
}

func TestAMultiDBClientRefusesReplicasAndResendsNothing(t *testing.T) {
	t.Parallel()
	proxy := testredis.Start(t).StartProxy()
	rdb, err := redis.NewMultiDBClient(t.Context(), &redis.MultiDBOptions{Clients: []redis.MultiDBClientConfig{{Options: proxy.Options()}}})
	if err != nil {
		t.Fatal(err)
	}
	client := testredis.Wrap(t, rdb)
	if _, err := client.CallAcked(t.Context(), loader.Ack{Replicas: 1}, "fixed_window", []string{"key"}, "TAKE", limit, period); !errors.Is(err, loader.ErrBadArgument) {
		t.Errorf("with Replicas: got %v", err)
	}
	expectUsedAfterTake(t, client, "key", 1)
	proxy.LoseReply("TAKE")
	if _, err := takeUnits(t.Context(), client, "key", 1); !errors.Is(err, loader.ErrUnknownOutcome) {
		t.Errorf("after a lost reply: got %v", err)
	}
	expectUsedAfterTake(t, client, "key", 3)
}
