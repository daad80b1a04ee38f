package adaptertest

import (
	"context"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
	"github.com/sluice/sluice/observe"
	"github.com/sluice/sluice/ratelimit"
)

// EmitEvents makes calls under ctx that give observer every kind of event. The limiter "page" allows one request and
// refuses two. The mutex "job:7" is acquired and lost. Then Redis fails, and FailOpen allows one request to "page".
func EmitEvents(ctx context.Context, t *testing.T, observer func(observe.Event)) {
	server := testredis.Start(t)
	client := server.Client(loader.Observer(observer))
	limiter, err := ratelimit.New(client, "page", ratelimit.SlidingLog(1, time.Hour))
	RequireNoError(t, err)
	enforcer, err := ratelimit.NewEnforcer(client, ratelimit.FailOpen(), ratelimit.Budget(time.Minute))
	RequireNoError(t, err)
	checkRequest := func(subject string) {
		enforcer.Check(ctx, ratelimit.Layer{Limiter: limiter, Subject: subject, Cost: 1}).Done(ratelimit.Succeeded)
	}
	checkRequest("ada")
	checkRequest("ada")
	_, err = limiter.Allow(ctx, "ada")
	RequireNoError(t, err)

	held, err := lock.NewMutex(client, "job:7", lock.FixedLease(time.Hour)).Lock(ctx)
	RequireNoError(t, err)
	RequireNoError(t, server.Admin.FlushAll(ctx).Err())
	AssertEqual(t, "Unlock reports the loss", held.Unlock(ctx) != nil, true)

	RequireNoError(t, server.Admin.ConfigSet(ctx, "maxmemory", "1").Err())
	checkRequest("bo")
}
