package clitest

import (
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/lua"
	"github.com/sluice/sluice/sha"
)

// InstallLibrary installs this release's functions under another version and digest.
func InstallLibrary(t *testing.T, server *testredis.Server, version, digest string) {
	t.Helper()
	text := strings.NewReplacer(`"`+sha.Version+`"`, `"`+version+`"`, sha.Read().LibraryDigest, digest).Replace(lua.Library)
	if err := server.Admin.FunctionLoadReplace(t.Context(), text).Err(); err != nil {
		t.Fatal(err)
	}
}
