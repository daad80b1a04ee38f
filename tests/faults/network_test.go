package faults

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/Shopify/toxiproxy/v2"
	"github.com/redis/go-redis/v9"
	"github.com/rs/zerolog"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
)

// A link is a network path to one server, into which faults can be injected.
type link struct {
	*toxiproxy.Proxy
	t *testing.T
}

func newLink(t *testing.T, address string) link {
	api := toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop())
	l := link{toxiproxy.NewProxy(api, "redis", "127.0.0.1:0", address), t}
	requireNoError(t, l.Start())
	t.Cleanup(l.Stop)
	return l
}

// addToxic adds a toxic to the requests ("upstream") or the replies ("downstream").
func (l link) addToxic(stream, kind, attributes string) {
	_, err := l.Toxics.AddToxicJson(strings.NewReader(fmt.Sprintf(`{"stream":%q,"type":%q,"attributes":{%s}}`, stream, kind, attributes)))
	requireNoError(l.t, err)
}

func (l link) resetToxics() { l.Toxics.ResetToxics(context.Background()) }

func TestNetworkFaults(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]struct {
		stream, kind, attributes string
		duration                 time.Duration
		roundCount               int
	}{
		"lost replies":     {"downstream", "reset_peer", ``, 30 * time.Millisecond, 8},
		"replies cut off":  {"downstream", "limit_data", `"bytes":700`, lease, 1},
		"resets":           {"upstream", "reset_peer", ``, 30 * time.Millisecond, 8},
		"late requests":    {"upstream", "latency", `"latency":400,"jitter":390`, 2 * lease, 1},
		"late replies":     {"downstream", "latency", `"latency":700,"jitter":690`, 2 * lease, 1},
		"a one-way outage": {"downstream", "timeout", ``, 3 * lease, 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := testredis.Start(t)
			options := server.Options()
			link := newLink(t, options.Addr)
			options.Addr = link.Listen
			// The second client has a good network, and so takes over whatever the first loses.
			clients := []*loader.Client{testredis.Wrap(t, redis.NewClient(options)), server.Client()}
			load := loadConfig{clients: clients, deadline: shortTimeout}.start(t)
			for round := 0; round < fault.roundCount || len(load.listFailures()) == 0; round++ {
				if round > 10*fault.roundCount {
					t.Fatal("no call failed under the fault")
				}
				link.addToxic(fault.stream, fault.kind, fault.attributes)
				time.Sleep(fault.duration)
				link.resetToxics()
				time.Sleep(100 * time.Millisecond)
			}
			load.finish()
			t.Logf("%d of %d calls failed", len(load.listFailures()), len(load.calls))
			loadConfig{clients: clients[:1], name: "after", deadline: longTimeout}.start(t).finish()
		})
	}
}

func TestUnresponsiveServer(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	load := loadConfig{clients: []*loader.Client{server.Client(), server.Client()}, deadline: shortTimeout}.start(t)
	server.Pause()
	time.Sleep(shortTimeout + maxDeadlineOverrun + lease)
	server.Resume() // and runs what was sent long ago
	t.Log("served again after", load.waitUntilServed(time.Now()))
	load.finish()
}

func TestOneSlowClusterNodeDelaysNoOther(t *testing.T) {
	t.Parallel()
	const delay = 1500 * time.Millisecond
	cluster := testredis.StartCluster(t, false, "cluster-node-timeout 15000")
	link, options := newLink(t, cluster.Masters[0].Addr), cluster.Options()
	options.Dialer = func(ctx context.Context, network, address string) (net.Conn, error) {
		if address == link.Upstream {
			address = link.Listen
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	clients := []*loader.Client{testredis.Wrap(t, redis.NewClusterClient(options))}
	slow := loadConfig{clients: clients, deadline: shortTimeout}.start(t)
	other := loadConfig{clients: clients, deadline: longTimeout, master: 1}.start(t)

	link.addToxic("downstream", "latency", fmt.Sprint(`"latency":`, delay.Milliseconds()))
	fault := interval{from: time.Now()}
	cluster.Masters[1].Admin.ScriptFlush(t.Context()) // loading must not involve the slow node either
	time.Sleep(2 * delay)
	fault.to = time.Now()
	link.resetToxics()
	slow.finish()
	other.finishWithoutFailures()

	for _, family := range families {
		var elapsed []time.Duration
		for _, c := range other.calls {
			if c.family == family && c.overlaps(fault) {
				elapsed = append(elapsed, c.to.Sub(c.from))
			}
		}
		slices.Sort(elapsed)
		median, maxDuration := elapsed[len(elapsed)/2], elapsed[len(elapsed)-1]
		t.Logf("%s beside a node that takes %v: median %v, slowest %v", family, delay, median, maxDuration)
		if elapsed[len(elapsed)*9/10] >= delay {
			t.Errorf("%s waited for the slow node", family)
		}
	}
}
