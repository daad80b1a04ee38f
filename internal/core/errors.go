package core

import (
	"errors"

	"github.com/sluice/sluice/internal/core/batch"
	"github.com/sluice/sluice/internal/core/topology"
)

// The errors of a call. Package loader documents them.
var (
	ErrBadArgument    = errors.New("sluice: bad argument")
	ErrBadState       = errors.New("sluice: a key has an unexpected type or format")
	ErrUnknownOutcome = errors.New("sluice: the outcome is unknown")
	ErrOutOfMemory    = errors.New("sluice: Redis is over maxmemory")
	ErrCrossSlot      = topology.ErrCrossSlot
	ErrQueueFull      = batch.ErrQueueFull
	ErrNotReplicated  = batch.ErrNotReplicated
	ErrClosed         = batch.ErrClosed
)
