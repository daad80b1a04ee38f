package loader

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/core/topology"
	"github.com/sluice/sluice/lua"
	"github.com/sluice/sluice/sha"
)

// NodeStatus is what one node lacks: a master of a cluster, a shard of a ring, or the one server.
type NodeStatus struct {
	Address string
	// Missing lists the scripts that the node does not have.
	Missing []string
	// Err is why the node could not be asked.
	Err error
}

// Load puts every script on every node. Calls do not need it, since they load what is missing; it serves
// programs in other languages, and users that may run scripts but not load them.
func (c *Client) Load(ctx context.Context) ([]NodeStatus, error) {
	return c.collectNodeStatuses(ctx, func(node redis.UniversalClient) ([]string, error) {
		_, err := node.Pipelined(ctx, func(pipeline redis.Pipeliner) error {
			for _, script := range sha.Read().Scripts {
				source, err := lua.Source(script.Name)
				if err != nil {
					return err
				}
				pipeline.ScriptLoad(ctx, source)
			}
			return nil
		})
		return nil, err
	})
}

// Verify reports which scripts each node lacks.
func (c *Client) Verify(ctx context.Context) ([]NodeStatus, error) {
	scripts := sha.Read().Scripts
	var digests []string
	for _, script := range scripts {
		digests = append(digests, script.SHA1)
	}
	return c.collectNodeStatuses(ctx, func(node redis.UniversalClient) (missing []string, err error) {
		present, err := node.ScriptExists(ctx, digests...).Result()
		for i := range present {
			if !present[i] {
				missing = append(missing, scripts[i].Name)
			}
		}
		return missing, err
	})
}

func (c *Client) collectNodeStatuses(ctx context.Context, visit func(redis.UniversalClient) ([]string, error)) ([]NodeStatus, error) {
	return visitNodes(ctx, c, func(node topology.Node) (NodeStatus, error) {
		missing, err := visit(node.Client)
		return NodeStatus{node.Address, missing, err}, err
	})
}

// visitNodes visits all nodes at once. Its error joins theirs.
func visitNodes[Status any](ctx context.Context, c *Client, visit func(topology.Node) (Status, error)) ([]Status, error) {
	var statuses []Status
	done := make(chan error, 1)
	go func() { // go-redis does not stop reading when ctx ends
		nodes, err := (*core.Client)(c).ListNodes(ctx)
		statuses = make([]Status, len(nodes))
		errs := make([]error, len(nodes))
		var visits sync.WaitGroup
		for i, node := range nodes {
			visits.Go(func() {
				if statuses[i], errs[i] = visit(node); errs[i] != nil {
					errs[i] = fmt.Errorf("%s: %w", node.Address, errs[i])
				}
			})
		}
		visits.Wait()
		done <- errors.Join(append(errs, err)...)
	}()
	select {
	case err := <-done:
		return statuses, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
