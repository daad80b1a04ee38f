// Package democmd implements "scriptctl demo".
package democmd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/loader"
)

type app struct{ *cli.App }

// NewCommands is the cli.Group of this package.
func NewCommands(shared *cli.App) []*cobra.Command {
	a := &app{shared}
	return []*cobra.Command{a.newDemoCommand()}
}

// A scene shows one family at work, through the real scripts, and leaves no key behind.
type scene struct {
	name string
	play func(ctx context.Context, out io.Writer, client *loader.Client) error
}

var scenes = []scene{
	{"limits", playLimits},
	{"locks", playLocks},
	{"duplicates", playDuplicates},
	{"room", playRoom},
}

func (a *app) newDemoCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "demo [SCENE...]",
		Short: "Watch the scripts decide, on an embedded server unless one is given",
		RunE: func(cmd *cobra.Command, sceneNames []string) error {
			if a.JSON {
				return errors.New("demo draws for people, and has no JSON form")
			}
			for i, name := range sceneNames {
				if sceneNames[i] = strings.ToLower(name); !slices.Contains(cmd.ValidArgs, sceneNames[i]) {
					return fmt.Errorf("no scene is named %q: there are %s", name, strings.Join(cmd.ValidArgs, ", "))
				}
			}
			client, stop, err := a.NewScratchClient(cmd.Context(), "demo")
			if err != nil {
				return err
			}
			defer stop()
			for _, scene := range scenes {
				if len(sceneNames) > 0 && !slices.Contains(sceneNames, scene.name) {
					continue
				}
				if err := scene.play(cmd.Context(), a.Stdout, client); err != nil {
					return cli.ClassifyError(err)
				}
				fmt.Fprintln(a.Stdout)
			}
			return nil
		},
	}
	for _, scene := range scenes {
		command.ValidArgs = append(command.ValidArgs, scene.name)
	}
	return command
}
