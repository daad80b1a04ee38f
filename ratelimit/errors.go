package ratelimit

import (
	"context"
	"fmt"

	"github.com/sluice/sluice/loader"
)

// Errors of misuse, after which nothing has changed. Each also matches loader.ErrBadArgument. Package loader
// has the errors that come from Redis, such as loader.ErrUnknownOutcome.
var (
	// ErrInvalidRule is for a rule or name that is wrong. The message names the field.
	ErrInvalidRule = fmt.Errorf("%w: invalid rule", loader.ErrBadArgument)
	// ErrInvalidSubject is for a subject or group that is empty or longer than 512 bytes.
	ErrInvalidSubject = fmt.Errorf("%w: invalid subject", loader.ErrBadArgument)
	// ErrInvalidCost is for a number of units that is too small.
	ErrInvalidCost = fmt.Errorf("%w: invalid cost", loader.ErrBadArgument)
	// ErrExceedsCapacity is for a request that no wait would let pass.
	ErrExceedsCapacity = fmt.Errorf("%w: the cost is above the capacity", loader.ErrBadArgument)
	// ErrNotRefundable is for units that were not taken, were refunded before, or are a leaky bucket's.
	ErrNotRefundable = fmt.Errorf("%w: nothing to refund", loader.ErrBadArgument)
)

// ErrWaitTooLong is returned at once by a wait that would outlast its context. Nothing was taken. It also
// matches context.DeadlineExceeded.
var ErrWaitTooLong = fmt.Errorf("ratelimit: the wait is too long: %w", context.DeadlineExceeded)
