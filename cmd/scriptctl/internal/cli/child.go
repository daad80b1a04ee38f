package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
	"time"
)

// The statuses that a shell gives for the same events.
const (
	ExitCannotRun  = 126
	ExitNotFound   = 127
	ExitSignalBase = 128
)

// stopTimeout is how long a command has between being asked to stop and being killed.
const stopTimeout = 2 * time.Second

// RunChild runs a command in a process group of its own, with scriptctl's streams, and passes signals on to it.
// It returns nil if the command succeeds, and else an ExitError with the command's status. If ctx ends first,
// it stops the whole group and returns the cause with status ExitRefused.
func (a *App) RunChild(ctx context.Context, argv, extraEnv []string) error {
	if ctx.Err() != nil {
		return ExitError{Status: ExitRefused, Err: fmt.Errorf("%q was not started: %w", argv[0], context.Cause(ctx))}
	}
	child := exec.Command(argv[0], argv[1:]...)
	child.Stdin, child.Stdout, child.Stderr = a.Stdin, a.Stdout, a.Stderr
	child.Env, child.SysProcAttr = append(os.Environ(), extraEnv...), newChildAttributes()
	child.WaitDelay = stopTimeout // for a descendant that keeps a stream open

	signals := make(chan os.Signal, 16)
	signal.Notify(signals, listWatchedSignals()...)
	defer signal.Stop(signals)

	// Linux ties the child's life to the thread that started it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := child.Start(); err != nil {
		return wrapStartError(err)
	}
	group := &processGroup{leader: child.Process}
	defer group.close()
	exited := make(chan error, 1)
	go func() { exited <- child.Wait() }()

	for {
		select {
		case received := <-signals:
			group.forwardSignal(received)
		case err := <-exited:
			return convertExitState(child.ProcessState, err)
		case <-ctx.Done():
			group.stop()
			<-exited //nolint:errcheck // it reports the signal that stop sent
			return ExitError{Status: ExitRefused, Err: fmt.Errorf("%q was stopped: %w", argv[0], context.Cause(ctx))}
		}
	}
}

// CheckExecutable returns the error that RunChild would, if it is certain that the command cannot be started.
func CheckExecutable(name string) error {
	if _, err := exec.LookPath(name); err != nil {
		return wrapStartError(err)
	}
	return nil
}

func wrapStartError(err error) error {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return ExitError{Status: ExitNotFound, Err: err}
	}
	return ExitError{Status: ExitCannotRun, Err: err}
}

func convertExitState(state *os.ProcessState, waitErr error) error {
	if state == nil {
		return ExitError{Status: ExitCannotRun, Err: waitErr}
	}
	if status, ok := state.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return ExitError{Status: ExitSignalBase + int(status.Signal())}
	}
	if !state.Success() {
		return ExitError{Status: state.ExitCode()}
	}
	return nil
}
