//go:build !linux

package testredis

import "syscall"

func newChildAttributes() *syscall.SysProcAttr { return nil }
