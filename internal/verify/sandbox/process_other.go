//go:build !linux

package sandbox

import "os/exec"

// prepare does nothing, since only Linux can end a child with its parent.
func prepare(*exec.Cmd) {}
