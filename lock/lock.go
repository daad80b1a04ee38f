// Package lock has fair locks with leases and fencing tokens: a mutex, a read-write lock, a semaphore, and
// leader election.
//
// Waiters are served first in, first out, and sleep until a release hands the lock to them. A lease is renewed
// in the background, and [Held.Context] ends before it can expire on the server. A process that is paused cannot
// notice that in time, so give [Held.Fence] to any store that must never take a write from a former holder.
//
// A lock is its name: values of any number in any number of processes share it, and each is cheap to make and
// safe for concurrent use. A bad name or option is reported by the first call, as loader.ErrBadArgument.
package lock

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/loader"
)

// Errors for errors.Is. Any other is that of the context or of package loader.
var (
	// ErrHeld means that others hold the lock or are ahead in its queue: at once for the Try methods, and
	// after MaxWait for the rest.
	ErrHeld = errors.New("sluice: the lock is held")
	// ErrLost means that a hold ended without being unlocked, so that others may have had the lock since.
	ErrLost = errors.New("sluice: the lock was lost")
	// ErrUnlocked is the cause with which a hold's context ends after Unlock or Detach.
	ErrUnlocked = errors.New("sluice: the lock was released")
	// ErrReentry means that a lock was asked for under the context of its own holder. It is also a
	// loader.ErrBadArgument.
	ErrReentry = fmt.Errorf("%w: a lock cannot be acquired by its own holder", loader.ErrBadArgument)
	// ErrTooManyPermits means that a request exceeds the semaphore's size. It is also a loader.ErrBadArgument.
	ErrTooManyPermits = fmt.Errorf("%w: more permits than the semaphore has", loader.ErrBadArgument)
)

const familyName = "lock"

// Key returns the Redis key of a lock of any kind: "prefix:lock:name", with %, {, } and : in the name
// percent-encoded.
func Key(prefix, name string) string { return keyname.BuildKeyPrefix(prefix, familyName, "", name) }

// A resource is what every kind of lock has: a name on a client, and the options with which it is held.
type resource struct {
	settings
	client *core.Client
	script string
	name   string
	keys   [1]string
	// configErr reports an invalid name, option or client.
	configErr error
}

func (r *resource) initResource(client *loader.Client, script, name string, options []Option) {
	r.client, r.script, r.name = (*core.Client)(client), script, name
	err := cmp.Or(validateClient(r.client), keyname.ValidatePart("lock's name", name), r.applyOptions(options))
	if err != nil {
		r.configErr = fmt.Errorf("%w: %w", loader.ErrBadArgument, err)
		return
	}
	r.keys[0] = Key(r.client.GetPrefix(), name)
}

func validateClient(client *core.Client) error {
	switch {
	case client == nil:
		return errors.New("the client is nil")
	case client.IsRing():
		return errors.New("locks cannot use a Ring, which moves a key to another shard when its own seems down, and so would grant a lock twice")
	}
	return nil
}

// Name returns the lock's name.
func (r *resource) Name() string { return r.name }

// wrapError adds the lock's name to a sentinel error.
func (r *resource) wrapError(sentinel error) error { return fmt.Errorf("%w: %q", sentinel, r.name) }
