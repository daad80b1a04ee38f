package scriptcmd

import (
	"crypto/sha1"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/clitest"
	"github.com/sluice/sluice/cmd/scriptctl/internal/keycmd"
	"github.com/sluice/sluice/lua"
	"github.com/sluice/sluice/sha"
)

var scriptctl = clitest.NewRunner(NewCommands, keycmd.NewCommands)

func TestShowPrintsTheBytesThatShaNames(t *testing.T) {
	for _, script := range sha.Read().Scripts {
		source := scriptctl.Run(t, "", "show "+script.Name).Expect(0).Stdout
		digest := fmt.Sprintf("%x", sha1.Sum([]byte(source)))
		if got := scriptctl.Run(t, "", "sha "+script.Name).Expect(0).Stdout; got != digest+"\n" {
			t.Errorf("%s: sha says %q, and the text has %s", script.Name, got, digest)
		}
		scriptctl.Run(t, "", "sha").Expect(0, digest+" "+script.Name+".lua")
		scriptctl.Run(t, "", "list").Expect(0, script.Name+" "+digest)
	}
}

func TestDescribeAndVersion(t *testing.T) {
	scriptctl.Run(t, "", "describe Token-Bucket").Expect(0, "TAKE <limit> <period_ms>")
	scriptctl.Run(t, "", "describe bucket").Expect(cli.ExitUsage, "there are", "token_bucket")
	var script sha.Script
	if scriptctl.Run(t, "", "describe lua/sliding_log.lua --json").Expect(0).DecodeJSON(&script); script.Operation("PEEK") == nil {
		t.Errorf("no PEEK in %+v", script)
	}
	scriptctl.Run(t, "", "version").Expect(0, sha.Version, sha.Read().LibraryDigest)
}

func TestExportWritesWhatIsEmbedded(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "vendor", "sluice")
	scriptctl.Run(t, "", "export", dir).Expect(0)
	scriptctl.Run(t, "", "export", dir).Expect(0, "manifest.json")
	expected := map[string]string{"manifest.json": sha.JSON, "library/sluice.lua": lua.Library}
	for _, script := range sha.Read().Scripts {
		expected[script.Name+".lua"], _ = lua.Source(script.Name)
	}
	for name, text := range expected {
		if got, err := os.ReadFile(filepath.Join(dir, name)); err != nil || string(got) != text {
			t.Errorf("%s differs: %v", name, err)
		}
	}
	scriptctl.Run(t, "", "export", filepath.Join(dir, "manifest.json")).Expect(cli.ExitUsage, "not a directory")
	scriptctl.Run(t, "", "export", "").Expect(cli.ExitUsage)
}
