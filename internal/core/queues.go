package core

import (
	"context"
	"maps"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/core/batch"
	"github.com/sluice/sluice/observe"
)

const (
	maxInFlightBatches = 8
	sampleInterval     = 250 * time.Millisecond
	// A queue that is idle for maxIdleSamples is removed, because its node may have left the cluster.
	maxIdleSamples = 20
)

// Each node has its own queues, so that a slow node delays no other. Urgent calls have their own too.
type queueID struct {
	node     redis.UniversalClient
	isUrgent bool
	isAsking bool // for slots that the node is importing
	ack      Ack
}

type nodeQueue struct {
	*batch.SendQueue
	server *server
}

func (c *Client) getQueue(id queueID) *nodeQueue {
	if queue := (*c.queues.Load())[id]; queue != nil {
		return queue
	}
	c.queuesMu.Lock()
	defer c.queuesMu.Unlock()
	queues := maps.Clone(*c.queues.Load())
	if queues[id] == nil {
		queues[id] = c.newQueue(id)
		c.queues.Store(&queues)
		if c.IsRing() || c.topology.IsCluster() {
			go c.monitorQueue(id, queues[id])
		}
	}
	return queues[id]
}

func (c *Client) newQueue(id queueID) *nodeQueue {
	queue := &nodeQueue{}
	for other, otherQueue := range *c.queues.Load() {
		if other.node == id.node {
			queue.server = otherQueue.server // shares the results of its probes
		}
	}
	if queue.server == nil {
		queue.server = newServer(c, id.node)
	}
	config := batch.Config{
		Server: queue.server, Ack: id.ack, IsAsking: id.isAsking, IsUrgent: id.isUrgent,
		MaxLength: c.config.MaxQueue, MaxInFlightBatches: maxInFlightBatches, Closed: c.closed.Done(),
	}
	if c.HasObserver() {
		config.Observer = func(event observe.Event) { c.EmitEvent(context.Background(), event) }
	}
	if id.isUrgent {
		config.MaxLength = max(config.MaxLength, defaultMaxQueue)
	}
	// Leave connections for the urgent queue, and for the program's own commands.
	if node, isNode := id.node.(*redis.Client); isNode {
		config.MaxInFlightBatches = max(1, min(maxInFlightBatches, node.Options().PoolSize/2))
	}
	queue.SendQueue = batch.NewSendQueue(config)
	return queue
}

// monitorQueue watches a queue to one node of several until it is idle. An unresponsive master causes no error
// before go-redis's read timeout, so only the stalled queue shows that its calls should go to another node.
func (c *Client) monitorQueue(id queueID, queue *nodeQueue) {
	ticker := time.NewTicker(sampleInterval)
	defer ticker.Stop()
	for idleCount := 0; idleCount < maxIdleSamples; idleCount++ {
		select {
		case <-ticker.C:
		case <-c.closed.Done():
			return
		}
		activity := queue.SampleActivity()
		if activity != batch.Idle {
			idleCount = 0
		}
		if activity == batch.Stalled {
			c.topology.RequestRefresh()
			if !id.isAsking && c.topology.OwnsNoSlots(id.node) {
				queue.FailAllCalls()
			}
		}
	}
	c.queuesMu.Lock()
	defer c.queuesMu.Unlock()
	queues := maps.Clone(*c.queues.Load())
	delete(queues, id)
	c.queues.Store(&queues)
	queue.StopSenders()
}
