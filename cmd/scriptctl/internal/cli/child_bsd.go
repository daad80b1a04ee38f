//go:build unix && !linux

package cli

import "syscall"

func newChildAttributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }
