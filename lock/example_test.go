package lock_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"testing"
	"time"

	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
	"github.com/sluice/sluice/sluicetest"
)

func exitOnError(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// startClient replaces loader.New on a go-redis client.
func startClient() (client *loader.Client, stop func()) {
	server, err := sluicetest.Start()
	exitOnError(err)
	return server.Client, server.Close
}

func ExampleMutex() {
	client, stop := startClient()
	defer stop()
	ctx := context.Background()

	mu := lock.NewMutex(client, "goal:7")
	held, err := mu.Lock(ctx)
	exitOnError(err)
	_, err = mu.TryLock(ctx)
	fmt.Println(err)
	fmt.Println(held.Unlock(ctx))
	// Output:
	// sluice: the lock is held: "goal:7"
	// <nil>
}

func ExampleSemaphore() {
	client, stop := startClient()
	defer stop()
	ctx := context.Background()

	exports := lock.NewSemaphore(client, "exports", 4)
	exitOnError(exports.Do(ctx, 3, func(context.Context) error {
		_, err := exports.TryAcquire(ctx, 2)
		fmt.Println("two more are refused:", errors.Is(err, lock.ErrHeld))
		return nil
	}))
	// Output: two more are refused: true
}

func ExampleMultiMutex() {
	client, stop := startClient()
	defer stop()

	accounts := lock.NewMultiMutex(client, []string{"account:9", "account:2"})
	exitOnError(accounts.Do(context.Background(), func(ctx context.Context) error {
		fmt.Println("each has a fence:", lock.Fence(ctx, "account:2") > 0, lock.Fence(ctx, "account:9") > 0)
		return nil
	}))
	// Output: each has a fence: true true
}

func ExampleHeld_Detach() {
	client, stop := startClient()
	defer stop()
	ctx := context.Background()
	seat := lock.NewMutex(client, "seat:12A", lock.FixedLease(10*time.Minute))

	// One request reserves the seat, and keeps the token in the session.
	reserved, err := seat.TryLock(ctx)
	exitOnError(err)
	token := reserved.Detach()

	// A later one, on any server, completes the sale.
	held, err := seat.Resume(ctx, token)
	exitOnError(err)
	fmt.Println("the same hold:", held.Fence() == reserved.Fence())
	exitOnError(held.Unlock(ctx))
	// Output: the same hold: true
}

func TestAdvanceEndsLeasesAndWaits(t *testing.T) {
	server, ctx := sluicetest.New(t), t.Context()
	held, err := lock.NewMutex(server.Client, "m", lock.FixedLease(time.Minute)).Lock(ctx)
	exitOnError(err)
	results := make(chan error)
	for i, maxWait := range []time.Duration{time.Second, time.Hour} {
		go func() {
			_, err := lock.NewMutex(server.Client, "m", lock.Lease(time.Hour), lock.MaxWait(maxWait)).Lock(ctx)
			results <- err
		}()
		for status := (lock.Status{}); status.WaiterCount <= i; {
			status, err = lock.Inspect(ctx, server.Client, "m")
			exitOnError(err)
		}
	}
	// A waiter may set its timer only after a jump, so there are as many as it takes.
	afterJumps := func(d time.Duration) error {
		for {
			server.Advance(d)
			select {
			case err := <-results:
				return err
			case <-time.After(time.Second):
			}
		}
	}
	if err := afterJumps(time.Second); !errors.Is(err, lock.ErrHeld) {
		t.Fatalf("after MaxWait: %v", err)
	}
	if err := afterJumps(time.Minute); err != nil || !errors.Is(context.Cause(held.Context()), lock.ErrLost) {
		t.Fatalf("after the lease, the waiter got %v and the holder %v", err, held.Err())
	}
}
