package browser

import (
	"bufio"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/chromedp/chromedp"

	"github.com/sluice/sluice/internal/testredis"
)

const gatewayConfig = `redis_timeout: 30s
routes:
  - match: /tickets/
    room: {name: tickets, capacity: 1, claim_window: 8s, title: Summer concert, secret_file: room.key}
`

// startGateway builds scriptctl, which keeps the service's dependencies out of this module, and runs it before upstreamURL.
func startGateway(t *testing.T, upstreamURL string) (gatewayURL string) {
	directory := t.TempDir()
	program := filepath.Join(directory, "scriptctl")
	if output, err := exec.Command("go", "build", "-C", "../..", "-o", program, "./cmd/scriptctl").CombinedOutput(); err != nil {
		t.Fatalf("building scriptctl: %v\n%s", err, output)
	}
	for name, content := range map[string]string{"sluice.yaml": gatewayConfig, "room.key": strings.Repeat("k", 64)} {
		if err := os.WriteFile(filepath.Join(directory, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	command := exec.CommandContext(t.Context(), program, "serve", "--config", filepath.Join(directory, "sluice.yaml"),
		"--url", testredis.Start(t).URL(), "--upstream", upstreamURL, "--listen", "127.0.0.1:0", "--admin-listen", "off", "--log-format", "json")
	log := must(command.StderrPipe())
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = command.Wait() })
	for lines := bufio.NewScanner(log); lines.Scan(); {
		t.Log(lines.Text())
		var record struct{ Msg, Address string }
		if json.Unmarshal(lines.Bytes(), &record) == nil && record.Msg == "listening" {
			go func() { _, _ = io.Copy(io.Discard, log) }()
			return "http://" + record.Address
		}
	}
	t.Fatal("scriptctl serve exited before it listened")
	return ""
}

func TestGatewayPutsARoomBeforeAStaticSite(t *testing.T) {
	t.Parallel()
	const head = `<!doctype html><link rel="icon" href="data:,">`
	files := http.FileServerFS(fstest.MapFS{
		"index.html":         {Data: []byte(head + `<h1>home</h1>`)},
		"done.html":          {Data: []byte(head + `<h1>done</h1>`)},
		"tickets/index.html": {Data: []byte(head + `<link rel="stylesheet" href="site.css"><h1>seats</h1>`)},
		"tickets/site.css":   {Data: []byte(`h1 { color: rgb(1, 2, 3) }`)},
	})
	site := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/done.html" {
			w.Header().Set("Sluice-Leave", "1")
		}
		files.ServeHTTP(w, r)
	}))
	t.Cleanup(site.Close)
	gatewayURL := startGateway(t, site.URL)
	ada, bo := newPhone(t), newPhone(t)

	ada.runActions(chromedp.Navigate(gatewayURL + "/tickets/"))
	ada.waitForText("h1", "seats")
	ada.waitForValue(`getComputedStyle(document.querySelector("h1")).color`, "rgb(1, 2, 3)")

	bo.runActions(chromedp.Navigate(gatewayURL + "/"))
	bo.waitForText("h1", "home")
	bo.runActions(chromedp.Navigate(gatewayURL + "/tickets/?row=7"))
	bo.waitForText("#position", "1")
	bo.waitForText(".title", "Summer concert")

	ada.runActions(chromedp.Navigate(gatewayURL + "/done.html"))
	ada.waitForText("h1", "done")
	bo.waitForText("h1", "seats")
	bo.waitForValue("location.pathname + location.search", "/tickets/?row=7")

	ada.runActions(chromedp.Navigate(gatewayURL + "/tickets/"))
	ada.waitForText("#position", "1")
}
