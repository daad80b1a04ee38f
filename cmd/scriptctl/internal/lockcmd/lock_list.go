package lockcmd

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/lock"
)

func (a *app) newListCommand() *cobra.Command {
	return &cobra.Command{
		Use: "list [NAME-PREFIX]", Short: "List the locks that have a holder or a waiter, each with its oldest holder",
		Args: cli.RequireArgs(0, 1), ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			client, err := a.Connect(cmd.Context())
			if err != nil {
				return err
			}
			namePrefix := append(args, "")[0]
			locks, err := lock.List(cmd.Context(), client, namePrefix)
			if err != nil {
				return cli.ClassifyError(err)
			}
			if len(locks) == 0 {
				return a.Print(locks, []any{"no lock has a holder or a waiter"})
			}
			rows := [][]any{{"NAME", "HOLDERS", "WAITERS", "MODE", "HOST", "PID", "HELD FOR", "LABEL"}}
			for _, listed := range locks {
				holder, heldFor := lock.Party{}, any("-")
				if len(listed.Holders) > 0 {
					holder = listed.Holders[0]
					heldFor = listed.Now.Sub(holder.Since).Round(time.Second)
				}
				rows = append(rows, []any{
					listed.Name, listed.HolderCount, listed.WaiterCount,
					formatOptional(holder.Mode), formatOptional(holder.Host), formatOptional(holder.PID), heldFor, holder.Label,
				})
			}
			return a.Print(locks, rows...)
		},
	}
}
