package limit_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/sha"
)

// For any arguments, every script replies normally or with BADARG, and then has written nothing.
func FuzzScriptArguments(f *testing.F) {
	scripts := sha.Read().Scripts
	for i, script := range scripts {
		keys, args, _ := strings.Cut(script.Example, " , ")
		count := uint8(len(strings.Fields(keys)))
		for _, tail := range []string{"", " EACH", " EACH COST", " NOW -0", " NOW 9000000000000", " ITEMS 2", " %d %s \x00"} {
			f.Add(uint8(i), count, args+tail)
		}
		for _, op := range script.Operations {
			f.Add(uint8(i), count, op.Name)
			f.Add(uint8(i), count+1, op.Name+" 1 1 1")
		}
	}
	server := testredis.Start(f)
	client := server.Client()
	f.Fuzz(func(t *testing.T, which, keyCount uint8, line string) {
		var args []any
		for word := range strings.SplitSeq(line, " ") {
			args = append(args, word)
		}
		keys := strings.Split("a b c d e f g h i j k l m n o p", " ")[:keyCount%16]
		server.Admin.FlushAll(t.Context())
		_, err := client.Call(t.Context(), scripts[int(which)%len(scripts)].Name, keys, args...)
		if written := server.Admin.DBSize(t.Context()).Val(); err != nil && (!errors.Is(err, loader.ErrBadArgument) || written > 0) {
			t.Fatalf("%q: %v, with %d keys written", line, err, written)
		}
	})
}

// For any bytes after a known format tag, a limiter replies within range or with BADSTATE.
func FuzzStoredState(f *testing.F) {
	scripts := []string{"token_bucket", "leaky_bucket", "fixed_window", "sliding_log", "sliding_counter"}
	recent := "\x00\x50\x5c\x18\xa3\x01"
	for i := range scripts {
		for _, state := range []string{"", strings.Repeat("\x00", 25), strings.Repeat("\xff", 25), recent + strings.Repeat("\xff", 19), recent + strings.Repeat("\x02\x00\x00\x00\x00", 3) + "    "} {
			f.Add(uint8(i), []byte(state), []byte(recent+"\x00\x00\x00\x00\x00 not an entry"))
		}
	}
	server := testredis.Start(f)
	client := server.Client()
	f.Fuzz(func(t *testing.T, which uint8, state, entries []byte) {
		which %= uint8(len(scripts))
		script, stored := scripts[which], append([]byte{0xFA, which + 1}, state...)
		for _, operation := range []string{"TAKE", "PEEK", "REFUND"} {
			if sha.Read().Script(script).Operation(operation) == nil {
				continue
			}
			server.Admin.Del(t.Context(), "k")
			if script == "sliding_log" {
				server.Admin.RPush(t.Context(), "k", stored, entries[:min(11, len(entries))], entries[min(11, len(entries)):])
			} else {
				server.Admin.Set(t.Context(), "k", stored, 0)
			}
			reply, err := client.Call(t.Context(), script, []string{"k"}, operation, 10, 1000, "COST", 3, "NOW", epoch+500)
			if errors.Is(err, loader.ErrBadState) {
				continue
			}
			if err != nil || reply.Int(1) < 0 || reply.Int(1) > 11 || reply.Int(2) < 0 || reply.Int(3) < 0 {
				t.Fatalf("%s %s: %+v, %v", script, operation, reply, err)
			}
		}
	})
}
