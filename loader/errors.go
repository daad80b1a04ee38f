package loader

import (
	"github.com/sluice/sluice/internal/core"
)

// Errors of a call, for errors.Is. Any other is that of the context or of go-redis, wrapped.
var (
	// ErrBadArgument means that the call was misused. Nothing changed.
	ErrBadArgument = core.ErrBadArgument
	// ErrBadState means that a key has an unexpected type or format. It is unchanged.
	ErrBadState = core.ErrBadState
	// ErrUnknownOutcome means that the call was sent and no reply arrived: it ran once or not at all.
	ErrUnknownOutcome = core.ErrUnknownOutcome
	// ErrOutOfMemory means that Redis is over its maxmemory, and refused the call. Nothing changed.
	ErrOutOfMemory = core.ErrOutOfMemory
	// ErrCrossSlot means that the keys of one call are not guaranteed to be on one node of a cluster, ring or proxy.
	ErrCrossSlot = core.ErrCrossSlot
	// ErrQueueFull means that the call was not sent, because MaxQueue calls were waiting already.
	ErrQueueFull = core.ErrQueueFull
	// ErrNotReplicated means that the call ran, but that too few replicas confirmed it in time.
	ErrNotReplicated = core.ErrNotReplicated
	// ErrClosed means that the call was not sent, because the client is closed.
	ErrClosed = core.ErrClosed
)
