package gateway

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/service"
	"github.com/sluice/sluice/internal/testredis"
)

// testSettings keeps a loaded machine from triggering the failure mode.
const testSettings = "redis_timeout: 30s\n"

func requireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// writeConfig writes sluice.yaml, and room.key beside it.
func writeConfig(t *testing.T, config string) (path string) {
	directory := t.TempDir()
	path = filepath.Join(directory, "sluice.yaml")
	requireNoError(t, os.WriteFile(path, []byte(config), 0o600))
	requireNoError(t, os.WriteFile(filepath.Join(directory, "room.key"), []byte(strings.Repeat("k", 64)+"\r\n"), 0o600))
	return path
}

// A testClient sends requests to one address, and keeps cookies.
type testClient struct {
	t       *testing.T
	address string
	client  *http.Client
}

func newTestClient(t *testing.T, address string) testClient {
	jar, _ := cookiejar.New(nil)
	transport := &http.Transport{}
	t.Cleanup(transport.CloseIdleConnections)
	return testClient{t, address, &http.Client{Jar: jar, Transport: transport}}
}

type testGateway struct {
	testClient
	redis   *testredis.Server
	options service.Options
	stop    func()
}

func newOptions(t *testing.T, config string) service.Options {
	return service.Options{
		Logger: slog.New(slog.NewTextHandler(t.Output(), nil)), ConfigPaths: []string{writeConfig(t, config)},
		HTTP: service.Listener{Address: "127.0.0.1:0"}, BuildRoutes: Build,
	}
}

func startService(t *testing.T, options service.Options) testGateway {
	t.Helper()
	running, err := service.Start(options)
	requireNoError(t, err)
	stop := sync.OnceFunc(func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = running.Drain(ctx, 0)
	})
	t.Cleanup(stop)
	return testGateway{testClient: newTestClient(t, running.HTTPAddress.String()), options: options, stop: stop}
}

// startGateway serves forward authentication if upstreamURL is empty.
func startGateway(t *testing.T, upstreamURL, config string) testGateway {
	t.Helper()
	server, options := testredis.Start(t), newOptions(t, testSettings+config)
	options.Redis = server.Admin
	if upstreamURL != "" {
		options.Upstream, _ = url.Parse(upstreamURL)
	}
	g := startService(t, options)
	g.redis = server
	return g
}

func startSite(t *testing.T, handler http.HandlerFunc) (siteURL string) {
	site := httptest.NewServer(handler)
	t.Cleanup(site.Close)
	return site.URL
}

// openRequest sends a line such as "POST //login BODY" without normalizing its path. headers are names and values.
func (c testClient) openRequest(line string, headers ...string) *http.Response {
	c.t.Helper()
	words := append(strings.SplitN(line, " ", 3), "")
	request, err := http.NewRequestWithContext(c.t.Context(), words[0], "http://"+c.address+words[1], strings.NewReader(words[2]))
	requireNoError(c.t, err)
	for pair := range slices.Chunk(headers, 2) {
		request.Header[pair[0]] = []string{pair[1]}
	}
	response, err := c.client.Do(request)
	requireNoError(c.t, err)
	c.t.Cleanup(func() { _ = response.Body.Close() })
	return response
}

type reply struct {
	status int
	header http.Header
	body   string
}

func (c testClient) sendRequest(line string, headers ...string) reply {
	c.t.Helper()
	response := c.openRequest(line, headers...)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	requireNoError(c.t, err)
	return reply{response.StatusCode, response.Header, string(body)}
}

func (c testClient) expectStatus(expected int, line string, headers ...string) reply {
	c.t.Helper()
	actual := c.sendRequest(line, headers...)
	if actual.status != expected {
		c.t.Fatalf("%s %q: status %d, expected %d: %s", line, headers, actual.status, expected, actual.body)
	}
	return actual
}

func (c testClient) waitForStatus(expected int, line string, headers ...string) {
	c.t.Helper()
	testredis.WaitUntil(c.t, http.StatusText(expected)+" for "+line, func() bool { return c.sendRequest(line, headers...).status == expected })
}

func expectEqual[T comparable](t *testing.T, description string, actual, expected T) {
	t.Helper()
	if actual != expected {
		t.Errorf("%s is %#v, expected %#v", description, actual, expected)
	}
}
