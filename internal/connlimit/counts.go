package connlimit

import (
	"net"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/caddylimits/caddy-limits/internal/blocklist"
)

// counts holds how many connections are open under each key. A key with none
// takes no memory.
type counts[K comparable] struct {
	mu   sync.Mutex
	open map[K]int64
}

// Counts holds a process's open connections, by socket, because connections outlive the config that
// accepted them. They are kept even where no limit is set, so that a reload which sets one finds
// them right. The zero value is ready for use.
type Counts struct {
	// OverTotal and OverPerAddress count the connections that each limit closed.
	OverTotal, OverPerAddress atomic.Uint64

	bySocket counts[string]
	byClient counts[client]
}

// client is an IPv4 address or an IPv6 /64 on one socket. Peers that have no
// address, as on a Unix socket, are one client.
type client struct {
	socket  string
	network netip.Prefix
}

// AddressOf returns a TCP or UDP peer's address. That of any other peer is not valid.
func AddressOf(peer net.Addr) netip.Addr {
	if peer, ok := peer.(interface{ AddrPort() netip.AddrPort }); ok {
		return peer.AddrPort().Addr().Unmap()
	}
	return netip.Addr{}
}

func clientOf(socket string, peer net.Addr) client {
	return client{socket, blocklist.NetworkOf(AddressOf(peer))}
}

// take counts one more connection, unless limit are open. A limit of 0 is none.
func (c *counts[K]) take(key K, limit int64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if limit > 0 && c.open[key] >= limit {
		return false
	}
	if c.open == nil {
		c.open = map[K]int64{}
	}
	c.open[key]++
	return true
}

func (c *counts[K]) release(key K) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.open[key]--
	if c.open[key] == 0 {
		delete(c.open, key)
	}
}
