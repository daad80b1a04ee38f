package lock_test

import (
	"context"
	"testing"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/lock"
)

func BenchmarkUncontendedLockAndUnlock(b *testing.B) {
	client, ctx := testredis.Start(b).Client(), context.Background()
	b.ReportAllocs()
	for b.Loop() {
		held, err := lock.NewMutex(client, "m").Lock(ctx)
		exitOnError(err)
		exitOnError(held.Unlock(ctx))
	}
}
