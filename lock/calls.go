package lock

import (
	"context"
	"errors"
	"time"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/internal/lease"
)

// maxChannelLength is the scripts' limit. A client with a longer prefix polls instead.
const maxChannelLength = 255

// A request is what one attempt asks for.
type request struct {
	mode          Mode // empty for a mutex
	permits, size int
	isTry         bool
}

// tokenState is the reply to ACQUIRE and RENEW.
type tokenState struct {
	// sentAt is when the call was sent. The server counts durations from later.
	sentAt     time.Time
	isHeld     bool
	fence      int64
	position   int64
	retryDelay time.Duration
	size       int
	wasResent  bool
	recovery   recoveryBounds // set if the token is queued
}

// recoveryBounds is what a waiter passes back to ACQUIRE if its queue entry vanishes.
type recoveryBounds struct{ deadlineMs, maxLeaseMs, maxHolders int64 }

// sendAcquire passes lostEntry, unless it is nil, as RECOVER.
func (r *resource) sendAcquire(ctx context.Context, token string, req request, lostEntry *recoveryBounds) (tokenState, error) {
	if req.permits > req.size {
		// Only Resize can have made room. The size is read for each call: a cached one would override everyone's
		// after Unpin.
		status, err := r.readStatus(ctx)
		if err != nil {
			return tokenState{}, err
		}
		if status.Pinned {
			req.size = status.Size
		}
		if req.permits > req.size {
			return tokenState{}, r.newPermitsError(req.permits, req.size)
		}
	}
	args := append(make([]any, 0, 20), "ACQUIRE", token, r.leaseDuration.Milliseconds())
	switch req.mode {
	case Read, Write:
		args = append(args, string(req.mode))
	case Permits:
		args = append(args, req.size, "PERMITS", req.permits)
	}
	if !req.isTry {
		args = append(args, "WAIT", r.heartbeat.Milliseconds(), "WITHRECOVERY")
	}
	if lostEntry != nil {
		args = append(args, "RECOVER", lostEntry.deadlineMs, "MAXLEASE", lostEntry.maxLeaseMs, "MAXHOLDERS", lostEntry.maxHolders)
	}
	if channel := r.client.GetSubscriber().GetChannel(r.keys[0]); len(channel) <= maxChannelLength {
		args = append(args, "CHANNEL", channel)
	}
	return r.sendTokenCall(ctx, append(args, "INFO", formatIdentity(r.label))...)
}

func (r *resource) sendTokenCall(ctx context.Context, args ...any) (tokenState, error) {
	sentAt := r.client.GetClock().Now()
	reply, err := r.client.CallAcked(ctx, r.ack, r.script, r.keys[:], args...)
	return r.parseTokenState(sentAt, reply, err)
}

// sendRenewal renews a holder's lease. Unlike a waiter's heartbeat, it counts only on the current master.
func (r *resource) sendRenewal(ctx context.Context, token string) (tokenState, error) {
	sentAt := r.client.GetClock().Now()
	reply, err := lease.CallRenewal(ctx, r.client, r.ack, r.script, r.keys[:], "RENEW", token, r.leaseDuration.Milliseconds())
	return r.parseTokenState(sentAt, reply, err)
}

func (r *resource) parseTokenState(sentAt time.Time, reply core.Reply, err error) (tokenState, error) {
	// Only a grant needs the replicas: losing a refusal or a queue entry cannot break exclusion.
	if err != nil && (!errors.Is(err, core.ErrNotReplicated) || reply.Len() == 0 || reply.Int(field.StandingHeld) == 1) {
		return tokenState{}, err
	}
	state := tokenState{
		sentAt: sentAt, isHeld: reply.Int(field.StandingHeld) == 1, fence: reply.Int(field.StandingFence),
		position: reply.Int(field.StandingPosition), wasResent: reply.Resent,
		retryDelay: time.Duration(reply.Int(field.StandingRetryMs)) * time.Millisecond,
	}
	if r.script == semaphoreScript {
		state.size = int(reply.Int(field.StandingSize))
	}
	if offset := reply.Len() - field.RecoveryFieldCount; state.position > 0 && offset > field.StandingRetryMs {
		state.recovery = recoveryBounds{
			deadlineMs: reply.Int(offset + field.RecoveryDeadlineMs),
			maxLeaseMs: reply.Int(offset + field.RecoveryMaxLeaseMs),
			maxHolders: reply.Int(offset + field.RecoveryMaxHolders),
		}
	}
	return state, nil
}
