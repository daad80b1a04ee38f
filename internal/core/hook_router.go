package core

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"weak"

	"github.com/redis/go-redis/v9"
)

// A hookRouter lets the hooks of a ClusterClient or Ring see the commands that the core sends to one of its nodes.
// go-redis cannot run a client's hooks without also routing the command. So the router keeps a hook of its own last
// in the chain, which sends those commands to their node and passes on all others.
type hookRouter struct {
	mu       sync.Mutex
	lastHook atomic.Pointer[routingHook]
}

// hookRouters has one router per go-redis client, however many Clients borrow it, because a hook cannot be removed.
var hookRouters sync.Map // by weak pointer

func getHookRouter(rdb redis.UniversalClient) *hookRouter {
	if ring, isRing := rdb.(*redis.Ring); isRing {
		return loadHookRouter(ring)
	}
	return loadHookRouter(rdb.(*redis.ClusterClient))
}

func loadHookRouter[T any](rdb *T) *hookRouter {
	key := any(weak.Make(rdb))
	router, isLoaded := hookRouters.LoadOrStore(key, new(hookRouter))
	if !isLoaded {
		runtime.AddCleanup(rdb, hookRouters.Delete, key)
	}
	return router.(*hookRouter)
}

// newRouteContext returns a context under which the commands of rdb pass its hooks and then go to node.
func (r *hookRouter) newRouteContext(rdb, node redis.UniversalClient) context.Context {
	hook := r.lastHook.Load()
	if !hook.isLast() {
		r.mu.Lock()
		if hook = r.lastHook.Load(); !hook.isLast() {
			hook = new(routingHook)
			rdb.AddHook(hook)
			r.lastHook.Store(hook)
		}
		r.mu.Unlock()
	}
	return context.WithValue(context.Background(), hook, node)
}

// A routingHook is also the context key under which it finds the node of a command.
type routingHook struct{ chainBuildCount atomic.Int32 }

// isLast relies on AddHook rebuilding the whole chain, which calls DialHook of every earlier hook again.
func (h *routingHook) isLast() bool { return h != nil && h.chainBuildCount.Load() <= 1 }

func (h *routingHook) DialHook(next redis.DialHook) redis.DialHook {
	h.chainBuildCount.Add(1)
	return next
}

func (h *routingHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, command redis.Cmder) error {
		if node, isRouted := ctx.Value(h).(redis.UniversalClient); isRouted && !isNestedCommand(command) {
			return node.Process(ctx, command)
		}
		return next(ctx, command)
	}
}

func (h *routingHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, commands []redis.Cmder) error {
		if node, isRouted := ctx.Value(h).(redis.UniversalClient); isRouted && !isNestedCommand(commands[0]) {
			return executePipeline(ctx, node, commands)
		}
		return next(ctx, commands)
	}
}

// isNestedCommand detects a command that a user's hook sends under the context of one of the core's.
func isNestedCommand(command redis.Cmder) bool {
	name := command.Name()
	return name != "evalsha" && name != "eval" && name != "script" && name != "asking"
}
