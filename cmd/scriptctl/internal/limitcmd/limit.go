// Package limitcmd implements "scriptctl limit".
package limitcmd

import (
	"bufio"
	"context"
	"errors"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/ratelimit"
)

type app struct {
	*cli.App
	// client is set before a command's action runs.
	client *loader.Client
	// snapshots caches the stored policies that the command has read, by limiter name.
	snapshots map[string]*ratelimit.PolicySnapshot
}

// NewCommands is the cli.Group of this package.
func NewCommands(shared *cli.App) []*cobra.Command {
	a := &app{App: shared, snapshots: map[string]*ratelimit.PolicySnapshot{}}
	command := &cobra.Command{Use: "limit", Short: "Inspect and spend rate limits, and change plans, overrides and bans"}
	command.AddCommand(
		a.newListCommand(), a.newShowCommand(), a.newResetCommand(), a.newTakeCommand(), a.newSetUsedCommand(), a.newUnbanCommand(),
		a.newPlanCommand(), a.newAssignCommand(), a.newOverrideCommand(), a.newGrantCommand(), a.newExportCommand(), a.newImportCommand(),
	)
	return []*cobra.Command{command}
}

// A target is the limiter and subject that a command is about.
type target struct {
	name, subject, group  string
	secret, authorization bool
	ruleText              string
	rule                  ratelimit.Rule // if ruleText is set
	// isNameOptional makes a lone argument the subject.
	isNameOptional bool
}

func (t *target) addRuleFlag(command *cobra.Command) {
	command.Flags().StringVar(&t.ruleText, "rule", "", `the rule, such as 100/min or "sliding log 5 per 10s"`)
	command.ValidArgsFunction = cobra.NoFileCompletions
}

func (t *target) addSubjectFlags(command *cobra.Command) {
	flags := command.Flags()
	flags.StringVar(&t.group, "group", "", "the subject's group, as given to InGroup")
	flags.BoolVar(&t.secret, "secret", false, "the subject is a header's or cookie's value, which the middleware hashes; - reads it from standard input")
	flags.BoolVar(&t.authorization, "authorization", false, `--secret, for an Authorization header such as "Bearer abc"`)
	command.ValidArgsFunction = cobra.NoFileCompletions
}

// parseArgs reads NAME and SUBJECT, as far as they are given.
func (t *target) parseArgs(args []string, stdin io.Reader) (err error) {
	if len(args) == 1 && t.isNameOptional {
		t.subject = args[0]
	} else if len(args) > 0 {
		if t.name = args[0]; t.name == "" {
			return errors.New("the name is empty")
		}
		if len(args) > 1 {
			t.subject = args[1]
		}
	}
	if t.secret || t.authorization {
		if t.subject, err = t.digestSecret(stdin); err != nil {
			return err
		}
	}
	if t.ruleText != "" {
		t.rule, err = ratelimit.ParseRule(t.ruleText)
	}
	return err
}

func (t *target) digestSecret(stdin io.Reader) (digest string, err error) {
	secret := t.subject
	if secret == "-" {
		if secret, err = bufio.NewReader(io.LimitReader(stdin, 1<<16)).ReadString('\n'); err != nil && !errors.Is(err, io.EOF) {
			return "", err
		}
	}
	if secret = strings.TrimSpace(secret); secret == "" {
		return "", errors.New("the secret is empty")
	}
	if scheme, credential, found := strings.Cut(secret, " "); found && t.authorization {
		secret = strings.ToLower(scheme) + " " + strings.TrimSpace(credential)
	}
	return ratelimit.Digest(secret), nil
}

// newLimiter returns the limiter under the target's rule, and the subject's key.
func (t *target) newLimiter(client *loader.Client) (limiter *ratelimit.Limiter, key string, err error) {
	if limiter, err = ratelimit.New(client, t.name, t.rule); err != nil {
		return nil, "", err
	}
	limiter = t.applyGroup(limiter)
	key, err = limiter.Key(t.subject)
	return limiter, key, err
}

func (t *target) applyGroup(limiter *ratelimit.Limiter) *ratelimit.Limiter {
	if t.group == "" {
		return limiter
	}
	return limiter.InGroup(t.group)
}

// matchesState reports whether state is the target's. An empty name or group matches any.
func (t *target) matchesState(state *limitState) bool {
	return (t.name == "" || state.Limiter == t.name) && (t.group == "" || state.Group == t.group)
}

// wrapAction parses the target and connects, and then runs action.
func (a *app) wrapAction(t *target, action func(ctx context.Context, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) (err error) {
		if err = t.parseArgs(args, a.Stdin); err != nil {
			return err
		}
		if a.client, err = a.Connect(cmd.Context()); err != nil {
			return err
		}
		return action(cmd.Context(), args)
	}
}
