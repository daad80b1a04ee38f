package roomcmd

import (
	"bufio"
	"context"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/clitest"
	"github.com/sluice/sluice/internal/testredis"
	"github.com/sluice/sluice/waitroom"
)

var scriptctl = clitest.NewRunner(NewCommands)

// startBusyRoom has ada inside, and bo and cy waiting.
func startBusyRoom(t *testing.T) (*testredis.Server, *waitroom.Room) {
	server := testredis.Start(t)
	room, err := waitroom.New(server.Client(), "tickets", waitroom.Config{Capacity: 1})
	if err != nil {
		t.Fatal(err)
	}
	for _, visitor := range []string{"ada", "bo", "cy"} {
		if _, err := room.Join(t.Context(), visitor); err != nil {
			t.Fatal(err)
		}
	}
	return server, room
}

func TestRoomIsOperated(t *testing.T) {
	server, room := startBusyRoom(t)
	url := server.URL()
	scriptctl.Run(t, url, "room show tickets").Expect(0, "mode open", "inside 1", "waiting 2", "capacity 1, from the config")
	scriptctl.Run(t, url, "room set tickets --capacity 5 --rate", " 200 / Min ").
		Expect(0, "5, set by an operator (the config says 1)", "200 per 1m0s, set by an operator (the config says no limit)")
	scriptctl.Run(t, url, "room set tickets --rate", "2k per 10 minutes").Expect(0, "2000 per 10m0s")
	scriptctl.Run(t, url, "room set tickets --rate", "200/m burst 5").Expect(cli.ExitUsage, "like 200/m")
	scriptctl.Run(t, url, "room pause tickets").Expect(0, "mode paused")
	scriptctl.Run(t, url, "room admit tickets cy").Expect(0, "cy is inside for 10m0s")
	scriptctl.Run(t, url, "room remove tickets ada").Expect(0, "ada is removed")
	scriptctl.Run(t, url, "room remove tickets ada").Expect(cli.ExitRefused, "no queue position")
	var report roomReport
	scriptctl.Run(t, url, "--json room resume tickets").Expect(0).DecodeJSON(&report)
	if report.Inside != 1 || report.Waiting != 1 || report.Capacity != 5 || report.CapacityFrom != "operator" || report.Configured.Capacity != 1 {
		t.Errorf("got %+v", report)
	}
	if ticket, err := room.Join(t.Context(), "bo"); ticket.State != waitroom.Admitted {
		t.Errorf("bo: %+v, %v", ticket, err)
	}
	scriptctl.Run(t, url, "room set tickets --capacity config --rate none").Expect(0, "1, from the config", "no limit, set by an operator")
	scriptctl.Run(t, url, "room reset tickets").Expect(0, "inside 0", "waiting 0")
	scriptctl.Run(t, url, "room close tickets").Expect(0, "mode closed")
	scriptctl.Run(t, url, "room admit tickets cy").Expect(cli.ExitRefused, "closed")
	scriptctl.Run(t, url, "room delete tickets").Expect(0, "not in use", "mode open")
	scriptctl.Run(t, url, "room show", "a\x1b[2J").Expect(0, `a\x1b[2J`).ExpectAbsent("\x1b")
	if keys := server.Admin.DBSize(t.Context()).Val(); keys != 0 {
		t.Errorf("%d keys are left", keys)
	}
}

func TestRoomSetRefusesMistakesBeforeConnecting(t *testing.T) {
	for flags, problem := range map[string]string{
		"":                          "needs --capacity or --rate",
		"--capacity many":           "whole number",
		"--capacity 0":              "Capacity must be",
		"--capacity 5 --rate 200":   "like 200/m",
		"--capacity 5 --rate 0/m":   "like 200/m",
		"--capacity 5 --rate 5/48h": "RatePeriod must be",
	} {
		scriptctl.Run(t, "", "room set tickets "+flags).Expect(cli.ExitUsage, problem)
	}
}

func TestRoomIsWatchedLive(t *testing.T) {
	server, room := startBusyRoom(t)
	ctx, stop := context.WithTimeout(t.Context(), 30*time.Second)
	defer stop()
	output, stdout := io.Pipe()
	status := make(chan int, 1)
	go func() {
		defer stdout.Close()
		status <- scriptctl.Execute(ctx, strings.Fields("--url "+server.URL()+" room show tickets --watch --interval 5ms"), nil, stdout, io.Discard)
	}()
	sawPause := false
	for lines := bufio.NewScanner(output); lines.Scan(); {
		if strings.HasSuffix(lines.Text(), "open") {
			if _, err := room.Pause(t.Context()); err != nil {
				t.Fatal(err)
			}
		} else if strings.HasSuffix(lines.Text(), "paused") {
			sawPause = true
			stop()
		}
	}
	if exit := <-status; exit != 0 || !sawPause {
		t.Errorf("status %d; saw the pause: %t", exit, sawPause)
	}
}
