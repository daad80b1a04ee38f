package testredis

import (
	"context"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/loader"
)

// StartReplica starts a replica of s, and returns once it acknowledges writes.
func (s *Server) StartReplica() *Server {
	s.t.Helper()
	replica := Start(s.t, "replicaof "+strings.Replace(s.Addr, ":", " ", 1))
	replica.waitForSync()
	// After a diskless sync the master holds back its stream until the replica's first acknowledgement.
	ctx := context.Background()
	WaitUntil(s.t, "the replica follows its master", func() bool {
		s.Admin.Set(ctx, "probe", replica.Addr, 0)
		return replica.Admin.Get(ctx, "probe").Val() == replica.Addr
	})
	requireNoError(s.t, s.Admin.Del(ctx, "probe").Err())
	return replica
}

func (s *Server) waitForSync() {
	WaitUntil(s.t, "the replica is in sync", func() bool {
		return strings.Contains(s.Admin.Info(context.Background(), "replication").Val(), "master_link_status:up")
	})
}

// MasterName is what the sentinel calls the master.
const MasterName = "sluice"

// Failover is a master, its replica, and one sentinel that is quick to promote it.
type Failover struct {
	Master, Replica, Sentinel *Server
}

// StartFailover returns once the sentinel knows the replica.
func StartFailover(t T) *Failover {
	t.Helper()
	f := &Failover{Master: Start(t)}
	f.Replica = f.Master.StartReplica()
	f.Sentinel = Start(t,
		"sentinel monitor "+MasterName+" "+strings.Replace(f.Master.Addr, ":", " ", 1)+" 1",
		"sentinel down-after-milliseconds "+MasterName+" 1000",
		"sentinel failover-timeout "+MasterName+" 3000")
	sentinel := redis.NewSentinelClient(&redis.Options{Addr: f.Sentinel.Addr})
	defer sentinel.Close()
	WaitUntil(t, "the sentinel knows the replica", func() bool {
		replicas := sentinel.Replicas(context.Background(), MasterName).Val()
		return len(replicas) == 1 && replicas[0]["master-link-status"] == "ok"
	})
	return f
}

// Client returns a new Sluice client that finds the master through the sentinel.
func (f *Failover) Client(options ...loader.Option) *loader.Client {
	plain := newPlainOptions("")
	return Wrap(f.Master.t, redis.NewFailoverClient(&redis.FailoverOptions{
		MasterName: MasterName, SentinelAddrs: []string{f.Sentinel.Addr},
		Protocol: plain.Protocol, Username: plain.Username, Password: plain.Password,
	}), options...)
}
