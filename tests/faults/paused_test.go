package faults

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

// holderVariable makes the test binary a holder, on the server that it names.
const holderVariable = "SLUICE_TEST_HOLDER"

// writeWithFence is a store that refuses a fencing token below one that it has seen.
func writeWithFence(ctx context.Context, rdb *redis.Client, fence int64) (accepted bool, err error) {
	const script = `if tonumber(ARGV[1]) < tonumber(redis.call("GET", KEYS[1]) or 0) then return 0 end
		redis.call("SET", KEYS[1], ARGV[1]) return 1`
	return rdb.Eval(ctx, script, []string{"store"}, fence).Bool()
}

// holdUntilLost takes a lock and a claim, waits for its input to close, and then reports how it finds them.
func holdUntilLost(url string) (status int) {
	ctx, rdb := context.Background(), redis.NewClient(mustGet(redis.ParseURL(url)))
	client := loader.New(rdb)
	held := mustGet(lock.NewMutex(client, "paused", lock.Lease(2*lease)).Lock(ctx))
	claim := mustGet(mustGet(dedupe.New(client, "paused", dedupe.Lease(2*lease))).Claim(ctx, "job", nil))
	fmt.Println("accepted:", mustGet(writeWithFence(ctx, rdb, held.Fence())))

	bufio.NewScanner(os.Stdin).Scan()
	isLossDetected := errors.Is(held.Err(), lock.ErrLost)
	<-held.Context().Done()
	<-claim.Context().Done()
	fmt.Println("knew at once:", isLossDetected, "accepted:", mustGet(writeWithFence(ctx, rdb, held.Fence())),
		"lock lost:", errors.Is(held.Unlock(ctx), lock.ErrLost),
		"claim lost:", errors.Is(claim.Complete(ctx, []byte("stale")), dedupe.ErrLost))
	return 0
}

func TestPausedHolder(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	ctx, cancel := context.WithTimeout(t.Context(), longTimeout)
	holder := exec.CommandContext(ctx, mustGet(os.Executable()))
	holder.Env, holder.Stderr = append(os.Environ(), holderVariable+"="+server.URL()), os.Stderr
	input, output := mustGet(holder.StdinPipe()), bufio.NewScanner(mustGet(holder.StdoutPipe()))
	requireNoError(t, holder.Start())
	defer holder.Wait() //nolint:errcheck // its output is the verdict
	defer cancel()
	expect := func(expected string) {
		t.Helper()
		if output.Scan(); output.Text() != expected {
			t.Fatalf("the holder printed %q, expected %q", output.Text(), expected)
		}
	}
	expect("accepted: true")
	requireNoError(t, holder.Process.Signal(syscall.SIGSTOP))

	client := server.Client()
	held, err := lock.NewMutex(client, "paused").Lock(ctx)
	requireNoError(t, err)
	guard := mustGet(dedupe.New(client, "paused", dedupe.Wait(longTimeout)))
	claim, err := guard.Claim(ctx, "job", nil)
	requireNoError(t, err)
	if accepted, err := writeWithFence(ctx, server.Admin, held.Fence()); !accepted {
		t.Fatalf("the successor's fencing token was refused: %v", err)
	}

	requireNoError(t, errors.Join(input.Close(), holder.Process.Signal(syscall.SIGCONT)))
	expect("knew at once: true accepted: false lock lost: true claim lost: true")
	requireNoError(t, errors.Join(held.Unlock(ctx), claim.Complete(ctx, []byte("fresh"))))
	if result, err := guard.Do(ctx, "job", nil, nil); string(result.Value) != "fresh" {
		t.Errorf("duplicates get %q, %v", result.Value, err)
	}
}
