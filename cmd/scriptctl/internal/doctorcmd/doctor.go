// Package doctorcmd implements "scriptctl doctor".
package doctorcmd

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"
	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/loader"
)

type app struct{ *cli.App }

// NewCommands is the cli.Group of this package.
func NewCommands(shared *cli.App) []*cobra.Command {
	a := &app{shared}
	return []*cobra.Command{a.newDoctorCommand()}
}

// A finding is the result of one check on one node.
type finding struct {
	Node   string      `json:"node"`
	Check  string      `json:"check"`
	Status checkStatus `json:"status"`
	Detail string      `json:"detail"`
	Fix    string      `json:"fix,omitempty"`
}

type checkStatus string

const (
	statusOK      checkStatus = "ok"
	statusUnknown checkStatus = "unknown" // the server does not say, which is no failure
	statusWarning checkStatus = "warning"
	statusProblem checkStatus = "problem"
)

const checkConnection, checkRights = "connection", "rights"

func (a *app) newDoctorCommand() *cobra.Command {
	var onlyACL bool
	command := &cobra.Command{
		Use:   "doctor",
		Short: "Check each node's eviction policy, rights, clock and scripts, and say how to fix them",
		Long: `Rights are those of the user in the URL, so log in as your service does. They are tried on one key under the prefix,
which is gone within a second. The exit status is 1 if there is a problem; a warning or an unknown is none.`,
		Args: cli.RequireArgs(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			if onlyACL {
				return a.Print(a.buildLeastACL(), []any{strings.Join(a.buildLeastACL(), " ")})
			}
			client, err := a.Connect(cmd.Context())
			if err != nil {
				return err
			}
			findings, err := a.examineNodes(cmd.Context(), client)
			if err != nil {
				return err
			}
			return a.printFindings(findings)
		},
	}
	command.Flags().BoolVar(&onlyACL, "acl", false, "only print the least ACL that works, without connecting")
	return command
}

// examineNodes checks replicas too for what will matter once they are promoted.
func (a *app) examineNodes(ctx context.Context, client *loader.Client) ([]finding, error) {
	masters, err := a.ListMasters(ctx)
	if err != nil {
		return nil, err
	}
	scripts, _ := client.Verify(ctx) // each status has its own error
	libraries, _ := client.VerifyFunctions(ctx)

	var mu sync.Mutex
	var findings []finding
	var clocks []clockReading
	examineNode := func(ctx context.Context, node *redis.Client) error {
		address := node.Options().Addr
		var found []finding
		clock, err := readClock(ctx, node)
		if _, answered := errors.AsType[redis.Error](err); err != nil && !answered {
			found = []finding{{Check: checkConnection, Status: statusProblem, Detail: err.Error(), Fix: "Make the address that the node announces reachable from here, or bring it back."}}
		} else if found = append(found, checkEviction(ctx, node)); slices.Contains(masters, node) {
			found = append(found, a.probeRights(ctx, node)...)
			found = append(found, checkScripts(address, scripts, libraries)...)
		}
		mu.Lock()
		defer mu.Unlock()
		for _, f := range found {
			f.Node = cli.FormatNodeAddress(address)
			findings = append(findings, f)
		}
		if err == nil {
			clocks = append(clocks, clock)
		}
		return nil
	}
	if nodes, ok := a.Redis.(*redis.ClusterClient); ok {
		err = nodes.ForEachShard(ctx, examineNode)
	} else {
		err = examineNode(ctx, masters[0])
	}
	slices.SortStableFunc(findings, func(x, y finding) int { return strings.Compare(x.Node, y.Node) })
	return append(findings, checkClockSkew(clocks)), cli.ClassifyError(err)
}

func (a *app) printFindings(findings []finding) error {
	rows := [][]any{{"NODE", "CHECK", "STATUS", "DETAIL"}}
	var fixes []string
	var exitErr error
	report := map[string]any{"findings": findings}
	for _, f := range findings {
		rows = append(rows, []any{f.Node, f.Check, f.Status, f.Detail})
		if fix := f.Check + ": " + f.Fix; f.Fix != "" && !slices.Contains(fixes, fix) {
			fixes = append(fixes, fix)
		}
		if f.Check == checkRights && f.Fix != "" {
			report["acl"] = a.buildLeastACL()
		}
		if f.Check == checkConnection {
			exitErr = cli.ExitError{Status: cli.ExitRedis}
		} else if f.Status == statusProblem && exitErr == nil {
			exitErr = cli.ErrRefused
		}
	}
	if err := a.Print(report, rows...); err != nil || a.JSON {
		return errors.Join(err, exitErr)
	}
	for _, fix := range fixes {
		fmt.Fprintf(a.Stdout, "\n%s\n", fix)
	}
	if report["acl"] != nil {
		fmt.Fprintf(a.Stdout, "\nThe least ACL that works:\n  ACL SETUSER <name> on ><password> %s\n", cli.QuoteUnprintable(strings.Join(a.buildLeastACL(), " ")))
	}
	return exitErr
}
