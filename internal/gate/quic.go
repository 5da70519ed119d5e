package gate

import (
	"context"
	"net"
	"sync/atomic"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
	"golang.org/x/net/ipv4"
)

// quicConn lets go of its connection when that ends, since a closed one is large.
type quicConn struct {
	conn atomic.Pointer[quic.Conn]
}

func (c *quicConn) isClosed() bool { return c.conn.Load() == nil }

func (c *quicConn) RemoteAddr() net.Addr {
	if conn := c.conn.Load(); conn != nil {
		return conn.RemoteAddr()
	}
	return nil
}

func (c *quicConn) Close() error {
	if conn := c.conn.Load(); conn != nil {
		return conn.CloseWithError(quic.ApplicationErrorCode(http3.ErrCodeExcessiveLoad), "")
	}
	return net.ErrClosed
}

// AdmitQUIC remembers an HTTP/3 connection, or closes it if its client is blocked.
func (g *Gate) AdmitQUIC(conn *quic.Conn) {
	open := new(quicConn)
	open.conn.Store(conn)
	if g.blockedFor(peerOf(conn.RemoteAddr()).Addr()) > 0 {
		g.Refused.Add(1)
		_ = open.Close() // it cannot fail
		return
	}
	context.AfterFunc(conn.Context(), func() { open.conn.Store(nil) })
	g.open.add(open)
}

// WrapPackets returns a socket that drops the packets with which blocked clients begin a QUIC
// handshake. Where quic-go does not read in batches, AdmitQUIC closes those connections instead.
func (g *Gate) WrapPackets(socket net.PacketConn) net.PacketConn {
	for {
		switch inner := socket.(type) {
		case *net.UDPConn:
			return &packetFilter{UDPConn: inner, batches: ipv4.NewPacketConn(inner), gate: g}
		case interface{ Unwrap() net.PacketConn }:
			socket = inner.Unwrap()
		default:
			return socket
		}
	}
}

// packetFilter has all the methods of a UDP socket, so quic-go keeps its fast ways to use one.
type packetFilter struct {
	*net.UDPConn
	batches *ipv4.PacketConn // it reads IPv6 too
	gate    *Gate
}

// ReadBatch empties the packets that it drops, since quic-go knows each buffer by its position.
func (f *packetFilter) ReadBatch(packets []ipv4.Message, flags int) (int, error) {
	const longHeader = 0x80 // which only the packets of a handshake have
	n, err := f.batches.ReadBatch(packets, flags)
	for i := range n {
		if p := &packets[i]; p.N > 0 && p.Buffers[0][0]&longHeader != 0 && f.gate.blockedFor(peerOf(p.Addr).Addr()) > 0 {
			p.N = 0
		}
	}
	return n, err
}
