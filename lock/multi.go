package lock

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/sluice/sluice/loader"
)

// MaxNames is the maximum number of names in a MultiMutex.
const MaxNames = 1000

// MultiMutex is the mutexes of several names, taken together. Every process takes them in the order of their
// bytes, so no two sets can deadlock, and the names may be anywhere in a cluster.
type MultiMutex struct {
	members   []*Mutex
	isFixed   bool
	configErr error
}

// NewMultiMutex returns the mutexes with these names, which may repeat and be in any order. It does no I/O.
func NewMultiMutex(client *loader.Client, names []string, options ...Option) *MultiMutex {
	m := new(MultiMutex)
	if len(names) < 1 || len(names) > MaxNames {
		m.configErr = fmt.Errorf("%w: a lock takes from 1 to %d names, not %d", loader.ErrBadArgument, MaxNames, len(names))
		return m
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		member := NewMutex(client, name, options...)
		// Even a fixed lease is renewed for as long as the later names are being waited for.
		m.isFixed, member.isFixed = member.isFixed, false
		m.members = append(m.members, member)
	}
	return m
}

// Lock waits for each name in turn, holding the earlier ones. MaxWait bounds the whole wait. After an error
// nothing is held.
func (m *MultiMutex) Lock(ctx context.Context) (*HeldSet, error) {
	return m.acquireAll(ctx, request{})
}

// TryLock takes all the names, or returns ErrHeld and keeps none.
func (m *MultiMutex) TryLock(ctx context.Context) (*HeldSet, error) {
	return m.acquireAll(ctx, request{isTry: true})
}

// Do is [Mutex.Do] for all the names.
func (m *MultiMutex) Do(ctx context.Context, work func(context.Context) error) error {
	set, err := m.Lock(ctx)
	if err != nil {
		return err
	}
	return runAndUnlock(ctx, set, work)
}

func (m *MultiMutex) acquireAll(ctx context.Context, req request) (*HeldSet, error) {
	if m.configErr != nil {
		return nil, m.configErr
	}
	for _, member := range m.members {
		if err := member.validateRequest(ctx, req); err != nil {
			return nil, err
		}
	}
	set := new(HeldSet)
	err := m.acquireMembers(ctx, req, set)
	if err == nil && m.isFixed {
		err = set.forEachHold(func(h *Held) error {
			defer h.lease.DisableRenewal()
			return h.Renew(ctx)
		})
	}
	if err != nil {
		_ = set.forEachHold(func(h *Held) error {
			_ = h.stopLease()
			return h.newRelease().sendDetached(ctx, cleanupWait)
		}) // if this fails too, the leases expire
		return nil, err
	}
	set.ctx, set.cancel = context.WithCancelCause(set.holds[len(set.holds)-1].Context())
	for _, h := range set.holds {
		propagateCause(h.Context(), set.cancel)
	}
	return set, nil
}

// acquireMembers adds each member to set. The loss of one ends the wait for the others.
func (m *MultiMutex) acquireMembers(parent context.Context, req request, set *HeldSet) error {
	waitCtx, cancel := context.WithCancelCause(parent)
	defer cancel(nil)
	ctx, startedAt := waitCtx, m.members[0].client.GetClock().Now()
	for _, member := range m.members {
		h, err := member.acquireSince(ctx, req, startedAt)
		if err != nil {
			if lost := set.Err(); lost != nil {
				return lost
			}
			return err
		}
		set.holds = append(set.holds, h)
		defer propagateCause(h.Context(), cancel)()
		ctx = withHold(waitCtx, h)
	}
	return set.Err()
}

// HeldSet is a hold on every name of a MultiMutex.
type HeldSet struct {
	holds  []*Held
	ctx    context.Context
	cancel context.CancelCauseFunc
}

// Context is [Held.Context], and ends when any of the names is lost.
func (s *HeldSet) Context() context.Context { return s.ctx }

// Err is [Held.Err] of the first name whose hold has ended.
func (s *HeldSet) Err() error {
	for _, h := range s.holds {
		if err := h.Err(); err != nil {
			return err
		}
	}
	return nil
}

// Fence returns the fencing token of one of the names. Each name has its own.
func (s *HeldSet) Fence(name string) int64 { return Fence(s.ctx, name) }

// Renew is [Held.Renew] for all the names.
func (s *HeldSet) Renew(ctx context.Context) error {
	return s.forEachHold(func(h *Held) error { return h.Renew(ctx) })
}

// Unlock is [Held.Unlock] for all the names.
func (s *HeldSet) Unlock(ctx context.Context) error {
	cause := s.Err()
	if cause == nil {
		cause = ErrUnlocked
	}
	s.cancel(cause)
	return s.forEachHold(func(h *Held) error { return h.Unlock(ctx) })
}

// forEachHold visits all holds at once, so that their calls merge.
func (s *HeldSet) forEachHold(visit func(*Held) error) error {
	errs := make([]error, len(s.holds))
	var visits sync.WaitGroup
	for i, h := range s.holds {
		visits.Go(func() { errs[i] = visit(h) })
	}
	visits.Wait()
	return errors.Join(errs...)
}
