package main

import (
	"context"
	"time"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/waitroom"
)

// longestRoomCalls takes a room through its worst moments, on a made-up clock, with as many visitors in each call
// as the script takes. There is one caller, so that Redis is not kept from a core while it is being timed.
func (s *session) longestRoomCalls() {
	const sessions, waiters, opensMs, sessionMs = 100_000, 900_000, int64(1_800_000_000_000), 60_000
	ctx, server := context.Background(), testredis.Start(s, "slowlog-log-slower-than 20", "slowlog-max-len 1000000")
	client := server.Client()
	keys, err := waitroom.Keys("sluice", "tickets")
	s.must(err)
	call := func(arguments ...any) {
		_, err := client.Call(ctx, "waiting_room", keys, arguments...)
		s.must(err)
	}
	join := func(from, to int, nowMs int64) {
		for ; from < to; from += 128 {
			count := min(128, to-from)
			arguments := []any{"JOIN", "-", sessions, "SESSION", sessionMs, "OPENS", opensMs, "NOW", nowMs, "ITEMS", count, "EACH", "VISITOR"}
			for i := range count {
				arguments = append(arguments, visitorName(uint64(from+i)))
			}
			call(arguments...)
		}
	}
	header("while", "commands", "median ms", "p99 ms", "longest ms")
	watch := func(title string, work func()) {
		s.must(server.Admin.Do(ctx, "slowlog", "reset").Err())
		work()
		entries, err := server.Admin.SlowLogGet(ctx, 1_000_000).Result()
		s.must(err)
		var lengths []float64
		for _, entry := range entries {
			if command := entry.Args[0]; command == "evalsha" || command == "del" {
				lengths = append(lengths, float64(entry.Duration)/float64(time.Millisecond))
			}
		}
		median, p99 := percentile(lengths, 50), percentile(lengths, 99)
		row(title, len(lengths), fixed(median, 2), fixed(p99, 2), fixed(lengths[len(lengths)-1], 2))
	}
	call("SHOW")
	watch("100,000 come early and are shuffled", func() { join(0, sessions, opensMs-1000) })
	watch("the room opens, and they go in", func() { join(0, sessions, opensMs); join(0, sessions, opensMs) })
	watch("900,000 more join", func() { join(sessions, sessions+waiters, opensMs) })
	watch("100,000 sessions end together, and the next go in", func() { join(sessions, 2*sessions, opensMs+sessionMs+1000) })
	// DEL frees a key on the main thread, as expiry does. The keys expire a second apart.
	watch("its keys are freed, as when it is abandoned", func() {
		for _, key := range keys[1:] {
			s.must(server.Admin.Copy(ctx, key, key+":copy", 0, false).Err())
		}
		for _, key := range keys[1:] {
			s.must(server.Admin.Del(ctx, key).Err())
		}
	})
	for _, key := range keys[1:] {
		s.must(server.Admin.Copy(ctx, key+":copy", key, 0, false).Err())
	}
	watch("it is reset", func() { call("RESET", "NOW", opensMs+sessionMs+1000) })
}
