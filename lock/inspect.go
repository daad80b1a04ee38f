package lock

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/loader"
)

// Mode is the way in which a lock is held or asked for.
type Mode string

// The modes. A Mutex is held in mode Write.
const (
	Write   Mode = "WRITE"
	Read    Mode = "READ"
	Permits Mode = "PERMITS"
	// Recovery is the mode of the placeholder that holds a lock after Redis has lost it, until the former holders
	// must have stopped.
	Recovery Mode = "RECOVERY"
)

// Status is a lock of any kind at one moment.
type Status struct {
	// Now is that moment by the server's clock, as are all times here.
	Now time.Time `json:"now"`
	// Size is a semaphore's while it is in use, and Pinned says that Resize set it.
	Size   int  `json:"size,omitzero"`
	Pinned bool `json:"pinned,omitzero"`

	HolderCount int `json:"holder_count"`
	WaiterCount int `json:"waiter_count"`
	// Holders and Waiters are the first 100 of each, in order of arrival.
	Holders []Party `json:"holders"`
	Waiters []Party `json:"waiters"`
}

// Party is a holder or a waiter.
type Party struct {
	Mode    Mode `json:"mode"`
	Permits int  `json:"permits,omitzero"`
	// Fence is 0 for a waiter.
	Fence int64     `json:"fence,omitzero"`
	Since time.Time `json:"since"`
	// Until is when the lease or the heartbeat expires, unless it is renewed.
	Until time.Time `json:"until"`
	// Host and PID are known if the party's info reads "pid@host" or "pid@host label", as this package writes
	// it. Any other info is all in Label.
	Host  string `json:"host,omitzero"`
	PID   int    `json:"pid,omitzero"`
	Label string `json:"label,omitzero"`
}

// Inspect returns who holds the lock with this name and who waits for it. It changes nothing.
func Inspect(ctx context.Context, client *loader.Client, name string) (Status, error) {
	return NewMutex(client, name).readStatus(ctx)
}

func (r *resource) readStatus(ctx context.Context) (Status, error) {
	if r.configErr != nil {
		return Status{}, r.configErr
	}
	reply, err := r.client.Call(ctx, r.script, r.keys[:], "SHOW")
	if err != nil {
		return Status{}, err
	}
	return Status{
		HolderCount: int(reply.Int(field.StatusHolderCount)), WaiterCount: int(reply.Int(field.StatusWaiterCount)),
		Size: int(reply.Int(field.StatusSize)), Pinned: reply.Int(field.StatusPinned) == 1,
		Now:     time.UnixMilli(reply.Int(field.StatusNowMs)),
		Holders: parseParties(reply.List(field.StatusHolders)), Waiters: parseParties(reply.List(field.StatusWaiters)),
	}, nil
}

func parseParties(rows []any) []Party {
	list := make([]Party, len(rows))
	for i, row := range rows {
		fields := row.([]any)
		list[i] = Party{
			Mode: Mode(fields[field.PartyMode].(string)), Permits: int(fields[field.PartyPermits].(int64)),
			Fence: fields[field.PartyFence].(int64),
			Since: time.UnixMilli(fields[field.PartySinceMs].(int64)), Until: time.UnixMilli(fields[field.PartyUntilMs].(int64)),
		}
		list[i].Host, list[i].PID, list[i].Label = parseIdentity(fields[field.PartyInfo].(string))
	}
	return list
}

// Break takes the lock with this name from all its holders, and returns how many there were. The next waiters get
// it at once, perhaps before the former holders have been notified and have stopped.
func Break(ctx context.Context, client *loader.Client, name string) (broken int, err error) {
	m := NewMutex(client, name)
	if m.configErr != nil {
		return 0, m.configErr
	}
	for args := []any{"BREAK"}; ; {
		reply, err := client.Call(ctx, m.script, m.keys[:], args...)
		if err != nil {
			return broken, err
		}
		if broken += int(reply.Int(field.EvictionBroken)); reply.Int(field.EvictionMore) == 0 {
			return broken, nil
		}
		args = []any{"BREAK", "FENCE", reply.Int(field.EvictionFence)}
	}
}

const maxHostLength = 100

var getProcessIdentity = sync.OnceValue(func() string {
	host, _ := os.Hostname() // an unknown host stays empty
	host = strings.ReplaceAll(host, " ", "-")
	return fmt.Sprintf("%d@%s", os.Getpid(), host[:min(len(host), maxHostLength)])
})

// formatIdentity returns the info that this process stores with its tokens.
func formatIdentity(label string) string {
	if label == "" {
		return getProcessIdentity()
	}
	return getProcessIdentity() + " " + label
}

func parseIdentity(info string) (host string, pid int, label string) {
	process, label, _ := strings.Cut(info, " ")
	number, host, found := strings.Cut(process, "@")
	pid, err := strconv.Atoi(number)
	if !found || err != nil || pid < 1 {
		return "", 0, info
	}
	return host, pid, label
}
