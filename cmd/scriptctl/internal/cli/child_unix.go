//go:build unix

package cli

import (
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// listWatchedSignals leaves out those that are ignored, as under nohup, so that the command ignores them too.
func listWatchedSignals() []os.Signal {
	return slices.DeleteFunc([]os.Signal{
		unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2, unix.SIGWINCH,
		unix.SIGTSTP, unix.SIGCHLD,
	}, signal.Ignored)
}

// A processGroup is a command and its descendants.
type processGroup struct {
	leader   *os.Process
	terminal *os.File // set once the group has become the foreground group
}

func (g *processGroup) signal(s syscall.Signal) error { return unix.Kill(-g.leader.Pid, s) }

func (g *processGroup) forwardSignal(received os.Signal) {
	switch received {
	case unix.SIGTSTP: // a suspended scriptctl would renew nothing, while the command ran on
	case unix.SIGCHLD:
		g.moveToForeground()
	default:
		_ = g.signal(received.(syscall.Signal))
	}
}

// moveToForeground continues a command that the kernel stopped for using the terminal from outside its foreground
// group. Doing so any earlier would take it from a pager further down the pipeline.
func (g *processGroup) moveToForeground() {
	if g.terminal == nil {
		terminal, err := os.Open("/dev/tty")
		if err != nil {
			return
		}
		if !setForegroundGroup(terminal, getOwnGroupID(), g.leader.Pid) {
			_ = terminal.Close()
			return
		}
		g.terminal = terminal
	}
	_ = g.signal(unix.SIGCONT)
}

// close restores the foreground group.
func (g *processGroup) close() {
	if g.terminal != nil {
		signal.Ignore(unix.SIGTTOU) // which would stop this process for asking from the background
		setForegroundGroup(g.terminal, g.leader.Pid, getOwnGroupID())
		_ = g.terminal.Close()
	}
}

func getOwnGroupID() int {
	group, _ := unix.Getpgid(0) // cannot fail for the calling process
	return group
}

func setForegroundGroup(terminal *os.File, from, to int) (moved bool) {
	current, err := unix.IoctlGetInt(int(terminal.Fd()), unix.TIOCGPGRP)
	return err == nil && current == from && unix.IoctlSetPointerInt(int(terminal.Fd()), unix.TIOCSPGRP, to) == nil
}

// stop asks every member to end, and kills those that are left after stopTimeout.
func (g *processGroup) stop() {
	_ = g.signal(unix.SIGTERM)
	_ = g.signal(unix.SIGCONT)
	for deadline := time.Now().Add(stopTimeout); g.signal(0) == nil; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			_ = g.signal(unix.SIGKILL)
			break
		}
	}
	_ = g.leader.Kill() // it may have left its group
}
