package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/loader"
)

const serverStartTimeout = 10 * time.Second

// StartPrivateServer starts redis-server or valkey-server from PATH. It listens only on a Unix socket in a directory
// that only this user can open, and saves nothing. The error is exec.ErrNotFound if neither is installed.
func StartPrivateServer(ctx context.Context) (client *loader.Client, stop func(), err error) {
	program, err := exec.LookPath("redis-server")
	if err != nil {
		if program, err = exec.LookPath("valkey-server"); err != nil {
			return nil, nil, err
		}
	}
	directory, err := os.MkdirTemp("", "scriptctl")
	if err != nil {
		return nil, nil, err
	}
	socket := filepath.Join(directory, "socket")
	ctx, cancel := context.WithCancelCause(ctx)
	server := exec.Command(program, "--port", "0", "--unixsocket", socket, "--save", "", "--dir", directory)
	server.SysProcAttr = newChildAttributes()
	if err := server.Start(); err != nil {
		cancel(nil)
		return nil, nil, errors.Join(err, os.RemoveAll(directory))
	}
	exited := make(chan struct{})
	go func() {
		cancel(fmt.Errorf("%s exited: %w", program, server.Wait()))
		close(exited)
	}()
	rdb := redis.NewClient(&redis.Options{Network: "unix", Addr: socket, ReadTimeout: time.Minute})
	client = loader.New(rdb)
	stop = func() {
		_, _, _ = client.Close(), rdb.Close(), server.Process.Kill()
		<-exited
		_ = os.RemoveAll(directory)
	}
	if err := waitForServer(ctx, rdb, socket); err != nil {
		stop()
		return nil, nil, err
	}
	return client, stop, nil
}

func waitForServer(ctx context.Context, rdb *redis.Client, socket string) error {
	ctx, cancel := context.WithTimeout(ctx, serverStartTimeout)
	defer cancel()
	for ; ctx.Err() == nil; time.Sleep(2 * time.Millisecond) {
		if _, err := os.Stat(socket); err == nil && rdb.Ping(ctx).Err() == nil {
			return nil
		}
	}
	return context.Cause(ctx)
}
