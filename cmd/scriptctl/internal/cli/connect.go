package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"crypto/rand"

	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/sluicetest"
)

const defaultConnectTimeout = 3 * time.Second

// go-redis would log each failed dial, and scriptctl reports the failure itself.
func init() { logging.Disable() }

// GetConfiguredURL returns the server that the user named, if any.
func (a *App) GetConfiguredURL() string { return cmp.Or(a.url, os.Getenv("REDIS_URL")) }

// Connect returns the client for this run, and sets a.rdb.
func (a *App) Connect(ctx context.Context) (*loader.Client, error) {
	if a.client != nil {
		return a.client, nil
	}
	if a.ConnectTimeout <= 0 {
		return nil, errors.New("--connect-timeout must be above 0")
	}
	server, err := parseAddress(cmp.Or(a.GetConfiguredURL(), "redis://localhost:6379"))
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, a.ConnectTimeout)
	defer cancel()
	if a.Redis, err = dialServer(ctx, server); err != nil {
		return nil, err
	}
	a.client = loader.New(a.Redis, loader.Prefix(a.Prefix))
	return a.client, nil
}

// dialServer returns a client on which the server has answered.
func dialServer(ctx context.Context, server *address) (redis.UniversalClient, error) {
	rdb, err := server.newClient()
	if err != nil {
		return nil, err
	}
	mode, err := queryServerMode(ctx, rdb)
	if err == nil && mode != "sentinel" && (mode != "cluster" || server.deployment != standalone || server.url.Scheme == "unix") {
		return rdb, nil
	}
	_ = rdb.Close()
	switch {
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
		return nil, ClassifyError(fmt.Errorf("no answer from Redis at %s within --connect-timeout", server))
	case err != nil:
		return nil, ClassifyError(fmt.Errorf("cannot use Redis at %s: %w", server, err))
	case mode == "sentinel":
		return nil, fmt.Errorf("%s is a sentinel: name its master, as in redis+sentinel://%[1]s/MASTER", server)
	}
	server.deployment = cluster
	return dialServer(ctx, server)
}

// queryServerMode returns the server's mode, if it reports one. HELLO comes first because no ACL can deny it.
func queryServerMode(ctx context.Context, rdb redis.UniversalClient) (mode any, err error) {
	if nodes, ok := rdb.(*redis.ClusterClient); ok {
		_, err := nodes.MasterForKey(ctx, "")
		return "cluster", err
	}
	reply, err := rdb.Do(ctx, "hello").Result()
	if _, answered := errors.AsType[redis.Error](err); answered {
		return nil, rdb.Ping(ctx).Err()
	}
	return ParseMapReply(reply)["mode"], err
}

// ParseMapReply reads a reply that is a map in RESP3, and a list of names and values in RESP2.
func ParseMapReply(reply any) map[any]any {
	fields, _ := reply.(map[any]any)
	if list, ok := reply.([]any); ok {
		fields = map[any]any{}
		for i := 0; i+1 < len(list); i += 2 {
			fields[fmt.Sprint(list[i])] = list[i+1]
		}
	}
	return fields
}

// ListMasters returns every master of a cluster in order of address, or else the one server.
func (a *App) ListMasters(ctx context.Context) ([]*redis.Client, error) {
	nodes, ok := a.Redis.(*redis.ClusterClient)
	if !ok {
		return []*redis.Client{a.Redis.(*redis.Client)}, nil
	}
	var mu sync.Mutex
	var masters []*redis.Client
	err := nodes.ForEachMaster(ctx, func(_ context.Context, master *redis.Client) error {
		mu.Lock()
		defer mu.Unlock()
		masters = append(masters, master)
		return nil
	})
	slices.SortFunc(masters, func(x, y *redis.Client) int { return cmp.Compare(x.Options().Addr, y.Options().Addr) })
	return masters, ClassifyError(err)
}

// FormatNodeAddress replaces the address of a master behind Sentinel, for which go-redis has only a placeholder.
func FormatNodeAddress(address string) string {
	if address == "FailoverClient" {
		return "master"
	}
	return address
}

func (a *App) disconnect() {
	if a.client != nil {
		_ = a.client.Close()
		_ = a.Redis.Close()
	}
}

// NewScratchClient returns a client whose prefix nobody else has: on the given server, or else on an embedded one.
func (a *App) NewScratchClient(ctx context.Context, purpose string) (client *loader.Client, stop func(), err error) {
	prefix := loader.Prefix(a.Prefix + ":" + purpose + "-" + rand.Text()[:8])
	if a.GetConfiguredURL() == "" {
		server, err := sluicetest.Start(prefix)
		if err != nil {
			return nil, nil, ClassifyError(err)
		}
		return server.Client, server.Close, nil
	}
	if _, err := a.Connect(ctx); err != nil {
		return nil, nil, err
	}
	client = loader.New(a.Redis, prefix)
	return client, func() { _ = client.Close() }, nil
}

// ToArguments converts words to the argument list of a Redis command.
func ToArguments(words []string) []any {
	values := make([]any, len(words))
	for i, word := range words {
		values[i] = word
	}
	return values
}
