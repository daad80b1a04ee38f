package scriptcmd

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/sha"
)

func (a *app) newLoadCommand() *cobra.Command {
	var functions, force bool
	command := &cobra.Command{
		Use:   "load",
		Short: "Load every script on every master",
		Args:  cli.RequireArgs(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			if force && !functions {
				return errors.New("--force requires --functions")
			}
			client, err := a.Connect(cmd.Context())
			if err != nil {
				return err
			}
			scripts, err := client.Load(cmd.Context())
			var libraries []loader.LibraryStatus
			if functions && err == nil {
				libraries, err = client.LoadFunctions(cmd.Context(), force)
			}
			if printErr := a.printNodes(scripts, libraries); printErr != nil {
				return printErr
			}
			if errors.Is(err, loader.ErrLibraryConflict) {
				return cli.ExitError{Status: cli.ExitRefused, Err: fmt.Errorf("%w; --force replaces it with %s", err, sha.Version)}
			}
			return cli.ClassifyError(err)
		},
	}
	command.Flags().BoolVar(&functions, "functions", false, "also install the function library, for FCALL")
	command.Flags().BoolVar(&force, "force", false, "replace a library that is newer, or another build of this release")
	return command
}

func (a *app) newVerifyCommand() *cobra.Command {
	var functions bool
	command := &cobra.Command{
		Use:   "verify",
		Short: "Check that every master has this release's scripts",
		Long:  "The exit status is 1 if a master lacks a script, or has a function library other than this release's.",
		Args:  cli.RequireArgs(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			client, err := a.Connect(cmd.Context())
			if err != nil {
				return err
			}
			var scripts []loader.NodeStatus
			libraries, err := client.VerifyFunctions(cmd.Context())
			if !functions {
				// A user of EVALSHA need not have permission for FCALL, so only the scripts' error counts.
				scripts, err = client.Verify(cmd.Context())
			}
			if err := cmp.Or(a.printNodes(scripts, libraries), cli.ClassifyError(err)); err != nil {
				return err
			}
			for _, node := range scripts {
				if len(node.Missing) > 0 {
					return cli.ExitError{Status: cli.ExitRefused, Err: errors.New("scripts are missing: scriptctl load loads them")}
				}
			}
			for _, node := range libraries {
				if node.State != loader.LibraryCurrent && (functions || node.Installed()) {
					return cli.ExitError{Status: cli.ExitRefused, Err: fmt.Errorf("the function library on %s is %s", cli.FormatNodeAddress(node.Address), node.State)}
				}
			}
			return nil
		},
	}
	command.Flags().BoolVar(&functions, "functions", false, "require the function library, and not the scripts")
	return command
}

type nodeReport struct {
	Node    string         `json:"node"`
	Missing []string       `json:"missing,omitzero"`
	Library *libraryReport `json:"library,omitempty"`
	Error   string         `json:"error,omitempty"`
}

type libraryReport struct {
	State   loader.LibraryState `json:"state"`
	Version string              `json:"version,omitempty"`
	Digest  string              `json:"digest,omitempty"`
}

// printNodes prints a row for each node that either list names.
func (a *app) printNodes(scripts []loader.NodeStatus, libraries []loader.LibraryStatus) error {
	reports, rows, indexes := []nodeReport{}, [][]any{{"NODE", "SCRIPTS", "FUNCTIONS"}}, map[string]int{}
	getEntry := func(address string) (*nodeReport, []any) {
		if _, known := indexes[address]; !known {
			indexes[address] = len(reports)
			reports, rows = append(reports, nodeReport{Node: cli.FormatNodeAddress(address)}), append(rows, []any{cli.FormatNodeAddress(address), "-", "-"})
		}
		return &reports[indexes[address]], rows[indexes[address]+1]
	}
	for _, node := range scripts {
		report, row := getEntry(node.Address)
		if node.Err != nil {
			report.Error, row[1] = node.Err.Error(), "unknown"
			continue
		}
		report.Missing, row[1] = append([]string{}, node.Missing...), fmt.Sprintf("all %d", len(sha.Read().Scripts))
		if len(node.Missing) == len(sha.Read().Scripts) {
			row[1] = "none"
		} else if len(node.Missing) > 0 {
			row[1] = "missing " + strings.Join(node.Missing, ", ")
		}
	}
	for _, node := range libraries {
		report, row := getEntry(node.Address)
		if node.Err != nil && scripts == nil {
			report.Error = node.Err.Error()
		}
		report.Library, row[2] = &libraryReport{node.State, node.Version, node.Digest}, node.State
		if node.Version != "" {
			row[2] = fmt.Sprintf("%s (%s, %.8s)", node.State, node.Version, node.Digest)
		}
	}
	return a.Print(reports, rows...)
}
