package batch

import (
	"runtime"
	"time"
)

const (
	// Up to eagerBatchCount batches are sent as soon as there is a call for them.
	eagerBatchCount = 2
	// Under load the calls are spread over busyBatchCount batches, so that Redis has the next one while this process
	// reads the last. More would only make the batches smaller.
	busyBatchCount = 4
	// A batch costs Redis as much as ten calls in it, so fewer than minBatchLimit calls are not split.
	minBatchLimit, maxBatchLimit = 32, 2048
	// A queue that has not advanced for stallTimeout, because the server is distant or a connection is stuck, gets
	// another batch whatever its length.
	stallTimeout = time.Millisecond
)

// Every method in this file but runSender, awaitWakeup and handleStallTimer is called with the mutex held.

// getBatchLimit returns the maximum number of calls in the next batch.
func (q *SendQueue) getBatchLimit() int {
	return min(max((q.waiting.length+q.inFlightCallCount)/busyBatchCount+1, minBatchLimit), maxBatchLimit)
}

func (q *SendQueue) shouldSendBatch(otherSenderCount int) bool {
	if q.waiting.length == 0 || otherSenderCount >= min(busyBatchCount, q.MaxInFlightBatches) {
		return false
	}
	return otherSenderCount < eagerBatchCount || 4*q.waiting.length >= 3*q.getBatchLimit()
}

// sendNextBatch sends the calls at the head of the queue. It releases the mutex during the round trip.
func (q *SendQueue) sendNextBatch() (callCount int) {
	var trip *roundTrip
	if last := len(q.spareRoundTrips) - 1; last >= 0 {
		trip, q.spareRoundTrips = q.spareRoundTrips[last], q.spareRoundTrips[:last]
		trip.isSent, trip.isSampled = false, false
	} else {
		trip = &roundTrip{queue: q}
	}
	callCount = min(q.waiting.length, q.getBatchLimit())
	for range callCount {
		trip.calls = append(trip.calls, q.waiting.first)
		q.waiting.removeCall(q.waiting.first)
	}
	q.hasStartedBatch, q.inFlightBatches = true, append(q.inFlightBatches, trip)
	q.inFlightCallCount += callCount
	q.scheduleSender()
	q.mu.Unlock()
	trip.sendBatch()
	q.mu.Lock()
	q.inFlightCallCount -= callCount
	q.spareRoundTrips = append(q.spareRoundTrips, trip)
	return callCount
}

// scheduleSender ensures that the waiting calls will be sent.
func (q *SendQueue) scheduleSender() {
	switch {
	case q.waiting.length == 0 || q.startingSenderCount > 0:
	case q.shouldSendBatch(q.activeSenderCount):
		q.wakeSender()
	case !q.isStallTimerSet && q.activeSenderCount < q.MaxInFlightBatches:
		q.isStallTimerSet, q.hasStartedBatch = true, false
		if q.stallTimer == nil {
			q.stallTimer = time.AfterFunc(stallTimeout, q.handleStallTimer)
		} else {
			q.stallTimer.Reset(stallTimeout)
		}
	}
}

func (q *SendQueue) handleStallTimer() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.isStallTimerSet = false
	if !q.hasStartedBatch && q.waiting.length > 0 && q.startingSenderCount == 0 && q.activeSenderCount < q.MaxInFlightBatches {
		q.wakeSender()
	}
	q.scheduleSender()
}

func (q *SendQueue) wakeSender() {
	q.activeSenderCount++
	q.startingSenderCount++
	if q.idleSenderCount == 0 {
		go q.runSender()
		return
	}
	q.idleSenderCount--
	q.wakeups <- struct{}{}
}

// runSender sends batches. It stays between bursts, because a new goroutine would first have to grow its stack.
func (q *SendQueue) runSender() {
	for isAwake := true; isAwake; isAwake = q.awaitWakeup() {
		q.mu.Lock()
		q.startingSenderCount--
		for hasWork := q.waiting.length > 0; hasWork; hasWork = q.shouldSendBatch(q.activeSenderCount - 1) {
			if q.sendNextBatch() > 1 && q.waiting.length < q.getBatchLimit() {
				// The callers that this batch woke may call again. Yield to them, or the first is sent alone.
				q.startingSenderCount++
				q.mu.Unlock()
				runtime.Gosched()
				q.mu.Lock()
				q.startingSenderCount--
			}
		}
		q.activeSenderCount--
		q.idleSenderCount++
		q.scheduleSender()
		q.mu.Unlock()
	}
}

// awaitWakeup returns false if the sender should exit.
func (q *SendQueue) awaitWakeup() bool {
	select {
	case <-q.wakeups:
		return true
	case <-q.Closed:
	case <-q.stopped:
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	select {
	case <-q.wakeups:
		return true
	default:
		q.idleSenderCount--
		return false
	}
}
