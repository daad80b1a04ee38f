package core

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/core/batch"
	"github.com/sluice/sluice/sha"
)

// Reply is a script's reply to one caller.
type Reply = batch.Reply

// Ack asks that a call's writes reach replicas before it succeeds.
type Ack = batch.Ack

// maxMergedArgumentLength keeps a merged script call short: a call with a longer argument is sent alone.
const maxMergedArgumentLength = 4096

// Call runs a script with the keys and arguments that redis-cli would take. args[0] is the operation, and each
// argument is a string, an int or an int64. The reply is the same whether or not the call is merged with others.
func (c *Client) Call(ctx context.Context, script string, keys []string, args ...any) (Reply, error) {
	return c.CallAcked(ctx, Ack{}, script, keys, args...)
}

// CallAcked is Call, and then waits for replicas. If too few confirm, it returns ErrNotReplicated with the reply.
func (c *Client) CallAcked(ctx context.Context, ack Ack, script string, keys []string, args ...any) (Reply, error) {
	request, err := newRequest(script, keys, args)
	if err != nil {
		return Reply{}, err
	}
	if _, isMultiDB := c.rdb.(*redis.MultiDBClient); isMultiDB && ack.Replicas > 0 {
		return Reply{}, fmt.Errorf("%w: Replicas cannot use a MultiDBClient, which may send WAIT on another connection", ErrBadArgument)
	}
	retry := retrier{client: c, keyCount: len(keys)}
	for {
		result := c.sendAttempt(ctx, request, ack, retry.redirection, keys, args)
		result.Reply.Resent = retry.mayHaveRun
		if result.Err == nil {
			return result.Reply, nil
		}
		if result.Pending != nil {
			result.Err = newPendingCall(script, result, retry.mayHaveRun)
		}
		if errors.Is(result.Err, ErrClosed) && !result.IsSent && isDetached(ctx) {
			continue // Close failed the normal queue, so the next attempt uses the urgent one
		}
		if err := retry.awaitNextAttempt(ctx, &request, result); err != nil {
			return result.Reply, err
		}
	}
}

func (c *Client) sendAttempt(ctx context.Context, request batch.Request, ack Ack, target redirection, keys []string, args []any) batch.Result {
	if err := ctx.Err(); err != nil {
		return batch.Result{Err: err}
	}
	node, slot, err := c.topology.LocateKeys(ctx, keys)
	if err != nil {
		return batch.Result{Err: err}
	}
	id := queueID{node: node, ack: ack, isUrgent: request.Operation.Urgent || c.closed.Err() != nil && isDetached(ctx)}
	if target.address != "" {
		if targetNode := c.topology.FindNode(target.address); targetNode != nil {
			id.node, id.isAsking = targetNode, target.isAsk
		} else if ack.Replicas == 0 {
			id.node = c.rdb // it follows a redirection to a new node, but would send WAIT to any node
		}
	}
	queue := c.getQueue(id)
	if len(keys) > 1 {
		if err := queue.server.checkColocation(ctx, request.Operation.Script, keys); err != nil {
			return batch.Result{Err: err}
		}
	}
	request.Slot = slot
	return queue.SendRequest(ctx, request, keys, args)
}

var getOperationsByScript = sync.OnceValue(func() map[string][]*batch.Operation {
	operations := map[string][]*batch.Operation{}
	for _, script := range sha.Read().Scripts {
		for _, operation := range script.Operations {
			operations[script.Name] = append(operations[script.Name], batch.NewOperation(script, operation))
		}
	}
	return operations
})

func newRequest(script string, keys []string, args []any) (request batch.Request, err error) {
	operations := getOperationsByScript()[script]
	if operations == nil {
		return request, fmt.Errorf("%w: no script is named %q", ErrBadArgument, script)
	}
	if len(keys) == 0 || len(args) == 0 {
		return request, fmt.Errorf("%w: %s needs a key and an operation", ErrBadArgument, script)
	}
	name, _ := args[0].(string)
	index := slices.IndexFunc(operations, func(operation *batch.Operation) bool {
		return operation.Name == name || strings.EqualFold(operation.Name, name)
	})
	if index < 0 {
		return request, fmt.Errorf("%w: %s has no operation %q", ErrBadArgument, script, name)
	}
	request.Operation = operations[index]
	for index, arg := range args {
		switch arg := arg.(type) {
		case string:
			request.IsUnmergeable = request.IsUnmergeable || len(arg) > maxMergedArgumentLength
		case int, int64:
		default:
			return request, fmt.Errorf("%w: argument %d is not a string, an int or an int64", ErrBadArgument, index+1)
		}
	}
	return request, nil
}
