package lock

import (
	"context"
	"fmt"

	"github.com/sluice/sluice/loader"
)

// MaxSize is the maximum number of permits that a semaphore can have.
const MaxSize = 1_000_000_000

const semaphoreScript = "semaphore"

// Semaphore leases a number of permits, one or several to a holder. Requests are served in order, so
// small ones never starve a large one.
type Semaphore struct {
	resource
	size int
}

// NewSemaphore returns the semaphore with this name. It does no I/O. Where processes disagree on the size, the
// newest request decides, unless Resize has.
func NewSemaphore(client *loader.Client, name string, size int, options ...Option) *Semaphore {
	s := &Semaphore{size: size}
	s.initResource(client, semaphoreScript, name, options)
	if s.configErr == nil {
		s.configErr = validateSize(size)
	}
	return s
}

func validateSize(size int) error {
	if size < 1 || size > MaxSize {
		return fmt.Errorf("%w: a semaphore's size must be from 1 to %d, not %d", loader.ErrBadArgument, MaxSize, size)
	}
	return nil
}

// Acquire is [Mutex.Lock] for this many permits. Held.Unlock returns them all. If the size is less, or
// becomes less during the wait, the error is ErrTooManyPermits.
func (s *Semaphore) Acquire(ctx context.Context, permits int) (*Held, error) {
	return s.acquireLock(ctx, s.newRequest(permits, false))
}

// TryAcquire is [Mutex.TryLock] for this many permits.
func (s *Semaphore) TryAcquire(ctx context.Context, permits int) (*Held, error) {
	return s.acquireLock(ctx, s.newRequest(permits, true))
}

// Do is [Mutex.Do] for this many permits.
func (s *Semaphore) Do(ctx context.Context, permits int, work func(context.Context) error) error {
	return s.acquireAndRun(ctx, s.newRequest(permits, false), work)
}

func (s *Semaphore) newRequest(permits int, isTry bool) request {
	return request{mode: Permits, permits: permits, size: s.size, isTry: isTry}
}

// Resize sets the size for every process, whatever each gave to NewSemaphore, until Unpin or until the semaphore
// has been idle for an hour. Growing admits waiters at once. Shrinking evicts no holder.
func (s *Semaphore) Resize(ctx context.Context, size int) error {
	if err := validateSize(size); err != nil {
		return err
	}
	return s.sendResize(ctx, size)
}

// Unpin undoes Resize, from the next request on.
func (s *Semaphore) Unpin(ctx context.Context) error { return s.sendResize(ctx, 0) }

func (s *Semaphore) sendResize(ctx context.Context, size int) error {
	if s.configErr != nil {
		return s.configErr
	}
	_, err := s.client.Call(ctx, s.script, s.keys[:], "RESIZE", size)
	return err
}
