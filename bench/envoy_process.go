package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/sluice/sluice/internal/testredis"
)

// serviceProcess is scriptctl serve or envoyproxy/ratelimit, and a gRPC connection to it.
type serviceProcess struct {
	session    *session
	pid        int
	connection *grpc.ClientConn
}

// buildOnDemand returns a function that builds a program once per table, and returns its path.
func (s *session) buildOnDemand(moduleDirectory, packagePath string) func() string {
	var path string
	return func() string {
		if path == "" {
			path = filepath.Join(s.TempDir(), "program")
			s.Cleanup(func() { path = "" })
			if output, err := exec.Command("go", "build", "-C", moduleDirectory, "-o", path, packagePath).CombinedOutput(); err != nil {
				s.Fatalf("building %s (run the benchmarks in bench/): %v\n%s", packagePath, err, output)
			}
		}
		return path
	}
}

// startServiceProcess configures either service through the same environment variables.
func (s *session) startServiceProcess(server *testredis.Server, commandLine, variables []string) *serviceProcess {
	root := s.TempDir()
	s.must(os.MkdirAll(filepath.Join(root, "ratelimit", "config"), 0o700))
	s.must(os.WriteFile(filepath.Join(root, "ratelimit", "config", "bench.yaml"), []byte(envoyConfig), 0o600))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	s.must(err)
	s.must(listener.Close())

	command := exec.Command(commandLine[0], commandLine[1:]...)
	command.Env = append([]string{
		"RUNTIME_ROOT=" + root, "RUNTIME_SUBDIRECTORY=ratelimit", "RUNTIME_WATCH_ROOT=false", "LOG_LEVEL=error",
		"REDIS_SOCKET_TYPE=tcp", "REDIS_URL=" + server.Addr, "USE_STATSD=false", "DISABLE_STATS=true",
		"HOST=127.0.0.1", "GRPC_HOST=127.0.0.1", "DEBUG_HOST=127.0.0.1", "PORT=0", "DEBUG_PORT=0",
		fmt.Sprint("GRPC_PORT=", listener.Addr().(*net.TCPAddr).Port),
	}, variables...)
	var stderr strings.Builder
	command.Stderr = &stderr
	s.must(command.Start())
	const windowBytes = 4 << 20 // fixed, as Envoy's is
	connection, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStaticStreamWindowSize(windowBytes), grpc.WithStaticConnWindowSize(windowBytes),
		grpc.WithDefaultCallOptions(grpc.ForceCodec(bytesCodec{}), grpc.WaitForReady(true)))
	s.Cleanup(func() {
		_ = connection.Close()
		_ = command.Process.Kill()
		_ = command.Wait()
	})
	s.must(err)
	if err := sendEnvoyRequest(context.Background(), connection, encodeEnvoyRequest([]string{"user"}, 0)); err != nil {
		s.cleanUp() // ends the process, so that its output is complete
		s.Fatalf("%s: %v\n%s", commandLine[0], err, &stderr)
	}
	return &serviceProcess{s, command.Process.Pid, connection}
}

// readCPUTime returns the user and system time of the process, or 0 on a system without /proc.
func (p *serviceProcess) readCPUTime() time.Duration {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.pid))
	fields := strings.Fields(string(stat))
	if len(fields) < 15 {
		return 0
	}
	userTicks, _ := strconv.Atoi(fields[13])
	systemTicks, _ := strconv.Atoi(fields[14])
	return time.Duration(userTicks+systemTicks) * 10 * time.Millisecond
}

func (p *serviceProcess) readResidentMiB() float64 {
	output, err := exec.Command("ps", "-o", "rss=", "-p", strconv.Itoa(p.pid)).Output()
	p.session.must(err)
	kibibytes, err := strconv.ParseFloat(strings.TrimSpace(string(output)), 64)
	p.session.must(err)
	return kibibytes / 1024
}

// bytesCodec passes encoded messages through, so that the load generator takes less of the CPU that it shares with the services.
type bytesCodec struct{}

func (bytesCodec) Name() string { return "proto" }

func (bytesCodec) Marshal(message any) ([]byte, error) { return message.([]byte), nil }

func (bytesCodec) Unmarshal(data []byte, message any) error {
	*message.(*[]byte) = data
	return nil
}
