package waitroom

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/loader"
)

// Operator runs a room. What it changes is stored in Redis, holds for every server and outlasts their restarts.
// Each change returns the status that results.
type Operator struct {
	client      *core.Client
	name        string
	keys        []string
	config      Config // zero unless this is part of a Room
	revocations revocationList
	joins       joinTracker
}

// Indexes in the result of Keys.
const settingsKeyIndex, lineKeyIndex = 0, 1

// NewOperator returns the controls of a room, for a program that does not know its Config. It does no I/O.
func NewOperator(client *loader.Client, name string) (*Operator, error) {
	if client == nil {
		return nil, fmt.Errorf("%w: the client is nil", loader.ErrBadArgument)
	}
	coreClient := (*core.Client)(client)
	if coreClient.IsRing() {
		return nil, fmt.Errorf("%w: the client is a Ring, which moves keys when a shard fails and so could exceed the capacity", loader.ErrBadArgument)
	}
	keys, err := Keys(coreClient.GetPrefix(), name)
	if err != nil {
		return nil, err
	}
	return &Operator{client: coreClient, name: name, keys: keys, joins: joinTracker{inFlight: map[string]visitorJoins{}}}, nil
}

// Mode is whether a room admits visitors.
type Mode int

// The modes, numbered as the script's reply numbers them.
const (
	ModeOpen Mode = iota
	ModePaused
	ModeClosed
)

func (m Mode) String() string { return getEnumName(int(m), "open", "paused", "closed") }

// Limits is the part of a Config that an operator can override.
type Limits struct {
	Capacity   int
	Rate       int
	RatePeriod time.Duration
}

// Status describes a room.
type Status struct {
	Mode Mode
	// Inside is the slots in use, Offered those that wait to be claimed, and Waiting the visitors in the queue.
	Inside, Offered, Waiting int
	// ETA estimates a newcomer's wait.
	ETA time.Duration
	// Limits are the effective ones.
	Limits
	// CapacityIsSet and RateIsSet say that an operator's value overrides the configured one.
	CapacityIsSet, RateIsSet bool
	// Configured is from the Config that most recently served a visitor.
	Configured Limits
	// OpensIn is the time until a scheduled opening, or 0.
	OpensIn time.Duration
	// Opening is as in a Ticket, or 0 if the room is not in use.
	Opening int64
}

// Name returns the room's name.
func (o *Operator) Name() string { return o.name }

// Status describes the room, and changes nothing.
func (o *Operator) Status(ctx context.Context) (Status, error) { return o.callOperation(ctx, "SHOW") }

// Pause stops admissions. Visitors still join, and those inside stay. A closed room stays closed.
func (o *Operator) Pause(ctx context.Context) (Status, error) { return o.callOperation(ctx, "PAUSE") }

// Resume opens a paused or closed room.
func (o *Operator) Resume(ctx context.Context) (Status, error) { return o.callOperation(ctx, "RESUME") }

// CloseAndPurge removes every waiter and session, for all servers, and refuses all visitors until Resume.
// A Room holds no resources, so a process that shuts down has nothing to call.
func (o *Operator) CloseAndPurge(ctx context.Context) (Status, error) {
	return o.callOperation(ctx, "CLOSE")
}

// Reset removes every waiter and session. The mode, and limits that were set, stay.
func (o *Operator) Reset(ctx context.Context) (Status, error) { return o.callOperation(ctx, "RESET") }

// Delete removes all of the room's keys, with what operators have set. It is for a room that is no longer
// served: the next visitor would restart it, without waiting for old passes to expire as Reset does.
func (o *Operator) Delete(ctx context.Context) (Status, error) { return o.callOperation(ctx, "DELETE") }

// SetCapacity overrides Config.Capacity. If more than that are inside, they stay until their sessions end.
func (o *Operator) SetCapacity(ctx context.Context, capacity int) (Status, error) {
	return o.callOperation(ctx, "SET", "CAPACITY", capacity)
}

// SetRate overrides Config.Rate and Config.RatePeriod. A rate of 0 lifts the limit, and a period of 0 is a minute.
func (o *Operator) SetRate(ctx context.Context, rate int, period time.Duration) (Status, error) {
	return o.callOperation(ctx, "SET", "RATE", rate, "PERIOD", cmp.Or(period, time.Minute).Milliseconds())
}

// UnsetCapacity removes the override of Config.Capacity.
func (o *Operator) UnsetCapacity(ctx context.Context) (Status, error) {
	return o.callOperation(ctx, "UNSET", "CAPACITY")
}

// UnsetRate removes the override of Config.Rate.
func (o *Operator) UnsetRate(ctx context.Context) (Status, error) {
	return o.callOperation(ctx, "UNSET", "RATE")
}

// Admit admits a visitor now, queued or not, unless the room is closed. It overrides the capacity for that
// visitor: they occupy a slot, and the queue does not advance until the sessions are below the capacity again.
func (o *Operator) Admit(ctx context.Context, visitor string) (Ticket, error) {
	if err := validateName("visitor", visitor); err != nil {
		return Ticket{}, err
	}
	arguments := []any{"ADMIT", visitor}
	if o.config.Capacity > 0 {
		session := o.config.getSession()
		arguments = append(arguments, "SESSION", session.Milliseconds(), "LONGEST", max(session, o.config.MaxSession).Milliseconds())
	}
	reply, err := o.client.Call(ctx, script, o.keys, arguments...)
	if err != nil {
		return Ticket{}, err
	}
	return parseTicket(reply), nil
}

// Remove removes a visitor's queue position or session, and reports whether they had one. They may join again.
func (o *Operator) Remove(ctx context.Context, visitor string) (found bool, err error) {
	if err := validateName("visitor", visitor); err != nil {
		return false, err
	}
	o.revocations.revokeVisitor(visitor)
	if err := o.joins.waitForJoins(ctx, visitor); err != nil {
		return false, err
	}
	reply, err := o.client.Call(ctx, script, o.keys, "LEAVE", visitor)
	return err == nil && reply.Int(field.DepartureFound) == 1, err
}

func (o *Operator) callOperation(ctx context.Context, arguments ...any) (Status, error) {
	reply, err := o.client.Call(ctx, script, o.keys, arguments...)
	if err != nil {
		return Status{}, err
	}
	readInt := func(index int) int { return int(reply.Int(index)) }
	readDuration := func(index int) time.Duration { return toDuration(reply.Int(index)) }
	status := Status{
		Mode:          Mode(readInt(field.StatusMode)),
		Inside:        readInt(field.StatusInside),
		Offered:       readInt(field.StatusOffered),
		Waiting:       readInt(field.StatusWaiting),
		ETA:           readDuration(field.StatusEtaMs),
		Limits:        Limits{readInt(field.StatusCapacity), readInt(field.StatusRate), readDuration(field.StatusPeriodMs)},
		CapacityIsSet: readInt(field.StatusCapacityIsSet) == 1,
		RateIsSet:     readInt(field.StatusRateIsSet) == 1,
		Configured: Limits{
			readInt(field.StatusConfiguredCapacity), readInt(field.StatusConfiguredRate), readDuration(field.StatusConfiguredPeriodMs),
		},
		OpensIn: readDuration(field.StatusOpensInMs),
		Opening: reply.Int(field.StatusOpening),
	}
	o.revocations.recordOpening(status.Opening)
	if status.Configured.Capacity == 0 && o.config.Capacity > 0 {
		o.fillFromConfig(&status)
	}
	return status, nil
}

// fillFromConfig completes the status of a room that no visitor has brought a Config to yet.
func (o *Operator) fillFromConfig(status *Status) {
	status.Configured = Limits{o.config.Capacity, o.config.Rate, cmp.Or(o.config.RatePeriod, time.Minute)}
	if !status.CapacityIsSet {
		status.Capacity = status.Configured.Capacity
	}
	if !status.RateIsSet {
		status.Rate, status.RatePeriod = status.Configured.Rate, status.Configured.RatePeriod
	}
	status.OpensIn = max(0, o.config.OpensAt.Sub(o.client.GetClock().Now()))
}
