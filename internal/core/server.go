package core

import (
	"cmp"
	"context"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/lua"
)

// maxEvalLoads bounds the copies of a script that one batch sends to the servers behind a proxy.
const maxEvalLoads = 8

// A server is the destination of the send queues of one node. It implements batch.Server.
type server struct {
	client *Client
	node   redis.UniversalClient
	// hookRouter is nil if node is the user's own client, whose hooks see its commands anyway.
	hookRouter *hookRouter

	proxyProbe, hashTagProbe, crossSlotProbe probe
}

func newServer(client *Client, node redis.UniversalClient) *server {
	s := &server{client: client, node: node}
	if node != client.rdb {
		s.hookRouter = getHookRouter(client.rdb)
	}
	return s
}

// selectEntryPoint returns the client and context with which a command reaches s.node through the user's hooks.
func (s *server) selectEntryPoint() (redis.UniversalClient, context.Context) {
	if s.hookRouter == nil {
		return s.node, context.Background()
	}
	return s.client.rdb, s.hookRouter.newRouteContext(s.client.rdb, s.node)
}

func (s *server) ProcessCommand(command redis.Cmder) error {
	rdb, ctx := s.selectEntryPoint()
	err := rdb.Process(ctx, command)
	command.SetErr(err)
	return err
}

func (s *server) ProcessPipeline(commands []redis.Cmder) error {
	rdb, ctx := s.selectEntryPoint()
	return executePipeline(ctx, rdb, commands)
}

func executePipeline(ctx context.Context, rdb redis.UniversalClient, commands []redis.Cmder) error {
	pipeline := rdb.Pipeline()
	_ = pipeline.BatchProcess(ctx, commands...) // only queues them
	_, err := pipeline.Exec(ctx)
	return err
}

// LoadScript prefers SCRIPT LOAD, whose scripts Redis never evicts. EVAL, which follows its key, serves where that
// cannot reach the right server: behind a proxy, and on a cluster node that go-redis does not list yet.
func (s *server) LoadScript(name string, keys []string) error {
	ctx := context.Background()
	source, _ := lua.Source(name) // the name is from the manifest
	loadScript := func() error { return s.ProcessCommand(redis.NewStringCmd(ctx, "script", "load", source)) }

	var loadErr error
	_, isCluster := s.node.(*redis.ClusterClient)
	if !isCluster && !s.proxyProbe.getLastResult() {
		if loadErr = loadScript(); loadErr == nil || redis.IsOOMError(loadErr) {
			return loadErr
		}
	}
	for _, key := range keys[:min(len(keys), maxEvalLoads)] {
		// Without arguments the script is cached, answers BADARG and changes nothing.
		err := s.ProcessCommand(redis.NewCmd(ctx, "eval", source, 1, key))
		if redis.IsPermissionError(err) && loadErr == nil {
			return loadScript()
		} else if GetErrorCode(err) != "BADARG" {
			return cmp.Or(loadErr, err)
		}
	}
	return nil
}
