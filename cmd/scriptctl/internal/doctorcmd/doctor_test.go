package doctorcmd

import (
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/clitest"
	"github.com/sluice/sluice/cmd/scriptctl/internal/scriptcmd"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/loader"
)

var scriptctl = clitest.NewRunner(NewCommands, scriptcmd.NewCommands)

func TestDoctorFindsWhatIsWrongWithAServer(t *testing.T) {
	t.Parallel()
	server, ctx := testredis.Start(t), t.Context()
	url := "redis://" + server.Addr
	scriptctl.Run(t, url, "doctor").Expect(0, "eviction ok", "rights ok", "time ok", "scripts warning", "scriptctl load", "clocks ok")
	scriptctl.Run(t, url, "load").Expect(0)
	scriptctl.Run(t, url, "doctor").Expect(0).ExpectAbsent("warning").ExpectAbsent("ACL")
	if keys := server.Admin.DBSize(ctx).Val(); keys != 0 {
		t.Errorf("%d keys are left", keys)
	}
	scriptctl.Run(t, "redis://"+server.StartReplica().Addr, "doctor").Expect(cli.ExitRefused, "read-only replica")
	if server.Has("fcall") {
		clitest.InstallLibrary(t, server, "0.0.1", "other")
		scriptctl.Run(t, url, "doctor").Expect(0, "functions warning older (0.0.1)")
	}

	server.Admin.ConfigSet(ctx, "maxmemory-policy", "volatile-lru")
	scriptctl.Run(t, url, "doctor").Expect(0, "eviction warning")
	server.Admin.ConfigSet(ctx, "maxmemory", "1gb")
	scriptctl.Run(t, url, "doctor").Expect(cli.ExitRefused, "eviction problem volatile-lru", "CONFIG SET maxmemory-policy noeviction")
	server.Admin.ConfigSet(ctx, "maxmemory", "1")
	scriptctl.Run(t, url, "doctor").Expect(cli.ExitRefused, "over maxmemory")
}

func TestDoctorMissesNoRightThatIsTakenAway(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	for _, command := range append(listScriptCommands(), "subscribe", "ping") {
		var report struct {
			Findings []finding
			ACL      []string
		}
		scriptctl.Run(t, grantLeastACL(t, server, loader.DefaultPrefix, "-"+command), "doctor --json").Expect(cli.ExitRefused).DecodeJSON(&report)
		// The probe itself needs SET.
		if f := report.Findings[1]; f.Check != checkRights || report.ACL == nil || command != "set" && f.Detail != "may not run "+strings.ToUpper(command) {
			t.Errorf("without %s: got %+v", command, f)
		}
	}
	for rule, expected := range map[string]string{
		"resetchannels": "may not run PUBLISH, SUBSCRIBE", "resetkeys": "cannot write under the prefix",
		"-evalsha": "cannot write under the prefix", "-time": "TIME is refused in scripts",
	} {
		scriptctl.Run(t, grantLeastACL(t, server, loader.DefaultPrefix, rule), "doctor").Expect(cli.ExitRefused, expected, "ACL SETUSER", "~sluice:*")
	}
	scriptctl.Run(t, grantLeastACL(t, server, loader.DefaultPrefix, "-wait"), "doctor").Expect(0, "rights warning may not run WAIT")
	testredis.WaitUntil(t, "the probes' keys are gone", func() bool { return len(server.Admin.Keys(t.Context(), "*").Val()) == 0 })
}

func TestDoctorOnAServerThatHidesThings(t *testing.T) {
	t.Parallel()
	managed := testredis.Start(t, `rename-command CONFIG ""`, `rename-command INFO ""`, `rename-command WAIT ""`)
	scriptctl.Run(t, managed.URL(), "doctor").Expect(0, "eviction unknown", "time ok")
	timeless := testredis.Start(t, `rename-command TIME ""`)
	scriptctl.Run(t, timeless.URL(), "doctor").Expect(cli.ExitRefused, "TIME is refused in scripts", "pass NOW", "clocks unknown")
}

func TestOnlySkewThatLatencyCannotExplainIsReported(t *testing.T) {
	const ms = time.Millisecond
	for _, c := range []struct {
		clocks []clockReading
		status checkStatus
		detail string
	}{
		{[]clockReading{{"a", 0, ms}, {"b", 300 * ms, 301 * ms}, {"c", 50 * ms, 51 * ms}}, statusProblem, "b is at least 299ms ahead of a"},
		{[]clockReading{{"a", 0, ms}, {"slow", -900 * ms, 900 * ms}}, statusOK, "among 2 nodes"},
		{[]clockReading{{"a", -5001 * ms, -5000 * ms}, {"b", -5001 * ms, -5000 * ms}}, statusWarning, "at least 5s"},
	} {
		if f := checkClockSkew(c.clocks); f.Status != c.status || !strings.Contains(f.Detail, c.detail) {
			t.Errorf("%v: got %+v", c.clocks, f)
		}
	}
}
