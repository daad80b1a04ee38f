package scriptcmd

import (
	"slices"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/sha"
)

// completeRun offers the scripts, then the operations, then an operation's keywords and their choices.
func completeRun(cmd *cobra.Command, args []string, typed string) (words []string, _ cobra.ShellCompDirective) {
	if len(args) == 0 {
		return completeScript(cmd, args, typed)
	}
	script, _ := findScript(args[0])
	comma := slices.Index(args, ",")
	switch {
	case script == nil || comma < 0:
	case comma == len(args)-1:
		for _, op := range script.Operations {
			words = append(words, cobra.CompletionWithDesc(op.Name, script.Usage(op)))
		}
	default:
		op, previous := script.Operation(args[comma+1]), script.Keyword(args[len(args)-1])
		if previous != nil && previous.Kind != sha.Flag && previous.Kind != sha.Trailer {
			words = previous.Choices
		} else if op != nil && len(args)-comma-2 >= len(op.Required) {
			for _, name := range op.Options {
				words = append(words, script.Argument(name).Keyword)
			}
		}
	}
	return words, cobra.ShellCompDirectiveNoFileComp
}
