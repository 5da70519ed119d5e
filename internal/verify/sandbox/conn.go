package sandbox

import (
	"bufio"
	"io"
	"net"
	"sync"
)

// Conn is a connection whose first bytes have been read ahead, under the addresses that it stands for.
type Conn struct {
	net.Conn
	Reader        *bufio.Reader
	Local, Remote net.Addr
}

func (c *Conn) Read(p []byte) (int, error) { return c.Reader.Read(p) }

// LocalAddr implements net.Conn.
func (c *Conn) LocalAddr() net.Addr { return c.Local }

// RemoteAddr implements net.Conn.
func (c *Conn) RemoteAddr() net.Addr { return c.Remote }

// Queue is a listener with no socket, which is handed its connections.
type Queue struct {
	addr   net.Addr
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

// NewQueue returns a listener that claims to be at addr.
func NewQueue(addr net.Addr) *Queue {
	return &Queue{addr: addr, conns: make(chan net.Conn), closed: make(chan struct{})}
}

// Put waits until the connection is accepted, or closes it if the queue is closed.
func (q *Queue) Put(conn net.Conn) {
	select {
	case q.conns <- conn:
	case <-q.closed:
		conn.Close()
	}
}

// Accept implements net.Listener.
func (q *Queue) Accept() (net.Conn, error) {
	select {
	case conn := <-q.conns:
		return conn, nil
	case <-q.closed:
		return nil, net.ErrClosed
	}
}

// Close implements net.Listener.
func (q *Queue) Close() error {
	q.once.Do(func() { close(q.closed) })
	return nil
}

// Addr implements net.Listener.
func (q *Queue) Addr() net.Addr { return q.addr }

// Filler returns size zero bytes.
func Filler(size int64) io.Reader { return io.LimitReader(zeros{}, size) }

type zeros struct{}

func (zeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}
