package cli

import (
	"os"
	"os/exec"
	"strconv"
	"syscall"
)

func newChildAttributes() *syscall.SysProcAttr { return nil }

func listWatchedSignals() []os.Signal { return []os.Signal{os.Interrupt} }

// A processGroup is a command and its descendants.
type processGroup struct{ leader *os.Process }

// forwardSignal has nothing to do: the console gives Ctrl-C to every process on it.
func (*processGroup) forwardSignal(os.Signal) {}

func (*processGroup) close() {}

func (g *processGroup) stop() {
	_ = exec.Command("taskkill", "/T", "/F", "/PID", strconv.Itoa(g.leader.Pid)).Run()
	_ = g.leader.Kill()
}
