package core

import (
	"context"
	"errors"
	"fmt"

	"github.com/sluice/sluice/internal/core/batch"
)

// PendingCall is in the error chain of a call that was sent and returned before its reply arrived. Get it with
// errors.AsType.
type PendingCall struct {
	Script string
	Keys   []string
	Args   []any

	cause    error
	pending  *batch.Pending
	isResent bool // an earlier attempt may have run
}

func newPendingCall(script string, result batch.Result, isResent bool) *PendingCall {
	keys, args := result.Pending.GetArguments()
	return &PendingCall{Script: script, Keys: keys, Args: args, cause: result.Err, pending: result.Pending, isResent: isResent}
}

func (p *PendingCall) Error() string { return p.cause.Error() }
func (p *PendingCall) Unwrap() error { return p.cause }

// AwaitReply waits for the late reply, at most until ctx ends or go-redis times out. It never resends the call.
// Its error matches ErrUnknownOutcome if the call may have run, and ErrNotReplicated if it ran. After any other
// error the call did not run.
func (p *PendingCall) AwaitReply(ctx context.Context) (Reply, error) {
	result := p.pending.AwaitResult(ctx)
	result.Reply.Resent = p.isResent
	code := GetErrorCode(result.Err)
	isRejected := code != "" && code != codeNonLocalKey || errors.Is(result.Err, batch.ErrItemSkipped)
	if result.Err == nil || errors.Is(result.Err, ErrNotReplicated) || isRejected && !p.isResent {
		return result.Reply, result.Err
	}
	return Reply{}, fmt.Errorf("%w: %w", ErrUnknownOutcome, result.Err)
}
