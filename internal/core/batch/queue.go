package batch

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/observe"
)

// Errors of calls that were never sent.
var (
	ErrQueueFull = errors.New("sluice: too many calls are waiting for Redis")
	ErrClosed    = errors.New("sluice: the client is closed")
)

// Server is the destination of a SendQueue. Its methods may block for as long as go-redis does.
type Server interface {
	ProcessCommand(command redis.Cmder) error
	ProcessPipeline(commands []redis.Cmder) error
	// LoadScript loads the named script where keys are stored.
	LoadScript(name string, keys []string) error
	// GetMergeScope returns the widest safe scope up to desired. key is a key of the batch.
	GetMergeScope(desired MergeScope, key string) MergeScope
}

// Ack asks that a call's writes reach replicas before it succeeds. The zero value asks for nothing.
type Ack struct {
	Replicas int
	// Timeout bounds the wait for them. It must be below the go-redis client's read timeout.
	Timeout time.Duration
}

// Config describes a SendQueue.
type Config struct {
	Server Server
	Ack    Ack
	// IsAsking puts ASKING before each script call.
	IsAsking bool
	// IsUrgent keeps the queue working after Closed is closed.
	IsUrgent           bool
	MaxLength          int
	MaxInFlightBatches int
	Observer           func(observe.Event)
	// Closed ends the queue's idle goroutines and, unless IsUrgent is set, makes it refuse calls.
	Closed <-chan struct{}
}

// SendQueue is a queue of calls to one server, and the goroutines that send them.
type SendQueue struct {
	Config
	// wakeups has one value for each idle sender that should send a batch.
	wakeups chan struct{}
	stopped chan struct{}

	mu                sync.Mutex
	waiting           callList
	inFlightBatches   []*roundTrip
	spareRoundTrips   []*roundTrip
	inFlightCallCount int
	activeSenderCount int // includes starting senders, and a caller that sends inline
	// startingSenderCount is the senders that are about to read the queue, so that no other needs to be woken.
	startingSenderCount int
	idleSenderCount     int

	stallTimer        *time.Timer
	isStallTimerSet   bool
	hasStartedBatch   bool // since stallTimer was set
	hasCompletedBatch bool // since the last SampleActivity
}

// NewSendQueue returns a queue that starts goroutines on demand.
func NewSendQueue(config Config) *SendQueue {
	return &SendQueue{Config: config, wakeups: make(chan struct{}, config.MaxInFlightBatches), stopped: make(chan struct{})}
}

// SendRequest sends one request and waits for its result, or for ctx to end.
func (q *SendQueue) SendRequest(ctx context.Context, request Request, keys []string, args []any) Result {
	c, cancelled := newCall(request, keys, args), ctx.Done()

	q.mu.Lock()
	if err := q.checkAdmission(); err != nil {
		q.mu.Unlock()
		c.releaseToPool()
		return Result{Err: err}
	}
	q.waiting.pushCall(c)
	// Sending inline saves a goroutine hand-off. A socket read cannot be interrupted, so ctx must be uncancellable.
	if cancelled == nil && q.activeSenderCount == 0 {
		q.activeSenderCount++
		q.sendNextBatch()
		q.activeSenderCount--
	}
	q.scheduleSender()
	q.mu.Unlock()

	var isComplete bool
	if cancelled == nil {
		isComplete = <-c.done // much cheaper than a select
	} else {
		select {
		case isComplete = <-c.done:
		case <-cancelled:
			return q.abandonCall(c, ctx.Err())
		}
	}
	switch {
	case isComplete:
		return c.releaseToPool()
	case q.isRefusingCalls():
		return q.abandonCall(c, ErrClosed)
	}
	return q.abandonCall(c, ErrNodeReplaced)
}

// checkAdmission runs under the mutex, so that FailUnsentCalls misses no call.
func (q *SendQueue) checkAdmission() error {
	switch {
	case q.isRefusingCalls():
		return ErrClosed
	case q.waiting.length >= q.MaxLength:
		return ErrQueueFull
	}
	return nil
}

func (q *SendQueue) isRefusingCalls() bool {
	select {
	case <-q.Closed:
		return !q.IsUrgent
	default:
		return false
	}
}

// abandonCall returns the result of c if it has arrived, and otherwise cause. If c is unsent, it is never sent.
func (q *SendQueue) abandonCall(c *call, cause error) Result {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(c.done) > 0 {
		if <-c.done {
			return c.releaseToPool()
		}
	}
	c.isAbandoned = true
	if c.isSent {
		return Result{Err: cause, IsSent: true, Pending: (*Pending)(c)}
	}
	if c.isQueued {
		q.waiting.removeCall(c)
		c.releaseToPool()
	}
	return Result{Err: cause}
}
