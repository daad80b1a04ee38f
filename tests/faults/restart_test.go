package faults

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

func TestScriptFlushFailsNoCall(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	load := loadConfig{clients: []*loader.Client{server.Client(), server.Client()}, deadline: longTimeout}.start(t)
	for range 5 {
		requireNoError(t, server.Admin.ScriptFlush(t.Context()).Err())
		load.waitUntilServed(time.Now())
		time.Sleep(100 * time.Millisecond)
	}
	load.finishWithoutFailures()
}

func TestRestart(t *testing.T) {
	t.Parallel()
	const longLease = 12 * time.Second
	server, ctx := testredis.Start(t), t.Context()
	client := server.Client()
	load := loadConfig{clients: []*loader.Client{client, server.Client()}, deadline: shortTimeout}.start(t)
	mutex := lock.NewMutex(client, "kept", lock.Lease(longLease))
	granted := time.Now()
	held, err := mutex.Lock(ctx)
	requireNoError(t, err)
	claim, err := mustGet(dedupe.New(client, "kept", dedupe.Lease(longLease))).Claim(ctx, "job", nil)
	requireNoError(t, err)

	killed := time.Now()
	server.Kill()
	time.Sleep(lease)
	server.Restart()
	load.dataLoss = &interval{killed, time.Now()}
	t.Log("served again after", load.waitUntilServed(time.Now()))
	load.finish()

	for lost, holding := range map[error]context.Context{lock.ErrLost: held.Context(), dedupe.ErrLost: claim.Context()} {
		select {
		case <-holding.Done():
		case <-time.After(time.Until(granted.Add(longLease * 9 / 10))):
		}
		if cause := context.Cause(holding); !errors.Is(cause, lost) {
			t.Errorf("no renewal found out that %v: the cause is %v", lost, cause)
		}
	}
	next, err := mutex.Lock(ctx)
	requireNoError(t, err)
	if next.Fence() <= held.Fence() {
		t.Errorf("fence %d came after %d", next.Fence(), held.Fence())
	}
	requireNoError(t, next.Unlock(ctx))
}
