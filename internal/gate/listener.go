package gate

import (
	"net"
	"sync"
)

// Socket is the TCP listener under a server's listener, with the keep-alive that it gives connections.
type Socket struct {
	Listener  *net.TCPListener
	KeepAlive net.KeepAliveConfig
}

// Wrap returns a listener that keeps back the connections of blocked clients. It hands on the
// others as they are, so they cost nothing once accepted. socket lets it turn a flood away at less
// cost. That must be zero unless inner does nothing to the connections that it accepts.
func (g *Gate) Wrap(inner net.Listener, socket Socket) net.Listener {
	l := &listener{
		Listener: inner, gate: g, shedder: shedder{listener: socket.Listener}, keepAlive: socket.KeepAlive,
		arrivals: make(chan arrival), closed: make(chan struct{}),
	}
	l.markClosed = sync.OnceFunc(func() { close(l.closed) })
	return l
}

// listener expects one goroutine to call Accept, as an HTTP server does.
type listener struct {
	net.Listener
	gate      *Gate
	shedder   shedder
	keepAlive net.KeepAliveConfig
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

// fate is what the gate does with a new connection.
type fate uint8

const (
	admitted fate = iota
	held
	// turnedAway is for a blocked client's connection that there is no room to hold.
	turnedAway
)

func (l *listener) Accept() (net.Conn, error) {
	if !l.forwarding {
		conn, err := l.Listener.Accept()
		if err != nil || l.receive(conn) == admitted {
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
	flooded := false
	for {
		conn, err := l.next(flooded)
		result := admitted // an error is for the server too
		if err == nil {
			result = l.receive(conn)
		}
		if result == admitted && !l.deliver(arrival{conn, err}) {
			return
		}
		flooded = result == turnedAway
	}
}

// next accepts a connection. In a flood it first closes those that would be turned away.
func (l *listener) next(flooded bool) (net.Conn, error) {
	if flooded {
		if conn := l.shedder.shed(l.gate.turnsAway); conn != nil {
			_ = conn.SetKeepAliveConfig(l.keepAlive) // as in Go's Accept, a fault here refuses nobody
			return conn, nil
		}
	}
	return l.Listener.Accept()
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

// receive decides a new connection's fate. Unless it is admitted, the gate has taken it.
func (l *listener) receive(conn net.Conn) fate {
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return admitted
	}
	client := peerOf(tcp.RemoteAddr()).Addr()
	left := l.gate.blockedFor(client)
	if left == 0 {
		l.gate.open.add(tcpConn{tcp})
		return admitted
	}
	l.gate.Refused.Add(1)
	if l.gate.hold(tcp, client, left, func(challenge net.Conn) { l.deliver(arrival{conn: challenge}) }) {
		return held
	}
	_ = tcp.Close() // nothing was sent that could be lost
	return turnedAway
}

func (l *listener) Close() error {
	l.markClosed()
	l.shedder.close()
	return l.Listener.Close()
}
