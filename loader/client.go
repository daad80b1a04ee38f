// Package loader runs Sluice's scripts on any go-redis client: standalone, Sentinel, Cluster or Ring.
//
// Calls that are waiting at the same moment are merged into one script call, and what cannot merge shares a
// round trip. Scripts are loaded when a server lacks them. A call returns when its context ends, and is never
// run twice unless the script says that this is safe.
//
// Most programs make one Client and hand it to the packages ratelimit, lock, dedupe and waitroom.
package loader

import (
	"log/slog"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/observe"
)

// DefaultPrefix starts every key and channel, unless Prefix says otherwise.
const DefaultPrefix = core.DefaultPrefix

// Client calls scripts. It is safe for concurrent use, and the more callers share one, the more it merges.
type Client core.Client

// Option configures a Client.
type Option func(*core.Config)

// Prefix starts the name of every key and channel. A colon is put after it. Empty means DefaultPrefix.
func Prefix(prefix string) Option {
	return func(config *core.Config) { config.Prefix = strings.TrimSuffix(prefix, ":") }
}

// Logger receives the few things that Sluice logs. The default is slog.Default().
func Logger(logger *slog.Logger) Option {
	return func(config *core.Config) { config.Logger = logger }
}

// Observer receives every decision, batch, lock wait, lost lock and fallback. It is called on many
// goroutines at once, also on the client's own, so it must be quick. A panic in it is logged.
func Observer(observer func(observe.Event)) Option {
	return func(config *core.Config) { config.Observer = observer }
}

// MaxQueue is how many calls may wait to be sent to one node before more fail with ErrQueueFull. The
// default is 65,536, and the minimum 1. Renewals and clean-up have a queue of their own, which is never shorter
// than the default.
func MaxQueue(calls int) Option {
	return func(config *core.Config) { config.MaxQueue = max(1, calls) }
}

// New returns a client that borrows rdb. It does no I/O.
func New(rdb redis.UniversalClient, options ...Option) *Client {
	var config core.Config
	for _, option := range options {
		option(&config)
	}
	return (*Client)(core.NewClient(rdb, config))
}

// Close fails the calls that have not been sent with ErrClosed, and stops the client's goroutines. A call that has
// been sent still gets its reply. Renewals and clean-up (unlock, complete, refund, settle) keep working for as long
// as the go-redis client, which Close leaves open. It waits up to 1 s for the refund of units that a
// ratelimit.LocalCache has leased.
func (c *Client) Close() error {
	(*core.Client)(c).Close()
	return nil
}
