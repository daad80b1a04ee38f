package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
)

func init() { cobra.EnableCaseInsensitive = true } // as Redis's commands and the scripts' operations are

// rejectUnknownCommands makes a mistyped subcommand a usage error at every level. Cobra would print help and succeed.
func rejectUnknownCommands(root *cobra.Command) {
	root.InitDefaultCompletionCmd()
	root.InitDefaultHelpCmd()
	help, _, _ := root.Find([]string{"help"})
	help.Args = func(_ *cobra.Command, topic []string) error {
		found, rest, err := root.Find(topic)
		if err == nil && len(rest) > 0 {
			err = newUnknownCommandError(found, rest[0])
		}
		return err
	}
	var addCommandCheck func(*cobra.Command)
	addCommandCheck = func(group *cobra.Command) {
		for _, child := range group.Commands() {
			addCommandCheck(child)
		}
		if group.Runnable() {
			return
		}
		// The flags of a mistyped subcommand are unknown too, and not the cause.
		group.Args, group.FParseErrWhitelist.UnknownFlags = cobra.ArbitraryArgs, group != root
		group.RunE = func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return newUnknownCommandError(group, args[0])
			}
			if group == root {
				return root.Help()
			}
			return fmt.Errorf("%q needs one of: %s", group.CommandPath(), strings.Join(listSubcommands(group), ", "))
		}
	}
	addCommandCheck(root)
}

func newUnknownCommandError(group *cobra.Command, word string) error {
	if strings.Contains(word, "@") { // which may follow a password
		return errors.New("a server's address goes after --url, or in REDIS_URL")
	}
	group.SuggestionsMinimumDistance = 2
	if suggestions := group.SuggestionsFor(word); len(suggestions) > 0 {
		return fmt.Errorf("%q has no command %q: did you mean %s?", group.CommandPath(), word, strings.Join(suggestions, " or "))
	}
	return fmt.Errorf("%q has no command %q: see %[1]s --help", group.CommandPath(), word)
}

func listSubcommands(group *cobra.Command) (names []string) {
	for _, child := range group.Commands() {
		names = append(names, child.Name())
	}
	return names
}

// RequireArgs is cobra.RangeArgs, with an error that shows what the arguments are.
func RequireArgs(minCount, maxCount int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) < minCount || len(args) > maxCount {
			return fmt.Errorf("usage: %s", cmd.UseLine())
		}
		return nil
	}
}

// RejectEmptyFlags catches a shell variable that is not set. To go on as if the flag were absent would act on another
// server, prefix, group or rule than was meant.
func RejectEmptyFlags(cmd *cobra.Command, _ []string) error {
	for _, name := range []string{"url", "prefix", "group", "rule", "capacity", "rate", "svg", "time-column", "subject-column", "cost-column"} {
		if flag := cmd.Flags().Lookup(name); flag != nil && flag.Changed && flag.Value.String() == "" {
			return fmt.Errorf("--%s is empty", name)
		}
	}
	return nil
}
