package sluicegocron

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

// ErrClosed is what Elector.IsLeader returns after Close.
var ErrClosed = errors.New("sluice: the elector is closed")

// Elector is a gocron.Elector over a lock.Election. The first scheduler to have a job due becomes the leader, and
// stays so until it closes its Elector or loses its lease. Each scheduler needs its own Elector.
type Elector struct {
	// MaxClockSkew is how much later another scheduler may start the same run. Close keeps the leadership for this
	// long after the last run started, so that the next leader does not repeat it. Set it before the scheduler starts.
	MaxClockSkew time.Duration

	client   *loader.Client
	name     string
	election *lock.Election

	mutex     sync.Mutex
	held      *lock.Held // the latest term
	lastRunAt time.Time
	isClosed  bool
}

// NewElector returns a candidate in the election with this name. It does no I/O.
func NewElector(client *loader.Client, name string, options ...lock.Option) *Elector {
	election := lock.NewElection(client, name, append(slices.Clip(options), lock.MaxWait(0))...)
	return &Elector{MaxClockSkew: DefaultMaxClockSkew, client: client, name: name, election: election}
}

// IsLeader implements gocron.Elector. If there is no leader, this candidate becomes it. The error is lock.ErrHeld if
// another candidate leads.
func (e *Elector) IsLeader(ctx context.Context) error {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	if e.isClosed {
		return ErrClosed
	}
	if !e.election.IsLeader() {
		_ = e.election.Resign(ctx) // releases what Redis still has of a lost term
		held, err := e.election.Campaign(ctx, "gocron")
		if err != nil {
			logFailure(ctx, e.client, e.name, err)
			return err
		}
		e.held = held
	}
	e.lastRunAt = time.Now()
	return nil
}

// Close resigns, after a wait of at most MaxClockSkew. Call it after the scheduler's Shutdown. If ctx ends first, the
// leadership ends with its lease.
func (e *Elector) Close(ctx context.Context) error {
	e.mutex.Lock()
	e.isClosed = true
	held, resignAt := e.held, e.lastRunAt.Add(e.MaxClockSkew)
	e.mutex.Unlock()
	if !e.election.IsLeader() {
		return nil
	}
	select {
	case <-time.After(time.Until(resignAt)):
		return held.Unlock(ctx)
	case <-ctx.Done():
		held.Detach()
		return ctx.Err()
	}
}
