package core

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/sluice/sluice/internal/clock"
	"github.com/sluice/sluice/internal/core/batch"
)

const (
	// retryTimeout starts at a call's first failure, so that a call without a deadline ends too.
	retryTimeout    = time.Second
	minRetryBackoff = 5 * time.Millisecond
	maxRetryBackoff = 200 * time.Millisecond
	// maxImmediateRetries bounds the retries, without backoff or retryTimeout, after failures whose cause is resolved.
	maxImmediateRetries = 4
)

// A redirection is a cluster's MOVED or ASK reply.
type redirection struct {
	address string
	isAsk   bool
}

// A retrier decides, after each failed attempt at one call, whether to make another.
type retrier struct {
	client   *Client
	keyCount int

	firstFailureAt      time.Time
	backoff             time.Duration
	immediateRetryCount int
	redirection         redirection // for the next attempt
	mayHaveRun          bool
	previousErr         error
}

// awaitNextAttempt returns nil when the next attempt is due, and otherwise the error for the caller.
func (r *retrier) awaitNextAttempt(ctx context.Context, request *batch.Request, result batch.Result) error {
	err, topology := result.Err, r.client.topology
	code, detail := parseServerError(err)
	followed := r.redirection
	r.redirection = redirection{}
	if isTopologyError(code) {
		topology.RequestRefresh()
	}
	switch {
	case errors.Is(err, ErrNotReplicated):
		return err
	case errors.Is(err, batch.ErrItemSkipped), result.IsMerged && isItemError(code):
		request.IsUnmergeable, r.redirection = true, followed
		return nil
	case code == "":
		r.mayHaveRun = r.mayHaveRun || result.IsSent
		if ctx.Err() != nil || !IsRetryable(err) || errors.Is(err, ErrQueueFull) {
			return r.buildFinalError(err)
		}
		topology.RequestRefresh()
		if result.IsSent && !request.Operation.ResendSafe {
			return r.buildFinalError(err)
		} else if errors.Is(err, batch.ErrNodeReplaced) {
			return r.retryImmediately(ctx, err)
		}
	case code == codeNonLocalKey:
		// If the script had one key, whatever it wrote has migrated with that key.
		request.IsUnmergeable, r.mayHaveRun = true, r.mayHaveRun || result.IsMerged || r.keyCount > 1
		if r.mayHaveRun && !request.Operation.ResendSafe {
			return r.buildFinalError(err)
		}
	case code == "BADARG":
		return fmt.Errorf("%w: %s", ErrBadArgument, detail)
	case code == "BADSTATE":
		return fmt.Errorf("%w: %s", ErrBadState, detail)
	case code == "CROSSSLOT": // a cluster behind a standalone client
		return fmt.Errorf("%w: %w", ErrCrossSlot, err)
	case code == "OOM":
		return r.buildFinalError(fmt.Errorf("%w: %w", ErrOutOfMemory, err))
	case code == "MOVED", code == "ASK":
		_, r.redirection.address, _ = strings.Cut(detail, " ")
		r.redirection.isAsk = code == "ASK"
		if followed.address == "" && r.client.topology.IsCluster() {
			return nil
		}
		return r.retryImmediately(ctx, err)
	case code == "NOSCRIPT":
		r.redirection = followed // that node has the script now
		return r.retryImmediately(ctx, err)
	case !isTopologyError(code) && !isTransientError(code):
		return r.buildFinalError(err)
	}
	return r.retryAfterBackoff(ctx, err)
}

func (r *retrier) retryImmediately(ctx context.Context, err error) error {
	if r.immediateRetryCount++; r.immediateRetryCount > maxImmediateRetries {
		return r.retryAfterBackoff(ctx, err)
	}
	r.previousErr = err
	return nil
}

// retryAfterBackoff has no delay before the first retry, because the usual cause is a stale connection.
func (r *retrier) retryAfterBackoff(ctx context.Context, err error) error {
	r.previousErr = err
	if r.firstFailureAt.IsZero() {
		r.firstFailureAt, r.backoff = time.Now(), minRetryBackoff
		return nil
	}
	if time.Since(r.firstFailureAt) > retryTimeout {
		return r.buildFinalError(err)
	}
	if err := clock.Sleep(ctx, clock.Real{}, r.backoff/2+rand.N(r.backoff/2)); err != nil {
		return r.buildFinalError(err)
	}
	r.backoff = min(2*r.backoff, maxRetryBackoff)
	return nil
}

func (r *retrier) buildFinalError(err error) error {
	if r.previousErr != nil && !errors.Is(err, r.previousErr) && err.Error() != r.previousErr.Error() {
		err = fmt.Errorf("%w, after: %w", err, r.previousErr)
	}
	if r.mayHaveRun {
		return fmt.Errorf("%w: %w", ErrUnknownOutcome, err)
	}
	return err
}
