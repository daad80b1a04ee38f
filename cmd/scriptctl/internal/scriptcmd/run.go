package scriptcmd

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/sha"
)

func (a *app) newRunCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "run SCRIPT KEY... , OPERATION [ARGUMENT...]",
		Short: "Run a script, and name the fields of its reply",
		Long: `Runs a script with keys and arguments as redis-cli --eval takes them. Keys are used as given, without the prefix.
The exit status is 1 if any item was refused. After --, no word is a flag.`,
		Example:           "  scriptctl run token_bucket user:42 , TAKE 100 60000 BURST 20",
		ValidArgsFunction: completeRun,
		RunE: func(cmd *cobra.Command, args []string) error {
			words, err := extractLongFlags(cmd, args)
			if err != nil {
				return err
			}
			if isHelpRequested, _ := cmd.Flags().GetBool("help"); isHelpRequested {
				return cmd.Help()
			}
			if err := cli.RejectEmptyFlags(cmd, words); err != nil { // it ran before those flags were set
				return err
			}
			call, err := parseInvocation(cmd, words)
			if err != nil {
				return err
			}
			client, err := a.Connect(cmd.Context())
			if err != nil {
				return err
			}
			reply, err := client.Call(cmd.Context(), call.script.Name, call.keys, cli.ToArguments(call.args)...)
			if err != nil {
				return cli.ClassifyError(err)
			}
			return a.printReply(call, call.nameFields(reply))
		},
	}
	command.Flags().SetInterspersed(false) // or -500 would be a flag
	return command
}

// extractLongFlags sets the flags that stand among the script's words, and returns those words.
func extractLongFlags(cmd *cobra.Command, args []string) (words []string, err error) {
	if cmd.ArgsLenAtDash() == 0 {
		return args, nil
	}
	for len(args) > 0 {
		name, isFlag := strings.CutPrefix(args[0], "--")
		length := 1
		switch flag := cmd.Flags().Lookup(name); {
		case !isFlag:
			words, args = append(words, args[0]), args[1:]
			continue
		case name == "":
			return append(words, args[1:]...), nil
		case flag != nil && flag.NoOptDefVal == "":
			length = min(2, len(args))
		}
		if err := cmd.Flags().Parse(args[:length]); err != nil {
			return nil, err
		}
		args = args[length:]
	}
	return words, nil
}

// An invocation is one call of a script. args starts with the operation.
type invocation struct {
	script     *sha.Script
	operation  *sha.Operation
	keys, args []string
}

func parseInvocation(cmd *cobra.Command, words []string) (call invocation, err error) {
	if len(words) == 0 {
		return call, fmt.Errorf("usage: %s", cmd.UseLine())
	}
	if call.script, err = findScript(words[0]); err != nil {
		return call, err
	}
	comma := slices.Index(words, ",")
	if comma < 2 || comma == len(words)-1 {
		return call, fmt.Errorf("give keys, a comma with a space on each side, and an operation: scriptctl run %s %s",
			call.script.Name, call.script.Example)
	}
	call.keys, call.args = words[1:comma], words[comma+1:]
	if call.operation = call.script.Operation(call.args[0]); call.operation == nil {
		return call, fmt.Errorf("%s has no operation %q: it has %s",
			call.script.Name, call.args[0], strings.Join(listOperationNames(call.script), ", "))
	}
	return call, nil
}
