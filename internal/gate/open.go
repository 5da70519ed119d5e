package gate

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// evictionDelay lets answers that have been written leave, and gathers many blocks into one search.
	evictionDelay = 200 * time.Millisecond
	// longestReprieve is how long the answer that begins a block may take.
	longestReprieve = 5 * time.Second
)

// openConn is a connection that a server has.
type openConn interface {
	RemoteAddr() net.Addr
	Close() error
	isClosed() bool
}

type tcpConn struct{ *net.TCPConn }

// isClosed makes no system call.
func (c tcpConn) isClosed() bool {
	raw, err := c.SyscallConn()
	return err != nil || raw.Control(func(uintptr) {}) != nil
}

// openConns remembers connections, hijacked ones included. Nothing tells it when one is closed, so
// it looks for those whenever the list has doubled.
type openConns struct {
	evictionDue atomic.Bool

	mu      sync.Mutex
	conns   []openConn
	pruneAt int
	// spared counts, by peer, the answers that are to be sent before their connections end.
	spared map[netip.AddrPort]int
}

func (o *openConns) add(conn openConn) {
	const least = 256
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.conns) >= o.pruneAt {
		o.conns = slices.DeleteFunc(o.conns, openConn.isClosed)
		o.pruneAt = max(2*len(o.conns), least)
	}
	o.conns = append(o.conns, conn)
}

// Evict ends, in a moment, the open connections of all clients that are blocked.
func (g *Gate) Evict() {
	if g.open.evictionDue.CompareAndSwap(false, true) {
		time.AfterFunc(evictionDelay, g.evictNow)
	}
}

func (g *Gate) evictNow() {
	o := &g.open
	o.evictionDue.Store(false)
	o.mu.Lock()
	conns := slices.Clone(o.conns)
	o.mu.Unlock()
	for _, conn := range conns {
		peer := peerOf(conn.RemoteAddr())
		if g.blockedFor(peer.Addr()) > 0 && !o.isSpared(peer) && !conn.isClosed() && conn.Close() == nil {
			g.Ended.Add(1)
		}
	}
}

// Spare keeps a peer's connection open until its request, whose context is given, has been answered.
func (g *Gate) Spare(request context.Context, peer netip.AddrPort) {
	g.open.countSpared(peer, 1)
	answered, cancel := context.WithTimeout(request, longestReprieve)
	context.AfterFunc(answered, func() {
		cancel()
		time.Sleep(evictionDelay)
		g.open.countSpared(peer, -1)
		g.Evict()
	})
}

func (o *openConns) countSpared(peer netip.AddrPort, change int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.spared == nil {
		o.spared = map[netip.AddrPort]int{}
	}
	if o.spared[peer] += change; o.spared[peer] == 0 {
		delete(o.spared, peer)
	}
}

func (o *openConns) isSpared(peer netip.AddrPort) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.spared[peer] > 0
}
