//go:build !linux

package sandbox

import "os/exec"

// endWithParent does nothing, since only Linux can end a child with its parent.
func endWithParent(*exec.Cmd) {}
