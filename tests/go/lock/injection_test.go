package lock_test

import (
	"context"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/core"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
)

type firstMessage chan core.Message

func (n firstMessage) HandleMessage(message core.Message) {
	select {
	case n <- message:
	default:
	}
}

// warmUpClient loads the script and subscribes, so that a client's next call is the one that a test injects a fault into.
func warmUpClient(t *testing.T, client *loader.Client) *loader.Client {
	t.Helper()
	readStatus(t, client, "m")
	subscribed := make(firstMessage, 1)
	(*core.Client)(client).GetSubscriber().AddListener("warm-up", subscribed)
	receiveValue(t, subscribed)
	return client
}

func connectThroughProxy(t *testing.T, server *testredis.Server) (*testredis.Proxy, *loader.Client) {
	t.Helper()
	proxy := server.StartProxy()
	return proxy, warmUpClient(t, proxy.Client())
}

// scriptHook is a go-redis hook on the script calls whose words contain text.
type scriptHook struct {
	text   string
	handle func(send func() error) error
}

func (scriptHook) DialHook(next redis.DialHook) redis.DialHook { return next }

func (scriptHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (i scriptHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if cmd.Name() != "evalsha" || !strings.Contains(fmt.Sprint(cmd.Args()), i.text) {
			return next(ctx, cmd)
		}
		return i.handle(func() error { return next(ctx, cmd) })
	}
}

func connectWithHook(t *testing.T, server *testredis.Server, text string, handle func(send func() error) error) *loader.Client {
	t.Helper()
	rdb := redis.NewClient(server.Options())
	rdb.AddHook(scriptHook{text, handle})
	return warmUpClient(t, testredis.Wrap(t, rdb))
}

// slowConn holds back each write for which hold blocks.
type slowConn struct {
	net.Conn
	hold func(request string)
}

func (c slowConn) Write(request []byte) (int, error) {
	c.hold(string(request))
	return c.Conn.Write(request)
}

func connectWithWriteHook(t *testing.T, server *testredis.Server, hold func(request string)) *loader.Client {
	t.Helper()
	options := server.Options()
	options.WriteTimeout, options.ReadTimeout = time.Minute, time.Minute
	dial := redis.NewDialer(options)
	options.Dialer = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return slowConn{conn, hold}, nil
	}
	client := testredis.Wrap(t, redis.NewClient(options))
	readStatus(t, client, "m")
	return client
}
