// Package batch sends the script calls that are waiting at the same moment in one round trip, and merges those that
// it can into one script call. It never waits to fill a batch, and never sends a call twice.
package batch

import (
	"context"
	"sync"
)

// Request is one caller's script call, without its keys and arguments.
type Request struct {
	Operation *Operation
	// Slot is the cluster slot of the keys, or 0 outside a cluster.
	Slot int
	// IsUnmergeable gives the request a script call of its own.
	IsUnmergeable bool
}

// Result is the outcome of a request.
type Result struct {
	Reply Reply
	Err   error
	// IsSent is false if no byte of the request left this process.
	IsSent bool
	// IsMerged means that the script call carried other requests too, so one of them may have caused Err.
	IsMerged bool
	// Pending is set if the caller stopped waiting after the request was sent.
	Pending *Pending
}

// A call is a request in a SendQueue. It owns a copy of the keys and arguments, because its caller may return early.
type call struct {
	Request
	keys   []string
	args   []any // strings, ints and int64s
	result Result
	// done receives true once result is set. Before that it may receive one false, from interruptCaller.
	done chan bool
	// nextDuplicate links the identical calls that share one item of a script call.
	nextDuplicate *call

	// Guarded by the queue's mutex.
	previous, next                               *call
	isQueued, isSent, isAbandoned, isInterrupted bool
}

var callPool = sync.Pool{New: func() any { return &call{done: make(chan bool, 2)} }}

func newCall(request Request, keys []string, args []any) *call {
	c := callPool.Get().(*call)
	c.Request, c.keys, c.args = request, append(c.keys, keys...), append(c.args, args...)
	return c
}

// releaseToPool returns the result of a call to which nothing else refers.
func (c *call) releaseToPool() Result {
	result := c.result
	clear(c.keys)
	clear(c.args)
	*c = call{keys: c.keys[:0], args: c.args[:0], done: c.done}
	callPool.Put(c)
	return result
}

func (c *call) interruptCaller() {
	if !c.isInterrupted {
		c.isInterrupted = true
		c.done <- false
	}
}

// Pending is a request that was sent, and whose caller stopped waiting for it.
type Pending call

// GetArguments returns the request's keys and arguments.
func (p *Pending) GetArguments() (keys []string, args []any) { return p.keys, p.args }

// AwaitResult waits for the end of the request's round trip, or of ctx. It may be called repeatedly.
func (p *Pending) AwaitResult(ctx context.Context) Result {
	for {
		select {
		case isComplete := <-p.done:
			if isComplete {
				p.done <- true
				return p.result
			}
		case <-ctx.Done():
			return Result{Err: ctx.Err(), IsSent: true}
		}
	}
}

// callList is an intrusive FIFO list. Unlike container/list it allocates nothing per element.
type callList struct {
	first, last *call
	length      int
}

func (l *callList) pushCall(c *call) {
	c.previous, c.isQueued = l.last, true
	if l.last == nil {
		l.first = c
	} else {
		l.last.next = c
	}
	l.last = c
	l.length++
}

func (l *callList) removeCall(c *call) {
	if c.previous == nil {
		l.first = c.next
	} else {
		c.previous.next = c.next
	}
	if c.next == nil {
		l.last = c.previous
	} else {
		c.next.previous = c.previous
	}
	c.previous, c.next, c.isQueued = nil, nil, false
	l.length--
}
