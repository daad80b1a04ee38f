// Package core is the client under every family: routing, send queues, retry policy, detached clean-up, the
// subscriber, the clock, the logger and the observer. A family converts its *loader.Client to a *Client.
package core

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/clock"
	"github.com/sluice/sluice/internal/core/topology"
	"github.com/sluice/sluice/observe"
)

// DefaultPrefix starts every key and channel if Config.Prefix is empty.
const DefaultPrefix = "sluice"

const (
	defaultMaxQueue        = 1 << 16
	defaultDecisionTimeout = 100 * time.Millisecond
)

// Config holds a client's settings. A zero field selects its default.
type Config struct {
	Prefix   string
	Logger   *slog.Logger
	Observer func(observe.Event)
	Clock    clock.Clock
	MaxQueue int
	// DecisionTimeout is the default time that a middleware waits for Redis before it applies its failure mode.
	DecisionTimeout time.Duration
}

// Client calls scripts. It has no exported field, because loader.Client would export it too.
type Client struct {
	config     Config
	rdb        redis.UniversalClient
	topology   *topology.Topology
	subscriber *Subscriber
	shared     sync.Map

	closed        context.Context // cancelled by Close
	markClosed    context.CancelFunc
	isRedisClosed atomic.Bool
	closeHooks    []func()
	closeHooksMu  sync.Mutex

	// Read on every call and seldom written, so each change makes a new map.
	queues   atomic.Pointer[map[queueID]*nodeQueue]
	queuesMu sync.Mutex
}

// NewClient returns a client that borrows rdb. It does no I/O.
func NewClient(rdb redis.UniversalClient, config Config) *Client {
	config.Prefix = cmp.Or(config.Prefix, DefaultPrefix)
	config.Logger = cmp.Or(config.Logger, slog.Default())
	config.Clock = cmp.Or[clock.Clock](config.Clock, clock.Real{})
	config.MaxQueue = cmp.Or(config.MaxQueue, defaultMaxQueue)
	config.DecisionTimeout = cmp.Or(config.DecisionTimeout, defaultDecisionTimeout)
	c := &Client{config: config, rdb: rdb, topology: topology.New(rdb)}
	c.closed, c.markClosed = context.WithCancel(context.Background())
	c.subscriber = newSubscriber(c)
	c.queues.Store(&map[queueID]*nodeQueue{})
	return c
}

// Close fails unsent calls with ErrClosed and stops the client's goroutines. Urgent operations, and calls under a
// detached context, keep working.
func (c *Client) Close() {
	c.markClosed()
	for id, queue := range *c.queues.Load() {
		if !id.isUrgent {
			queue.FailUnsentCalls()
		}
	}
	c.closeHooksMu.Lock()
	hooks := c.closeHooks
	c.closeHooks = nil
	c.closeHooksMu.Unlock()
	var group sync.WaitGroup
	for _, hook := range hooks {
		group.Go(hook)
	}
	group.Wait()
}

// AddCloseHook registers hook to run once in Close, which runs its hooks concurrently and waits for them.
func (c *Client) AddCloseHook(hook func()) {
	c.closeHooksMu.Lock()
	defer c.closeHooksMu.Unlock()
	c.closeHooks = append(c.closeHooks, hook)
}

// GetClosedChannel returns a channel that Close closes.
func (c *Client) GetClosedChannel() <-chan struct{} { return c.closed.Done() }

// GetCloseError returns ErrClosed after Close, redis.ErrClosed once the go-redis client is known to be closed, and
// otherwise nil.
func (c *Client) GetCloseError() error {
	switch {
	case c.closed.Err() != nil:
		return ErrClosed
	case c.isRedisClosed.Load():
		return redis.ErrClosed
	}
	return nil
}

// detectClosedRedis distinguishes a closed go-redis client from the client of one node, which a cluster client
// closes after that node has left.
func (c *Client) detectClosedRedis() {
	if c.GetCloseError() == nil && errors.Is(c.rdb.Ping(c.closed).Err(), redis.ErrClosed) {
		c.isRedisClosed.Store(true)
	}
}

// GetRedis returns the go-redis client.
func (c *Client) GetRedis() redis.UniversalClient { return c.rdb }

// GetPrefix returns the unescaped prefix of every key and channel.
func (c *Client) GetPrefix() string { return c.config.Prefix }

// GetLogger returns the logger, which is never nil.
func (c *Client) GetLogger() *slog.Logger { return c.config.Logger }

// GetClock returns the time source of waits and leases.
func (c *Client) GetClock() clock.Clock { return c.config.Clock }

// SetClock replaces the time source. Call it before the client is in use.
func (c *Client) SetClock(source clock.Clock) { c.config.Clock = source }

// GetDecisionTimeout returns Config.DecisionTimeout.
func (c *Client) GetDecisionTimeout() time.Duration { return c.config.DecisionTimeout }

// GetSubscriber returns the client's subscriber, which connects when it gets its first listener.
func (c *Client) GetSubscriber() *Subscriber { return c.subscriber }

// IsRing reports whether the go-redis client moves keys to another shard when one fails.
func (c *Client) IsRing() bool {
	_, isRing := c.rdb.(*redis.Ring)
	return isRing
}

// LocateNode returns the go-redis client of the node that serves key. It is comparable, and so can key a map.
func (c *Client) LocateNode(ctx context.Context, key string) (redis.UniversalClient, error) {
	node, _, err := c.topology.LocateKeys(ctx, []string{key})
	return node, err
}

// GetShared returns the client's only value of type T. The first call stores the result of create.
// Concurrent first calls may each run create, so it must have no side effect.
func GetShared[T any](c *Client, create func() *T) *T {
	value, found := c.shared.Load((*T)(nil))
	if !found {
		value, _ = c.shared.LoadOrStore((*T)(nil), create())
	}
	return value.(*T)
}

// HasObserver reports whether EmitEvent has any effect. Check it before reading the clock for an event.
func (c *Client) HasObserver() bool { return c.config.Observer != nil }

// EmitEvent passes event to the observer, with ctx as its Context. A panic of the observer is logged.
func (c *Client) EmitEvent(ctx context.Context, event observe.Event) {
	if c.config.Observer == nil {
		return
	}
	defer func() {
		if value := recover(); value != nil {
			c.config.Logger.ErrorContext(ctx, "sluice: the Observer panicked", "kind", event.Kind, "panic", value)
		}
	}()
	event.Context = ctx
	c.config.Observer(event)
}

// Sleep waits for duration on the client's clock. It returns the error of ctx if that ends first, and ErrClosed
// if the client closes first and ctx is not detached.
func (c *Client) Sleep(ctx context.Context, duration time.Duration) error {
	elapsed := make(chan struct{})
	defer c.config.Clock.AfterFunc(duration, func() { close(elapsed) }).Stop()
	closed := c.closed.Done()
	if isDetached(ctx) {
		closed = nil
	}
	select {
	case <-elapsed:
		return nil
	case <-closed:
		return ErrClosed
	case <-ctx.Done():
		return ctx.Err()
	}
}

// ListNodes returns every master of a cluster, every live shard of a ring, or the one server.
func (c *Client) ListNodes(ctx context.Context) ([]topology.Node, error) {
	return c.topology.ListNodes(ctx)
}
