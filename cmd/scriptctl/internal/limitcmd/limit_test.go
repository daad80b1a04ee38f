package limitcmd

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/clitest"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

var scriptctl = clitest.NewRunner(NewCommands)

func newLimiter(t *testing.T, client *loader.Client, name, ruleText string, options ...ratelimit.Option) *ratelimit.Limiter {
	t.Helper()
	rule, _ := ratelimit.ParseRule(ruleText)
	limiter, err := ratelimit.New(client, name, rule, options...)
	if err != nil {
		t.Fatal(err)
	}
	return limiter
}

func takeAllowed(t *testing.T, limiter *ratelimit.Limiter, subject string, units int64) {
	t.Helper()
	if result, err := limiter.AllowN(t.Context(), subject, units); err != nil || !result.Allowed {
		t.Fatalf("AllowN = %+v, %v", result, err)
	}
}

func TestShowExplainsARefusalUnderEveryKindOfRule(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	client := server.Client()
	// Periods are long, and the calendar starts again at the hour that is furthest off, so that no window ends meanwhile.
	zone := fmt.Sprintf("Etc/GMT%+d", time.Now().UTC().Hour()-12)
	for i, c := range []struct {
		rule, guess string
		storedLimit int64
	}{
		{"3/300d", "3/300d", 3},
		{"3/300d refill interval", "3/300d", 3},
		{"leaky bucket 3/300d queue 2", "leaky bucket 3/300d queue 2", 3},
		{"fixed window 3/300d", "3/300d", 0},
		{"fixed window 3/300d aligned", "3/300d", 0},
		{"sliding log 3/300d", "3/300d", 0},
		{"sliding counter 3/300d", "3/300d", 0},
		{"3/day in " + zone, "3/day in " + zone, 0},
		{"3/week in " + zone, "3/week in " + zone, 0},
		{"3/month in " + zone, "3/month in " + zone, 0},
	} {
		name := fmt.Sprint("api", i)
		takeAllowed(t, newLimiter(t, client, name, c.rule), "ada", 3)
		var states []limitState
		scriptctl.Run(t, server.URL(), "limit show --json "+name+" ada").Expect(0).DecodeJSON(&states)
		if len(states) != 1 || states[0].Used != 3 || states[0].Limit != c.storedLimit || states[0].ResetMs < 1 {
			t.Errorf("%s: got %+v", c.rule, states)
		}
		scriptctl.Run(t, server.URL(), "limit show "+name+" ada --rule", c.guess).Expect(0, "3 3", "refused for")
		scriptctl.Run(t, server.URL(), "limit show "+name+" ada --rule 3/s").Expect(0, "another algorithm or period").ExpectAbsent("allowed")
		scriptctl.Run(t, server.URL(), "limit reset "+name+" ada").Expect(0, "3 used")
		scriptctl.Run(t, server.URL(), "limit show "+name+" ada").Expect(0, "Nothing is stored")
	}
}

func TestLimitCommandsDistinguishNamesWithSpecialCharactersOnACluster(t *testing.T) {
	t.Parallel()
	nodes := testredis.StartCluster(t, false)
	url, client := nodes.Masters[1].URL(), nodes.Client(loader.Prefix("s*[x]"))
	const limit = "--prefix s*[x] limit "
	api := newLimiter(t, client, "api:v2", "sliding log 9/h")
	subjects := []string{"*", "a", "x:a", "{a}%7B\\?", "\xff\n\x1b[2J", "sl1:a", "b", "c"}
	for i, subject := range subjects {
		takeAllowed(t, api, subject, int64(i+1))
	}
	takeAllowed(t, api.InGroup("org:7"), "a", 9)
	takeAllowed(t, newLimiter(t, client, "old-api:v2", "9/h"), "a", 9)

	scriptctl.Run(t, url, limit+"list").Expect(0, "api:v2 sliding_log 1h 9 old-api:v2 token_bucket 1h 1")
	scriptctl.Run(t, url, "limit list").Expect(0).ExpectAbsent("api")
	scriptctl.Run(t, url, limit+"list api:v2 :a").Expect(0, "sl1:a - sliding_log 1h 6", "x:a - sliding_log 1h 3").ExpectAbsent("org:7")
	scriptctl.Run(t, url, limit+"list api:v2 --max 8").Expect(0, "there are more").ExpectAbsent("\x1b")
	scriptctl.Run(t, url, limit+"show api:v2 a --rule 9/h").Expect(0, "a org:7 sliding_log 1h 9 9", "refused", "allowed, 7 remaining")
	for i, subject := range subjects {
		var reset []limitState
		if scriptctl.Run(t, url, limit+"reset --json api:v2", subject).Expect(0).DecodeJSON(&reset); len(reset) != 1 || reset[0].Used != int64(i+1) {
			t.Errorf("%q: reset %+v", subject, reset)
		}
	}
	scriptctl.Run(t, url, limit+"reset api:v2 a").Expect(cli.ExitUsage, "another group")
	scriptctl.Run(t, url, limit+"reset api:v2 a --group org:7").Expect(0, "9 used")
	scriptctl.Run(t, url, limit+"reset api:v2 a").Expect(0, "nothing is stored")
	scriptctl.Run(t, url, limit+"list").Expect(0, "SUBJECTS old-api:v2")
}

func TestAKeyOfAnotherFormatIsShownAndNotChanged(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	for _, key := range []string{"sluice:limit:api:tb1000:ada", "sluice:limit:api:fw1000:ada", "sluice:limit:api:tb:ada"} {
		server.Admin.Set(t.Context(), key, "mine", 0)
	}
	scriptctl.Run(t, server.URL(), "limit show api ada").Expect(0, "unexpected type or format")
	scriptctl.Run(t, server.URL(), "limit reset api ada").Expect(cli.ExitUsage, "nothing was reset")
	if keys := server.Admin.DBSize(t.Context()).Val(); keys != 3 {
		t.Errorf("%d keys are left", keys)
	}
}

func TestSecretsNameTheMiddlewaresSubjects(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	request := httptest.NewRequest(http.MethodGet, "/", nil)
	request.Header.Set("X-Api-Key", "Key one")
	request.Header.Set("Authorization", "Bearer abc")
	for name, options := range map[string][]ratelimit.MiddlewareOption{
		"key":  {ratelimit.ByHeader("X-Api-Key")},
		"auth": {ratelimit.ByHeader("Authorization")},
		"both": {ratelimit.ByAddress(), ratelimit.ByHeader("X-Api-Key")},
	} {
		limiter := newLimiter(t, server.Client(), name, "5/day")
		ratelimit.Middleware(limiter, options...)(http.NotFoundHandler()).ServeHTTP(httptest.NewRecorder(), request)
		testredis.WaitUntil(t, "the request is counted", func() bool {
			return len(server.Admin.Keys(t.Context(), "sluice:limit:"+name+":*").Val()) == 1
		})
	}
	scriptctl.Run(t, server.URL(), "limit show key --secret", "Key one").Expect(0, "24h 1 5").ExpectAbsent("Key one")
	scriptctl.Run(t, server.URL(), "limit show auth --authorization", "BEARER abc").Expect(0, "24h 1 5")
	scriptctl.Run(t, server.URL(), "limit list both --secret", "Key one").Expect(0, "192.0.2.1", "24h 1 5")

	var stdout strings.Builder
	args := strings.Fields("limit show key --secret - --url " + server.URL())
	if scriptctl.Execute(t.Context(), args, strings.NewReader("Key one\r\n"), &stdout, io.Discard); !strings.Contains(stdout.String(), "token_bucket") {
		t.Errorf("a secret on standard input: got %q", stdout.String())
	}
}

func TestTakeSharesABudgetWithGoAndWaits(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	url := server.URL()
	takeAllowed(t, newLimiter(t, server.Client(), "api", "5/day"), "ada", 2)
	scriptctl.Run(t, url, "limit take api ada --rule 5/day --cost 3").Expect(0, "allowed, 0 remaining")
	scriptctl.Run(t, url, "limit take api ada --rule 5/day").Expect(cli.ExitRefused, "refused for 4h")
	scriptctl.Run(t, url, "limit take api ada --rule 5/day --wait 1h --json").Expect(cli.ExitRefused, `"allowed": false`)
	scriptctl.Run(t, url, "limit take api ada --rule blocked --wait forever").Expect(cli.ExitRefused, "always")

	for rule, flags := range map[string]string{"1/100ms": "--wait forever", "sliding log 1/100ms": "--wait 1m", "leaky bucket 1/100ms": ""} {
		started := time.Now()
		for range 3 {
			scriptctl.Run(t, url, "limit take paced ada "+flags+" --rule", rule).Expect(0)
		}
		if took := time.Since(started); took < 198*time.Millisecond {
			t.Errorf("%s let three through in %v", rule, took)
		}
	}

	scriptctl.Run(t, url, "limit take api ada").Expect(cli.ExitUsage, "rule")
	scriptctl.Run(t, url, "limit take api ada --rule 5/fortnight").Expect(cli.ExitUsage, "not a period")
	scriptctl.Run(t, url, "limit take api ada --rule 5/day --cost 6").Expect(cli.ExitUsage, "above the capacity")
	scriptctl.Run(t, url, "limit take api ada --rule 5/day --wait 5").Expect(cli.ExitUsage, "such as 30s")
	for _, flag := range []string{"--rule", "--group", "--prefix"} {
		scriptctl.Run(t, url, "limit reset api ada "+flag, "").Expect(cli.ExitUsage, flag+" is empty")
	}
	scriptctl.Run(t, url, "limit show api ada").Expect(0, "24h 5 5")
	scriptctl.Run(t, url, "limit show api", "").Expect(cli.ExitUsage, "subject is empty")
}
