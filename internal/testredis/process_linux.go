package testredis

import "syscall"

// newChildAttributes makes the kernel kill the server when the test binary exits.
func newChildAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
