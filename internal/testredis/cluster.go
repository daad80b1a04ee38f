package testredis

import (
	"context"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/loader"
)

// Cluster is a Redis Cluster of three masters, which hold the slots in equal thirds, in order.
type Cluster struct {
	Masters []*Server
	// Replicas[i] follows Masters[i], if there are replicas.
	Replicas []*Server
	t        T
}

// StartCluster starts three masters, and a replica for each if asked to.
func StartCluster(t T, withReplicas bool, config ...string) *Cluster {
	t.Helper()
	ctx, c := context.Background(), &Cluster{t: t}
	config = append([]string{"cluster-enabled yes", "cluster-node-timeout 3000"}, config...)
	var all []*Server
	join := func() *Server {
		node := Start(t, config...)
		for _, other := range all {
			host, port, _ := strings.Cut(other.Addr, ":")
			requireNoError(t, node.Admin.ClusterMeet(ctx, host, port).Err())
		}
		all = append(all, node)
		return node
	}
	for i := range 3 {
		c.Masters = append(c.Masters, join())
		requireNoError(t, c.Masters[i].Admin.ClusterAddSlotsRange(ctx, i*16384/3, (i+1)*16384/3-1).Err())
	}
	for i := 0; withReplicas && i < 3; i++ {
		replica := join()
		WaitUntil(t, "a replica knows its master", func() bool {
			return replica.Admin.ClusterReplicate(ctx, c.Masters[i].NodeID()).Err() == nil
		})
		c.Replicas = append(c.Replicas, replica)
	}
	for _, replica := range c.Replicas {
		replica.waitForSync()
	}
	for _, node := range all {
		WaitUntil(t, "the cluster has formed", func() bool {
			return strings.Contains(node.Admin.ClusterInfo(ctx).Val(), "cluster_state:ok") &&
				strings.Count(node.Admin.ClusterNodes(ctx).Val(), "slave") == len(c.Replicas)
		})
	}
	return c
}

// NodeID returns the server's name in its cluster.
func (s *Server) NodeID() string {
	id, err := s.Admin.Do(context.Background(), "cluster", "myid").Text()
	requireNoError(s.t, err)
	return id
}

// Options returns how the code under test should connect.
func (c *Cluster) Options() *redis.ClusterOptions {
	plain := newPlainOptions("")
	options := &redis.ClusterOptions{Protocol: plain.Protocol, Username: plain.Username, Password: plain.Password}
	for _, master := range c.Masters {
		options.Addrs = append(options.Addrs, master.Addr)
	}
	return options
}

// Client returns a new Sluice client with connections of its own.
func (c *Cluster) Client(options ...loader.Option) *loader.Client {
	return Wrap(c.t, redis.NewClusterClient(c.Options()), options...)
}

func requireNoError(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("setting up Redis: %v", err)
	}
}
