package core

import (
	"crypto/rand"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/sluice/sluice/internal/keyname"
)

// MessageKind is the first word of a lock script's message.
type MessageKind string

// The kinds of message. Every listener also gets MessageRetry when messages may have been lost.
const (
	MessageGranted MessageKind = "GRANTED"
	MessageRetry   MessageKind = "RETRY"
	MessageEnded   MessageKind = "ENDED"
)

// Message is a lock script's notification about one token.
type Message struct {
	Kind         MessageKind
	FencingToken int64
}

// Listener receives the messages of a token. HandleMessage must not block.
type Listener interface{ HandleMessage(Message) }

// A listenerSet has several members only for a lock that was resumed, so the first needs no allocation.
type listenerSet struct {
	first  Listener
	others []Listener
}

// Subscriber receives pub/sub messages for one client. A message can be lost, so every user must also poll.
type Subscriber struct {
	// Channel is the client's own channel, on which lock scripts publish.
	Channel string

	client    *Client
	id        string
	own       *subscription
	startOnce sync.Once

	mu          sync.Mutex
	listeners   map[string]listenerSet       // by token
	connections map[string]*pubSubConnection // by routing key

	shardMu            sync.Mutex
	shardSubscriptions []*subscription // one for each cluster master that serves a lock of this client
}

func newSubscriber(client *Client) *Subscriber {
	s := &Subscriber{client: client, id: rand.Text()[:16], listeners: map[string]listenerSet{}, connections: map[string]*pubSubConnection{}}
	s.Channel = keyname.BuildKeyPrefix(client.GetPrefix(), "wake", "", s.id)
	s.own = s.newTokenSubscription(s.Channel)
	return s
}

// Subscribe passes the events of channel to handler, until unsubscribe is called or the client closes. It does
// not block. On a Ring it listens on the shard to which the channel's name hashes.
func (s *Subscriber) Subscribe(channel string, handler ChannelHandler) (unsubscribe func()) {
	connection, added := s.getConnection(channel), &subscription{ChannelHandler: handler, channel: channel}
	connection.addSubscription(added)
	return func() { connection.removeSubscription(added) }
}

// getConnection returns the same connection for every channel, except on a Ring, whose shards share no messages.
func (s *Subscriber) getConnection(channel string) *pubSubConnection {
	routingKey := s.Channel
	if s.client.IsRing() {
		routingKey = channel
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.connections[routingKey] == nil {
		s.connections[routingKey] = newPubSubConnection(s.client, routingKey, false)
	}
	return s.connections[routingKey]
}

// GetChannel returns the channel on which a script that runs on key should publish to this client. It does no I/O.
// On a cluster the channel has a hash tag of the key's master, and receives both SPUBLISH and PUBLISH.
func (s *Subscriber) GetChannel(key string) string { return s.getSubscription(key).channel }

// IsLive reports whether the server has confirmed the subscription to Channel. Every listener gets MessageRetry
// when that changes.
func (s *Subscriber) IsLive() bool { return s.own.isLive.Load() }

// IsLiveForKey is IsLive for GetChannel(key).
func (s *Subscriber) IsLiveForKey(key string) bool { return s.getSubscription(key).isLive.Load() }

func (s *Subscriber) getSubscription(key string) *subscription {
	slots := s.client.topology
	master := slots.GetKnownMaster(key)
	if master == nil {
		return s.own
	}
	s.shardMu.Lock()
	defer s.shardMu.Unlock()
	for _, candidate := range s.shardSubscriptions {
		if slots.GetKnownMaster(candidate.channel) == master {
			return candidate
		}
	}
	hashTag := keyname.FindHashTag(keyname.GetSlot(key))
	added := s.newTokenSubscription(keyname.BuildKeyPrefix(s.client.GetPrefix(), "wake", hashTag, s.id))
	s.shardSubscriptions = append(s.shardSubscriptions, added)
	newPubSubConnection(s.client, added.channel, true).addSubscription(added)
	return added
}

// AddListener passes the messages about token to listener, until RemoveListener.
func (s *Subscriber) AddListener(token string, listener Listener) {
	s.mu.Lock()
	set := s.listeners[token]
	if set.first == nil {
		set.first = listener
	} else {
		set.others = append(slices.Clip(set.others), listener)
	}
	s.listeners[token] = set
	s.mu.Unlock()
	s.startOnce.Do(func() { s.getConnection(s.Channel).addSubscription(s.own) })
}

// RemoveListener undoes AddListener.
func (s *Subscriber) RemoveListener(token string, listener Listener) {
	s.mu.Lock()
	defer s.mu.Unlock()
	set := s.listeners[token]
	set.others = slices.DeleteFunc(slices.Clone(set.others), func(other Listener) bool { return other == listener })
	switch {
	case set.first != nil && set.first != listener:
		s.listeners[token] = set
	case len(set.others) > 0:
		s.listeners[token] = listenerSet{set.others[0], set.others[1:]}
	default:
		delete(s.listeners, token)
	}
}

func (s *Subscriber) newTokenSubscription(channel string) *subscription {
	return &subscription{channel: channel, ChannelHandler: ChannelHandler{OnMessage: s.dispatchMessage, OnStateChange: s.broadcastRetry}}
}

func (s *Subscriber) broadcastRetry(bool) {
	s.mu.Lock()
	sets := slices.Collect(maps.Values(s.listeners))
	s.mu.Unlock()
	for _, set := range sets {
		set.deliverMessage(Message{Kind: MessageRetry})
	}
}

// dispatchMessage parses "<kind> <fencing token> <token>", and ignores any other payload.
func (s *Subscriber) dispatchMessage(payload string) {
	kind, rest, _ := strings.Cut(payload, " ")
	number, token, _ := strings.Cut(rest, " ")
	fencingToken, err := strconv.ParseInt(number, 10, 64)
	if err != nil || fencingToken < 0 {
		return
	}
	s.mu.Lock()
	set := s.listeners[token]
	s.mu.Unlock()
	set.deliverMessage(Message{MessageKind(kind), fencingToken})
}

func (set listenerSet) deliverMessage(message Message) {
	if set.first != nil {
		set.first.HandleMessage(message)
	}
	for _, listener := range set.others {
		listener.HandleMessage(message)
	}
}
