package testrig

import (
	"bufio"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
)

// endWithParent keeps a test that crashes or times out from leaving servers behind.
func endWithParent(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
}

// lock keeps the tests of other packages waiting, so that only one links the binary.
func lock(dir string) (unlock func(), err error) {
	file, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	return func() { file.Close() }, syscall.Flock(int(file.Fd()), syscall.LOCK_EX)
}

// listeners counts the sockets that listen on the port of a host:port.
func listeners(addr string) (count int) {
	address, err := netip.ParseAddrPort(addr)
	if err != nil {
		return 0
	}
	table, err := os.Open("/proc/net/tcp")
	if err != nil {
		return 0
	}
	defer table.Close()
	const listening = "0A" // the state of those sockets, which come first
	lines := bufio.NewScanner(table)
	lines.Scan() // the heading
	for lines.Scan() && strings.Fields(lines.Text())[3] == listening {
		if strings.HasSuffix(strings.Fields(lines.Text())[1], fmt.Sprintf(":%04X", address.Port())) {
			count++
		}
	}
	return count
}
