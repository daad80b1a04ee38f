// Package observe defines the events that a client reports to the function given to loader.Observer.
package observe

import (
	"context"
	"time"
)

// Kind says what an Event reports.
type Kind string

const (
	// Decision is one answer of a limiter, a duplicate guard or a waiting room: its Outcome, and
	// the Duration of the call.
	Decision Kind = "decision"
	// Batch is one round trip to Redis: the Count of calls in it, and its Duration.
	Batch Kind = "batch"
	// LockWait is one attempt to acquire a lock: its Outcome, and the Duration of the wait.
	LockWait Kind = "lock_wait"
	// LockLost is a lock that ended without being unlocked. Err is the cause.
	LockLost Kind = "lock_lost"
	// Fallback is a request that was decided without Redis: its Outcome, and in Err why.
	Fallback Kind = "fallback"
)

// The outcomes that every family shares. A family adds its own, such as "waiting" or "replayed".
const (
	Allowed = "allowed"
	Refused = "refused"
	Failed  = "failed"
)

// Event is something that happened in a client. Fields that do not apply to its Kind are zero.
type Event struct {
	Kind Kind
	// Context is that of the call that caused the event, for its trace and other values. It is never nil, and may
	// have ended. A Batch has many callers, and so has context.Background().
	Context context.Context
	// Family is "limit", "lock", "dedupe" or "room".
	Family string
	// Name is the name of the limiter, lock, guard or room; never a subject. Lock names often hold
	// an id, and so make poor metric labels.
	Name     string
	Outcome  string
	Duration time.Duration
	Count    int
	Err      error
}
