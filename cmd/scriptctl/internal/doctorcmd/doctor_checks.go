package doctorcmd

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/loader"
)

// checkEviction reads INFO, since managed services that hide CONFIG mostly leave that.
func checkEviction(ctx context.Context, node *redis.Client) finding {
	memory := node.InfoMap(ctx, "memory").Val()["Memory"]
	policy := memory["maxmemory_policy"]
	f := finding{Check: "eviction", Status: statusOK, Detail: policy}
	switch {
	case policy == "":
		f.Status, f.Detail = statusUnknown, "the server does not show its policy to this user"
		f.Fix = "Look up maxmemory-policy as an administrator or in the provider's console. It should be noeviction."
	case policy != "noeviction":
		f.Status, f.Detail = statusProblem, policy+" can drop a live lock, claim or room when memory is short"
		f.Fix = "Run CONFIG SET maxmemory-policy noeviction and keep it in redis.conf, or set it in the provider's console."
		if memory["maxmemory"] == "0" {
			f.Status, f.Detail = statusWarning, policy+" could drop a live lock, claim or room once maxmemory is set"
		}
	}
	return f
}

func checkScripts(address string, scripts []loader.NodeStatus, libraries []loader.LibraryStatus) (findings []finding) {
	for _, node := range scripts {
		switch {
		case node.Address != address:
		case node.Err != nil:
			findings = append(findings, finding{Check: "scripts", Status: statusUnknown, Detail: node.Err.Error()})
		case len(node.Missing) > 0:
			findings = append(findings, finding{
				Check: "scripts", Status: statusWarning, Detail: fmt.Sprintf("%d not loaded", len(node.Missing)),
				Fix: "Run scriptctl load, if a program calls EVALSHA and does not handle NOSCRIPT. Go loads what it needs.",
			})
		default:
			findings = append(findings, finding{Check: "scripts", Status: statusOK, Detail: "all loaded"})
		}
	}
	for _, node := range libraries {
		if node.Address != address || !node.Installed() {
			continue
		}
		f := finding{Check: "functions", Status: statusOK, Detail: fmt.Sprintf("%s (%s)", node.State, node.Version)}
		if node.State != loader.LibraryCurrent {
			f.Status, f.Fix = statusWarning, "Run scriptctl load --functions from the newest release in use."
		}
		findings = append(findings, f)
	}
	return findings
}

// A clockReading bounds how far a node's clock is ahead of this host's. The round trip lies between the bounds.
type clockReading struct {
	node                 string
	minOffset, maxOffset time.Duration
}

func readClock(ctx context.Context, node *redis.Client) (clockReading, error) {
	best := clockReading{node: cli.FormatNodeAddress(node.Options().Addr)}
	for attempt := range 3 { // the first also has to connect
		sent := time.Now()
		serverTime, err := node.Time(ctx).Result()
		if err != nil {
			return best, err
		}
		if minOffset, maxOffset := time.Until(serverTime), serverTime.Sub(sent); attempt == 0 || maxOffset-minOffset < best.maxOffset-best.minOffset {
			best.minOffset, best.maxOffset = minOffset, maxOffset
		}
	}
	return best, nil
}

const (
	// After a failover or a moved slot, leases end early or late by the skew between two nodes.
	maxNodeSkew = 100 * time.Millisecond
	// No decision uses this host's clock, but so large a gap suggests that one of the two is not kept in time.
	maxHostSkew = 2 * time.Second
)

// checkClockSkew reports only skew that no delay on the network could explain.
func checkClockSkew(clocks []clockReading) finding {
	f := finding{Node: "all", Check: "clocks", Status: statusOK}
	if len(clocks) == 0 {
		f.Status, f.Detail = statusUnknown, "no node told its time"
		return f
	}
	ahead := slices.MaxFunc(clocks, func(x, y clockReading) int { return cmp.Compare(x.minOffset, y.minOffset) })
	behind := slices.MinFunc(clocks, func(x, y clockReading) int { return cmp.Compare(x.maxOffset, y.maxOffset) })
	switch skew, fromHost := ahead.minOffset-behind.maxOffset, max(ahead.minOffset, -behind.maxOffset); {
	case skew > maxNodeSkew:
		f.Status, f.Detail = statusProblem, fmt.Sprintf("%s is at least %v ahead of %s", ahead.node, skew.Truncate(time.Millisecond), behind.node)
	case fromHost > maxHostSkew:
		f.Status, f.Detail = statusWarning, fmt.Sprintf("Redis and this host differ by at least %v", fromHost.Truncate(time.Millisecond))
	case len(clocks) == 1:
		f.Detail = "one node, which agrees with this host"
	default:
		f.Detail = fmt.Sprintf("no skew above %v among %d nodes", maxNodeSkew, len(clocks))
	}
	if f.Status != statusOK {
		f.Fix = "Keep every machine in time with NTP. A node that is ahead ends leases early once it takes over."
	}
	return f
}
