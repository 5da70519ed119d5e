package gate

import (
	"bytes"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

func helloFor(protocols ...string) []byte {
	client, server := net.Pipe()
	defer server.Close()
	go tls.Client(client, &tls.Config{ServerName: "localhost", NextProtos: protocols}).Handshake() //nolint:errcheck // it ends with the pipe
	hello := make([]byte, longestOpening)
	n, _ := server.Read(hello)
	return hello[:n]
}

func TestOnlyAChallengeOpensAsOne(t *testing.T) {
	for name, c := range map[string]struct {
		sent []byte
		want bool
	}{
		"TLS-ALPN-01":      {helloFor("acme-tls/1"), true},
		"also HTTP/2":      {helloFor("acme-tls/1", "h2"), false},
		"a browser":        {helloFor("h2", "http/1.1"), false},
		"HTTP-01":          {[]byte("GET /.well-known/acme-challenge/x HTTP/1.1\r\n"), true},
		"another path":     {[]byte("GET /.well-known/security.txt HTTP/1.1\r\n\r\n"), false},
		"nothing":          {nil, false},
		"a truncated head": {[]byte{tlsHandshake, 3}, false},
	} {
		if got := opensChallenge(readOpening(iotest.OneByteReader(bytes.NewReader(c.sent)))); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
	for target, want := range map[string]bool{"a-Z_9": true, "": false, "../../admin": false, "a?b": false, "a%2fb": false} {
		if got := IsChallenge(&http.Request{Method: http.MethodGet, RequestURI: challengePath + target}); got != want {
			t.Errorf("%q: got %t", target, got)
		}
	}
}

// What was read is what the server is given, so none of it may be lost or changed.
func FuzzReadOpening(f *testing.F) {
	f.Add(helloFor("acme-tls/1"))
	f.Add(append([]byte{tlsHandshake, 3, 1, 0, 0}, make([]byte, 40)...))
	f.Fuzz(func(t *testing.T, sent []byte) {
		reader := bytes.NewReader(sent)
		if opening := readOpening(reader); len(opening) > longestOpening || !bytes.Equal(opening, sent[:len(sent)-reader.Len()]) {
			t.Fatalf("read %q of %q", opening, sent)
		}
	})
}

func listen(t *testing.T, g *Gate) net.Listener {
	inner, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	l := g.Wrap(inner, Socket{Listener: inner.(*net.TCPListener)})
	t.Cleanup(func() { l.Close() })
	return l
}

func dial(t *testing.T, l net.Listener) net.Conn {
	conn, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return conn
}

func TestConnectionsAreHeldWithinABound(t *testing.T) {
	g := New(func(netip.Addr) time.Duration { return time.Hour })
	g.held.most = 2
	l, ended := listen(t, g), make(chan error)
	go func() {
		_, err := l.Accept()
		ended <- err
	}()
	held := []net.Conn{dial(t, l), dial(t, l)}
	testrig.Eventually(t, "two connections to be held", func() bool { return g.Held() == 2 })
	if _, err := dial(t, l).Read(make([]byte, 1)); err == nil {
		t.Error("a connection past the bound got an answer")
	}
	for _, conn := range held {
		_ = conn.SetReadDeadline(time.Now().Add(10 * time.Millisecond))
		if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("a held connection got %v", err)
		}
	}
	l.Close()
	if err := <-ended; !errors.Is(err, net.ErrClosed) {
		t.Errorf("Accept ended with %v", err)
	}
}

func TestClosedConnectionsAreForgotten(t *testing.T) {
	g := New(func(netip.Addr) time.Duration { return 0 })
	l := listen(t, g)
	for range 600 {
		client := dial(t, l)
		conn, err := l.Accept()
		if err != nil {
			t.Fatal(err)
		}
		conn.Close()
		client.Close()
	}
	if remembered := len(g.open.conns); remembered > 256 {
		t.Errorf("%d closed connections are remembered", remembered)
	}
}

// The flood comes from 127.0.0.2, and the visitors from 127.0.0.1.
func TestVisitorsGetThroughAFloodThatIsTurnedAway(t *testing.T) {
	flooder := &net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}}
	g := New(func(client netip.Addr) time.Duration {
		if client == netip.MustParseAddr("127.0.0.2") {
			return time.Hour
		}
		return 0
	})
	g.held.most = 0
	l, floods := listen(t, g), 0
	for _, length := range []int{1, 2, 3, 100, 0, 100, 100} {
		for range length {
			conn, err := flooder.Dial("tcp", l.Addr().String())
			if errors.Is(err, syscall.EADDRNOTAVAIL) {
				t.Skip("this system has only one loopback address")
			} else if err != nil {
				t.Fatal(err)
			}
			conn.Close()
			floods++
		}
		visitor := dial(t, l)
		conn, err := l.Accept()
		if err != nil || conn.RemoteAddr().String() != visitor.LocalAddr().String() {
			t.Fatalf("after %d, got %v and %v", floods, conn, err)
		}
		_ = conn.SetReadDeadline(time.Now()) // a connection that Go's poller does not know would hang
		if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("the visitor's connection gave %v", err)
		}
		conn.Close()
		if refused := g.Refused.Load(); refused != uint64(floods) {
			t.Errorf("%d of %d were counted", refused, floods)
		}
	}

	for range 3 { // so that the listener is closed in the middle of a flood
		if conn, err := flooder.Dial("tcp", l.Addr().String()); err == nil {
			_, _ = conn.Read(make([]byte, 1))
			conn.Close()
		}
	}
	l.Close()
	if conn, err := net.Dial("tcp", l.Addr().String()); err == nil {
		conn.Close()
		t.Error("the socket still listens")
	}
}
