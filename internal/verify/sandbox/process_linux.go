package sandbox

import (
	"os/exec"
	"syscall"
)

// endWithParent ends the child even if verify is killed outright.
func endWithParent(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
