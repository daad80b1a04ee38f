package faults

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/sha"
)

func setMaxmemory(t *testing.T, server *testredis.Server, bytes string) {
	requireNoError(t, server.Admin.ConfigSet(t.Context(), "maxmemory", bytes).Err())
}

func TestMaxmemoryUnderLoad(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	load := loadConfig{clients: []*loader.Client{server.Client(), server.Client()}, deadline: longTimeout}.start(t)
	for round := range 4 {
		setMaxmemory(t, server, "1")
		if round == 3 {
			requireNoError(t, server.Admin.ScriptFlush(t.Context()).Err()) // clean-up must not depend on the cache
		}
		time.Sleep(300 * time.Millisecond)
		setMaxmemory(t, server, "0")
		load.waitUntilServed(time.Now())
	}
	load.finish()
	if len(load.listFailures()) == 0 {
		t.Error("no call was refused")
	}
	for _, c := range load.listFailures() {
		if !errors.Is(c.err, loader.ErrOutOfMemory) || c.isCleanup {
			t.Fatalf("%s, cleaning up %v: %v", c.family, c.isCleanup, c.err)
		}
	}
}

const roomKeys = "s l g r o x r0 r1 r2 r3"

// Each line is a script, its keys and its arguments. What is admitted before the memory is full...
var admitted = []string{
	"token_bucket bucket , TAKE 5 60000",
	"sliding_log log , TAKE 5 60000",
	"multi_limit a b reservation , RESERVE RULE TOKEN_BUCKET 5 60000 RULE SLIDING_LOG 5 60000",
	"mutex alone , ACQUIRE ada 60000",
	"mutex queue , ACQUIRE ada 60000",
	"mutex queue , ACQUIRE bob 60000 WAIT 60000",
	"rwlock shared , ACQUIRE ada 60000 READ",
	"rwlock shared , ACQUIRE bob 60000 READ",
	"semaphore permits , ACQUIRE ada 60000 2",
	"dedupe job , CLAIM ada 60000",
	"dedupe failed , CLAIM ada 60000",
	"waiting_room " + roomKeys + " , JOIN ada 1",
	"waiting_room " + roomKeys + " , JOIN bob 1",
}

// ...what is then refused...
var refused = []string{
	"token_bucket bucket new , TAKE 5 60000",
	"leaky_bucket new , TAKE 5 60000",
	"fixed_window new , TAKE 5 60000",
	"sliding_log log new , TAKE 5 60000",
	"sliding_counter new , TAKE 5 60000",
	"multi_limit a b , TAKE RULE TOKEN_BUCKET 5 60000 RULE SLIDING_LOG 5 60000",
	"multi_limit a b new1 , RESERVE RULE TOKEN_BUCKET 5 60000 RULE SLIDING_LOG 5 60000",
	"mutex new2 , ACQUIRE eve 60000",
	"rwlock new3 , ACQUIRE eve 60000 READ",
	"semaphore new4 , ACQUIRE eve 60000 2",
	"dedupe new5 , CLAIM eve 60000",
	"dedupe new6 , TICK eve 60000",
	"waiting_room " + roomKeys + " , JOIN eve 1",
}

// ...and what still succeeds, with 1 as the first field of its reply.
var finished = []string{
	"multi_limit a b reservation , SETTLE RULE TOKEN_BUCKET 5 60000 COST 3 RULE SLIDING_LOG 5 60000 COST 3",
	"mutex alone , RENEW ada 90000",
	"mutex alone , RELEASE ada",
	"mutex queue , RELEASE ada",
	"mutex queue , RENEW bob 60000",
	"mutex queue , RELEASE bob",
	"rwlock shared , RELEASE ada",
	"rwlock shared , CANCEL bob",
	"semaphore permits , RELEASE ada",
	"dedupe job , RENEW ada 90000",
	"dedupe job , COMPLETE ada 60000 RESULT done",
	"dedupe failed , RELEASE ada",
	"waiting_room " + roomKeys + " , LEAVE ada",
	"waiting_room " + roomKeys + " , CHECK bob 1",
}

// Redis lets a function run over maxmemory either wholly or not at all, and these must be able to release.
var allowOOM = []string{"multi_limit", "mutex", "rwlock", "semaphore", "dedupe", "waiting_room"}

func TestOverMaxmemoryNewWorkIsRefusedAndOldWorkEnds(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t), t.Context()
	commands, digests := []string{"evalsha"}, map[string]string{}
	mustGet(server.Client().Load(ctx))
	if server.Has("fcall") {
		mustGet(server.Client().LoadFunctions(ctx, false))
		commands = append(commands, "fcall")
	}
	for _, script := range sha.Read().Scripts {
		digests[script.Name] = script.SHA1
	}
	dumpKeys := func() map[string]string {
		dumps := map[string]string{}
		for _, key := range mustGet(server.Admin.Keys(ctx, "*").Result()) {
			dumps[key] = mustGet(server.Admin.Dump(ctx, key).Result())
		}
		return dumps
	}
	for _, command := range commands {
		run := func(line string) ([]any, error) {
			before, after, _ := strings.Cut(line, ",")
			names := strings.Fields(before)
			words := []any{command, "sluice_" + names[0], len(names) - 1}
			if command == "evalsha" {
				words[1] = digests[names[0]]
			}
			for _, word := range append(names[1:], strings.Fields(after)...) {
				words = append(words, word)
			}
			return server.Admin.Do(ctx, words...).Slice()
		}
		setMaxmemory(t, server, "0")
		requireNoError(t, server.Admin.FlushAll(ctx).Err())
		for _, line := range admitted {
			mustGet(run(line))
		}
		setMaxmemory(t, server, "1")
		for _, line := range refused {
			before := dumpKeys()
			reply, err := run(line)
			if script, _, _ := strings.Cut(line, " "); command == "fcall" && slices.Contains(allowOOM, script) {
				requireNoError(t, err)
			} else if !strings.Contains(fmt.Sprint(err), "maxmemory") || !maps.Equal(before, dumpKeys()) {
				t.Errorf("%s %s: %v, %v; unchanged: %v", command, line, reply, err, maps.Equal(before, dumpKeys()))
			}
		}
		for _, line := range finished {
			if reply, err := run(line); err != nil || reply[0] != int64(1) {
				t.Errorf("%s %s: %v, %v", command, line, reply, err)
			}
		}
	}
}
