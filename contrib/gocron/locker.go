// Package sluicegocron makes gocron schedulers on several hosts run each job on one of them.
package sluicegocron

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/go-co-op/gocron/v2"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

// DefaultMaxClockSkew is the initial MaxClockSkew of a Locker or an Elector.
const DefaultMaxClockSkew = 2 * time.Second

// Locker is a gocron.Locker with one mutex for each job name. Each scheduler needs its own Locker.
type Locker struct {
	// MaxClockSkew is how much later another scheduler may start the same run. Other schedulers are locked out for at
	// least this long after a run starts, so that they do not repeat a short job. This scheduler can start its next
	// run sooner. Set it before the scheduler starts.
	MaxClockSkew time.Duration

	client  *loader.Client
	name    string
	options []lock.Option
	// finishedRuns maps a job name to the *jobRun that has ended and still holds the mutex.
	finishedRuns sync.Map
}

// NewLocker returns a locker whose mutexes are named name + ":" + the job's name. It does no I/O.
func NewLocker(client *loader.Client, name string, options ...lock.Option) *Locker {
	return &Locker{MaxClockSkew: DefaultMaxClockSkew, client: client, name: name, options: slices.Clone(options)}
}

// Lock implements gocron.Locker. It does not wait: the error is lock.ErrHeld if the job is locked.
func (l *Locker) Lock(ctx context.Context, jobName string) (gocron.Lock, error) {
	held, err := l.acquireMutex(ctx, jobName)
	if err != nil {
		logFailure(ctx, l.client, l.name+":"+jobName, err)
		return nil, err
	}
	return &jobRun{locker: l, jobName: jobName, held: held, releaseAt: time.Now().Add(l.MaxClockSkew)}, nil
}

func (l *Locker) acquireMutex(ctx context.Context, jobName string) (*lock.Held, error) {
	if previous, isFound := l.finishedRuns.LoadAndDelete(jobName); isFound {
		held := previous.(*jobRun).held
		if held.Renew(ctx) == nil {
			return held, nil
		}
		_ = held.Unlock(ctx) // otherwise the lease expires
	}
	return lock.NewMutex(l.client, l.name+":"+jobName, l.options...).TryLock(ctx)
}

type jobRun struct {
	locker    *Locker
	jobName   string
	held      *lock.Held
	releaseAt time.Time
}

// Unlock releases the mutex at releaseAt, unless the locker's next run of the job has taken it over by then.
func (r *jobRun) Unlock(ctx context.Context) error {
	delay := time.Until(r.releaseAt)
	if delay <= 0 || r.held.Err() != nil {
		return r.held.Unlock(ctx)
	}
	r.locker.finishedRuns.Store(r.jobName, r)
	time.AfterFunc(delay, func() {
		if r.locker.finishedRuns.CompareAndDelete(r.jobName, r) {
			_ = r.held.Unlock(context.WithoutCancel(ctx)) // otherwise the lease expires
		}
	})
	return nil
}

// logFailure logs err unless it is contention or shutdown, because gocron skips the run without a message.
func logFailure(ctx context.Context, client *loader.Client, lockName string, err error) {
	if !errors.Is(err, lock.ErrHeld) && ctx.Err() == nil {
		(*core.Client)(client).GetLogger().Error("sluice: a scheduled job is skipped", "lock", lockName, "error", err)
	}
}
