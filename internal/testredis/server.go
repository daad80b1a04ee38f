// Package testredis starts private Redis servers for tests and benchmarks. It never connects to any other.
//
// Four variables choose what is tested:
//
//	SLUICE_TEST_SERVER    the server's executable (default redis-server)
//	SLUICE_TEST_PROTOCOL  2 or 3 (default 3)
//	SLUICE_TEST_TLS       if set, clients of a standalone server use TLS
//	SLUICE_TEST_ACL       if set, clients log in as a user without the dangerous commands
package testredis

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/loader"
)

// T is the part of testing.TB that this package needs.
type T interface {
	Helper()
	Fatalf(format string, args ...any)
	Cleanup(func())
	TempDir() string
}

const user, password = "sluice", "test-password"

// Redis 6.2 counts all of CLUSTER as dangerous, and no cluster client works without that part.
const aclRules = "~* &* +@all -@dangerous +cluster|slots"

// Server is a server process that ends with the test.
type Server struct {
	// Addr is its port without TLS.
	Addr string
	// Admin may do anything. It is for setting up and inspecting, not for the code under test.
	Admin *redis.Client

	t       T
	dir     string
	port    int
	config  []string
	process *exec.Cmd
	exited  chan struct{}
}

// Start starts a server with these extra lines of configuration, such as "maxmemory 2mb".
func Start(t T, config ...string) *Server {
	t.Helper()
	s := &Server{t: t, dir: t.TempDir(), config: config}
	var err error
	for range 20 {
		s.port = reservePort(t)
		if err = s.startProcess(); err == nil || !strings.Contains(err.Error(), "already in use") {
			break
		}
	}
	if err != nil {
		t.Fatalf("starting Redis (tests/run installs it): %v", err)
	}
	s.Addr = "127.0.0.1:" + strconv.Itoa(s.port)
	s.Admin = redis.NewClient(&redis.Options{Addr: s.Addr})
	t.Cleanup(func() {
		_ = s.Admin.Close()
		s.Kill()
	})
	return s
}

func (s *Server) isSentinel() bool {
	return len(s.config) > 0 && strings.HasPrefix(s.config[0], "sentinel ")
}

func (s *Server) startProcess() error {
	log := filepath.Join(s.dir, "log")
	lines := []string{fmt.Sprintf("port %d", s.port), "bind 127.0.0.1", fmt.Sprintf("dir %q", s.dir), fmt.Sprintf("logfile %q", log)}
	args, ready := []string{filepath.Join(s.dir, "redis.conf")}, "eady to accept connections"
	if s.isSentinel() {
		args, ready = append(args, "--sentinel"), "+monitor"
	} else {
		lines = append(lines, `save ""`, "repl-diskless-sync-delay 0", "user "+user+" on >"+password+" "+aclRules)
	}
	if os.Getenv("SLUICE_TEST_TLS") != "" {
		lines = append(lines, buildTLSConfig(s.t, s.dir, s.port+1)...)
	}
	_ = os.Remove(log)
	if err := os.WriteFile(args[0], []byte(strings.Join(append(lines, s.config...), "\n")+"\n"), 0o600); err != nil {
		return err
	}

	var stderr strings.Builder
	process, exited := exec.Command(cmp.Or(os.Getenv("SLUICE_TEST_SERVER"), "redis-server"), args...), make(chan struct{})
	process.Stderr, process.SysProcAttr = &stderr, newChildAttributes()
	if err := process.Start(); err != nil {
		return err
	}
	s.process, s.exited = process, exited
	go func() {
		_ = process.Wait()
		close(exited)
	}()
	// Readiness is read from the log, because another process may be listening on the port.
	for {
		select {
		case <-exited:
			text, _ := os.ReadFile(log)
			return fmt.Errorf("it exited: %s%s", text, stderr.String())
		case <-time.After(2 * time.Millisecond):
			if text, _ := os.ReadFile(log); strings.Contains(string(text), ready) {
				return nil
			}
		}
	}
}

// Kill ends the server at once.
func (s *Server) Kill() {
	_ = s.process.Process.Kill()
	<-s.exited
}

// Restart brings the server back on the same port, empty.
func (s *Server) Restart() {
	s.t.Helper()
	s.Kill()
	if err := s.startProcess(); err != nil {
		s.t.Fatalf("restarting Redis: %v", err)
	}
}

// Pause freezes the server, which keeps its connections open and answers nothing.
func (s *Server) Pause() { _ = s.process.Process.Signal(syscall.SIGSTOP) }

// Resume undoes Pause.
func (s *Server) Resume() { _ = s.process.Process.Signal(syscall.SIGCONT) }

// URL is the server's address for another process. It never uses TLS.
func (s *Server) URL() string {
	address := url.URL{Scheme: "redis", Host: s.Addr}
	if options := newPlainOptions(s.Addr); options.Username != "" {
		address.User = url.UserPassword(options.Username, options.Password)
	}
	return address.String()
}

func newPlainOptions(addr string) *redis.Options {
	options := &redis.Options{Addr: addr}
	options.Protocol, _ = strconv.Atoi(os.Getenv("SLUICE_TEST_PROTOCOL"))
	if os.Getenv("SLUICE_TEST_ACL") != "" {
		options.Username, options.Password = user, password
	}
	return options
}

// Options returns how the code under test should connect.
func (s *Server) Options() *redis.Options {
	options := newPlainOptions(s.Addr)
	if os.Getenv("SLUICE_TEST_TLS") != "" {
		options.Addr, options.TLSConfig = "127.0.0.1:"+strconv.Itoa(s.port+1), newClientTLSConfig()
	}
	return options
}

// Client returns a new Sluice client with connections of its own.
func (s *Server) Client(options ...loader.Option) *loader.Client {
	return Wrap(s.t, redis.NewClient(s.Options()), options...)
}

// Has reports whether the server knows a command, such as "fcall".
func (s *Server) Has(command string) bool {
	info, err := s.Admin.Do(context.Background(), "command", "info", command).Slice()
	return err == nil && len(info) == 1 && info[0] != nil
}

// Wrap returns a Sluice client on rdb, and closes both when the test ends.
func Wrap(t T, rdb redis.UniversalClient, options ...loader.Option) *loader.Client {
	client := loader.New(rdb, options...)
	t.Cleanup(func() {
		_ = client.Close()
		_ = rdb.Close()
	})
	return client
}

// WaitUntil polls condition, and fails the test with description after 30 s.
func WaitUntil(t T, description string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", description)
		}
	}
}
