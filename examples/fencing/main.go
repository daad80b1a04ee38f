// Fencing shows a store that refuses a write from a holder whose lease expired while it was paused.
// It runs on the embedded server:
//
//	go run ./examples/fencing
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync"
	"time"

	"github.com/sluice/sluice/lock"
	"github.com/sluice/sluice/sluicetest"
)

var errStaleFence = errors.New("the fencing token is stale")

// A store keeps the highest fencing token that it has seen, and checks it in the same atomic step as each access. In SQL:
//
//	UPDATE accounts SET fence = $1 WHERE id = $2 AND fence <= $1 RETURNING balance;
//	UPDATE accounts SET fence = $1, balance = $3 WHERE id = $2 AND fence <= $1;
type store struct {
	mu      sync.Mutex
	fence   int64
	balance int
}

func (s *store) accessWithFence(fence int64, access func()) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if fence < s.fence {
		return errStaleFence
	}
	s.fence = fence
	access()
	return nil
}

// readBalance records the fencing token too. Otherwise a former holder could still write between this read and the write after it.
func (s *store) readBalance(fence int64) (balance int, err error) {
	err = s.accessWithFence(fence, func() { balance = s.balance })
	return balance, err
}

func (s *store) writeBalance(fence int64, balance int) error {
	return s.accessWithFence(fence, func() { s.balance = balance })
}

func main() {
	if err := runExample(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func runExample(ctx context.Context) error {
	server, err := sluicetest.Start()
	if err != nil {
		return err
	}
	defer server.Close()
	account := &store{balance: 100}

	// A fixed lease simulates a process that is paused, and so renews nothing.
	ada, err := lock.NewMutex(server.Client, "account:7", lock.FixedLease(time.Second)).Lock(ctx)
	if err != nil {
		return err
	}
	seenByAda, err := account.readBalance(ada.Fence())
	if err != nil {
		return err
	}
	fmt.Printf("Ada reads %d, and is paused.\n", seenByAda)

	err = lock.NewMutex(server.Client, "account:7").Do(ctx, func(ctx context.Context) error {
		fence := lock.Fence(ctx, "account:7")
		balance, err := account.readBalance(fence)
		if err != nil {
			return err
		}
		fmt.Printf("Her lease expires. Bo gets the lock, and writes %d.\n", balance+50)
		return account.writeBalance(fence, balance+50)
	})
	if err != nil {
		return err
	}

	fmt.Printf("Ada resumes and writes %d: %v.\n", seenByAda-10, account.writeBalance(ada.Fence(), seenByAda-10))
	fmt.Printf("The balance is %d.\n", account.balance)
	return nil
}
