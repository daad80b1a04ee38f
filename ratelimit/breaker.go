package ratelimit

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/loader"
)

const (
	// After this many consecutive timeouts a circuit opens: only one probe request at a time waits for its node.
	timeoutsToOpenCircuit = 3
	probeInterval         = 250 * time.Millisecond
	// An outage ends after this long without a failure, so that an intermittent one is logged once.
	outageEndDelay = 10 * time.Second
)

var errCircuitOpen = fmt.Errorf("ratelimit: Redis was not called, because the circuit breaker is open: %w", context.DeadlineExceeded)

// A circuitBreaker tracks the Redis failures of one client's enforcers. It uses real time, as the network does.
type circuitBreaker struct {
	client *core.Client

	badStateLogged sync.Once
	isInOutage     atomic.Bool
	mutex          sync.Mutex
	lastFailureAt  time.Time
	circuits       map[circuitKey]circuitState
}

// A circuitKey separates nodes, so that one failed node does not affect the subjects of the others, and
// timeouts, because a node that is too slow for a short one may be fast enough for a longer one.
type circuitKey struct {
	node    redis.UniversalClient // nil while unknown
	timeout time.Duration
}

type circuitState struct {
	timeoutCount int
	nextProbeAt  time.Time
}

func newCircuitBreaker(client *core.Client) *circuitBreaker {
	return &circuitBreaker{client: client, circuits: map[circuitKey]circuitState{}}
}

func locateNode(ctx context.Context, client *core.Client, charge Charge) redis.UniversalClient {
	key, _ := charge.limiter.Key(charge.subject) // validated before
	node, err := client.LocateNode(ctx, key)
	if err != nil {
		return nil
	}
	return node
}

// allowCall reports whether to wait for the node of charge.
func (b *circuitBreaker) allowCall(ctx context.Context, timeout time.Duration, charge Charge) bool {
	if !b.isInOutage.Load() {
		return true
	}
	key := circuitKey{locateNode(ctx, b.client, charge), timeout}
	b.mutex.Lock()
	defer b.mutex.Unlock()
	state, now := b.circuits[key], time.Now()
	if state.timeoutCount < timeoutsToOpenCircuit {
		return true
	}
	if now.Before(state.nextProbeAt) {
		return false
	}
	b.circuits[key] = circuitState{state.timeoutCount, now.Add(timeout + probeInterval)}
	return true
}

// recordCall records the error, which may be nil, of a call to the node of charge.
func (b *circuitBreaker) recordCall(ctx context.Context, timeout time.Duration, charge Charge, err error) {
	if err == nil && !b.isInOutage.Load() || isMisuse(err) {
		return
	}
	logger := b.client.GetLogger()
	// One corrupt key is not an outage, and must not hide the start of one.
	if errors.Is(err, loader.ErrBadState) {
		b.badStateLogged.Do(func() {
			logger.Error("sluice: a rate limit's key has an unexpected type or format, so its subject is decided without Redis", "error", err)
		})
		err = nil
	}
	hasBegun, hasEnded := b.updateCircuit(circuitKey{locateNode(ctx, b.client, charge), timeout}, err)
	if hasBegun {
		logger.Error("sluice: Redis is failing, so rate limits are decided without it", "error", err)
	} else if hasEnded {
		logger.Info("sluice: Redis decides rate limits again")
	}
}

func (b *circuitBreaker) updateCircuit(key circuitKey, err error) (hasOutageBegun, hasOutageEnded bool) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	now := time.Now()
	// An immediate failure costs a request no time, so it does not open the circuit.
	if errors.Is(err, context.DeadlineExceeded) {
		b.circuits[key] = circuitState{b.circuits[key].timeoutCount + 1, now.Add(probeInterval)}
	} else {
		delete(b.circuits, key)
	}
	if err != nil {
		b.lastFailureAt = now
		return !b.isInOutage.Swap(true), false
	}
	if now.Sub(b.lastFailureAt) < outageEndDelay {
		return false, false
	}
	clear(b.circuits)
	return false, b.isInOutage.Swap(false)
}
