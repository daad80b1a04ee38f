package waitroom

import (
	"fmt"
	"time"

	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/loader"
)

// State is a visitor's state in a room.
type State int

// The states, numbered as the script's reply numbers them.
const (
	// Absent means that the visitor has no queue position and no session. Join never answers it.
	Absent State = iota
	// Admitted means that the visitor is inside.
	Admitted
	// Waiting means that the visitor is in the queue, and should poll again after PollAfter.
	Waiting
	// Closed means that an operator has closed the room.
	Closed
	// Full means that the queue is at MaxQueue, and the visitor was not added.
	Full
)

func (s State) String() string {
	return getEnumName(int(s), "absent", "admitted", "waiting", "closed", "full")
}

// Notice is a message for a waiter, besides their position.
type Notice int

// The notices, numbered as the script's reply numbers them.
const (
	// NoNotice means that the queue is advancing as usual.
	NoNotice Notice = iota
	// MissedTurn means that the visitor's turn came while they were away, and that the slot went to someone
	// else. They are now at the head of the queue, behind others like them who arrived earlier.
	MissedTurn
	// OnHold means that an operator has paused admissions.
	OnHold
	// NotOpenYet means that Config.OpensAt has not come.
	NotOpenYet
)

func (n Notice) String() string {
	return getEnumName(int(n), "", "missed_turn", "on_hold", "not_open_yet")
}

func getEnumName(value int, names ...string) string {
	if value < 0 || value >= len(names) {
		return fmt.Sprintf("unknown(%d)", value)
	}
	return names[value]
}

// Ticket is one answer to a visitor.
type Ticket struct {
	State State
	// Position is a waiter's queue position, from 1. It is 0 until a scheduled opening has come.
	Position int
	// ETA estimates the wait. Before a scheduled opening it is the time until then.
	ETA time.Duration
	// PollAfter is when a visitor who is not admitted should ask again.
	PollAfter time.Duration
	// SessionLeft is how much longer an admitted visitor may stay.
	SessionLeft time.Duration
	Notice      Notice
	// Opening increases whenever the room restarts, as on Reset, which removes every waiter and session.
	Opening int64
}

func toDuration(count int64) time.Duration { return time.Duration(count) * time.Millisecond }

func parseTicket(reply loader.Reply) Ticket {
	return Ticket{
		State:       State(reply.Int(field.TicketState)),
		Position:    int(reply.Int(field.TicketPosition)),
		ETA:         toDuration(reply.Int(field.TicketEtaMs)),
		PollAfter:   toDuration(reply.Int(field.TicketPollMs)),
		SessionLeft: toDuration(reply.Int(field.TicketSessionMs)),
		Notice:      Notice(reply.Int(field.TicketNotice)),
		Opening:     reply.Int(field.TicketOpening),
	}
}
