package lock

import (
	"context"

	"github.com/sluice/sluice/loader"
)

// Mutex is a lock with one holder at a time.
type Mutex struct{ resource }

// NewMutex returns the mutex with this name, which is any 1 to 512 bytes. It does no I/O.
func NewMutex(client *loader.Client, name string, options ...Option) *Mutex {
	m := new(Mutex)
	m.initResource(client, "mutex", name, options)
	return m
}

// Lock waits in the queue, until ctx ends or MaxWait has passed. After an error nothing is held.
func (m *Mutex) Lock(ctx context.Context) (*Held, error) {
	return m.acquireLock(ctx, request{})
}

// TryLock takes the lock if it is free and nobody waits for it, and else returns ErrHeld.
func (m *Mutex) TryLock(ctx context.Context) (*Held, error) {
	return m.acquireLock(ctx, request{isTry: true})
}

// Do runs work under the lock, and unlocks even if work panics. The context of work ends when ctx does or the
// lock is lost, and [Fence] reads the fencing token from it. The error is that of Lock, or those of work and Unlock.
func (m *Mutex) Do(ctx context.Context, work func(context.Context) error) error {
	return m.acquireAndRun(ctx, request{}, work)
}

// RWMutex is a lock for many readers or one writer. They share one queue, so neither kind starves.
// A Mutex of the same name is a writer.
type RWMutex struct{ resource }

// NewRWMutex returns the read-write lock with this name. It does no I/O.
func NewRWMutex(client *loader.Client, name string, options ...Option) *RWMutex {
	m := new(RWMutex)
	m.initResource(client, "rwlock", name, options)
	return m
}

// Lock is [Mutex.Lock] for a writer.
func (m *RWMutex) Lock(ctx context.Context) (*Held, error) {
	return m.acquireLock(ctx, request{mode: Write})
}

// TryLock is [Mutex.TryLock] for a writer.
func (m *RWMutex) TryLock(ctx context.Context) (*Held, error) {
	return m.acquireLock(ctx, request{mode: Write, isTry: true})
}

// Do is [Mutex.Do] for a writer.
func (m *RWMutex) Do(ctx context.Context, work func(context.Context) error) error {
	return m.acquireAndRun(ctx, request{mode: Write}, work)
}

// RLock is [Mutex.Lock] for a reader. Each reader has a lease of its own.
func (m *RWMutex) RLock(ctx context.Context) (*Held, error) {
	return m.acquireLock(ctx, request{mode: Read})
}

// TryRLock is [Mutex.TryLock] for a reader.
func (m *RWMutex) TryRLock(ctx context.Context) (*Held, error) {
	return m.acquireLock(ctx, request{mode: Read, isTry: true})
}

// RDo is [Mutex.Do] for a reader.
func (m *RWMutex) RDo(ctx context.Context, work func(context.Context) error) error {
	return m.acquireAndRun(ctx, request{mode: Read}, work)
}
