package scriptcmd

import (
	"testing"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/clitest"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/sha"
)

func TestLoadAndVerifyReachEveryMaster(t *testing.T) {
	t.Parallel()
	masters := testredis.StartCluster(t, false).Masters
	url := masters[0].URL()
	scriptctl.Run(t, url, "verify").Expect(cli.ExitRefused, masters[0].Addr+" none", "scripts are missing")
	scriptctl.Run(t, url, "load").Expect(0, masters[0].Addr, masters[1].Addr, masters[2].Addr)
	scriptctl.Run(t, url, "verify").Expect(0)

	masters[2].Admin.ScriptFlush(t.Context())
	var nodes []nodeReport
	scriptctl.Run(t, url, "verify --json").Expect(cli.ExitRefused).DecodeJSON(&nodes)
	for _, node := range nodes {
		if (len(node.Missing) > 0) != (node.Node == masters[2].Addr) {
			t.Errorf("got %+v", node)
		}
	}

	// These keys are on three different masters.
	for _, key := range []string{"a", "b", "c"} {
		scriptctl.Run(t, url, "run fixed_window "+key+" , TAKE 1 60000").Expect(0)
		scriptctl.Run(t, url+","+masters[1].Addr, "run fixed_window "+key+" , TAKE 1 60000").Expect(cli.ExitRefused)
	}
	scriptctl.Run(t, url, "verify").Expect(cli.ExitRefused, masters[2].Addr+" missing dedupe,")
	scriptctl.Run(t, url, "run fixed_window a b , TAKE 1 60000").Expect(cli.ExitUsage, "share a cluster slot")

	if masters[0].Has("fcall") {
		clitest.InstallLibrary(t, masters[1], "99.0.0", "other")
		scriptctl.Run(t, url, "load --functions").Expect(cli.ExitRefused, "newer")
		if len(masters[0].Admin.Do(t.Context(), "function", "list").Val().([]any)) > 0 {
			t.Error("a refused load changed another master")
		}
		scriptctl.Run(t, url, "load --functions --force").Expect(0)
		scriptctl.Run(t, url, "verify --functions").Expect(0).ExpectAbsent("absent")
	}

	masters[2].Kill()
	scriptctl.Run(t, url, "verify").Expect(cli.ExitRedis, masters[2].Addr+" unknown")
}

func TestOnlyAnOlderLibraryIsReplacedWithoutForce(t *testing.T) {
	t.Parallel()
	server := testredis.Start(t)
	url := server.URL()
	scriptctl.Run(t, url, "load --force").Expect(cli.ExitUsage)
	if !server.Has("fcall") {
		scriptctl.Run(t, url, "load --functions").Expect(cli.ExitRedis, "no Redis Functions")
		scriptctl.Run(t, url, "verify --functions").Expect(cli.ExitRefused, "unsupported")
		scriptctl.Run(t, url, "verify").Expect(0)
		return
	}
	scriptctl.Run(t, url, "verify --functions").Expect(cli.ExitRefused, "absent")
	scriptctl.Run(t, url, "load --functions").Expect(0, "current")
	scriptctl.Run(t, url, "load --functions").Expect(0, "current")
	if err := server.Admin.FCall(t.Context(), "sluice_token_bucket", []string{"k"}, "TAKE", 1, 60000).Err(); err != nil {
		t.Fatal(err)
	}
	scriptctl.Run(t, url, "run token_bucket k , TAKE 1 60000").Expect(cli.ExitRefused)

	clitest.InstallLibrary(t, server, "0.0.10", "other")
	scriptctl.Run(t, url, "verify").Expect(cli.ExitRefused, "older")
	scriptctl.Run(t, url, "load --functions").Expect(0, "current")

	for version, state := range map[string]string{"10.0.0": "newer", sha.Version: "different", "nightly": "different"} {
		clitest.InstallLibrary(t, server, version, "other")
		scriptctl.Run(t, url, "load --functions").Expect(cli.ExitRefused, state, "--force")
		scriptctl.Run(t, url, "verify --functions").Expect(cli.ExitRefused, state+" ("+version)
		scriptctl.Run(t, url, "load --functions --force").Expect(0)
		scriptctl.Run(t, url, "verify --functions").Expect(0)
	}

	server.Admin.FunctionLoadReplace(t.Context(), "#!lua name=sluice\nredis.register_function('mine', function() return 1 end)")
	scriptctl.Run(t, url, "load --functions").Expect(cli.ExitRefused, "the name sluice is taken")
}
