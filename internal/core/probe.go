package core

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/singleflight"

	"github.com/sluice/sluice/internal/core/batch"
	"github.com/sluice/sluice/internal/core/topology"
	"github.com/sluice/sluice/internal/field"
	"github.com/sluice/sluice/internal/keyname"
	"github.com/sluice/sluice/sha"
)

const (
	// probeInterval is how often a result is checked again, since an ACL or the server at an address can change.
	probeInterval = time.Minute
	// maxProbeDelay is how long a batch waits for the first result, before it is sent with less merging.
	maxProbeDelay = 100 * time.Millisecond
	// proxyProbeRounds keeps a network fault from being mistaken for a proxy that closes the connection.
	proxyProbeRounds = 3
	// With two equal servers, a proxy that ignores hash tags passes the probe with a probability of 2^-23.
	hashTagProbeKeyCount = 24
	probeScript          = "fixed_window"
)

// A probe caches the answer to one yes-or-no question about a server.
type probe struct {
	group  singleflight.Group
	result atomic.Pointer[bool]
	// expiresAt is a time.Since(processStart), which is monotonic.
	expiresAt atomic.Int64
}

var processStart = time.Now()

func (p *probe) getLastResult() bool {
	result := p.result.Load()
	return result != nil && *result
}

func (p *probe) isCurrent() bool { return int64(time.Since(processStart)) < p.expiresAt.Load() }

// getResult returns the cached result and, if that is old, refreshes it in the background. Without a cached
// result it waits for run, or for ctx to end.
func (p *probe) getResult(ctx context.Context, run func() (bool, error)) (bool, error) {
	if p.isCurrent() {
		return p.getLastResult(), nil
	}
	finished := p.group.DoChan("", func() (any, error) {
		result, err := run()
		if err == nil {
			p.result.Store(&result)
			p.expiresAt.Store(int64(time.Since(processStart) + probeInterval))
		}
		return nil, err
	})
	if p.result.Load() != nil {
		return p.getLastResult(), nil
	}
	select {
	case outcome := <-finished:
		return p.getLastResult(), outcome.Err
	case <-ctx.Done():
		return false, ctx.Err()
	}
}

// getPromptResult is getResult with a timeout of maxProbeDelay.
func (p *probe) getPromptResult(run func() (bool, error)) (bool, error) {
	if p.isCurrent() {
		return p.getLastResult(), nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), maxProbeDelay)
	defer cancel()
	return p.getResult(ctx, run)
}

func (s *server) GetMergeScope(desired batch.MergeScope, key string) batch.MergeScope {
	if !s.client.topology.IsCluster() {
		if isProxy, err := s.proxyProbe.getPromptResult(s.detectProxy); isProxy || err != nil {
			return batch.ScopeKey
		}
	} else if desired == batch.ScopeNode && s.node != s.client.rdb {
		if isAllowed, _ := s.crossSlotProbe.getPromptResult(func() (bool, error) { return s.tryUndeclaredKeys(key) }); isAllowed {
			return batch.ScopeNode
		}
	}
	return batch.ScopeSlot
}

// checkColocation returns ErrCrossSlot if a sharding proxy could store keys on different servers.
func (s *server) checkColocation(ctx context.Context, script *sha.Script, keys []string) error {
	// A proxy routes by the first key, so keys that are only ever passed together stay together.
	if s.client.topology.IsCluster() || script.KeysPerItem == 0 {
		return nil
	}
	if isProxy, err := s.proxyProbe.getResult(ctx, s.detectProxy); !isProxy || err != nil {
		return err
	}
	if err := topology.CheckSameHashTag(keys); err != nil {
		return fmt.Errorf("%w; behind a sharding proxy they need a group", err)
	}
	isColocated, err := s.hashTagProbe.getResult(ctx, s.tryHashTag)
	if err == nil && !isColocated {
		return fmt.Errorf(`%w: the proxy does not route by hash tag; in twemproxy, set hash_tag: "{}"`, ErrCrossSlot)
	}
	return err
}

// detectProxy sends script commands without a key, which a server answers and a sharding proxy cannot route.
// twemproxy closes the connection instead of sending an error.
func (s *server) detectProxy() (bool, error) {
	ctx, unknownSHA1 := context.Background(), strings.Repeat("0", 40)
	for range proxyProbeRounds {
		exists, call := redis.NewCmd(ctx, "script", "exists", unknownSHA1), redis.NewCmd(ctx, "evalsha", unknownSHA1, 0)
		err := executePipeline(ctx, s.node, []redis.Cmder{exists, call})
		existsCode, callCode := GetErrorCode(exists.Err()), GetErrorCode(call.Err())
		if callCode == "NOSCRIPT" && (existsCode == "" || existsCode == "NOPERM") {
			return false, nil
		}
		netErr, _ := errors.AsType[net.Error](err)
		if netErr != nil && netErr.Timeout() || callCode == "NOPERM" || isTransientError(callCode) || isTopologyError(callCode) {
			return false, call.Err()
		}
		if err := s.node.Ping(ctx).Err(); err != nil {
			return false, err
		}
	}
	return true, nil
}

// tryHashTag writes short-lived keys with one hash tag through a proxy, each in its own command, and reports whether
// one script call then sees them all.
func (s *server) tryHashTag() (bool, error) {
	const limit, periodMs = 1, 30_000
	keys := make([]string, hashTagProbeKeyCount)
	keyPrefix := keyname.BuildKeyPrefix(s.client.GetPrefix(), "probe", rand.Text(), "")
	for index := range keys {
		keys[index] = keyPrefix + strconv.Itoa(index)
		if _, err := s.runProbeScript(keys[index:index+1], "TAKE", limit, periodMs); err != nil {
			return false, err
		}
	}
	decisions, err := s.runProbeScript(keys, "PEEK", limit, periodMs)
	return !slices.ContainsFunc(decisions, func(decision []int64) bool { return decision[field.DecisionAllowed] == 1 }), err
}

// tryUndeclaredKeys reports whether the node lets this user's scripts read an undeclared key in another of its slots,
// and refuses one in a slot of another node. Without that refusal, a stale slot map would split a key's state. The
// probe's keys extend key, so that an ACL pattern treats them like it, and an ACL of exact keys denies them.
func (s *server) tryUndeclaredKeys(key string) (bool, error) {
	keyPrefix, _, _ := strings.Cut(key, "{")
	var localKey, foreignKey string
	for number := 0; number < keyname.SlotCount && (localKey == "" || foreignKey == ""); number++ {
		candidate := keyPrefix + "{probe" + strconv.Itoa(number) + "}"
		if master := s.client.topology.GetKnownMaster(candidate); master != nil && master != s.node {
			foreignKey = candidate
		} else if master != nil && keyname.GetSlot(candidate) != keyname.GetSlot(key) {
			localKey = candidate
		}
	}
	if localKey == "" || foreignKey == "" {
		return false, nil
	}
	declaredKey := keyPrefix + "{" + keyname.FindHashTag(keyname.GetSlot(key)) + "}probe"
	decisions, err := s.runProbeScript([]string{declaredKey}, "PEEK", 1, 1000, "MOREKEYS", 2, localKey, foreignKey)
	if code := GetErrorCode(err); err != nil && (code == "" || isTopologyError(code) || isTransientError(code)) {
		return false, err
	}
	return len(decisions) == 3 && decisions[1][field.DecisionAllowed] == 1 && decisions[2][field.DecisionRemaining] == -1, nil
}

// runProbeScript bypasses the send queues, whose senders may be waiting for the probe. It returns a reply per item.
func (s *server) runProbeScript(keys []string, args ...any) ([][]int64, error) {
	runScript := func() ([]int64, error) {
		return s.node.EvalSha(context.Background(), sha.Read().Script(probeScript).SHA1, keys, args...).Int64Slice()
	}
	fields, err := runScript()
	if GetErrorCode(err) == "NOSCRIPT" {
		if err = s.LoadScript(probeScript, keys[:1]); err == nil {
			fields, err = runScript()
		}
	}
	return slices.Collect(slices.Chunk(fields, field.DecisionFieldCount)), err
}
