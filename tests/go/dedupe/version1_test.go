package dedupe_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
)

func computeVersion1Digest(text string) string {
	return fmt.Sprintf("%x", sha256.Sum256([]byte(text)))[:32]
}

func TestStateOfFormatVersion1Continues(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), testredis.Start(t)
	source, client := testredis.ReadVersion1Script(t, "dedupe"), server.Client()
	callVersion1 := func(key string, args ...any) []any {
		reply, err := server.Admin.Eval(ctx, source, []string{"sluice:dedupe:" + key}, args...).Slice()
		requireNoError(t, err)
		return reply
	}
	const hourMS, tickLength = 3_600_000, 366 * 24 * time.Hour
	callVersion1("jobs:running", "CLAIM", "old", hourMS)
	callVersion1("jobs:done", "COMPLETE", "old", hourMS, "FINGERPRINT", computeVersion1Digest("payload"), "RESULT", "paid")
	callVersion1("jobs:oversize", "COMPLETE", "old", hourMS, "OVERSIZE")
	callVersion1("jobs:every:31622400000", "TICK", "old", tickLength.Milliseconds())
	callVersion1("api:key:"+computeVersion1Digest("3:ada1:k"), "COMPLETE", "old", hourMS,
		"FINGERPRINT", computeVersion1Digest(`4:POST0:1:/14:{"b":1, "a":2}`), "RESULT", "response1 201\n\nstored")

	guard := newGuard(t, client)
	_, err := guard.Claim(ctx, "running", nil)
	assertErrorIs(t, err, dedupe.ErrInProgress)
	reply, err := client.Call(ctx, "dedupe", []string{"sluice:dedupe:jobs:running"}, "COMPLETE", "old", hourMS, "RESULT", "finished")
	requireNoError(t, err)
	assertEqual(t, "owned", reply.Int(0), 1)
	assertEqual(t, "result as version 1 reads it", callVersion1("jobs:running", "CLAIM", "new", hourMS)[2], any("finished"))

	result, err := guard.Do(ctx, "done", []byte("payload"), newWork("again"))
	requireNoError(t, err)
	assertEqual(t, "value", string(result.Value), "paid")
	_, err = guard.Do(ctx, "oversize", nil, newWork("again"))
	assertErrorIs(t, err, dedupe.ErrTooLarge)
	tick, err := guard.Once(ctx, tickLength, func(context.Context, time.Time) error { return nil })
	requireNoError(t, err)
	assertEqual(t, "ran in a claimed tick", tick.Ran, false)

	s := newTestServer(t, dedupe.Idempotency, client)
	retry := testRequest{key: "k", body: `{"b":1, "a":2}`, header: http.Header{"Content-Type": {"application/json"}}}
	assertEqual(t, "retry", s.send(retry).String(), "201 stored")
}
