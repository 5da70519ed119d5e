package sandbox

import (
	"os/exec"
	"syscall"
)

// prepare has the child end even if verify is killed outright, and lets it open as many files.
func prepare(cmd *exec.Cmd) {
	// Go raises its own limit, and passes that on only once the program has set it.
	var files syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) == nil {
		_ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &files) // the usual limit serves most configs
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
