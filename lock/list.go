package lock

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/loader"
)

// listBatchSize is the COUNT of a SCAN, and the number of locks that List inspects concurrently.
const listBatchSize = 1000

// NamedStatus is one lock in the result of List.
type NamedStatus struct {
	Name string `json:"name"`
	Status
}

// List returns the locks whose names start with namePrefix and that have a holder or a waiter, sorted by name. It
// runs SCAN on every master, so it takes time in proportion to all keys, and its result is not a snapshot. A key with an
// unexpected type or format is left out.
func List(ctx context.Context, client *loader.Client, namePrefix string) ([]NamedStatus, error) {
	if err := validateClient((*core.Client)(client)); err != nil {
		return nil, fmt.Errorf("%w: %w", loader.ErrBadArgument, err)
	}
	// go-redis does not interrupt a read when ctx ends.
	var names []string
	scanResult := make(chan error, 1)
	go func() {
		var err error
		names, err = scanNames(ctx, (*core.Client)(client), namePrefix)
		scanResult <- err
	}()
	select {
	case err := <-scanResult:
		if err != nil {
			return nil, err
		}
	case <-ctx.Done():
		return nil, ctx.Err()
	}

	locks := []NamedStatus{}
	for batch := range slices.Chunk(names, listBatchSize) {
		statuses, errs := make([]Status, len(batch)), make([]error, len(batch))
		var calls sync.WaitGroup
		for i, name := range batch {
			calls.Go(func() { statuses[i], errs[i] = Inspect(ctx, client, name) })
		}
		calls.Wait()
		for i, status := range statuses {
			if errs[i] != nil && !errors.Is(errs[i], loader.ErrBadState) {
				return nil, errs[i]
			} else if status.HolderCount+status.WaiterCount > 0 {
				locks = append(locks, NamedStatus{batch[i], status})
			}
		}
	}
	return locks, nil
}

func scanNames(ctx context.Context, client *core.Client, namePrefix string) ([]string, error) {
	nodes, err := client.ListNodes(ctx)
	if err != nil {
		return nil, err
	}
	names, pattern := map[string]bool{}, keyname.EscapeGlob(Key(client.GetPrefix(), namePrefix))+"*"
	for _, node := range nodes {
		keys := node.Client.Scan(ctx, 0, pattern, listBatchSize).Iterator()
		for key := range keys.Vals(ctx) {
			if parsed, isValid := keyname.ParseKey(client.GetPrefix(), key); isValid && len(parsed.Name) <= keyname.MaxLength {
				names[parsed.Name] = true
			}
		}
		if err := keys.Err(); err != nil {
			return nil, fmt.Errorf("sluice: scanning %s: %w", node.Address, err)
		}
	}
	return slices.Sorted(maps.Keys(names)), nil
}
