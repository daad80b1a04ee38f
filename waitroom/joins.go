package waitroom

import (
	"context"
	"errors"
	"sync"

	"github.com/sluice/sluice/internal/core"
)

// A joinTracker knows which visitors have a cancellable JOIN in flight. LEAVE uses another send queue, so it would
// otherwise overtake a JOIN whose caller has stopped waiting.
type joinTracker struct {
	mu       sync.Mutex
	inFlight map[string]visitorJoins
}

type visitorJoins struct {
	count int
	done  chan struct{} // nil until waitForJoins needs it
}

func (t *joinTracker) addJoin(visitor string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	joins := t.inFlight[visitor]
	joins.count++
	t.inFlight[visitor] = joins
}

// finishJoin undoes addJoin: at once, or after the late reply if err says that the call is still in flight.
func (t *joinTracker) finishJoin(ctx context.Context, visitor string, err error) {
	if pending, isPending := errors.AsType[*core.PendingCall](err); isPending {
		go func() {
			_, _ = pending.AwaitReply(core.Detach(ctx)) // only the order matters
			t.finishJoin(ctx, visitor, nil)
		}()
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	joins := t.inFlight[visitor]
	if joins.count--; joins.count > 0 {
		t.inFlight[visitor] = joins
		return
	}
	delete(t.inFlight, visitor)
	if joins.done != nil {
		close(joins.done)
	}
}

// waitForJoins returns when visitor has no JOIN in flight.
func (t *joinTracker) waitForJoins(ctx context.Context, visitor string) error {
	t.mu.Lock()
	joins, found := t.inFlight[visitor]
	if found && joins.done == nil {
		joins.done = make(chan struct{})
		t.inFlight[visitor] = joins
	}
	t.mu.Unlock()
	if !found {
		return nil
	}
	select {
	case <-joins.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
