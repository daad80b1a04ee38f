package batch

import "errors"

// ErrItemSkipped is the error of a merged call whose item the script did not process: its key has an unexpected
// type or format, or was undeclared and refused. Nothing changed. Sent alone, the call gets the specific error.
var ErrItemSkipped = errors.New("sluice: the script skipped this item of a merged call")

var errShortReply = errors.New("sluice: the script's reply has too few fields")

// deliverResults gives each call of the group its part of the reply, and wakes its caller, which may reuse the call
// at once. replicationErr is the error of the calls that succeeded.
func (g *group) deliverResults(isSent bool, replicationErr error) {
	var reply Reply
	switch command := g.command.(type) {
	case integersCommand:
		reply.integers = command.Val()
	case valuesCommand:
		reply.values = command.Val()
	}
	operation, length := g.items[0].first.Operation, len(reply.integers)+len(reply.values)
	// A flag may append fields to every item, and a trailer appends one value to the whole reply.
	width := length / len(g.items)
	if g.hasRepeat {
		width = operation.fieldCount
	}
	reply.width, reply.start = int32(width), int32(-width)
	if width > 0 {
		reply.trailerCount = int32(length % width)
		if !g.hasRepeat {
			reply.trailerCount = int32(length % len(g.items))
		}
	}

	result := Result{Err: g.command.Err(), IsSent: isSent, IsMerged: len(g.items) > 1 || g.hasRepeat}
	isFailed, mayBeSkipped := result.Err != nil, result.IsMerged && operation.Script.KeysPerItem != 0
	for _, item := range g.items {
		for c, hasOwnReply := item.first, true; c != nil; {
			if hasOwnReply && !isFailed {
				reply.start += reply.width
				switch {
				case int(reply.start+reply.width) > length:
					result.Reply, result.Err = Reply{}, errShortReply
				case mayBeSkipped && reply.isSkipMarker(g.isCrossSlot):
					result.Reply, result.Err = Reply{}, ErrItemSkipped
				default:
					result.Reply, result.Err = reply, replicationErr
				}
				// Under REPEAT the first refusal stands for the remaining attempts.
				hasOwnReply = g.hasRepeat && result.Reply.Len() > 0 && reply.Int(0) != 0
			}
			next := c.nextDuplicate
			c.result = result
			c.done <- true
			c = next
		}
	}
}

// isSkipMarker reports whether an item's reply starts with 0 -1 0, as far as it has fields. An operation with a
// single field answers -1, and only under MOREKEYS.
func (r Reply) isSkipMarker(isCrossSlot bool) bool {
	if r.width < 2 {
		return isCrossSlot && r.width == 1 && r.Int(0) == -1
	}
	return r.Int(1) == -1 && r.Int(0) == 0 && (r.width == 2 || r.Int(2) == 0)
}
