package lockcmd

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/lock"
)

const (
	lockNameVariable  = "SLUICE_LOCK"
	lockFenceVariable = "SLUICE_FENCE"
	replicaTimeout    = time.Second
)

type lockRunFlags struct {
	lease, wait             time.Duration
	nonblock, shared        bool
	size, permits, replicas int
	label                   string

	hasMaxWait, isSemaphore bool
}

func (a *app) newRunCommand() *cobra.Command {
	flags := lockRunFlags{lease: lock.DefaultLease}
	command := &cobra.Command{
		Use:   "run NAME -- COMMAND [ARGUMENT...]",
		Short: "Run a command under a lock, like flock across machines",
		Long: `Waits for the lock, runs the command, and unlocks. The command finds the lock's name in $SLUICE_LOCK and its
fencing token in $SLUICE_FENCE, and is passed the signals that scriptctl gets.

If the lock is lost, the command's process group gets SIGTERM, and SIGKILL 2 s later. The exit status is the
command's, or 1 if the lock was not acquired or was lost.`,
		Example: "  scriptctl lock run deploy --wait 5m -- ./deploy.sh\n  scriptctl lock run builds --size 4 -- make",
		RunE: func(cmd *cobra.Command, args []string) error {
			if cmd.ArgsLenAtDash() != 1 || len(args) < 2 {
				return fmt.Errorf("usage: %s %s", cmd.Parent().CommandPath(), cmd.Use)
			}
			flags.hasMaxWait, flags.isSemaphore = flags.nonblock || cmd.Flags().Changed("wait"), cmd.Flags().Changed("size")
			if cmd.Flags().Changed("permits") && !flags.isSemaphore {
				return errors.New("--permits needs --size")
			}
			return a.runUnderLock(cmd.Context(), args[0], flags, args[1:])
		},
	}
	set := command.Flags()
	set.Var((*cli.Duration)(&flags.lease), "lease", "how long the lock outlives this process if it dies")
	set.VarP((*cli.Duration)(&flags.wait), "wait", "w", "give up after this long (default: never)")
	set.BoolVarP(&flags.nonblock, "nonblock", "n", false, "give up at once if the lock is held")
	set.BoolVarP(&flags.shared, "shared", "s", false, "share the lock with other readers")
	set.IntVar(&flags.size, "size", 0, "make it a semaphore with this many permits")
	set.IntVar(&flags.permits, "permits", 1, "how many permits to take")
	set.IntVar(&flags.replicas, "replicas", 0, "count a grant or renewal only once this many replicas have it")
	set.StringVar(&flags.label, "label", "", "text that lock show lists beside the host and pid")
	command.MarkFlagsMutuallyExclusive("wait", "nonblock")
	command.MarkFlagsMutuallyExclusive("shared", "size")
	return command
}

func (f lockRunFlags) acquireLock(ctx context.Context, client *loader.Client, name string) (*lock.Held, error) {
	options := []lock.Option{lock.Lease(f.lease), lock.Label(f.label), lock.Replicas(f.replicas, replicaTimeout)}
	if f.hasMaxWait {
		options = append(options, lock.MaxWait(f.wait))
	}
	switch {
	case f.isSemaphore:
		return lock.NewSemaphore(client, name, f.size, options...).Acquire(ctx, f.permits)
	case f.shared:
		return lock.NewRWMutex(client, name, options...).RLock(ctx)
	}
	return lock.NewMutex(client, name, options...).Lock(ctx)
}

func (a *app) runUnderLock(ctx context.Context, name string, flags lockRunFlags, argv []string) error {
	if err := cli.CheckExecutable(argv[0]); err != nil {
		return err
	}
	client, err := a.Connect(ctx)
	if err != nil {
		return err
	}
	if isRunningUnder(ctx, client, name) {
		return fmt.Errorf("%w: this command runs under %q already", lock.ErrReentry, name)
	}
	waiting, stop := cli.CancelOnSignal(ctx)
	defer stop()
	held, err := flags.acquireLock(waiting, client, name)
	if signalled, ok := errors.AsType[cli.ExitError](context.Cause(waiting)); ok {
		if err == nil {
			_ = held.Unlock(ctx) // if this fails, the lease expires
		}
		return signalled
	} else if errors.Is(err, lock.ErrHeld) {
		return cli.ExitError{Status: cli.ExitRefused, Err: err}
	} else if err != nil {
		return cli.ClassifyError(err)
	}

	environment := []string{lockFenceVariable + "=" + strconv.FormatInt(held.Fence(), 10), lockNameVariable + "=" + name}
	childErr := a.RunChild(held.Context(), argv, environment)
	switch err := held.Unlock(ctx); {
	case errors.Is(childErr, lock.ErrLost):
	case errors.Is(err, lock.ErrLost):
		return cli.ExitError{Status: cli.ExitRefused, Err: fmt.Errorf("while %q ran: %w", argv[0], err)}
	case err != nil:
		a.PrintError(fmt.Errorf("the lock stays held until its lease expires: %w", err))
	}
	return childErr
}

// isRunningUnder reports whether this process was started by the lock run that holds name.
func isRunningUnder(ctx context.Context, client *loader.Client, name string) bool {
	if os.Getenv(lockNameVariable) != name {
		return false
	}
	status, _ := lock.Inspect(ctx, client, name) // the acquire that follows reports any error
	return slices.ContainsFunc(status.Holders, func(holder lock.Party) bool {
		return strconv.FormatInt(holder.Fence, 10) == os.Getenv(lockFenceVariable)
	})
}
