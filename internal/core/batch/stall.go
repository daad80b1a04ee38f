package batch

import "errors"

// ErrNodeReplaced is the error of the calls that FailAllCalls interrupts.
var ErrNodeReplaced = errors.New("sluice: the node stopped responding, and has been replaced")

// Activity is the state of a queue between two calls of SampleActivity.
type Activity int

// The kinds of activity.
const (
	Idle Activity = iota
	Active
	// Stalled means that one batch was in flight for the whole interval.
	Stalled
)

// SampleActivity returns the queue's activity since the previous call.
func (q *SendQueue) SampleActivity() Activity {
	q.mu.Lock()
	defer q.mu.Unlock()
	activity := Idle
	if q.hasCompletedBatch || len(q.inFlightBatches) > 0 {
		activity = Active
	}
	for _, trip := range q.inFlightBatches {
		if trip.isSampled {
			activity = Stalled
		}
		trip.isSampled = true
	}
	q.hasCompletedBatch = false
	return activity
}

// FailAllCalls ends the wait of every caller with ErrNodeReplaced. A caller that is sending inline continues until
// go-redis times out.
func (q *SendQueue) FailAllCalls() { q.interruptCallers(true) }

// FailUnsentCalls ends the wait for every unsent call with ErrClosed. Call it after closing Config.Closed.
func (q *SendQueue) FailUnsentCalls() { q.interruptCallers(false) }

func (q *SendQueue) interruptCallers(includeSent bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for c := q.waiting.first; c != nil; c = c.next {
		c.interruptCaller()
	}
	for _, trip := range q.inFlightBatches {
		for _, c := range trip.calls {
			if includeSent || !c.isSent {
				c.interruptCaller()
			}
		}
	}
}

// StopSenders ends the queue's idle goroutines. The queue still sends any call that it gets. Call it once.
func (q *SendQueue) StopSenders() { close(q.stopped) }
