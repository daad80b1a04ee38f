//go:build unix

package servecmd

import (
	"bufio"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/sluice/sluice/cmd/scriptctl/internal/clitest"
	"github.com/sluice/sluice/internal/testredis"
)

var scriptctl = clitest.NewRunner(NewCommands)

func writeConfig(t *testing.T, unit string) string {
	path := filepath.Join(t.TempDir(), "api.yaml")
	if err := os.WriteFile(path, []byte("domain: api\ndescriptors:\n- key: user\n  rate_limit: {requests_per_unit: 1, unit: "+unit+"}\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestCheckAndUsageErrors(t *testing.T) {
	config := writeConfig(t, "YEAR")
	scriptctl.Run(t, "", "serve --check --config", config).Expect(0, "The config is valid.")
	scriptctl.Run(t, "", "serve --check --config", writeConfig(t, "fortnight")).Expect(2, "api.yaml:4: unit must be")
	scriptctl.Run(t, "", "serve --check").Expect(2, "serve needs --config")
	scriptctl.Run(t, "", "serve --check --upstream localhost:3000 --config", config).Expect(2, "--upstream must be a URL")
	scriptctl.Run(t, "", "serve --check --tls-client-ca ca.pem --config", config).Expect(2, "TLS needs a certificate")

	stopped := testredis.Start(t)
	stopped.Kill()
	scriptctl.Run(t, stopped.URL(), "serve --config", config).Expect(3, "cannot use Redis")
}

// runUntilSIGTERM starts serve, exhausts the limit, sends SIGHUP and then SIGTERM to this process, and returns the log.
func runUntilSIGTERM(t *testing.T, flags ...string) (log string) {
	reader, writer := io.Pipe()
	exitStatus := make(chan int, 1)
	go func() {
		args := strings.Fields("serve --listen 127.0.0.1:0 --grpc-listen off --log-format json --drain-delay 10ms --config")
		exitStatus <- scriptctl.Execute(t.Context(), append(append(args, writeConfig(t, "year")), flags...), nil, io.Discard, writer)
		_ = writer.Close()
	}()
	for lines := bufio.NewScanner(reader); lines.Scan(); {
		log += lines.Text() + "\n"
		var record struct{ Msg, Address string }
		switch err := json.Unmarshal(lines.Bytes(), &record); {
		case err != nil:
			t.Errorf("a log line is not JSON: %s", lines.Text())
		case record.Msg == "listening":
			for _, expected := range []int{200, 429} {
				response, err := http.Post("http://"+record.Address+"/json", "", strings.NewReader(`{"domain":"api","descriptors":[{"entries":[{"key":"user"}]}]}`))
				if err != nil || response.Body.Close() != nil || response.StatusCode != expected {
					t.Errorf("response %v and error %v, expected status %d", response, err, expected)
				}
			}
			_ = syscall.Kill(os.Getpid(), syscall.SIGHUP)
		case record.Msg == "reloaded":
			_ = syscall.Kill(os.Getpid(), syscall.SIGTERM)
		}
	}
	if status := <-exitStatus; status != 0 || !strings.Contains(log, `"msg":"draining","delay":"10ms"`) {
		t.Errorf("exit status %d, and the log:\n%s", status, log)
	}
	return log
}

func TestEmbeddedServerWarnsAboutItsState(t *testing.T) {
	if log := runUntilSIGTERM(t, "--embedded"); !strings.Contains(log, "not shared") {
		t.Errorf("no warning in:\n%s", log)
	}
}

func TestPeerEnvironmentSelectsRedis(t *testing.T) {
	server := testredis.Start(t)
	if err := server.Admin.Do(t.Context(), "acl", "setuser", "envoy", "on", ">p@ss/word", "~edge:*", "+@all").Err(); err != nil {
		t.Fatal(err)
	}
	t.Setenv("REDIS_URL", server.Addr)
	t.Setenv("REDIS_AUTH", "envoy:p@ss/word")
	t.Setenv("CACHE_KEY_PREFIX", "edge")
	runUntilSIGTERM(t)
	if count := server.Admin.Exists(t.Context(), "edge:limit:api:fa31536000000:user").Val(); count != 1 {
		t.Errorf("keys: %q", server.Admin.Keys(t.Context(), "*").Val())
	}
}
