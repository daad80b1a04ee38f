// Package faults runs every family under load on real servers, breaks something, and checks what was recorded.
// It is a module of its own, so that toxiproxy enters no user's build.
package faults

import (
	"context"
	"flag"
	"os"
	"strconv"
	"testing"

	"github.com/redis/go-redis/v9"
)

func TestMain(m *testing.M) {
	redis.SetLogger(discardLogger{})
	if url := os.Getenv(holderVariable); url != "" {
		os.Exit(holdUntilLost(url))
	}
	// These tests mostly wait, so more of them can run in parallel than there are cores.
	_ = flag.Set("test.parallel", strconv.Itoa(4))
	os.Exit(m.Run())
}

// discardLogger drops go-redis's log messages about the injected faults.
type discardLogger struct{}

func (discardLogger) Printf(context.Context, string, ...any) {}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// mustGet unwraps the result of a constructor whose arguments are constants.
func mustGet[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
