package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"strings"
	"syscall"

	"github.com/sluice/sluice/loader"
)

// The exit statuses, besides 0 and those of a command that scriptctl runs.
const (
	ExitRefused = 1 // or a verification failed
	ExitUsage   = 2
	ExitRedis   = 3
)

// ExitError ends the program with a status, and prints err if there is one. Any other error is a usage error.
type ExitError struct {
	Status int
	Err    error
}

func (e ExitError) Error() string {
	if e.Err == nil {
		return fmt.Sprintf("exit status %d", e.Status)
	}
	return e.Err.Error()
}

func (e ExitError) Unwrap() error { return e.Err }

// ErrRefused is for a command that has printed its result, which was a refusal.
var ErrRefused = ExitError{Status: ExitRefused}

// ClassifyError gives an error from the library its status: a usage error for bad arguments or state, else ExitRedis.
func ClassifyError(err error) error {
	if err == nil || errors.Is(err, loader.ErrBadArgument) || errors.Is(err, loader.ErrBadState) || errors.Is(err, loader.ErrCrossSlot) {
		return err
	}
	return ExitError{Status: ExitRedis, Err: err}
}

func (a *App) reportError(err error) int {
	if err == nil {
		return 0
	}
	exit, ok := errors.AsType[ExitError](err)
	if !ok {
		exit = ExitError{Status: ExitUsage, Err: err}
	}
	if exit.Err != nil {
		a.PrintError(err)
	}
	return exit.Status
}

// PrintError writes err to standard error.
func (a *App) PrintError(err error) { fmt.Fprintln(a.Stderr, "scriptctl:", FormatError(err)) }

// An error may quote a word of the command line, and that may be a URL at the wrong position, or a password after
// another program's flag.
var secretPattern = regexp.MustCompile(`(://)\S*(@)|(password=)[^&\s"]*|(shorthand flag: '.' in -.).+`)

// FormatError formats an error for a terminal, without passwords or control characters.
func FormatError(err error) string {
	text := secretPattern.ReplaceAllString(strings.TrimPrefix(err.Error(), "sluice: "), "$1$3$4***$2")
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		lines[i] = QuoteUnprintable(line)
	}
	return strings.Join(lines, "\n")
}

// CancelOnSignal lets a command clean up before it exits. The context's cause is the ExitError for the signal.
func CancelOnSignal(parent context.Context) (ctx context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(parent)
	signals := make(chan os.Signal, 1)
	for _, terminationSignal := range []os.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGTERM} {
		if !signal.Ignored(terminationSignal) {
			signal.Notify(signals, terminationSignal)
		}
	}
	go func() {
		select {
		case received := <-signals:
			cancel(ExitError{Status: ExitSignalBase + int(received.(syscall.Signal))})
		case <-ctx.Done():
		}
	}()
	return ctx, func() {
		signal.Stop(signals)
		cancel(nil)
	}
}
