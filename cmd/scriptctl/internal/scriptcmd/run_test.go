package scriptcmd

import (
	"strings"
	"testing"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/sha"
)

func TestRunNamesTheReplyAndItsVerdict(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	server.Admin.HSet(t.Context(), "foreign", "a", "b")
	const now = " NOW 1800000000000"
	for _, step := range []struct {
		line     string
		status   int
		expected string
	}{
		{"fixed_window k , TAKE 1 1000" + now, 0, "key allowed remaining wait_ms reset_ms k 1 0 0 1000"},
		{"fixed_window k , take 1 1000" + now, cli.ExitRefused, "k 0 0 1000 1000"},
		{"fixed_window neg , TAKE 2 1000 ALIGN -300" + now, 0, "neg 1 1 0 700"},
		{"fixed_window a b k , TAKE 3 1000 EACH COST 1 2 3 WITHTIME" + now, cli.ExitRefused, "a 1 2 0 1000 b 1 1 0 1000 k 0 2 1000 1000 time 1800000000000"},
		{"fixed_window --json -- --odd , PEEK 1 1000", 0, `"key": "--odd"`},
		{"multi_limit x y , TAKE RULE sliding_log 5 1000 RULE fixed_window 2 500 DETAIL" + now, 0, "rule2_wait_ms rule2_reset_ms x y 1 1 0 1000 0 4 0 1000 1 0 500"},
		{"multi_limit p q , TAKE RULE fixed_window 2 500" + now, 0, "p 1 1 0 500 0 q 1 1 0 500 0"},
		{"multi_limit r id , RESERVE RULE fixed_window 2 500" + now, 0, "r id 1 1 0 500 0"},
		{"multi_limit s i t j , RESERVE ITEMS 2 RULE fixed_window 2 500 EACH COST 1 2" + now, 0, "s i 1 1 0 500 0 t j 1 0 0 500 0"},
		{"token_bucket c foreign , TAKE 1 1000", cli.ExitUsage, "unexpected type or format: foreign"},
		{"token_bucket foreign , TAKE 1 1000", cli.ExitUsage, "unexpected type or format: foreign"},
		{"token_bucket c , TAKE -1 1000", cli.ExitUsage, "limit must be a whole number"},
		{"token_bucket c , GRAB", cli.ExitUsage, "it has TAKE, PEEK"},
		{"token_bucket c, TAKE 1 1000", cli.ExitUsage, "a comma with a space on each side"},
		{"token_bucket c , TAKE 1 1000 --jsn", cli.ExitUsage, "unknown flag"},
		{"token_bucket c , TAKE --help", 0, "Usage"},
	} {
		scriptctl.Run(t, server.URL(), "run "+step.line).Expect(step.status, step.expected)
	}
	scriptctl.Run(t, server.URL(), "run token_bucket", "\x1b[2J", ",", "RESET").Expect(0).ExpectAbsent("\x1b")

	var output struct {
		Time  int64
		Items []struct{ Remaining int64 }
	}
	scriptctl.Run(t, server.URL(), "run token_bucket big , TAKE 1000000000000 1000 WITHTIME"+now+" --json").Expect(0).DecodeJSON(&output)
	if output.Time != 1800000000000 || len(output.Items) != 1 || output.Items[0].Remaining != 999999999999 {
		t.Errorf("got %+v", output)
	}
}

func TestRunNamesEveryFieldOfEveryExample(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	for _, script := range sha.Read().Scripts {
		server.Admin.FlushAll(t.Context())
		result := scriptctl.Run(t, server.URL(), "run "+script.Name+" "+script.Example).Expect(0).ExpectAbsent("field")
		_, args, _ := strings.Cut(script.Example, " , ")
		for _, field := range script.Reply(script.Operation(strings.Fields(args)[0]).Reply).Fields {
			result.Expect(0, field.Name)
		}
	}
}

func TestRunReportsRefusalsForEveryFamily(t *testing.T) {
	t.Parallel()
	url := testredis.Start(t).URL()
	room := "waiting_room " + scriptctl.Run(t, "", "key room r").Expect(0).Stdout
	for _, step := range []struct {
		line     string
		status   int
		expected string
	}{
		{"mutex m , ACQUIRE one 60000", 0, "held fence"},
		{"mutex m , ACQUIRE two 60000", cli.ExitRefused, "m 0 0"},
		{"mutex m , SHOW", 0, "WRITE"},
		{"mutex m , RELEASE two", cli.ExitRefused, "released"},
		{"mutex m , RELEASE one", 0, "m 1"},
		{"mutex m , BREAK", 0, "m 0"},
		{"dedupe d , CLAIM one 60000", 0, "d claimed"},
		{"dedupe d , CLAIM two 60000", cli.ExitRefused, "d running"},
		{"dedupe d , COMPLETE one 60000 RESULT OVERSIZE", 0, "d 1"},
		{"dedupe d , CLAIM two 60000", cli.ExitRefused, "OVERSIZE"},
		{room + ", JOIN ada 1", 0, "item state position"},
		{room + ", JOIN x 1 ITEMS 2 EACH VISITOR ITEMS bob", cli.ExitRefused, "2 2 2"},
		{room + ", SHOW", 0, "mode inside"},
		{room + ", LEAVE nobody", cli.ExitRefused, "found"},
	} {
		scriptctl.Run(t, url, "run "+step.line).Expect(step.status, step.expected)
	}
}

func TestEveryReplyIsAVerdictOrAReport(t *testing.T) {
	for _, script := range sha.Read().Scripts {
		for _, reply := range script.Replies {
			if _, listed := successValues[reply.Name]; !listed {
				t.Errorf("run cannot tell whether %s's reply %q is a refusal: add it to successValues", script.Name, reply.Name)
			}
		}
	}
}
