package limit_test

import (
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/lua"
)

func TestOperationFunctionsOverMaxmemory(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t), t.Context()
	rdb := server.Admin
	if err := rdb.FunctionLoad(ctx, lua.Library).Err(); err != nil {
		if server.Has("fcall") {
			t.Fatal(err)
		}
		t.Log("this server has no Redis Functions, and refused the library:", err)
		return
	}
	callFunction := func(command, name, key string, args ...any) error {
		return rdb.Do(ctx, append([]any{command, "sluice_" + name, 1, key}, args...)...).Err()
	}
	requireSuccess := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	requireSuccess(callFunction("fcall", "token_bucket_take", "bucket", 10, 3_600_000, "COST", 5))
	requireSuccess(callFunction("fcall", "mutex_acquire", "lock", "token", 60_000))
	requireSuccess(rdb.ConfigSet(ctx, "maxmemory", "1").Err())

	for _, err := range []error{
		callFunction("fcall", "token_bucket_take", "new", 10, 3_600_000),
		callFunction("fcall", "mutex_acquire", "new", "token", 60_000),
	} {
		if !redis.HasErrorPrefix(err, "OOM") {
			t.Errorf("new work over maxmemory: got %v, expected OOM", err)
		}
	}
	requireSuccess(callFunction("fcall_ro", "token_bucket_peek", "bucket", 10, 3_600_000))
	requireSuccess(callFunction("fcall", "token_bucket_refund", "bucket", 10, 3_600_000))
	requireSuccess(callFunction("fcall", "token_bucket_reset", "bucket"))
	requireSuccess(callFunction("fcall", "mutex_release", "lock", "token"))
	if count := rdb.Exists(ctx, "bucket", "new").Val(); count != 0 {
		t.Errorf("%d keys exist, expected none", count)
	}
}
