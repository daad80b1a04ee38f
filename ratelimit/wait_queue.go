package ratelimit

import (
	"container/list"
	"context"
	"crypto/rand"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/loader"
)

// maxConcurrentAttempts bounds how many waiters one grant lets try at once.
const maxConcurrentAttempts = 128

// waitQueues holds a client's queues, by Redis key.
type waitQueues struct {
	token string // names this client in Redis
	mu    sync.Mutex
	byKey map[string]*waitQueue
}

// A waitQueue orders one client's waiters for one subject. Until one of them is refused, all try at once. From then
// on only the oldest does, so the calls per grant do not grow with the number of waiters.
type waitQueue struct {
	client    *core.Client
	owner     *waitQueues
	key       string
	userCount int // guarded by owner.mu

	mu          sync.Mutex
	waiters     list.List
	queuedUnits int64
	isBlocked   bool
	retryAt     time.Time // of the oldest waiter
	fleet       fleetState

	cancelMu       sync.Mutex
	cancelledTurns []cancelledTurn
}

type waiter struct {
	element   *list.Element
	units     int64
	arrivedAt time.Time
	// These are guarded by the queue's mutex.
	mayAttempt bool
	retryAt    time.Time
	wake       chan struct{}
}

// openWaitQueue returns the subject's queue. Call releaseQueue when done with it.
func (l *Limiter) openWaitQueue(subject string) *waitQueue {
	client := l.getCore()
	queues := core.GetShared(client, func() *waitQueues { return &waitQueues{token: rand.Text(), byKey: map[string]*waitQueue{}} })
	key := keyname.BuildKeyPrefix(client.GetPrefix(), "wait", l.group, l.name) + ":" + l.rule.tag + ":" + keyname.EscapeSubject(subject)
	queues.mu.Lock()
	defer queues.mu.Unlock()
	q := queues.byKey[key]
	if q == nil {
		q = &waitQueue{client: client, owner: queues, key: key}
		queues.byKey[key] = q
		// An idle queue is kept for as long as what it knows of the fleet is fresh.
		var removeIfIdle func()
		removeIfIdle = func() {
			queues.mu.Lock()
			defer queues.mu.Unlock()
			if q.userCount == 0 {
				delete(queues.byKey, key)
			} else {
				time.AfterFunc(claimInterval, removeIfIdle)
			}
		}
		time.AfterFunc(fleetStateTTL, removeIfIdle)
	}
	q.userCount++
	return q
}

func (q *waitQueue) releaseQueue() {
	q.owner.mu.Lock()
	defer q.owner.mu.Unlock()
	q.userCount--
}

// addWaiter appends a waiter, and returns a lower bound for its wait behind the others.
func (q *waitQueue) addWaiter(units int64, rule *Rule) (*waiter, time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	w := &waiter{units: units, arrivedAt: q.client.GetClock().Now(), mayAttempt: !q.isBlocked, wake: make(chan struct{}, 1)}
	w.element = q.waiters.PushBack(w)
	q.queuedUnits += units
	if !q.isBlocked {
		return w, 0
	}
	// Around the end of a window, twice the capacity can pass at once.
	drainTime := float64(q.queuedUnits-2*rule.capacity) * float64(rule.period) / float64(rule.limit)
	return w, max(q.retryAt.Sub(w.arrivedAt), time.Duration(min(max(0, drainTime), float64(maxRefillTime))))
}

// removeWaiter lets the next waiters try: the oldest, and after a grant as many more as fit in what remains.
func (q *waitQueue) removeWaiter(ctx context.Context, w *waiter, result Result) {
	q.mu.Lock()
	defer q.mu.Unlock()
	wasOldest := q.waiters.Front() == w.element
	q.waiters.Remove(w.element)
	q.queuedUnits -= w.units
	if q.waiters.Len() == 0 {
		q.isBlocked = false
		q.yieldClaim(ctx)
	}
	if !wasOldest {
		return
	}
	q.retryAt = time.Time{}
	remaining := result.Remaining
	for element, count := q.waiters.Front(), 0; element != nil && count < maxConcurrentAttempts; element, count = element.Next(), count+1 {
		next := element.Value.(*waiter)
		if remaining -= next.units; count > 0 && (remaining < 0 || !result.Allowed) {
			break
		}
		if !next.mayAttempt {
			next.mayAttempt = true
			next.wake <- struct{}{}
		}
	}
}

// deferWaiter records that w cannot pass for delay. Unless it is the oldest, it waits to be woken instead.
func (q *waitQueue) deferWaiter(w *waiter, delay time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.isBlocked = true
	if w.mayAttempt = q.waiters.Front() == w.element; w.mayAttempt {
		w.retryAt = q.client.GetClock().Now().Add(delay)
		q.retryAt = w.retryAt
	}
	select {
	case <-w.wake:
	default:
	}
}

// awaitAttempt blocks until w may try. While the oldest waiter sleeps, it keeps its claim in Redis alive.
func (q *waitQueue) awaitAttempt(ctx context.Context, w *waiter) error {
	q.mu.Lock()
	mayAttempt, retryAt := w.mayAttempt, w.retryAt
	q.mu.Unlock()
	if !mayAttempt {
		select {
		case <-w.wake:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-q.client.GetClosedChannel():
			return loader.ErrClosed
		}
	}
	for delay := retryAt.Sub(q.client.GetClock().Now()); delay > 0; delay = retryAt.Sub(q.client.GetClock().Now()) {
		if _, err := q.syncFleet(ctx, delay > fleetStateTTL); err != nil {
			return err
		}
		if err := q.client.Sleep(ctx, min(retryAt.Sub(q.client.GetClock().Now()), claimInterval)); err != nil {
			return err
		}
	}
	return nil
}
