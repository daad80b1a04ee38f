package batch

import "slices"

// A preWriteHook replaces the script's SHA-1 in a command. go-redis marshals it once it has a connection, which may
// be seconds after the batch was formed. That is the last point at which a call can be withheld, and the only
// reliable sign that it may have been sent.
type preWriteHook struct {
	trip      *roundTrip
	operation *Operation
}

// MarshalBinary decides once for the whole round trip, before any of it has been flushed.
func (h *preWriteHook) MarshalBinary() ([]byte, error) {
	trip := h.trip
	trip.queue.mu.Lock()
	defer trip.queue.mu.Unlock()
	if !trip.isSent && !trip.isAborted {
		trip.isAborted = trip.queue.isRefusingCalls() || slices.ContainsFunc(trip.calls, isAbandoned)
		trip.isSent = !trip.isAborted
		for _, c := range trip.calls {
			c.isSent = trip.isSent
		}
	}
	if trip.isAborted {
		return nil, abortedError{}
	}
	return h.operation.sha1, nil
}

// String serves go-redis hooks that log commands.
func (h *preWriteHook) String() string { return h.operation.Script.SHA1 }

func isAbandoned(c *call) bool { return c.isAbandoned }

// abortedError is a redis.Error so that go-redis keeps the connection, on which nothing was written.
type abortedError struct{}

func (abortedError) Error() string { return "sluice: a call was cancelled before its batch was sent" }
func (abortedError) RedisError()   {}
