package main

import (
	"testing"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
)

func TestDurationsAreWrittenAsPeriodsAre(t *testing.T) {
	for text, ms := range map[string]string{"5M": "300000", " 30 s\r": "30000", "1h30m": "5400000", "1w": "604800000", "2 Days": "172800000"} {
		scriptctl.Run(t, "", "key once job --every", text).Expect(0, "every:"+ms)
	}
	for _, text := range []string{"", "30", "-1s", "1500us", "367d", "1h burst 2", "1 day in UTC"} {
		scriptctl.Run(t, "", "key once job --every", text).Expect(cli.ExitUsage, "such as 30s")
	}
}
