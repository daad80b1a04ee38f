package dedupe

import (
	"context"
	"errors"
	"time"

	"github.com/sluice/sluice/internal/core"
)

const (
	// maxCleanupDuration bounds the background retries of a COMPLETE or RELEASE. While they fail, no claims are
	// granted either, so their goroutines do not accumulate.
	maxCleanupDuration = 10 * time.Minute
	// secondReleaseDelay is the time allowed for a call on a broken connection to reach Redis.
	secondReleaseDelay = 250 * time.Millisecond
)

// callScript runs the script within the guard's timeout.
func (g *Guard) callScript(ctx context.Context, ack core.Ack, keys []string, args ...any) (core.Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, g.timeout+ack.Timeout)
	defer cancel()
	return g.client.CallAcked(ctx, ack, scriptName, keys, args...)
}

// callCleanup is callScript for a call that must be made even if ctx has already ended or the client is closed.
func (g *Guard) callCleanup(ctx context.Context, ack core.Ack, keys []string, args ...any) (core.Reply, error) {
	if ctx.Err() == nil {
		// The usual case needs no goroutine. If ctx ends during the call, the caller retries in the background.
		if reply, err := g.callScript(ctx, ack, keys, args...); !errors.Is(err, core.ErrClosed) {
			return reply, err
		}
	}
	return core.RunDetached(ctx, func(ctx context.Context) (core.Reply, error) { return g.callScript(ctx, ack, keys, args...) })
}

// retryCleanup repeats a call until it succeeds or retryDuration has elapsed, whether or not ctx ends.
func (g *Guard) retryCleanup(ctx context.Context, retryDuration time.Duration, ack core.Ack, keys []string, args ...any) error {
	return g.client.Retry(core.Detach(ctx), min(retryDuration, maxCleanupDuration), func(ctx context.Context) error {
		_, err := g.callScript(ctx, ack, keys, args...)
		return err
	})
}

func (g *Guard) retryRelease(ctx context.Context, keys []string, token any) {
	_ = g.retryCleanup(ctx, g.leaseDuration, core.Ack{}, keys, "RELEASE", token) // an unreleased claim expires
}

// releaseUnconfirmed releases, in the background, a claim that a call which failed with err may have been granted.
func (g *Guard) releaseUnconfirmed(ctx context.Context, keys []string, token any, err error) {
	if !errors.Is(err, core.ErrUnknownOutcome) && !errors.Is(err, core.ErrNotReplicated) {
		return
	}
	go func() {
		// The first RELEASE may overtake the failed call, so a second follows it.
		g.retryRelease(ctx, keys, token)
		ctx, cancel := context.WithTimeout(core.Detach(ctx), min(g.leaseDuration, maxCleanupDuration))
		defer cancel()
		if pending, ok := errors.AsType[*core.PendingCall](err); ok {
			_, err = pending.AwaitReply(ctx)
		}
		if err != nil {
			_ = g.client.Sleep(ctx, secondReleaseDelay) // the RELEASE follows in either case
		}
		g.retryRelease(ctx, keys, token)
	}()
}
