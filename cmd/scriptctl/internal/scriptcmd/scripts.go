// Package scriptcmd implements the commands that list, print, export, load and run scripts.
package scriptcmd

import (
	"fmt"
	"io"
	"runtime"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/lua"
	"github.com/sluice/sluice/sha"
)

type app struct{ *cli.App }

// NewCommands is the cli.Group of this package.
func NewCommands(shared *cli.App) []*cobra.Command {
	a := &app{shared}
	return []*cobra.Command{
		a.newListCommand(), a.newShowCommand(), a.newDescribeCommand(), a.newShaCommand(), a.newExportCommand(), a.newVersionCommand(),
		a.newLoadCommand(), a.newVerifyCommand(), a.newRunCommand(),
	}
}

// findScript also takes a name as people type it, such as Token-Bucket or lua/token_bucket.lua.
func findScript(typed string) (*sha.Script, error) {
	name := strings.NewReplacer("-", "_", " ", "_").Replace(strings.ToLower(strings.TrimSpace(typed)))
	if script := sha.Read().Script(strings.TrimPrefix(strings.TrimSuffix(name, ".lua"), "lua/")); script != nil {
		return script, nil
	}
	var names []string
	for _, script := range sha.Read().Scripts {
		names = append(names, script.Name)
	}
	return nil, fmt.Errorf("no script is named %q: there are %s", typed, strings.Join(names, ", "))
}

func completeScript(_ *cobra.Command, args []string, _ string) (names []string, _ cobra.ShellCompDirective) {
	if len(args) == 0 {
		for _, script := range sha.Read().Scripts {
			names = append(names, cobra.CompletionWithDesc(script.Name, script.Summary))
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

func listOperationNames(script *sha.Script) (names []string) {
	for _, op := range script.Operations {
		names = append(names, op.Name)
	}
	return names
}

func (a *app) newListCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "list",
		Short: "List the scripts",
		Args:  cli.RequireArgs(0, 0),
		RunE: func(*cobra.Command, []string) error {
			var entries []map[string]any
			rows := [][]any{{"SCRIPT", "SHA-1", "SUMMARY"}}
			for _, script := range sha.Read().Scripts {
				entries = append(entries, map[string]any{
					"name": script.Name, "sha1": script.SHA1, "summary": script.Summary, "operations": listOperationNames(script),
				})
				rows = append(rows, []any{script.Name, script.SHA1, script.Summary})
			}
			return a.Print(entries, rows...)
		},
	}
}

func (a *app) newShowCommand() *cobra.Command {
	return a.newScriptTextCommand("show", "Print a script's Lua", func(script *sha.Script) (string, any, error) {
		source, err := lua.Source(script.Name)
		return source, map[string]string{"name": script.Name, "sha1": script.SHA1, "source": source}, err
	})
}

func (a *app) newDescribeCommand() *cobra.Command {
	return a.newScriptTextCommand("describe", "Explain a script's keys, operations, arguments and replies",
		func(script *sha.Script) (string, any, error) { return script.Describe(), script, nil })
}

// newScriptTextCommand prints what render says of one script: its text for people, or its value as JSON.
func (a *app) newScriptTextCommand(name, summary string, render func(*sha.Script) (text string, value any, err error)) *cobra.Command {
	return &cobra.Command{
		Use:               name + " SCRIPT",
		Short:             summary,
		Args:              cli.RequireArgs(1, 1),
		ValidArgsFunction: completeScript,
		RunE: func(_ *cobra.Command, args []string) error {
			script, err := findScript(args[0])
			if err != nil {
				return err
			}
			text, value, err := render(script)
			if err != nil {
				return err
			}
			if a.JSON {
				return a.Print(value)
			}
			_, err = io.WriteString(a.Stdout, text)
			return err
		},
	}
}

func (a *app) newShaCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "sha [SCRIPT]",
		Short:             "Print the SHA-1 that EVALSHA takes, of one script or of all",
		Args:              cli.RequireArgs(0, 1),
		ValidArgsFunction: completeScript,
		RunE: func(_ *cobra.Command, args []string) error {
			if len(args) == 1 {
				script, err := findScript(args[0])
				if err != nil {
					return err
				}
				return a.Print(map[string]string{script.Name: script.SHA1}, []any{script.SHA1})
			}
			digests := map[string]string{}
			var rows [][]any
			for _, script := range sha.Read().Scripts {
				digests[script.Name] = script.SHA1
				rows = append(rows, []any{script.SHA1, script.Name + ".lua"}) // as sha1sum --check reads it
			}
			return a.Print(digests, rows...)
		},
	}
}

func (a *app) newVersionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the release, and the digest of its function library",
		Args:  cli.RequireArgs(0, 0),
		RunE: func(*cobra.Command, []string) error {
			digest := sha.Read().LibraryDigest
			return a.Print(map[string]string{"version": sha.Version, "library_digest": digest, "go": runtime.Version()},
				[]any{"scriptctl", sha.Version}, []any{"library", digest}, []any{"built with", runtime.Version()})
		},
	}
}
