package gate

import (
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// shedder closes unwanted connections with two system calls each. Go's Accept makes ten, to
// prepare a connection that would never be used.
type shedder struct {
	mu       sync.Mutex
	listener *net.TCPListener // nil if it is out of reach, or closed
	// socket is a second descriptor of the listener's socket, since Go lets nobody wait on the
	// first. It is made when a flood first comes.
	socket *os.File
}

// open returns nil if the socket cannot be had.
func (s *shedder) open() *os.File {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.socket == nil && s.listener != nil {
		s.socket, _ = s.listener.File()
	}
	return s.socket
}

func (s *shedder) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.socket.Close() // it may be nil, and the listener's own Close reports any other fault
	s.listener, s.socket = nil, nil
}

// shed closes new connections for as long as they are unwanted, and returns the first that is not.
// It may also return nil, after which the listener's own Accept takes over and reports any fault.
func (s *shedder) shed(unwanted func(netip.Addr) bool) *net.TCPConn {
	raw, err := s.open().SyscallConn()
	if err != nil {
		return nil
	}
	// Go's scheduler does not see raw system calls, so a run of them must end.
	left, wanted := 256, -1
	_ = raw.Read(func(listening uintptr) (done bool) { // it fails once the socket is closed
		for ; left > 0; left-- {
			accepted, client, errno := accept(listening)
			switch {
			case errno != 0:
				return errno != unix.EAGAIN
			case !unwanted(client):
				wanted = int(accepted)
				return true
			}
			_, _, _ = unix.RawSyscall(unix.SYS_CLOSE, accepted, 0, 0) // nothing was sent that could be lost
		}
		return true
	})
	if wanted < 0 {
		return nil
	}
	return adopt(os.NewFile(uintptr(wanted), ""))
}

// adopt makes a connection of an accepted socket. It returns nil if there is no descriptor to spare,
// or if the peer has already reset the connection: its request could be read, but not its address.
func adopt(socket *os.File) *net.TCPConn {
	defer socket.Close()
	conn, err := net.FileConn(socket)
	if err != nil {
		return nil
	}
	if conn.RemoteAddr() == nil {
		_ = conn.Close()
		return nil
	}
	return conn.(*net.TCPConn)
}

// accept does not block. A call that the scheduler knew of would wake its monitor thread, which
// costs more than the call.
func accept(listening uintptr) (accepted uintptr, client netip.Addr, errno syscall.Errno) {
	var peer unix.RawSockaddrInet6
	size := uint32(unsafe.Sizeof(peer))
	accepted, _, errno = unix.RawSyscall6(unix.SYS_ACCEPT4, listening,
		uintptr(unsafe.Pointer(&peer)), uintptr(unsafe.Pointer(&size)), unix.SOCK_CLOEXEC, 0, 0)
	if peer.Family == unix.AF_INET {
		return accepted, netip.AddrFrom4((*unix.RawSockaddrInet4)(unsafe.Pointer(&peer)).Addr), errno
	}
	return accepted, netip.AddrFrom16(peer.Addr).Unmap(), errno
}
