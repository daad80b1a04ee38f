package lock

import (
	"context"
	"errors"
)

type heldKey struct{}

// withHold marks a context as running under a hold, and so under the holds outside that one.
func withHold(ctx context.Context, h *Held) context.Context {
	return context.WithValue(ctx, heldKey{}, h)
}

func getInnermostHold(ctx context.Context) *Held {
	h, _ := ctx.Value(heldKey{}).(*Held)
	return h
}

// Fence returns the fencing token of the hold on name that ctx runs under, or 0 if there is none.
func Fence(ctx context.Context, name string) int64 {
	for h := getInnermostHold(ctx); h != nil; h = h.outer {
		if h.resource.name == name {
			return h.fence
		}
	}
	return 0
}

// A hold is a Held or a HeldSet.
type hold interface {
	Context() context.Context
	Unlock(context.Context) error
}

func (r *resource) acquireAndRun(ctx context.Context, req request, work func(context.Context) error) error {
	held, err := r.acquireLock(ctx, req)
	if err != nil {
		return err
	}
	return runAndUnlock(ctx, held, work)
}

func runAndUnlock(ctx context.Context, held hold, work func(context.Context) error) (err error) {
	defer func() {
		if unlockErr := held.Unlock(ctx); unlockErr != nil {
			err = errors.Join(err, unlockErr)
		}
	}()
	workCtx, cancel := context.WithCancelCause(withHold(ctx, getInnermostHold(held.Context())))
	defer cancel(ErrUnlocked)
	defer propagateCause(held.Context(), cancel)()
	return work(workCtx)
}

// propagateCause passes the cause of ctx to cancel when ctx ends, unless stop is called first.
func propagateCause(ctx context.Context, cancel context.CancelCauseFunc) (stop func() bool) {
	return context.AfterFunc(ctx, func() { cancel(context.Cause(ctx)) })
}
