package testredis

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// StartTwemproxy starts nutcracker in front of servers, and returns a function that makes a client of it. hashTag is
// its hash_tag setting, or "" for none.
func StartTwemproxy(t T, hashTag string, servers ...*Server) (newClient func() *redis.Client) {
	t.Helper()
	port, directory := reservePort(t), t.TempDir()
	address, configPath := "127.0.0.1:"+strconv.Itoa(port), filepath.Join(directory, "nutcracker.yml")
	config := fmt.Sprintf("pool:\n  listen: %s\n  redis: true\n  hash: murmur\n  distribution: modula\n", address)
	if hashTag != "" {
		config += fmt.Sprintf("  hash_tag: %q\n", hashTag)
	}
	config += "  servers:\n"
	for _, server := range servers {
		config += "    - " + server.Addr + ":1\n"
	}
	requireNoError(t, os.WriteFile(configPath, []byte(config), 0o600))

	process := exec.Command("nutcracker", "-c", configPath, "-o", filepath.Join(directory, "log"), "-a", "127.0.0.1", "-s", strconv.Itoa(port+1))
	process.SysProcAttr = newChildAttributes()
	requireNoError(t, process.Start())
	t.Cleanup(func() {
		_ = process.Process.Kill()
		_ = process.Wait()
	})
	WaitUntil(t, "twemproxy accepts connections", func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
	return func() *redis.Client {
		rdb := redis.NewClient(&redis.Options{Addr: address, Protocol: 2, DisableIdentity: true})
		rdb.AddHook(CommandHook(func(command redis.Cmder) error {
			if command.Name() == "hello" {
				return redis.Nil // twemproxy closes the connection on HELLO, and go-redis continues after an error reply
			}
			return nil
		}))
		return rdb
	}
}

// CommandHook is a go-redis hook that gets each command before it is sent. Outside a pipeline, an error that it
// returns replaces the command's reply.
type CommandHook func(redis.Cmder) error

// DialHook implements redis.Hook.
func (h CommandHook) DialHook(next redis.DialHook) redis.DialHook { return next }

// ProcessHook implements redis.Hook.
func (h CommandHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, command redis.Cmder) error {
		if err := h(command); err != nil {
			return err
		}
		return next(ctx, command)
	}
}

// ProcessPipelineHook implements redis.Hook.
func (h CommandHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, commands []redis.Cmder) error {
		for _, command := range commands {
			_ = h(command)
		}
		return next(ctx, commands)
	}
}

// CountCommands counts the commands of rdb that have word among their arguments.
func CountCommands(rdb redis.UniversalClient, word string) *atomic.Int64 {
	count := new(atomic.Int64)
	rdb.AddHook(CommandHook(func(command redis.Cmder) error {
		if slices.Contains(command.Args(), any(word)) {
			count.Add(1)
		}
		return nil
	}))
	return count
}
