// Package gate keeps blocked clients away from the servers. It takes their new connections before
// TLS, drops their QUIC handshakes, and ends the connections that they have open.
package gate

import (
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

// Gate stands before all of a process's listeners. It is safe for concurrent use.
type Gate struct {
	// Refused counts the new connections of blocked clients, and Ended their open ones.
	Refused, Ended atomic.Uint64

	blockedFor func(netip.Addr) time.Duration
	open       openConns
	held       heldConns
	// challenges bounds what blocked clients can gain by posing as a certificate authority.
	challenges *rate.Limiter
}

// New returns a gate. blockedFor says how long an address is still blocked, or 0 if it is not.
func New(blockedFor func(netip.Addr) time.Duration) *Gate {
	const challengesPerSecond, challengeBurst = 5, 400
	return &Gate{
		blockedFor: blockedFor,
		held:       heldConns{most: min(mostHeld, descriptorLimit()/4), byClient: map[netip.Prefix]int{}},
		challenges: rate.NewLimiter(challengesPerSecond, challengeBurst),
	}
}

// peerOf returns the IP address and port of a TCP or UDP peer. Any other is not valid.
func peerOf(address net.Addr) netip.AddrPort {
	var peer netip.AddrPort
	switch address := address.(type) {
	case *net.TCPAddr:
		peer = address.AddrPort()
	case *net.UDPAddr:
		peer = address.AddrPort()
	}
	return netip.AddrPortFrom(peer.Addr().Unmap().WithZone(""), peer.Port())
}
