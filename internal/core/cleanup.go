package core

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/redis/go-redis/v9"
)

// CleanupTimeout bounds RunDetached, which its caller's context does not.
const CleanupTimeout = 5 * time.Second

const (
	minCleanupBackoff = 50 * time.Millisecond
	maxCleanupBackoff = time.Second
)

type detachedKey struct{}

// Detach returns a context for clean-up. It has the values of ctx and never ends. Call, Sleep and Retry keep
// working under it, and under contexts derived from it, after the client is closed.
func Detach(ctx context.Context) context.Context {
	return context.WithValue(context.WithoutCancel(ctx), detachedKey{}, true)
}

func isDetached(ctx context.Context) bool { return ctx.Value(detachedKey{}) != nil }

// RunDetached runs cleanUp under Detach(ctx) with a timeout of CleanupTimeout. If ctx has already ended, it waits
// for cleanUp. If ctx ends meanwhile, it returns ErrUnknownOutcome with the error of ctx, and cleanUp continues.
func RunDetached[T any](ctx context.Context, cleanUp func(context.Context) (T, error)) (T, error) {
	detached, cancel := context.WithTimeout(Detach(ctx), CleanupTimeout)
	if ctx.Done() == nil || ctx.Err() != nil {
		defer cancel()
		return cleanUp(detached)
	}
	var value T
	var err error
	done := make(chan struct{})
	go func() {
		defer cancel()
		value, err = cleanUp(detached)
		close(done)
	}()
	select {
	case <-done:
		return value, err
	case <-ctx.Done():
		var zero T
		return zero, fmt.Errorf("%w: %w", ErrUnknownOutcome, ctx.Err())
	}
}

// IsRetryable reports whether a later call may succeed after one failed with err. It is false for nil. It does not
// say whether the operation is safe to repeat.
func IsRetryable(err error) bool {
	for _, permanent := range []error{nil, ErrBadArgument, ErrBadState, ErrCrossSlot, ErrClosed, redis.ErrClosed} {
		if errors.Is(err, permanent) {
			return false
		}
	}
	return true
}

// Retry calls attempt until its error is not retryable, ctx ends, or maxDuration has elapsed on the client's clock.
// It returns the last error of attempt, joined with that of an interrupted backoff.
func (c *Client) Retry(ctx context.Context, maxDuration time.Duration, attempt func(context.Context) error) error {
	deadline := c.config.Clock.Now().Add(maxDuration)
	for backoff := minCleanupBackoff; ; backoff = min(2*backoff, maxCleanupBackoff) {
		err := attempt(ctx)
		remaining := deadline.Sub(c.config.Clock.Now())
		if !IsRetryable(err) || remaining <= 0 {
			return err
		}
		if sleepErr := c.Sleep(ctx, min(backoff, remaining)); sleepErr != nil {
			return errors.Join(err, sleepErr)
		}
	}
}
