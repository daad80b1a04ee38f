package main

import (
	"context"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/lua"
	"github.com/sluice/sluice/sha"
)

// rawScripts calls each script as a client in another language would: its example, on varying keys.
func (s *session) rawScripts() {
	server := testredis.Start(s)
	rdb := redis.NewClient(server.Options())
	s.Cleanup(func() { _ = rdb.Close() })
	s.must(errorOf(server.Client().Load(context.Background())))
	s.must(server.Admin.FunctionLoad(context.Background(), lua.Library).Err())

	header("", "EVALSHA, 1 caller", "256", "FCALL, 1 caller", "256")
	for _, script := range sha.Read().Scripts {
		if !s.wants(script.Name) {
			continue
		}
		keyLine, argumentLine, _ := strings.Cut(script.Example, " , ")
		keys, arguments, cells := strings.Fields(keyLine), strings.Fields(argumentLine), []any{script.Name}
		for _, invocation := range [][2]string{{"evalsha", script.SHA1}, {"fcall", "sluice_" + script.Name}} {
			op := func(ctx context.Context, _ int, random uint64) error {
				words, suffix := []any{invocation[0], invocation[1], len(keys)}, strconv.FormatUint(random%1000, 10)
				for _, key := range keys {
					words = append(words, key+suffix)
				}
				for _, argument := range arguments {
					words = append(words, argument)
				}
				return rdb.Do(ctx, words...).Err()
			}
			for _, callers := range []int{1, 256} {
				s.must(server.Admin.FlushAll(context.Background()).Err())
				cells = append(cells, thousands(s.measureOnce(server, callers, op)))
			}
		}
		row(cells...)
	}
}
