package lock_test

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"golang.org/x/sys/unix"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

// With this variable set to "URL kind role seed", the test binary is one process that contends for a lock.
const contenderVariable = "SLUICE_TEST_CONTENDER"

// To the model every lock is a semaphore of this size. A writer takes it all, and readers never exhaust it.
const (
	capacity    = 12
	holdsEach   = 40
	historyName = "history"
)

func TestMain(m *testing.M) {
	if task := strings.Fields(os.Getenv(contenderVariable)); len(task) == 4 {
		runContender(task[0], task[1], task[2], uint64(task[3][0]))
		return
	}
	logging.Disable() // go-redis logs every failed dial
	// Many of the tests mostly wait for a lease to pass.
	if err := flag.Set("test.parallel", "8"); err != nil {
		log.Fatal(err)
	}
	m.Run()
}

// readMonotonicClock is a clock that all processes share, and that never steps.
func readMonotonicClock() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now)
	return now.Nano()
}

// runContender prints a line each time that it finds itself holding the lock. A worker holds it briefly many times, and
// a victim takes all of it until it is killed.
func runContender(url, kind, role string, seed uint64) {
	options, err := redis.ParseURL(url)
	if err != nil {
		log.Fatal(err)
	}
	client, ctx, random := loader.New(redis.NewClient(options)), context.Background(), rand.New(rand.NewPCG(seed, 0))
	lease := lock.Lease(time.Second)
	for range holdsEach {
		weight, acquire := capacity, lock.NewMutex(client, historyName, lease).Lock
		if role == "worker" && kind == "rwlock" && random.IntN(3) > 0 {
			weight, acquire = 1, lock.NewRWMutex(client, historyName, lease).RLock
		} else if role == "worker" && kind == "semaphore" {
			weight = 1 + random.IntN(capacity)
			acquire = bindPermits(lock.NewSemaphore(client, historyName, capacity, lease), weight)
		}
		sentAt := readMonotonicClock()
		held, err := acquire(ctx)
		if err != nil {
			log.Print(err)
			continue
		}
		for granted, holding := readMonotonicClock(), true; holding; {
			time.Sleep(time.Duration(random.IntN(2000)) * time.Microsecond)
			seen := readMonotonicClock()
			if holding = held.Err() == nil; holding {
				fmt.Println(held.Fence(), weight, sentAt, granted, seen)
			}
			holding = holding && role == "victim"
		}
		_ = held.Unlock(ctx) // a lost lock is within the model
	}
}

// A hold was granted between sentAt and granted, and lasted at least until seen.
type hold struct {
	fence                 int64
	weight                int
	sentAt, granted, seen int64
}

type history struct {
	mu    sync.Mutex
	holds map[int64]hold
}

// startContender starts a contender. Its channel closes when the process has ended.
func (h *history) startContender(t *testing.T, task ...any) (*os.Process, <-chan struct{}) {
	t.Helper()
	process := exec.CommandContext(t.Context(), must(os.Executable())(t))
	process.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0", contenderVariable+"="+fmt.Sprintln(task...))
	process.Stderr = os.Stderr
	lines, ended := bufio.NewScanner(must(process.StdoutPipe())(t)), make(chan struct{})
	expectError(t, process.Start(), nil)
	go func() {
		defer close(ended)
		for lines.Scan() {
			var o hold
			if _, err := fmt.Sscan(lines.Text(), &o.fence, &o.weight, &o.sentAt, &o.granted, &o.seen); err == nil {
				h.mu.Lock()
				h.holds[o.sentAt] = o
				h.mu.Unlock()
			}
		}
		_ = process.Wait()
	}()
	return process.Process, ended
}

// isLinearizable checks that holds never exceed the capacity, and that fences rise in the order of the grants.
func isLinearizable(holds map[int64]hold) bool {
	type state struct {
		used  int
		fence int64
	}
	var operations []porcupine.Operation
	for _, o := range holds {
		operations = append(operations,
			porcupine.Operation{Input: o.weight, Output: o.fence, Call: o.sentAt, Return: o.granted},
			porcupine.Operation{Input: -o.weight, Call: o.seen, Return: o.seen})
	}
	return porcupine.CheckOperations(porcupine.Model{
		Init: func() any { return state{} },
		Step: func(before, weight, output any) (bool, any) {
			s := before.(state)
			s.used += weight.(int)
			fence, isGrant := output.(int64)
			if !isGrant {
				return true, s
			}
			return s.used <= capacity && fence > s.fence, state{s.used, fence}
		},
	}, operations)
}

func TestHistoriesWithKilledProcesses(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"mutex", "rwlock", "semaphore"} {
		t.Run(kind, func(t *testing.T) {
			server, h := startServer(t), &history{holds: map[int64]hold{}}
			client := server.Client()
			waitForProcess := func(process *os.Process, among func(lock.Status) []lock.Party) {
				testredis.WaitUntil(t, "a victim is listed", func() bool {
					return slices.ContainsFunc(among(readStatus(t, client, historyName)), func(p lock.Party) bool { return p.PID == process.Pid })
				})
			}
			holder, holderEnded := h.startContender(t, server.URL(), kind, "victim", 0)
			waitForProcess(holder, func(s lock.Status) []lock.Party { return s.Holders })
			waiter, waiterEnded := h.startContender(t, server.URL(), kind, "victim", 0)
			waitForProcess(waiter, func(s lock.Status) []lock.Party { return s.Waiters })
			ended := []<-chan struct{}{holderEnded, waiterEnded}
			for seed := range 4 {
				_, workerEnded := h.startContender(t, server.URL(), kind, "worker", seed)
				ended = append(ended, workerEnded)
			}
			waitForCounts(t, client, historyName, 1, 5)
			expectError(t, holder.Kill(), nil)
			time.Sleep(500 * time.Millisecond) // so that the waiter's queue entry outlasts the holder's lease
			expectError(t, waiter.Kill(), nil)
			for _, process := range ended {
				receiveValue(t, process)
			}

			if len(h.holds) < 3*holdsEach || !isLinearizable(h.holds) {
				t.Fatalf("too few holds, or holds that conflict: %+v", h.holds)
			}
			waitForCounts(t, client, historyName, 0, 0)
		})
	}
}

func TestTheModelRejectsBadHistories(t *testing.T) {
	first := hold{fence: 5, weight: capacity, sentAt: 1, granted: 2, seen: 10}
	for fault, second := range map[string]hold{
		"an overlap":    {fence: 6, weight: 1, sentAt: 3, granted: 9, seen: 12},
		"a stale fence": {fence: 4, weight: 1, sentAt: 3, granted: 11, seen: 12},
	} {
		if isLinearizable(map[int64]hold{1: first, 3: second}) {
			t.Errorf("%s passes", fault)
		}
	}
}
