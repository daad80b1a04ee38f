package lock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/internal/lease"
)

const (
	// releaseRetention is the minimum time for which the scripts keep a key, and so the record of a release.
	releaseRetention = 5 * time.Second
	// cleanupWait delays a caller whose context ends during a call, so that on a healthy server it leaves no entry.
	cleanupWait = 50 * time.Millisecond
	// cancelledUnlockWait is how long Unlock waits for the outcome if its context had already ended.
	cancelledUnlockWait = time.Second
)

// A release removes a token's lease or queue entry.
type release struct {
	*resource
	token string
	// rejectsToken sends CANCEL, which also rejects the token from now on and notifies its listeners.
	rejectsToken bool
	// lostMode, if set, is sent as LOST.
	lostMode string

	startedAt time.Time
	wasResent bool
}

// sendUntilDone returns ErrLost if the token held no lease. The release continues after ctx has ended.
func (r release) sendUntilDone(ctx context.Context) error {
	r.startedAt = time.Now()
	if ctx.Err() != nil {
		return r.sendDetached(ctx, cancelledUnlockWait)
	}
	err := r.sendOnce(ctx)
	if err == nil || ctx.Err() == nil || !errors.Is(err, ctx.Err()) {
		return err
	}
	r.wasResent = errors.Is(err, core.ErrUnknownOutcome)
	return r.sendDetached(ctx, cleanupWait)
}

// sendDetached ignores the end of ctx, and waits at most maxWait for the outcome.
func (r release) sendDetached(ctx context.Context, maxWait time.Duration) error {
	waitCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), maxWait)
	defer cancel()
	_, err := core.RunDetached(waitCtx, func(ctx context.Context) (struct{}, error) { return struct{}{}, r.sendOnce(ctx) })
	if errors.Is(err, context.DeadlineExceeded) {
		return errors.Join(fmt.Errorf("%w: %q is still being released", core.ErrUnknownOutcome, r.name), ctx.Err())
	}
	return err
}

func (r release) sendOnce(ctx context.Context) error {
	args := append(make([]any, 0, 4), "RELEASE", r.token)
	if r.rejectsToken || r.lostMode != "" {
		args[0] = "CANCEL"
	}
	if r.lostMode != "" {
		args = append(args, "LOST", r.lostMode)
	}
	reply, err := r.client.Call(ctx, r.script, r.keys[:], args...)
	switch {
	case err != nil:
		return err
	case reply.Int(field.ReleaseReleased) == 1:
		return nil
	case (r.wasResent || reply.Resent) && (reply.Int(field.ReleaseCertain) == 0 || time.Since(r.startedAt) >= releaseRetention):
		return nil // the first attempt probably released it, and Redis no longer has the record
	}
	return fmt.Errorf("%w: %s", ErrLost, lease.ReasonNotFound)
}
