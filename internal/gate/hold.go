package gate

import (
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/caddylimits/caddy-limits/internal/blocklist"
)

// A client whose connection is closed comes straight back, while one that is kept waiting costs
// nothing. Past these bounds, connections are closed at once.
const (
	longestHold       = 20 * time.Second
	mostHeld          = 8192
	mostHeldPerClient = 1024
	// heldBuffer is how much the system stores of what a held connection sends.
	heldBuffer = 4096
)

// heldConns counts the connections that are kept waiting.
type heldConns struct {
	most int

	mu       sync.Mutex
	total    int
	byClient map[netip.Prefix]int
}

// isFull must be called with the lock held.
func (h *heldConns) isFull(client netip.Prefix) bool {
	return h.total >= h.most || h.byClient[client] >= mostHeldPerClient
}

func (h *heldConns) take(client netip.Prefix) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.isFull(client) {
		return false
	}
	h.total++
	h.byClient[client]++
	return true
}

func (h *heldConns) release(client netip.Prefix) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.total--
	h.byClient[client]--
	if h.byClient[client] == 0 {
		delete(h.byClient, client)
	}
}

// Held returns how many connections of blocked clients are being kept waiting.
func (g *Gate) Held() int {
	g.held.mu.Lock()
	defer g.held.mu.Unlock()
	return g.held.total
}

// turnsAway reports whether a client's new connection is to be closed at once, and counts it if so.
func (g *Gate) turnsAway(client netip.Addr) bool {
	g.held.mu.Lock()
	full := g.held.isFull(blocklist.NetworkOf(client))
	g.held.mu.Unlock()
	if !full || g.blockedFor(client) == 0 {
		return false
	}
	g.Refused.Add(1)
	return true
}

// hold keeps a blocked client's connection unanswered for a while, and then closes it. If it opens
// as a certificate authority's check does, serve is called with it meanwhile. hold reports false,
// and does nothing, if there is no room.
func (g *Gate) hold(conn *net.TCPConn, client netip.Addr, blockLeft time.Duration, serve func(net.Conn)) bool {
	network := blocklist.NetworkOf(client)
	if !g.held.take(network) {
		return false
	}
	// None of these calls can fail but on a connection that has ended already.
	go func() {
		began := time.Now()
		_ = conn.SetReadDeadline(began.Add(min(blockLeft, longestHold)))
		opening := readOpening(conn)
		wait := min(blockLeft, longestHold) - time.Since(began)
		if opensChallenge(opening) && g.challenges.Allow() {
			_ = conn.SetReadDeadline(time.Time{})
			wait = longestHold
			serve(&replayedConn{Conn: conn, unread: opening})
		} else {
			_ = conn.SetReadBuffer(heldBuffer)
			_ = conn.SetLinger(0) // so that the system keeps nothing of it after the close
		}
		time.AfterFunc(wait, func() {
			_ = conn.Close()
			g.held.release(network)
		})
	}()
	return true
}
