package core

import (
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// A connection that is idle for pingInterval is pinged, and replaced if the reply takes as long again. That is
	// shorter than a failover, so waiters are polling by the time that an unresponsive master is replaced.
	pingInterval        = time.Second
	minReconnectBackoff = 10 * time.Millisecond
	maxReconnectBackoff = time.Second
	// resubscribeInterval is how often a subscription that the server refused is requested again.
	resubscribeInterval = 30 * time.Second
)

// ChannelHandler receives the events of one channel, in order, on the connection's goroutine. Its functions must
// not block, and either may be nil.
type ChannelHandler struct {
	OnMessage func(payload string)
	// OnStateChange gets true when the server confirms the subscription, and false when the connection is lost.
	// Messages published in between are lost.
	OnStateChange func(isLive bool)
}

type subscription struct {
	ChannelHandler
	channel string
	isLive  atomic.Bool
}

func (s *subscription) setLive(isLive bool) {
	if s.isLive.Swap(isLive) != isLive && s.OnStateChange != nil {
		s.OnStateChange(isLive)
	}
}

// A pubSubConnection keeps a set of subscriptions alive on one connection, and reconnects until the client closes.
type pubSubConnection struct {
	client *Client
	// routingKey selects the node of a cluster or ring.
	routingKey string
	// isSharded adds SSUBSCRIBE to each SUBSCRIBE.
	isSharded bool
	changed   chan struct{}
	startOnce sync.Once
	warnOnce  sync.Once

	mu            sync.Mutex
	subscriptions []*subscription // replaced, never modified
}

func newPubSubConnection(client *Client, routingKey string, isSharded bool) *pubSubConnection {
	return &pubSubConnection{client: client, routingKey: routingKey, isSharded: isSharded, changed: make(chan struct{}, 1)}
}

func (p *pubSubConnection) addSubscription(added *subscription) {
	p.updateSubscriptions(func(list []*subscription) []*subscription { return append(list, added) })
	p.startOnce.Do(func() { go p.maintainConnection() })
}

func (p *pubSubConnection) removeSubscription(removed *subscription) {
	p.updateSubscriptions(func(list []*subscription) []*subscription {
		return slices.DeleteFunc(list, func(other *subscription) bool { return other == removed })
	})
}

func (p *pubSubConnection) updateSubscriptions(update func([]*subscription) []*subscription) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.subscriptions = update(slices.Clone(p.subscriptions))
	select {
	case p.changed <- struct{}{}:
	default:
	}
}

func (p *pubSubConnection) listSubscriptions() []*subscription {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.subscriptions
}

func (p *pubSubConnection) maintainConnection() {
	for backoff := minReconnectBackoff; p.client.GetCloseError() == nil; backoff = min(2*backoff, maxReconnectBackoff) {
		err := p.receiveMessages()
		for _, s := range p.listSubscriptions() {
			if s.isLive.Load() {
				backoff = minReconnectBackoff
			}
			s.setLive(false)
		}
		if errors.Is(err, redis.ErrClosed) {
			p.client.detectClosedRedis()
		} else {
			p.client.topology.RequestRefresh()
		}
		select {
		case <-time.After(backoff):
		case <-p.client.closed.Done():
		}
	}
}

// receiveMessages dispatches messages until the connection fails.
func (p *pubSubConnection) receiveMessages() error {
	ctx, cancel := context.WithCancelCause(p.client.closed)
	defer cancel(nil)
	node, err := p.client.LocateNode(ctx, p.routingKey)
	if err != nil {
		return err
	}
	pubSub := node.Subscribe(ctx)
	context.AfterFunc(ctx, func() { _ = pubSub.Close() }) // only closing the connection interrupts a read
	go func() { cancel(p.sendSubscriptions(ctx, pubSub)) }()

	for isPingPending := false; ; {
		event, err := pubSub.ReceiveTimeout(ctx, pingInterval)
		netErr, _ := errors.AsType[net.Error](err)
		if isPingPending = !isPingPending && netErr != nil && netErr.Timeout(); isPingPending {
			err = pubSub.Ping(ctx)
		}
		switch code, _ := parseServerError(err); {
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case code == "NOPERM", code == CodeUnknownCommand, code == "MOVED":
			p.logRefusal(err) // the other subscriptions of this connection are unaffected
		case err != nil:
			return err
		default:
			p.dispatchEvent(event)
		}
	}
}

func (p *pubSubConnection) logRefusal(err error) {
	if !p.isSharded { // a refused SSUBSCRIBE loses no message: the script falls back to PUBLISH
		p.warnOnce.Do(func() { p.client.GetLogger().Warn("sluice: cannot subscribe, so the client will poll", "error", err) })
	}
}

// sendSubscriptions keeps the server's subscriptions equal to p.subscriptions until ctx ends. It sends one command
// per channel, because an ACL that denies one channel fails the whole command.
func (p *pubSubConnection) sendSubscriptions(ctx context.Context, pubSub *redis.PubSub) (err error) {
	requested := map[*subscription]bool{}
	for err == nil {
		current := p.listSubscriptions()
		for s := range requested {
			if !slices.ContainsFunc(current, func(other *subscription) bool { return other.channel == s.channel }) {
				delete(requested, s)
				err = errors.Join(err, pubSub.Unsubscribe(ctx, s.channel))
			}
		}
		for _, s := range current {
			if requested[s] || err != nil {
				continue
			}
			requested[s] = true
			if p.isSharded {
				err = pubSub.SSubscribe(ctx, s.channel)
			}
			err = errors.Join(err, pubSub.Subscribe(ctx, s.channel))
		}
		if err != nil {
			break
		}
		select {
		case <-p.changed:
		case <-time.After(resubscribeInterval):
			maps.DeleteFunc(requested, func(s *subscription, _ bool) bool { return !s.isLive.Load() })
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return err
}

func (p *pubSubConnection) dispatchEvent(event any) {
	for _, s := range p.listSubscriptions() {
		switch event := event.(type) {
		case *redis.Subscription:
			if event.Channel == s.channel && (event.Kind == "subscribe" || event.Kind == "unsubscribe") {
				s.setLive(event.Kind == "subscribe")
			}
		case *redis.Message:
			if event.Channel == s.channel && s.OnMessage != nil {
				s.OnMessage(event.Payload)
			}
		}
	}
}
