// Package waitroom admits visitors in order of arrival, and never more at once than a capacity, across all
// processes that share a Redis. The visitors' own calls assign the free slots, so nothing else has to run.
//
// Middleware puts a Room in front of an HTTP handler, with cookies and a waiting page. Room.Join and Room.Leave
// serve any other front end. An Operator pauses, resizes and inspects a room.
package waitroom

import (
	"context"
	"fmt"
	"time"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/observe"
)

const (
	script = "waiting_room"
	// One script call skips a bounded number of absent waiters, and answers a poll_ms of 0 if slots are still free.
	// A poll repeats the call up to maxBacklogCalls times, and then returns backlogPollInterval.
	maxBacklogCalls     = 64
	backlogPollInterval = 250 * time.Millisecond
)

// Room is one waiting room. It is safe for concurrent use, and has all of an Operator's methods.
type Room struct {
	*Operator
	arguments []any // of JOIN and CHECK, after the visitor
}

// New returns a room. Processes that use the same name share it. It does no I/O.
func New(client *loader.Client, name string, config Config) (*Room, error) {
	operator, err := NewOperator(client, name)
	if err != nil {
		return nil, err
	}
	if err := config.Validate(); err != nil {
		return nil, err
	}
	operator.config = config
	return &Room{operator, config.buildArguments()}, nil
}

// Keys returns a room's Redis keys, in the order that the script takes them.
func Keys(prefix, name string) ([]string, error) {
	if err := validateName("name", name); err != nil {
		return nil, err
	}
	return keyname.BuildRoomKeys(prefix, name), nil
}

func validateName(parameter, value string) error {
	if err := keyname.ValidatePart(parameter, value); err != nil {
		return fmt.Errorf("%w: %w", loader.ErrBadArgument, err)
	}
	return nil
}

// Join adds the visitor to the queue, or returns their current state. A waiter calls it again after
// Ticket.PollAfter, which is how they claim a slot. For an admitted visitor it counts as activity. After a
// session has ended, Join adds the visitor at the tail again.
func (r *Room) Join(ctx context.Context, visitor string) (Ticket, error) {
	return r.pollVisitor(ctx, "JOIN", visitor, r.arguments)
}

// Check is Join for a visitor who already has a queue position or a session. Anyone else is Absent.
func (r *Room) Check(ctx context.Context, visitor string) (Ticket, error) {
	return r.pollVisitor(ctx, "CHECK", visitor, r.arguments)
}

// Wait joins, and polls until the visitor is no longer Waiting. If ctx ends or the client closes first, they keep
// their position, like anyone who stops polling; Leave removes it.
func (r *Room) Wait(ctx context.Context, visitor string) (Ticket, error) {
	for {
		ticket, err := r.Join(ctx, visitor)
		if err != nil || ticket.State != Waiting {
			return ticket, err
		}
		if err := r.client.Sleep(ctx, ticket.PollAfter); err != nil {
			return ticket, err
		}
	}
}

// Leave removes the visitor's queue position or session, if they have one, even if ctx has ended. It takes effect
// after every Join of this Room that started earlier, including a cancelled one. The slot is free at once, or
// within five seconds if Middleware has issued a pass for it.
func (r *Room) Leave(ctx context.Context, visitor string) error {
	_, err := core.RunDetached(ctx, func(ctx context.Context) (bool, error) { return r.Remove(ctx, visitor) })
	return err
}

func (r *Room) pollVisitor(ctx context.Context, operation, visitor string, options []any) (ticket Ticket, err error) {
	if err := validateName("visitor", visitor); err != nil {
		return Ticket{}, err
	}
	if operation == "JOIN" && ctx.Done() != nil {
		r.joins.addJoin(visitor)
		defer func() { r.joins.finishJoin(ctx, visitor, err) }()
	}
	if r.client.HasObserver() {
		defer func(start time.Time) { r.emitDecision(ctx, ticket, err, time.Since(start)) }(time.Now())
	}
	var buffer [24]any
	arguments := append(append(buffer[:0], operation, visitor), options...)
	for range maxBacklogCalls {
		reply, err := r.client.Call(ctx, script, r.keys, arguments...)
		if err != nil {
			return Ticket{}, err
		}
		ticket = parseTicket(reply)
		r.revocations.recordOpening(ticket.Opening)
		if ticket.State != Waiting || ticket.PollAfter > 0 {
			return ticket, nil
		}
	}
	ticket.PollAfter = backlogPollInterval
	return ticket, nil
}

func (r *Room) emitDecision(ctx context.Context, ticket Ticket, err error, duration time.Duration) {
	event := observe.Event{Kind: observe.Decision, Family: "room", Name: r.name, Duration: duration, Err: err}
	switch {
	case err != nil:
		event.Outcome = observe.Failed
	case ticket.State == Admitted:
		event.Outcome = observe.Allowed
	default:
		event.Outcome = ticket.State.String()
	}
	r.client.EmitEvent(ctx, event)
}
