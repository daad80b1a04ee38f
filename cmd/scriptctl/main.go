// Scriptctl loads, inspects and runs Sluice's scripts, and operates what they guard.
package main

import (
	"context"
	"os"
	_ "time/tzdata" // a rule may name a time zone, and a container may have no zone database

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/cmd/scriptctl/internal/democmd"
	"github.com/sluice/sluice/cmd/scriptctl/internal/doctorcmd"
	"github.com/sluice/sluice/cmd/scriptctl/internal/keycmd"
	"github.com/sluice/sluice/cmd/scriptctl/internal/limitcmd"
	"github.com/sluice/sluice/cmd/scriptctl/internal/lockcmd"
	"github.com/sluice/sluice/cmd/scriptctl/internal/oncecmd"
	"github.com/sluice/sluice/cmd/scriptctl/internal/roomcmd"
	"github.com/sluice/sluice/cmd/scriptctl/internal/scriptcmd"
	"github.com/sluice/sluice/cmd/scriptctl/internal/servecmd"
	"github.com/sluice/sluice/cmd/scriptctl/internal/simulatecmd"
)

var groups = []cli.Group{
	democmd.NewCommands,
	doctorcmd.NewCommands,
	keycmd.NewCommands,
	limitcmd.NewCommands,
	lockcmd.NewCommands,
	oncecmd.NewCommands,
	roomcmd.NewCommands,
	scriptcmd.NewCommands,
	servecmd.NewCommands,
	simulatecmd.NewCommands,
}

func main() {
	app := &cli.App{Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr}
	os.Exit(app.Execute(context.Background(), os.Args[1:], groups...))
}
