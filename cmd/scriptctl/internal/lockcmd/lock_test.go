//go:build unix

package lockcmd

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/clitest"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
	"github.com/sluice/sluice/sluicetest"
)

var scriptctl = clitest.NewRunner(NewCommands)

func runInBackground(t *testing.T, url, line string, extra ...string) <-chan clitest.Result {
	result := make(chan clitest.Result, 1)
	go func() { result <- scriptctl.Run(t, url, line, extra...) }()
	return result
}

func waitForWaiterCount(t *testing.T, client *loader.Client, count int) {
	testredis.WaitUntil(t, "the queue has its length", func() bool {
		status, err := lock.Inspect(t.Context(), client, "job")
		return err == nil && status.WaiterCount == count
	})
}

func TestLockRunPassesOnTheStatusAndUnlocks(t *testing.T) {
	url := testredis.Start(t).URL()
	fence := func() int64 {
		result := scriptctl.Run(t, url, "lock run job -n -- sh -c", `test "$SLUICE_LOCK" = job && echo $SLUICE_FENCE && exit 7`).Expect(7)
		number, _ := strconv.ParseInt(strings.TrimSpace(result.Stdout), 10, 64)
		return number
	}
	if first, second := fence(), fence(); first < 1 || second <= first {
		t.Errorf("fences %d and %d", first, second)
	}
	scriptctl.Run(t, url, "lock run job -n -- sh -c", "kill -KILL $$").Expect(cli.ExitSignalBase + 9)
	scriptctl.Run(t, url, "lock run job -n -- sh -c", "trap 'exit 5' USR1; kill -USR1 $PPID; while :; do sleep 0.05; done").Expect(5)
	scriptctl.Run(t, url, "lock run job -- ./no-such-command").Expect(cli.ExitNotFound)
	scriptctl.Run(t, url, "lock run job -- /dev/null").Expect(cli.ExitCannotRun)
	scriptctl.Run(t, url, "lock show job").Expect(0, `"job" is free`)
}

func TestLockRunWaitsInTheQueue(t *testing.T) {
	server := testredis.Start(t)
	url, client := server.URL(), server.Client()
	held, err := lock.NewRWMutex(client, "job", lock.Label("first\x1b[2J")).RLock(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	scriptctl.Run(t, url, "lock run job --shared -n -- echo reading").Expect(0, "reading")
	scriptctl.Run(t, url, "lock run job -n -- echo ran").Expect(cli.ExitRefused, "is held").ExpectAbsent("ran")
	scriptctl.Run(t, url, "lock run job -w 20ms -- echo ran").Expect(cli.ExitRefused, "20ms").ExpectAbsent("ran")
	waitForWaiterCount(t, client, 0)

	interrupted := runInBackground(t, url, "lock run job --lease 1h -- echo ran")
	waitForWaiterCount(t, client, 1)
	if err := syscall.Kill(os.Getpid(), syscall.SIGTERM); err != nil {
		t.Fatal(err)
	}
	(<-interrupted).Expect(cli.ExitSignalBase + 15).ExpectAbsent("ran")
	waitForWaiterCount(t, client, 0)

	scriptctl.Run(t, url, "lock run pool --size 4 --permits 4 -- echo ran").Expect(0, "ran")
	waiter := runInBackground(t, url, "lock run job --label second -- echo ran")
	waitForWaiterCount(t, client, 1)
	scriptctl.Run(t, url, "lock show job").Expect(0, "1 holding, 1 waiting", "holds READ", "waits WRITE", "second", fmt.Sprint(os.Getpid())).ExpectAbsent("\x1b")
	var status lock.Status
	if scriptctl.Run(t, url, "lock show job --json").Expect(0).DecodeJSON(&status); status.Holders[0].Fence != held.Fence() {
		t.Errorf("got %+v", status)
	}
	if err := held.Unlock(t.Context()); err != nil {
		t.Fatal(err)
	}
	(<-waiter).Expect(0, "ran")
}

func TestLockBreakStopsTheProcessGroup(t *testing.T) {
	url, file := testredis.Start(t).URL(), filepath.Join(t.TempDir(), "fifo")
	if err := syscall.Mkfifo(file, 0o600); err != nil {
		t.Fatal(err)
	}
	// The grandchild ignores SIGTERM, and keeps the pipe open for as long as it lives.
	run := runInBackground(t, url, "lock run job -- sh -c", `(trap '' TERM; exec sleep 600 >"$0" 2>&1) & wait`, file)
	pipe, err := os.Open(file)
	if err != nil {
		t.Fatal(err)
	}
	defer pipe.Close()
	scriptctl.Run(t, url, "lock break job").Expect(0, "1 holder")
	(<-run).Expect(cli.ExitRefused, "was stopped", "lock was lost")
	if _, err := pipe.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("reading from the grandchild: %v", err)
	}
	scriptctl.Run(t, url, "lock break job --json").Expect(0, `"broken": 0`)
}

func TestLockMisuse(t *testing.T) {
	server := sluicetest.New(t)
	for line, cause := range map[string]string{
		"lock run job true":                         "usage",
		"lock run job --":                           "usage",
		"lock run job --lease 0s -- true":           "lease",
		"lock run job --wait -1s -- true":           "such as 30s",
		"lock run job --permits 2 -- true":          "needs --size",
		"lock run job --size 0 -- true":             "size must be",
		"lock run job --size 2 --permits 3 -- true": "more permits",
		"lock run job --size 2 --shared -- true":    "shared",
		"lock show":                                 "usage",
	} {
		scriptctl.Run(t, server.URL(), line).Expect(cli.ExitUsage, cause)
	}
	scriptctl.Run(t, server.URL(), "lock break", "").Expect(cli.ExitUsage, "name is empty")

	held, err := lock.NewMutex(server.Client, "job").Lock(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	t.Setenv(lockNameVariable, "job")
	t.Setenv(lockFenceVariable, fmt.Sprint(held.Fence()))
	scriptctl.Run(t, server.URL(), "lock run job -- true").Expect(cli.ExitUsage, "its own holder")
}

func TestLockList(t *testing.T) {
	server := testredis.Start(t)
	url, client := server.URL(), server.Client()
	scriptctl.Run(t, url, "lock list").Expect(0, "no lock")
	scriptctl.Run(t, url, "lock list --json").Expect(0, "[]")
	scriptctl.Run(t, url, "lock run released -- true").Expect(0)
	for _, name := range []string{"seat:{12}", "job\x1b[2J"} {
		if _, err := lock.NewMutex(client, name, lock.Label("nightly")).Lock(t.Context()); err != nil {
			t.Fatal(err)
		}
	}
	scriptctl.Run(t, url, "lock list").Expect(0, "seat:{12} 1 0 WRITE", "job", "nightly").ExpectAbsent("released").ExpectAbsent("\x1b")
	var locks []lock.NamedStatus
	if scriptctl.Run(t, url, "lock list seat: --json").Expect(0).DecodeJSON(&locks); len(locks) != 1 || locks[0].Holders[0].PID != os.Getpid() {
		t.Errorf("got %+v", locks)
	}
}
