package democmd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

const (
	demoLockName  = "ledger"
	demoLockLease = 400 * time.Millisecond
	demoLockWork  = 100 * time.Millisecond
)

// A lockTimeline prints the events of one lock, with the time since the scene began.
type lockTimeline struct {
	out       io.Writer
	client    *loader.Client
	startedAt time.Time
}

func (s lockTimeline) printEvent(worker, format string, args ...any) {
	fmt.Fprintf(s.out, "%5d ms  %-6s %s\n", time.Since(s.startedAt).Milliseconds(), worker, fmt.Sprintf(format, args...))
}

type acquisition struct {
	worker string
	held   *lock.Held
	err    error
}

func playLocks(ctx context.Context, out io.Writer, client *loader.Client) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	fmt.Fprintf(out, "Four workers compete for one lock. The third stalls, and does not renew its lease of %v.\n\n", demoLockLease)
	timeline := lockTimeline{out, client, time.Now()}
	first, err := lock.NewMutex(client, demoLockName).Lock(ctx)
	if err != nil {
		return err
	}
	timeline.printEvent("ada", "has the lock, with fencing token %d", first.Fence())

	acquisitions := make(chan acquisition, 3)
	err = errors.Join(
		timeline.enqueueWorker(ctx, acquisitions, "bo", 1), timeline.enqueueWorker(ctx, acquisitions, "cy", 2, lock.FixedLease(demoLockLease)), timeline.enqueueWorker(ctx, acquisitions, "di", 3))
	if err != nil {
		return err
	}
	var stalled *lock.Held
	for current := (acquisition{worker: "ada", held: first}); ; {
		if current.worker == "cy" {
			stalled = current.held
			timeline.printEvent(current.worker, "stalls")
		} else if err := timeline.releaseLock(ctx, current); err != nil {
			return err
		} else if current.worker == "di" {
			timeline.printEvent("cy", "wakes and is told: %v", stalled.Unlock(ctx))
			timeline.printEvent("", "A store that has seen fencing token %d refuses cy's %d.", current.held.Fence(), stalled.Fence())
			return (*core.Client)(client).GetRedis().Del(ctx, lock.Key((*core.Client)(client).GetPrefix(), demoLockName)).Err()
		}
		if current = <-acquisitions; current.err != nil {
			return current.err
		}
		timeline.printEvent(current.worker, "has the lock, with fencing token %d", current.held.Fence())
	}
}

// enqueueWorker starts a worker, and returns once it is queued.
func (s lockTimeline) enqueueWorker(ctx context.Context, acquisitions chan acquisition, worker string, position int, options ...lock.Option) error {
	go func() {
		held, err := lock.NewMutex(s.client, demoLockName, append(options, lock.Heartbeat(time.Second))...).Lock(ctx)
		acquisitions <- acquisition{worker, held, err}
	}()
	for ; len(acquisitions) == 0; time.Sleep(time.Millisecond) {
		if status, err := lock.Inspect(ctx, s.client, demoLockName); err != nil {
			return err
		} else if status.WaiterCount >= position {
			s.printEvent(worker, "waits at position %d", position)
			return nil
		}
	}
	return (<-acquisitions).err
}

func (s lockTimeline) releaseLock(ctx context.Context, acquired acquisition) error {
	time.Sleep(demoLockWork)
	s.printEvent(acquired.worker, "unlocks")
	return acquired.held.Unlock(ctx)
}
