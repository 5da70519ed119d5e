// Package connlimit caps the connections that are open on a listening socket.
package connlimit

import (
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
)

// The limits' names.
const (
	Total      = "total"
	PerAddress = "per_address"
)

// Limits caps the open connections of a socket. Zero means no cap.
type Limits struct {
	Total      int64
	PerAddress int64 // IPv6 addresses count by /64
	// Proxies are TCP peers that carry many clients, so that only Total applies to them.
	Proxies []netip.Prefix

	// Refused, if set, is told of each connection that is closed for exceeding
	// the limit Total or PerAddress. For Total, peer may be nil.
	Refused func(limit string, peer net.Addr)
}

func (l Limits) perAddressFor(peer net.Addr) int64 {
	if slices.ContainsFunc(l.Proxies, func(proxies netip.Prefix) bool { return proxies.Contains(AddressOf(peer)) }) {
		return 0
	}
	return l.PerAddress
}

// Wrap returns a listener that closes the connections beyond the limits. All
// listeners on one address share their counts.
func (l Limits) Wrap(inner net.Listener, counts *Counts) net.Listener {
	return &listener{Listener: inner, limits: l, counts: counts, socket: inner.Addr().Network() + "/" + inner.Addr().String()}
}

type listener struct {
	net.Listener
	limits Limits
	counts *Counts
	socket string
}

// Accept never waits for a peer. Behind the PROXY protocol, asking for a
// connection's address means reading from it, so there the address is judged
// at the first read or write, in the connection's own goroutine.
func (l *listener) Accept() (net.Conn, error) {
	for {
		inner, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		_, addressKnown := inner.(*net.TCPConn)
		if !l.counts.bySocket.take(l.socket, l.limits.Total) {
			var peer net.Addr
			if addressKnown {
				peer = inner.RemoteAddr()
			}
			l.limits.report(l.counts, Total, peer)
			_ = inner.Close() // nothing was sent that could be lost
			continue
		}
		c := &conn{Conn: inner, listener: l}
		if !addressKnown || c.admitted() {
			return c, nil
		}
	}
}

func (l Limits) report(counts *Counts, limit string, peer net.Addr) {
	if limit == Total {
		counts.OverTotal.Add(1)
	} else {
		counts.OverPerAddress.Add(1)
	}
	if l.Refused != nil {
		l.Refused(limit, peer)
	}
}

// conn holds a place in its socket's count until it is closed, and once
// admitted, one in its client's.
type conn struct {
	net.Conn
	listener *listener

	admission sync.Once
	client    client
	counted   bool // whether it holds a place in the count of client; set by admission
	release   sync.Once
}

// admitted judges the connection by its address, once, and closes it if refused.
func (c *conn) admitted() bool {
	c.admission.Do(func() {
		peer := c.RemoteAddr()
		l := c.listener
		c.client = clientOf(l.socket, peer)
		c.counted = l.counts.byClient.take(c.client, l.limits.perAddressFor(peer))
		if !c.counted {
			l.limits.report(l.counts, PerAddress, peer)
		}
	})
	if !c.counted {
		_ = c.Close() // nothing was sent that could be lost
	}
	return c.counted
}

func (c *conn) Close() error {
	// Closing first ends a wait for the PROXY header, so admission cannot block.
	err := c.Conn.Close()
	c.release.Do(func() {
		c.admission.Do(func() {})
		if c.counted {
			c.listener.counts.byClient.release(c.client)
		}
		c.listener.counts.bySocket.release(c.listener.socket)
	})
	return err
}

func (c *conn) Read(p []byte) (int, error) {
	if !c.admitted() {
		return 0, io.EOF
	}
	return c.Conn.Read(p)
}

func (c *conn) Write(p []byte) (int, error) {
	if !c.admitted() {
		return 0, net.ErrClosed
	}
	return c.Conn.Write(p)
}

// ReadFrom keeps sendfile within the server's reach.
func (c *conn) ReadFrom(r io.Reader) (int64, error) {
	if !c.admitted() {
		return 0, net.ErrClosed
	}
	if direct, ok := c.Conn.(io.ReaderFrom); ok {
		return direct.ReadFrom(r)
	}
	return io.Copy(c.Conn, r)
}

// CloseWrite lets the server end a response cleanly while the client still sends.
func (c *conn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return nil
}
