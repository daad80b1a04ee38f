package cli

import "syscall"

// newChildAttributes also has the command killed if scriptctl is, since nothing would then renew its lease.
func newChildAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}
