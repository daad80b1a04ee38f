// Package interop tests Sluice from outside: from other languages, and as an installed module. It needs
// redis-py, node-redis, redis-cli and git, which tests/run installs.
package interop

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/lock"
	"github.com/sluice/sluice/ratelimit"
)

var examples = map[string][]string{
	"python": {cmp.Or(os.Getenv("SLUICE_TEST_PYTHON"), "python3"), "../../examples/python/share.py"},
	"node":   {"node", "../../examples/node/share.mjs"},
	"shell":  {"bash", "../../examples/shell/share.sh"},
}

// escapedName contains every character that a key escapes.
const escapedName = "user:{ada} 100% é"

func newExampleCommand(t *testing.T, url string, language string, args ...string) *exec.Cmd {
	command := exec.CommandContext(t.Context(), examples[language][0], append([]string{examples[language][1]}, args...)...)
	command.Env, command.Stderr = append(os.Environ(), "REDIS_URL="+url), os.Stderr
	return command
}

func TestFourLanguagesShareOneLimit(t *testing.T) {
	server := testredis.Start(t)
	limiter, err := ratelimit.New(server.Client(), "api", ratelimit.TokenBucket(100, time.Hour))
	if err != nil {
		t.Fatal(err)
	}
	if _, err := limiter.AllowN(t.Context(), escapedName, 92); err != nil {
		t.Fatal(err)
	}
	remaining := 8
	for language := range examples {
		server.Admin.ScriptFlush(t.Context())
		remaining--
		if output, err := newExampleCommand(t, server.URL(), language, "take", escapedName).Output(); string(output) != fmt.Sprintf("allowed, %d left\n", remaining) {
			t.Fatalf("%s printed %q, %v", language, output, err)
		}
	}

	var allowedCount atomic.Int64
	var processes sync.WaitGroup
	for language := range examples {
		for range 3 {
			processes.Go(func() {
				if output, err := newExampleCommand(t, server.URL(), language, "take", escapedName).Output(); err == nil {
					allowedCount.Add(1)
				} else if !strings.HasPrefix(string(output), "refused") {
					t.Errorf("%s printed %q, %v", language, output, err)
				}
			})
		}
	}
	processes.Wait()
	if result, err := limiter.Allow(t.Context(), escapedName); allowedCount.Load() != 5 || result.Allowed || err != nil {
		t.Errorf("%d of 9 got the last 5 units, and then Go got %+v, %v", allowedCount.Load(), result, err)
	}
}

func TestFourLanguagesQueueForOneLock(t *testing.T) {
	server, ctx := testredis.Start(t), t.Context()
	client := server.Client()
	mutex := lock.NewMutex(client, escapedName)
	getStatus := func() lock.Status {
		status, err := lock.Inspect(ctx, client, escapedName)
		if err != nil {
			t.Fatal(err)
		}
		return status
	}
	held, err := mutex.Lock(ctx)
	if err != nil {
		t.Fatal(err)
	}

	var checks []func(lastFence int64) int64
	for language := range examples {
		command := newExampleCommand(t, server.URL(), language, "hold", escapedName)
		stdin, _ := command.StdinPipe()
		output, _ := command.StdoutPipe()
		if err := command.Start(); err != nil {
			t.Fatal(err)
		}
		stdout := bufio.NewReader(output)
		checks = append(checks, func(lastFence int64) (fence int64) {
			if _, err := fmt.Fscanf(stdout, "held, fencing token %d\n", &fence); err != nil || fence <= lastFence {
				t.Fatalf("%s got the fencing token %d after %d: %v", language, fence, lastFence, err)
			}
			firstExpiry := getStatus().Holders[0].Until
			testredis.WaitUntil(t, language+" has renewed", func() bool { return getStatus().Holders[0].Until.Sub(firstExpiry) > 900*time.Millisecond })
			if _, err := mutex.TryLock(ctx); !errors.Is(err, lock.ErrHeld) || getStatus().Holders[0].Fence != fence {
				t.Fatalf("while %s holds the lock, Go gets %v", language, err)
			}
			fmt.Fprintln(stdin)
			if last, _ := stdout.ReadString('\n'); last != "released\n" || command.Wait() != nil {
				t.Fatalf("%s ended with %q", language, last)
			}
			return fence
		})
		testredis.WaitUntil(t, language+" waits", func() bool { return len(getStatus().Waiters) == len(checks) })
	}

	fence := held.Fence()
	if err := held.Unlock(ctx); err != nil {
		t.Fatal(err)
	}
	for _, checkHolder := range checks {
		fence = checkHolder(fence)
	}
	if held, err = mutex.TryLock(ctx); err != nil || held.Fence() <= fence || held.Unlock(ctx) != nil {
		t.Fatalf("afterwards Go gets %v", err)
	}
}

func TestExamplesReportAnOutageInOneLine(t *testing.T) {
	t.Parallel()
	stopped, paused := testredis.Start(t), testredis.Start(t)
	stopped.Kill()
	paused.Pause()
	for _, language := range []string{"python", "node"} {
		for state, server := range map[string]*testredis.Server{"stopped": stopped, "paused": paused} {
			t.Run(language+"/"+state, func(t *testing.T) {
				t.Parallel()
				command := newExampleCommand(t, server.URL(), language, "take", "ada")
				command.Stderr = nil
				output, _ := command.CombinedOutput()
				if command.ProcessState.ExitCode() != 3 || !regexp.MustCompile(`^Redis call failed: \w.+REDIS_URL.+\n$`).Match(output) {
					t.Errorf("got %v and the output %q", command.ProcessState, output)
				}
			})
		}
	}
}
