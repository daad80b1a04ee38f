package democmd

import (
	"strings"
	"testing"

	"github.com/sluice/sluice/cmd/scriptctl/internal/clitest"
	"github.com/sluice/sluice/internal/testredis"
)

var scriptctl = clitest.NewRunner(NewCommands)

func TestLockDemo(t *testing.T) {
	server := testredis.Start(t)
	scriptctl.Run(t, server.URL(), "demo locks").Expect(0, "di waits at position 3", "cy wakes and is told: sluice: the lock was lost")
	if keys := server.Admin.Keys(t.Context(), "*").Val(); len(keys) > 0 {
		t.Errorf("the demo left %q", keys)
	}
}

func TestRoomDemoKeepsCapacityAndLeavesNoKey(t *testing.T) {
	server := testredis.Start(t)
	result := scriptctl.Run(t, server.URL(), "demo room").Expect(0, "ada ███████ leaves early")
	if _, totals, _ := strings.Cut(result.Stdout, "\ninside"); !strings.Contains(totals, "2") || strings.Trim(totals, " 012\n") != "" {
		t.Errorf("inside: %s", totals)
	}
	if keys := server.Admin.DBSize(t.Context()).Val(); keys != 0 {
		t.Errorf("%d keys are left", keys)
	}
}

func TestDuplicatesDemoChargesOnceAndLeavesNoKey(t *testing.T) {
	server := testredis.Start(t)
	for _, url := range []string{server.URL(), ""} {
		scriptctl.Run(t, url, "demo duplicates").Expect(0, "during a retry error", "retry charged: receipt 1", "replayed: receipt 1", "amount error", "charged 1 time(s)")
	}
	if keyCount := server.Admin.DBSize(t.Context()).Val(); keyCount != 0 {
		t.Errorf("%d keys remain", keyCount)
	}
}
