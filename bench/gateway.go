package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/sluice/sluice/internal/testredis"
)

// A request that the fallback decided would be cheap. With on_failure: closed it fails the run.
const gatewayConfig = `trusted_proxies: [127.0.0.1]
redis_timeout: 5s
routes:
  - {match: /limited, on_failure: closed, limits: [{name: api, rule: 1000/24h}]}
`

func gatewaySuite(s *session) {
	scriptctl := s.buildOnDemand("..", "./cmd/scriptctl")
	for _, callerCount := range []int{1, 64} {
		s.table(fmt.Sprintf("Gateway: what /auth and the reverse proxy add to a request, connections: %d", callerCount), func() {
			server, site := testredis.Start(s), httptest.NewServer(plainReply)
			s.Cleanup(site.Close)
			authURL := s.startGateway(scriptctl(), server) + "/auth"
			proxyURL := s.startGateway(scriptctl(), server, "--upstream", site.URL)
			transport := &http.Transport{MaxIdleConnsPerHost: callerCount}
			s.Cleanup(transport.CloseIdleConnections)
			contenders := []contender{
				newGatewayContender("the site alone", transport, "/", site.URL),
				newGatewayContender("sluice /auth without a limit, then the site", transport, "/", authURL, site.URL),
				newGatewayContender("sluice /auth with a limit, then the site", transport, "/limited", authURL, site.URL),
				newGatewayContender("sluice proxy without a limit", transport, "/", proxyURL+"/"),
				newGatewayContender("sluice proxy with a limit", transport, "/limited", proxyURL+"/limited"),
			}
			results := s.race(comparison{servers: []*testredis.Server{server}, callers: callerCount, contenders: contenders})
			header("", "requests per second", "p50 µs", "p99 µs", "added p50 µs", "Redis CPU µs")
			for _, c := range contenders {
				r := results[c.name]
				row(c.name, fixed(r.perSecond, 0), fixed(r.p50, 0), fixed(r.p99, 0), fixed(r.p50-results[contenders[0].name].p50, 0), fixed(r.redisCPU, 1))
			}
		})
	}
}

// newGatewayContender requests each of urls in turn, as a proxy would for a client that asked for path.
func newGatewayContender(name string, transport *http.Transport, path string, urls ...string) contender {
	return contender{name: name, op: func(ctx context.Context, _ int, random uint64) error {
		fields := http.Header{
			"X-Forwarded-For":    {clientAddress(int(random % clientAddresses)).String()},
			"X-Forwarded-Method": {http.MethodGet}, "X-Forwarded-Uri": {path},
		}
		for _, url := range urls {
			request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
			if err != nil {
				return err
			}
			request.Header = fields
			response, err := transport.RoundTrip(request)
			if err != nil {
				return err
			}
			body, err := io.ReadAll(response.Body)
			_ = response.Body.Close()
			if err != nil {
				return err
			}
			if response.StatusCode != http.StatusOK {
				return fmt.Errorf("%s answered %s: %s", url, response.Status, body)
			}
		}
		return nil
	}}
}

// startGateway runs scriptctl serve on gatewayConfig, and returns its URL.
func (s *session) startGateway(scriptctl string, server *testredis.Server, flags ...string) string {
	configPath := filepath.Join(s.TempDir(), "sluice.yaml")
	s.must(os.WriteFile(configPath, []byte(gatewayConfig), 0o600))
	command := exec.Command(scriptctl, append([]string{
		"serve", "--config", configPath, "--url", server.URL(), "--log-format", "json",
		"--listen", "127.0.0.1:0", "--grpc-listen", "off", "--admin-listen", "off",
	}, flags...)...)
	log, err := command.StderrPipe()
	s.must(err)
	s.must(command.Start())
	s.Cleanup(func() {
		_ = command.Process.Kill()
		_ = command.Wait()
	})
	var lastLine string
	for lines := bufio.NewScanner(log); lines.Scan(); {
		var record struct{ Msg, Address string }
		if lastLine = lines.Text(); json.Unmarshal(lines.Bytes(), &record) == nil && record.Msg == "listening" {
			go func() { _, _ = io.Copy(io.Discard, log) }()
			return "http://" + record.Address
		}
	}
	s.Fatalf("scriptctl serve exited before it listened: %s", lastLine)
	return ""
}
