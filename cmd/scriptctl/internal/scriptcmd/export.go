package scriptcmd

import (
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/lua"
	"github.com/sluice/sluice/sha"
)

func (a *app) newExportCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "export DIR",
		Short:             "Write the scripts, the function library and the manifest, for vendoring",
		Long:              "Writes NAME.lua for each script, library/sluice.lua and manifest.json. Files of those names are replaced, and all others are left alone.",
		Args:              cli.RequireArgs(1, 1),
		ValidArgsFunction: cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs),
		RunE: func(_ *cobra.Command, args []string) (err error) {
			files := map[string]string{"manifest.json": sha.JSON, "library/sluice.lua": lua.Library}
			for _, script := range sha.Read().Scripts {
				if files[script.Name+".lua"], err = lua.Source(script.Name); err != nil {
					return err
				}
			}
			// On its own first, so that an empty name is an error and not the working directory.
			if err := os.MkdirAll(args[0], 0o777); err != nil {
				return err
			}
			if err := os.MkdirAll(filepath.Join(args[0], "library"), 0o777); err != nil {
				return err
			}
			var paths []string
			var rows [][]any
			for _, name := range slices.Sorted(maps.Keys(files)) {
				path := filepath.Join(args[0], name)
				if err := os.WriteFile(path, []byte(files[name]), 0o666); err != nil {
					return err
				}
				paths, rows = append(paths, path), append(rows, []any{path})
			}
			return a.Print(paths, rows...)
		},
	}
}
