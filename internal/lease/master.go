package lease

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/core"
)

const (
	// failoverClientAddr is the Options.Addr of a client from redis.NewFailoverClient.
	failoverClientAddr = "FailoverClient"

	replicaTimeout = 100 * time.Millisecond
	// sentinelQueryDelay is how long the replicas have before a Sentinel is queried as well.
	sentinelQueryDelay = 20 * time.Millisecond
	// Renewals share a Sentinel query that is in progress or at most this old.
	maxSentinelQueryAge = 100 * time.Millisecond
	maxReplicaCountAge  = time.Minute
)

// PrepareRenewals must follow the grant of a lease that CallRenewal will renew. On a Sentinel client it counts the
// replicas, which also opens the pipeline connection that the renewals need: go-redis cannot dial without a Sentinel.
// Only a client's first call waits for that.
func PrepareRenewals(ctx context.Context, client *core.Client) {
	if check := getMasterCheck(client); check != nil {
		check.countReplicas()
		select {
		case <-check.firstCount.Done():
		case <-ctx.Done():
		}
	}
}

// CallRenewal is client.CallAcked for an operation that renews a lease and is safe to resend.
//
// A master that Sentinel has replaced keeps accepting writes from the clients that are partitioned with it. So on a
// Sentinel client the call succeeds only if every known replica acknowledges it, or a Sentinel names the master.
func CallRenewal(ctx context.Context, client *core.Client, ack core.Ack, script string, keys []string, args ...any) (core.Reply, error) {
	check := getMasterCheck(client)
	if check == nil {
		return client.CallAcked(ctx, ack, script, keys, args...)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	type result struct {
		reply core.Reply
		err   error
	}
	results := make(chan result, 2)
	go func() {
		allReplicas := core.Ack{Replicas: max(ack.Replicas, check.countReplicas()), Timeout: max(ack.Timeout, replicaTimeout)}
		reply, err := client.CallAcked(ctx, allReplicas, script, keys, args...)
		results <- result{reply, err}
	}()
	defer time.AfterFunc(sentinelQueryDelay, func() {
		if err := check.querySentinel(ctx); err != nil {
			results <- result{err: fmt.Errorf("no Sentinel confirmed the master: %w", err)}
			return
		}
		reply, err := client.CallAcked(ctx, ack, script, keys, args...)
		results <- result{reply, err}
	}).Stop()

	first := <-results
	if first.err == nil {
		return first.reply, nil
	}
	second := <-results
	if second.err == nil {
		return second.reply, nil
	}
	return second.reply, errors.Join(first.err, second.err)
}

// masterCheck is one client's knowledge of its Sentinel deployment.
type masterCheck struct {
	rdb *redis.Client
	// firstCount ends when the replicas have been counted once, or after replicaTimeout.
	firstCount    context.Context
	endFirstCount context.CancelFunc

	mu           sync.Mutex
	replicaCount int // the most that were ever connected
	countedAt    time.Time
	query        *sentinelQuery
}

// getMasterCheck returns nil unless the client finds its master through Sentinel.
func getMasterCheck(client *core.Client) *masterCheck {
	rdb, _ := client.GetRedis().(*redis.Client)
	if rdb == nil || rdb.Options().Addr != failoverClientAddr {
		return nil
	}
	return core.GetShared(client, func() *masterCheck {
		check := &masterCheck{rdb: rdb}
		check.firstCount, check.endFirstCount = context.WithTimeout(context.Background(), replicaTimeout)
		return check
	})
}

type sentinelQuery struct {
	startedAt time.Time
	done      chan struct{}
	err       error
}

// countReplicas returns at least 1. It updates the count in the background, with WAIT, because an ACL that allows
// only Sluice's commands denies INFO and ROLE.
func (m *masterCheck) countReplicas() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	if time.Since(m.countedAt) > maxReplicaCountAge {
		m.countedAt = time.Now()
		go func() {
			defer m.endFirstCount()
			pipeline := m.rdb.Pipeline()
			wait := pipeline.Do(context.Background(), "wait", 0, 1)
			_, _ = pipeline.Exec(context.Background())
			count, _ := wait.Int() // 0 after an error
			m.mu.Lock()
			defer m.mu.Unlock()
			m.replicaCount = max(m.replicaCount, count)
		}()
	}
	return max(1, m.replicaCount)
}

// querySentinel returns nil once the client's connections lead to the master that a Sentinel names. go-redis does not
// expose its Sentinels, but its dialer queries one, and closes the connections to a former master.
func (m *masterCheck) querySentinel(ctx context.Context) error {
	m.mu.Lock()
	query := m.query
	if query == nil || query.isDone() && time.Since(query.startedAt) > maxSentinelQueryAge {
		query = &sentinelQuery{startedAt: time.Now(), done: make(chan struct{})}
		m.query = query
		go query.run(m.rdb.Options())
	}
	m.mu.Unlock()
	select {
	case <-query.done:
		return query.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (q *sentinelQuery) run(options *redis.Options) {
	defer close(q.done)
	ctx, cancel := context.WithTimeout(context.Background(), core.CleanupTimeout)
	defer cancel()
	conn, err := options.Dialer(ctx, options.Network, options.Addr)
	if q.err = err; err == nil {
		_ = conn.Close()
	}
}

func (q *sentinelQuery) isDone() bool {
	select {
	case <-q.done:
		return true
	default:
		return false
	}
}
