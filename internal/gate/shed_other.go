//go:build !linux

package gate

import (
	"net"
	"net/netip"
)

// shedder works only on Linux. Elsewhere Go's Accept takes every connection.
type shedder struct{ listener *net.TCPListener }

func (*shedder) close() {}

func (*shedder) shed(func(netip.Addr) bool) *net.TCPConn { return nil }
