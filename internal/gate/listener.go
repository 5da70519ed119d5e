package gate

import (
	"net"
	"sync"
)

// Wrap returns a listener that keeps back the connections of blocked clients. It hands on the
// others as they are, so they cost nothing once accepted.
func (g *Gate) Wrap(inner net.Listener) net.Listener {
	l := &listener{Listener: inner, gate: g, arrivals: make(chan arrival), closed: make(chan struct{})}
	l.markClosed = sync.OnceFunc(func() { close(l.closed) })
	return l
}

// listener expects one goroutine to call Accept, as an HTTP server does.
type listener struct {
	net.Listener
	gate *Gate
	// A held connection may turn out to be a certificate check, which Accept must then return while
	// it waits for the next. So from the first such connection on, a goroutine of its own accepts,
	// and both kinds come through arrivals.
	forwarding bool
	arrivals   chan arrival
	closed     chan struct{}
	markClosed func()
}

type arrival struct {
	conn net.Conn
	err  error
}

func (l *listener) Accept() (net.Conn, error) {
	if !l.forwarding {
		conn, err := l.Listener.Accept()
		if err != nil || l.admit(conn) {
			return conn, err
		}
		l.forwarding = true
		go l.forward()
	}
	select {
	case next := <-l.arrivals:
		return next.conn, next.err
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *listener) forward() {
	for {
		conn, err := l.Listener.Accept()
		if (err != nil || l.admit(conn)) && !l.deliver(arrival{conn, err}) {
			return
		}
	}
}

// deliver hands an arrival to Accept, and reports false if the listener has been closed.
func (l *listener) deliver(next arrival) bool {
	select {
	case l.arrivals <- next:
		return true
	case <-l.closed:
		if next.conn != nil {
			_ = next.conn.Close() // nothing was sent that could be lost
		}
		return false
	}
}

// admit reports whether the server may have a new connection. If not, the gate has taken it.
func (l *listener) admit(conn net.Conn) bool {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return true
	}
	client := peerOf(tcp.RemoteAddr()).Addr()
	left := l.gate.blockedFor(client)
	if left == 0 {
		l.gate.open.add(tcpConn{tcp})
		return true
	}
	l.gate.Refused.Add(1)
	l.gate.hold(tcp, client, left, func(challenge net.Conn) { l.deliver(arrival{conn: challenge}) })
	return false
}

func (l *listener) Close() error {
	l.markClosed()
	return l.Listener.Close()
}
