//go:build unix

package gate

import (
	"math"
	"syscall"
)

// descriptorLimit returns how many files and sockets the process may have open.
func descriptorLimit() int {
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) != nil {
		return 1024
	}
	return int(min(limit.Cur, math.MaxInt32))
}
