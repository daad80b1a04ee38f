package limitcmd

import (
	"encoding/binary"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/ratelimit"
)

func syncPolicy(t *testing.T, limiter *ratelimit.Limiter) *ratelimit.Limiter {
	t.Helper()
	if err := limiter.SyncPolicy(t.Context()); err != nil {
		t.Fatal(err)
	}
	return limiter
}

func TestPolicyCommandsChangeARunningLimiter(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	url, client := server.URL(), server.Client()
	api := syncPolicy(t, newLimiter(t, client, "api", "fixed window 10/300d", ratelimit.StoredPolicy()))
	takeAllowed(t, newLimiter(t, client, "search", "sliding log 5/h"), "org:7", 2)

	scriptctl.Run(t, url, "limit show api org:7").Expect(0, "allowed, 10 remaining fixed window 10/300d default")
	scriptctl.Run(t, url, "limit assign api org:7 pro").Expect(cli.ExitUsage, "no plan is named 'pro'")
	scriptctl.Run(t, url, "limit plan api pro --rule", "fixed window 1k/300d").Expect(0, "plan pro: fixed window 1000/300d").ExpectAbsent("warning")
	scriptctl.Run(t, url, "limit assign api org:7 pro").Expect(0)
	scriptctl.Run(t, url, "limit set-used api org:7 995").Expect(0, "995 used and 5 remaining")
	scriptctl.Run(t, url, "limit grant api org:7 50").Expect(0, "grant org:7: 50")
	takeAllowed(t, syncPolicy(t, api), "org:7", 15)
	scriptctl.Run(t, url, "limit take api org:7 --rule 1/s --stored-policy").Expect(0, "allowed, 39 remaining")
	scriptctl.Run(t, url, "limit show org:7").Expect(0, "LIMITER", "allowed, 39 remaining fixed window 1000/300d plan pro 39", "search - sliding_log 1h 2")
	scriptctl.Run(t, url, "limit show api org:8").Expect(0, "10/300d default")

	scriptctl.Run(t, url, "limit override api org:7 --rule blocked --for 24h").Expect(0, "for 24h")
	scriptctl.Run(t, url, "limit show api org:7").Expect(0, "refused, always blocked override until 20")
	scriptctl.Run(t, url, "limit set-used api org:7 1").Expect(cli.ExitUsage, "counts no usage")
	if result, err := syncPolicy(t, api).Allow(t.Context(), "org:7"); err != nil || result.Allowed {
		t.Errorf("a blocked subject got %+v, %v", result, err)
	}
	testredis.WaitUntil(t, "the refusal is listed", func() bool {
		return strings.Contains(scriptctl.Run(t, url, "limit list api --top 1 --by refusals").Stdout, "org:7")
	})
	scriptctl.Run(t, url, "limit override api org:7 --clear").Expect(0, "deleted")
	scriptctl.Run(t, url, "limit override api org:7 --clear").Expect(0, "there is no override")
	scriptctl.Run(t, url, "limit override api 203.0.113.0/24 --rule unlimited").Expect(0)
	scriptctl.Run(t, url, "limit show 203.0.113.9").Expect(0, "allowed, always unlimited override 203.0.113.0/24")
	scriptctl.Run(t, url, "limit override api 2001:db8::1 --rule blocked").Expect(0, "2001:db8::/64")

	scriptctl.Run(t, url, "limit override apj org:7 --rule blocked").Expect(0, `no limiter named "apj"`, `["api"]`)
	for line, expected := range map[string]string{
		"override api org:7":                     "rule",
		"override api org:7 --rule 5/fortnight":  "not a period",
		"override api org:7 --rule 1/s --for 0s": "at least 1ms",
		"grant api org:7 many":                   "whole number",
		"grant api org:7":                        "usage",
		"plan api pro --clear":                   "still assigned",
		"set-used search org:7 1":                "give --rule",
		"list api --by size":                     "usage or refusals",
	} {
		scriptctl.Run(t, url, "limit "+line).Expect(cli.ExitUsage, expected)
	}
}

func TestUnbanFindsABanWithoutItsRule(t *testing.T) {
	t.Parallel()
	cluster := testredis.StartCluster(t, false)
	url := cluster.Masters[0].URL()
	login := newLimiter(t, cluster.Client(), "login", "1/h", ratelimit.Ban(1, time.Hour, 48*time.Hour, 48*time.Hour))
	for _, limiter := range []*ratelimit.Limiter{login, login.InGroup("eu")} {
		takeAllowed(t, limiter, "203.0.113.9", 1)
		if result, err := limiter.Allow(t.Context(), "203.0.113.9"); err != nil || !result.Banned {
			t.Fatalf("got %+v, %v", result, err)
		}
	}
	scriptctl.Run(t, url, "limit reset login 203.0.113.9").Expect(0, "still banned")
	scriptctl.Run(t, url, "limit show login 203.0.113.9").Expect(0, "banned for")
	scriptctl.Run(t, url, "limit unban login 203.0.113.9").Expect(0, "ended a ban")
	scriptctl.Run(t, url, "limit show login 203.0.113.9").Expect(0).ExpectAbsent("banned")
	scriptctl.Run(t, url, "limit unban login 203.0.113.9").Expect(0, "not banned")
	takeAllowed(t, login, "203.0.113.9", 1)
}

const policyYAML = `plans:
  - {plan: pro, rule: 1M/month in UTC}
assignments:
  - {subject: 007, plan: pro, expires: 2200-01-29T08:00:00Z}
overrides:
  - {subject: 203.0.113.0/24, rule: blocked}
  - {subject: "null", group: "org:7", rule: 500/min}
grants:
  - {subject: zoë, units: 5000}
`

func TestExportAndImportRoundTrip(t *testing.T) {
	t.Parallel()
	url := testredis.Start(t).URL()
	scriptctl.RunWithStdin(t, url, policyYAML, "limit import api --dry-run").Expect(0, "create assign 007 - pro", "5 to create")
	scriptctl.Run(t, url, "limit export api").Expect(0, "plans: []")

	utf16Bytes, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\ufeff"+strings.ReplaceAll(policyYAML, "\n", "\r\n"))))
	scriptctl.RunWithStdin(t, url, string(utf16Bytes), "limit import api").Expect(0, "5 created")
	scriptctl.RunWithStdin(t, url, policyYAML, "limit import api").Expect(0, "0 created, 0 updated")
	for _, subject := range []string{"\xff\x1b[2J", " a\n#b: {c}", "~", "1e3"} {
		scriptctl.Run(t, url, "limit override api --rule 1/s --for 1h", subject).Expect(0).ExpectAbsent("\x1b")
	}
	exported := scriptctl.Run(t, url, "limit export api").Expect(0, "zoë").ExpectAbsent("\x1b").Stdout
	scriptctl.RunWithStdin(t, url, exported, "limit import copy").Expect(0, "9 created")
	if copied := scriptctl.Run(t, url, "limit export copy").Stdout; copied != exported {
		t.Errorf("the copy is\n%s\nexpected\n%s", copied, exported)
	}

	changed := strings.Replace(policyYAML, "500/min", "600/min", 1)
	scriptctl.RunWithStdin(t, url, changed, "limit import api").Expect(0, "1 updated, 0 deleted", "not in the file: 4")
	scriptctl.RunWithStdin(t, url, changed, "limit import api --prune").Expect(0, "0 updated, 4 deleted")
	scriptctl.Run(t, url, "limit export api").Expect(0, "600/min").ExpectAbsent("1e3")
}

func TestAnInvalidFileNamesItsLineAndChangesNothing(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	for _, c := range []struct{ old, replacement, expected string }{
		{"500/min", "500/fortnight", ":7: "},
		{"plan: pro, expires", "plan: gold, expires", `:4: bad argument: no plan is named "gold"`},
		{"2200-01-29T08:00:00Z", "tomorrow", ":4: expires must be"},
		{"units: 5000", "unit: 5000", `:9: unknown key "unit"`},
		{"units: 5000", "units: -1", ":9: "},
		{"units: 5000", "units: 5, rule: 1/s", `:9: the key "rule" does not apply`},
		{`"null", group: "org:7"`, "203.0.113.7/24", "listed twice"},
		{policyYAML, "", "is empty"},
	} {
		text := strings.Replace(policyYAML, c.old, c.replacement, 1)
		scriptctl.RunWithStdin(t, server.URL(), text, "limit import api").Expect(cli.ExitUsage, c.expected)
	}
	if keyCount := server.Admin.DBSize(t.Context()).Val(); keyCount != 0 {
		t.Errorf("%d keys were written", keyCount)
	}
}

func FuzzParsePolicyFile(f *testing.F) {
	f.Add([]byte(policyYAML))
	f.Fuzz(func(t *testing.T, data []byte) {
		entries, lines, err := parsePolicyFile("policy.yaml", data)
		if len(entries) != len(lines) || err != nil && !strings.HasPrefix(err.Error(), "policy.yaml") {
			t.Errorf("%d entries, %d lines, error %v", len(entries), len(lines), err)
		}
	})
}

func TestListRanksAllSubjects(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	limiter := newLimiter(t, server.Client(), "api", "fixed window 5000/day")
	var group sync.WaitGroup
	for units := int64(1); units <= 3000; units++ {
		group.Go(func() {
			if _, err := limiter.AllowN(t.Context(), fmt.Sprint("user:", units), units); err != nil {
				t.Error(err)
			}
		})
	}
	group.Wait()
	for flags, count := range map[string]int{"": 1000, "--top 3": 3} {
		var states []limitState
		scriptctl.Run(t, server.URL(), "limit list api --json "+flags).Expect(0).DecodeJSON(&states)
		if len(states) != count || states[0].Used != 3000 || states[count-1].Used != int64(3001-count) {
			t.Errorf("%q: %d subjects, from %+v to %+v", flags, len(states), states[0], states[len(states)-1])
		}
	}
}

func TestAMistypedNameAndAMissingGroupAreReported(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	url, client := server.URL(), server.Client()
	takeAllowed(t, newLimiter(t, client, "login", "5/day"), "ada", 1)
	takeAllowed(t, newLimiter(t, client, "tokens", "5/day").InGroup("org:7"), "ada", 1)
	for _, command := range []string{"show", "reset", "unban", "show --json"} {
		scriptctl.Run(t, url, "limit "+command+" logn ada").Expect(0, `no limiter named "logn"`, `["login" "tokens"]`)
		scriptctl.Run(t, url, "limit "+command+" login bob").Expect(0).ExpectAbsent("warning")
	}
	scriptctl.Run(t, url, "limit take tokens ada --rule 5/day").Expect(cli.ExitUsage, `uses groups, such as "org:7"`)
	scriptctl.Run(t, url, "limit set-used tokens ada 3 --rule 5/day").Expect(cli.ExitUsage, "uses groups")
	scriptctl.Run(t, url, "limit take tokens ada --rule 5/day --group org:7").Expect(0, "3 remaining")
	scriptctl.Run(t, url, "limit take tokens ada --rule 5/day --no-group").Expect(0, "4 remaining")
}

func TestInFlightSlotsAreShownAndReset(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	takeAllowed(t, newLimiter(t, server.Client(), "jobs", "in flight 1 lease 1h"), "ada", 1)
	scriptctl.Run(t, server.URL(), "limit show jobs ada --rule", "in flight 1 lease 1h").Expect(0, "in_flight - 1 1", "refused")
	scriptctl.Run(t, server.URL(), "limit reset jobs ada").Expect(0, "1 used")
	scriptctl.Run(t, server.URL(), "limit show jobs ada").Expect(0, "Nothing is stored")
}
