package main

import (
	"testing"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/clitest"
)

func TestUnknownCommandsAreUsageErrorsAtEveryLevel(t *testing.T) {
	for _, line := range []string{"frobnicate", "help frobnicate", "list extra", "--frobnicate", "show", "demo frobnicate"} {
		scriptctl.Run(t, "", line).Expect(cli.ExitUsage)
	}
	for _, group := range cli.NewRootCommand(&cli.App{}, groups...).Commands() {
		if group.HasSubCommands() && !group.Runnable() {
			scriptctl.Run(t, "", group.Name()+" frobnicate --wait 1s").Expect(cli.ExitUsage, `no command "frobnicate"`)
			scriptctl.Run(t, "", group.Name()).Expect(cli.ExitUsage, "needs one of")
		}
	}
	scriptctl.Run(t, "", "completion csh").Expect(cli.ExitUsage, `no command "csh"`)
	scriptctl.Run(t, "", "verfy").Expect(cli.ExitUsage, "did you mean verify")
	scriptctl.Run(t, "", "demo Room lock").Expect(cli.ExitUsage, `"lock": there are limits, locks, duplicates, room`)
	scriptctl.Run(t, "", "DESCRIBE", "Token Bucket").Expect(0, "BURST")
	scriptctl.Run(t, "", "").Expect(0, "Available Commands")
	scriptctl.Run(t, "", "help run").Expect(0, "redis-cli --eval")
}

func TestShellCompletion(t *testing.T) {
	for _, shell := range []string{"bash", "zsh", "fish", "powershell"} {
		scriptctl.Run(t, "", "completion "+shell).Expect(0, "scriptctl")
	}
	scriptctl.Run(t, "", "__complete describe", "").Expect(0, "token_bucket A steady rate")
	scriptctl.Run(t, "", "__complete run leaky_bucket k ,", "").Expect(0, "TAKE", "PEEK").ExpectAbsent("REFUND")
	scriptctl.Run(t, "", "__complete run token_bucket k , take 1 1000", "").Expect(0, "BURST", "COST")
	scriptctl.Run(t, "", "__complete run token_bucket k , take 1 1000 refill", "").Expect(0, "INTERVAL").ExpectAbsent("COST")
}

func TestJSONHasNoControlCharacters(t *testing.T) {
	const name = "é\x1b\x7f\u009b2J"
	var keys []string
	if scriptctl.Run(t, "", "--json key lock", name).ExpectAbsent("\x1b").ExpectAbsent("\x7f").ExpectAbsent("\u009b").DecodeJSON(&keys); keys[0] != "sluice:lock:"+name {
		t.Errorf("got %q", keys)
	}
}

var scriptctl = clitest.NewRunner(groups...)
