package lock

import (
	"context"
	"errors"
	"iter"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/loader"
)

// ErrNoLeader means that no candidate leads the election.
var ErrNoLeader = errors.New("sluice: the election has no leader")

// observeInterval is how often Election.Observe polls Redis.
const observeInterval = 250 * time.Millisecond

// Election is one candidate in a leader election, or an observer of it. The leader is the holder of the mutex with
// the election's name, so candidates lead in order of arrival, and Inspect and Break apply.
type Election struct {
	client  *loader.Client
	name    string
	options []Option
	held    atomic.Pointer[Held] // the latest term that Campaign won
}

// Leader is the leader of an election during one term.
type Leader struct {
	// Value is what the leader passed to Campaign.
	Value string `json:"value"`
	// Fence is the term's fencing token, which is greater than that of every earlier term.
	Fence int64     `json:"fence"`
	Since time.Time `json:"since"`
	Host  string    `json:"host,omitzero"`
	PID   int       `json:"pid,omitzero"`
}

// NewElection returns a candidate in the election with this name. It does no I/O.
func NewElection(client *loader.Client, name string, options ...Option) *Election {
	return &Election{client: client, name: name, options: slices.Clone(options)}
}

// Campaign blocks until this candidate is the leader, ctx ends, or MaxWait has passed. value, of up to 128 bytes, is
// what Leader and Observe report, such as the candidate's address. The term lasts until Resign, or until the
// returned hold's context is cancelled with ErrLost. If this candidate is the leader already, the error is ErrReentry.
func (e *Election) Campaign(ctx context.Context, value string) (*Held, error) {
	mutex := NewMutex(e.client, e.name, append(slices.Clip(e.options), Label(value))...)
	if e.IsLeader() {
		return nil, mutex.wrapError(ErrReentry)
	}
	held, err := mutex.Lock(ctx)
	if err == nil {
		e.held.Store(held)
	}
	return held, err
}

// IsLeader reports whether this candidate's term is in progress. It does no I/O.
func (e *Election) IsLeader() bool {
	held := e.held.Load()
	return held != nil && held.Err() == nil
}

// Resign is [Held.Unlock] for this candidate's latest term. Without one it does nothing. To withdraw a candidate that
// is still waiting, cancel the context of Campaign.
func (e *Election) Resign(ctx context.Context) error {
	if held := e.held.Load(); held != nil {
		return held.Unlock(ctx)
	}
	return nil
}

// Leader returns the current leader, or ErrNoLeader.
func (e *Election) Leader(ctx context.Context) (Leader, error) {
	status, err := Inspect(ctx, e.client, e.name)
	if err != nil {
		return Leader{}, err
	}
	for _, holder := range status.Holders {
		if holder.Mode == Write {
			return Leader{Value: holder.Label, Fence: holder.Fence, Since: holder.Since, Host: holder.Host, PID: holder.PID}, nil
		}
	}
	return Leader{}, ErrNoLeader
}

// Observe yields the result of Leader at once, and again whenever it changes: a new leader, ErrNoLeader, or the
// first error of an outage. It polls four times a second, so it can miss a shorter term. The sequence ends when ctx
// does, or after an error that no retry can resolve.
func (e *Election) Observe(ctx context.Context) iter.Seq2[Leader, error] {
	return func(yield func(Leader, error) bool) {
		type state struct {
			fence    int64
			isOutage bool
		}
		for previous := (state{fence: -1}); ; {
			leader, err := e.Leader(ctx)
			hasFailed := err != nil && !errors.Is(err, ErrNoLeader)
			if ctx.Err() != nil {
				return
			} else if hasFailed && !core.IsRetryable(err) {
				yield(leader, err)
				return
			}
			current := state{leader.Fence, hasFailed}
			if current != previous && !yield(leader, err) {
				return
			}
			previous = current
			_ = (*core.Client)(e.client).Sleep(ctx, observeInterval) // the next call fails for the same reason
		}
	}
}
