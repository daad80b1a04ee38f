package simulatecmd

import (
	"encoding/xml"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/clitest"
	"github.com/sluice/sluice/internal/testredis"
)

var scriptctl = clitest.NewRunner(NewCommands)

func TestSimulateShowsTheWindowsEdge(t *testing.T) {
	t.Parallel()
	// One request, ten at 0.9 s and ten at 1.1 s.
	const line = "simulate --shape Window-Edge"
	private := scriptctl.Run(t, "", line).Expect(0, "21 request(s)",
		"token bucket 10/s 13 8 12 0s 1: caller (8)", "leaky bucket 10/s 14 7 10 1s", "fixed window 10/s 20 1 19 0s", "sliding log 10/s 11 10 10 0s")

	nodes := testredis.StartCluster(t, false)
	if onCluster := scriptctl.Run(t, nodes.Masters[0].URL(), line).Expect(0); onCluster.Stdout != private.Stdout {
		t.Errorf("output on a cluster:\n%s", onCluster.Stdout)
	}
	for _, master := range nodes.Masters {
		if keys := master.Admin.Keys(t.Context(), "*").Val(); len(keys) > 0 {
			t.Errorf("left behind: %q", keys)
		}
	}
}

func TestSimulateReadsAFile(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "traffic.csv")
	text := "time,user,cost\n1800000000,ada,2\n1800000001,ada,1\n1800000001,\x1b[2J,9\n1800000002,bob,1\n1800000060,ada,1\n"
	if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	scriptctl.Run(t, "", "simulate --rule", "sliding log 2/min", file).
		Expect(0, "5 request(s) from 3 subject(s)", `sliding log 2/min 4 10 2 0s 2: "\x1b[2J" (9), ada (1)`).ExpectAbsent("\x1b")
	var report struct{ Rules []struct{ Passed int } }
	if scriptctl.Run(t, "", "simulate --json --rule 99/s --rule", "1/day in UTC", file).Expect(0).DecodeJSON(&report); len(report.Rules) != 6 || report.Rules[5].Passed != 2 {
		t.Errorf("got %+v", report)
	}
	scriptctl.Run(t, "", "simulate", file, "--svg", file).Expect(cli.ExitUsage, "the file to be read")
	scriptctl.Run(t, "", "simulate --shape edge", file).Expect(cli.ExitUsage, "not both")
	scriptctl.Run(t, "", "simulate --time-column when").Expect(cli.ExitUsage, "need a FILE")
	scriptctl.Run(t, "", "simulate --shape spiky").Expect(cli.ExitUsage, "edge, burst, steady")
	scriptctl.Run(t, "", "simulate --rule unlimited").Expect(cli.ExitUsage, "no limit")
	scriptctl.Run(t, "", "simulate --rule", "1000000000/s burst 1").Expect(cli.ExitUsage, "scale the rule down")
	scriptctl.Run(t, "", "simulate --shape burst --rule 1,000,000,000,000/366d").Expect(0, "all counts are in units")
	scriptctl.Run(t, "", "simulate -").Expect(cli.ExitUsage, "has no requests")
}

func TestTheChartInTheManualIsCurrent(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "picture.svg")
	scriptctl.Run(t, "", "simulate --svg", file).Expect(0)
	generated, _ := os.ReadFile(file)
	if err := xml.Unmarshal(generated, new(struct{})); err != nil {
		t.Fatal(err)
	}
	if committed, err := os.ReadFile("../../../../docs/choosing.svg"); err != nil || string(committed) != string(generated) {
		t.Error("docs/choosing.svg is stale: run go run ./cmd/scriptctl simulate --svg docs/choosing.svg")
	}
}

func TestSimulateReadsRotatedAccessLogs(t *testing.T) {
	directory := t.TempDir()
	var paths []string
	for part, addresses := range [][]string{{"4", "4", "4", "9", "9"}, {"4", "9", "4", "4"}, nil} {
		var text strings.Builder
		for second, address := range addresses {
			fmt.Fprintf(&text, "192.0.2.%s - - [03/Mar/2027:10:00:%d%d +0000] \"GET /cart HTTP/1.1\" 200 7\n", address, 2-part, second)
		}
		paths = append(paths, filepath.Join(directory, fmt.Sprint("access.log.", part)))
		if err := os.WriteFile(paths[part], []byte(text.String()), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	simulateLogs := func(rule, flags string) clitest.Result {
		return scriptctl.Run(t, "", "simulate "+flags, append([]string{"--rule", rule}, paths...)...)
	}
	const rule = "fixed window 4/min"
	simulateLogs(rule, "").Expect(0, "from 2 subject(s)", "4/min 7 2 4 0s 1: 192.0.2.4 (2)", `time from "time", subject from "address", cost 1`)
	simulateLogs(rule, "--no-subject --json").Expect(0, `"refused": 5`, "no subject")
	simulateLogs(rule, "--suggest 0%").Expect(0, "fixed window 6/min 9 0")
	simulateLogs(rule, "--suggest 50%").Expect(0, "fixed window 3/min 6 3")
	simulateLogs("9/min burst 1", "--suggest 0% --cost-column bytes").Expect(cli.ExitRefused, "no limit refuses")
	simulateLogs(rule, "--suggest 1").Expect(cli.ExitUsage, "percentage")
	simulateLogs(rule, "--method POST").Expect(cli.ExitUsage, "none of the 9 requests")
	simulateLogs(rule, paths[0]).Expect(cli.ExitUsage, "given twice")

	t.Setenv("PATH", directory) // without redis-server, the embedded server decides
	simulateLogs(rule, "").Expect(0, "4/min 7 2 4 0s").ExpectAbsent("slower")
}

func TestThePrivateServerIsRemoved(t *testing.T) {
	directory := t.TempDir()
	t.Setenv("TMPDIR", directory)
	_, stop, err := cli.StartPrivateServer(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	stop()
	if entries, _ := os.ReadDir(directory); len(entries) > 0 {
		t.Errorf("%v remains", entries)
	}
}
