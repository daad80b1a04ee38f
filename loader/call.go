package loader

import (
	"context"

	"github.com/sluice/sluice/internal/core"
)

// Reply is a script's answer: the fields that the manifest lists, in order. Read them by position with
// Int, Text, List or Value; Len says how many there are.
type Reply = core.Reply

// Ack asks that a call's writes reach this many Replicas within Timeout, which must be below the go-redis
// client's read timeout.
type Ack = core.Ack

// Call runs a script, such as "token_bucket", with the keys and arguments that redis-cli would take. The
// first argument is the operation. Each is a string, an int or an int64. The keys are used as given,
// without the prefix.
//
// The call may be merged with others, which changes neither its reply nor its error.
func (c *Client) Call(ctx context.Context, script string, keys []string, args ...any) (Reply, error) {
	return (*core.Client)(c).Call(ctx, script, keys, args...)
}

// CallAcked is Call, and then waits for replicas. If too few confirm, it returns ErrNotReplicated beside the reply.
func (c *Client) CallAcked(ctx context.Context, ack Ack, script string, keys []string, args ...any) (Reply, error) {
	return (*core.Client)(c).CallAcked(ctx, ack, script, keys, args...)
}
