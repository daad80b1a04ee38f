package keycmd

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/clitest"
	"github.com/sluice/sluice/dedupe"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/sha"
)

var scriptctl = clitest.NewRunner(NewCommands)

func TestKeyAgreesWithTheManifestsVectors(t *testing.T) {
	algorithms := map[string]string{"tb": "token_bucket", "lb": "leaky_bucket", "fw": "fixed_window", "sl": "sliding_log", "sc": "sliding_counter"}
	for _, vector := range sha.Read().KeyVectors {
		in := vector.Input
		args := []string{in["name"], "--prefix", in["prefix"] + ":"}
		switch vector.Family {
		case "limit":
			args = append(args, in["subject"], "--rule", algorithms[in["algorithm"]]+" 5/"+in["period_ms"]+"ms")
			if in["group"] != "" {
				args = append(args, "--group", in["group"])
			}
		case "dedupe":
			args = append(args, in["id"])
		}
		var keys []string
		if scriptctl.Run(t, "", "key --json "+vector.Family, args...).Expect(0).DecodeJSON(&keys); !slices.Equal(keys, vector.Keys) {
			t.Errorf("%v: got %q, expected %q", in, keys, vector.Keys)
		}
	}
	scriptctl.Run(t, "", "key limit api ada").Expect(cli.ExitUsage, "--rule")
	scriptctl.Run(t, "", "key once report").Expect(cli.ExitUsage, "--every")
	scriptctl.Run(t, "", "key lock", strings.Repeat("n", maxNameLength+1)).Expect(cli.ExitUsage, "1 to 512 bytes")
}

func TestKeyNamesAScheduledJobsKey(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	guard, _ := dedupe.New(server.Client(), "report")
	if _, err := guard.Once(t.Context(), 7*24*time.Hour, func(context.Context, time.Time) error { return nil }); err != nil {
		t.Fatal(err)
	}
	key := strings.TrimSpace(scriptctl.Run(t, "", "key once report --every 7d").Expect(0).Stdout)
	if keys := server.Admin.Keys(t.Context(), "*").Val(); !slices.Equal(keys, []string{key}) {
		t.Errorf("got %q, and Redis has %q", key, keys)
	}
}
