package gateway

import (
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

func readExample(t *testing.T, name string) string {
	content, err := os.ReadFile(filepath.Join("..", "..", "..", "examples", "gateway", name))
	requireNoError(t, err)
	return string(content)
}

func findFreePort(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	requireNoError(t, err)
	defer listener.Close()
	return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
}

// startExampleProxy runs a proxy on the example configs, with only their ports replaced.
func startExampleProxy(t *testing.T, commandLine, sluiceAddress, siteURL string) (address string) {
	directory, port := t.TempDir(), findFreePort(t)
	ports := strings.NewReplacer(":8000", ":"+port, "127.0.0.1:8080", sluiceAddress, "127.0.0.1:3000", strings.TrimPrefix(siteURL, "http://"))
	for _, name := range []string{"nginx.conf", "Caddyfile", "traefik.yaml", "traefik-routes.yaml"} {
		requireNoError(t, os.WriteFile(filepath.Join(directory, name), []byte(ports.Replace(readExample(t, name))), 0o600))
	}
	words := strings.Fields(commandLine)
	command := exec.CommandContext(t.Context(), words[0], words[1:]...)
	command.Dir, command.Stdout, command.Stderr = directory, t.Output(), t.Output()
	command.Env = []string{"HOME=" + directory}
	command.Cancel = func() error { return command.Process.Signal(syscall.SIGTERM) } // nginx then stops its workers
	command.WaitDelay = 3 * time.Second
	if err := command.Start(); err != nil {
		t.Fatalf("%v (tests/run installs it)", err)
	}
	t.Cleanup(func() { _ = command.Wait() })

	address = "127.0.0.1:" + port
	client := newTestClient(t, address).client
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		// Traefik answers 404 until it has loaded its routes.
		if response, err := client.Get("http://" + address); err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK {
			return address
		}
	}
	t.Fatalf("%s did not serve the site within a minute", words[0])
	return ""
}

// newClientFrom returns a client that connects from 127.0.0.lastOctet.
func newClientFrom(t *testing.T, address string, lastOctet byte) testClient {
	c := newTestClient(t, address)
	c.client.Transport.(*http.Transport).DialContext = (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, lastOctet)}}).DialContext
	return c
}

func TestExampleConfigsThroughRealProxies(t *testing.T) {
	t.Parallel()
	for name, commandLine := range map[string]string{
		"nginx": "nginx -p . -e stderr -c nginx.conf", "caddy": "caddy run --config Caddyfile", "traefik": "traefik --configFile traefik.yaml",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var loginCount atomic.Int64
			siteURL := startSite(t, func(w http.ResponseWriter, r *http.Request) {
				if r.Method == http.MethodPost {
					loginCount.Add(1)
				}
				_, _ = io.Copy(w, r.Body)
			})
			g := startGateway(t, "", strings.Replace(readExample(t, "sluice.yaml"), "6/min burst 3", "6/h burst 3", 1))
			client := newTestClient(t, startExampleProxy(t, commandLine, g.address, siteURL))

			for range 5 {
				expectEqual(t, "the body that the site received", client.expectStatus(200, "POST /login user=ada").body, "user=ada")
			}
			for _, path := range loginSpellings {
				refusal := client.sendRequest("POST "+path+" user=ada",
					"X-Forwarded-For", "192.0.2.1", "X-Forwarded-Uri", "/", "X-Forwarded-Method", "GET")
				seconds, _ := strconv.Atoi(refusal.header.Get("Retry-After"))
				if refusal.status != 429 || seconds < 1 || seconds > 900 || !strings.Contains(refusal.header.Get("RateLimit"), `"login";r=0`) {
					t.Errorf("POST %s: status %d and header %v, expected 429 with Retry-After and RateLimit", path, refusal.status, refusal.header)
				}
			}
			expectEqual(t, "the number of logins", loginCount.Load(), 5)
			client.expectStatus(200, "GET /login")

			for _, expected := range []int{200, 200, 200, 429} {
				client.expectStatus(expected, "GET /api/items", "X-Api-Key", "a")
			}
			client.expectStatus(200, "GET /api/items", "X-Api-Key", "b")
			client.expectStatus(200, "GET /api/health", "X-Api-Key", "a")

			if runtime.GOOS == "linux" { // other systems have only one loopback address
				newClientFrom(t, client.address, 2).expectStatus(200, "POST /login user=bo")
				g.redis.Kill()
				newClientFrom(t, client.address, 3).expectStatus(503, "POST /login user=cy")
			}
			g.stop()
			expectEqual(t, "the status class without Sluice", client.sendRequest("GET /").status/100, 5)
		})
	}
}
