package gate

import (
	"net"
	"net/netip"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

func listenTCP(t *testing.T, address string) (*net.TCPListener, *shedder) {
	inner, err := net.Listen("tcp", address)
	if err != nil {
		t.Skipf("cannot listen on %s: %v", address, err)
	}
	s := &shedder{listener: inner.(*net.TCPListener)}
	t.Cleanup(func() {
		s.close()
		inner.Close()
	})
	return s.listener, s
}

func TestShedderReadsTheClientsAddress(t *testing.T) {
	for _, host := range []string{"127.0.0.1", "::1"} {
		t.Run(host, func(t *testing.T) {
			l, s := listenTCP(t, net.JoinHostPort(host, "0"))
			dial(t, l)
			second := dial(t, l)
			var asked []netip.Addr
			conn := s.shed(func(client netip.Addr) bool {
				asked = append(asked, client)
				return len(asked) == 1
			})
			defer conn.Close()
			if len(asked) != 2 || asked[0].String() != host || conn.RemoteAddr().String() != second.LocalAddr().String() {
				t.Errorf("asked about %v, and got %v", asked, conn.RemoteAddr())
			}
		})
	}
}

// A request with no address would pass every deny line.
func TestShedderDropsAConnectionWhoseAddressIsGone(t *testing.T) {
	l, _ := listenTCP(t, "127.0.0.1:0")
	client := dial(t, l).(*net.TCPConn)
	accepted, err := l.AcceptTCP()
	if err != nil {
		t.Fatal(err)
	}
	defer accepted.Close()
	_, _ = client.Write([]byte("GET / HTTP/1.0\r\n\r\n"))
	_ = client.SetLinger(0)
	client.Close()
	testrig.Eventually(t, "the reset connection to be dropped", func() bool {
		socket, err := accepted.File()
		if err != nil {
			t.Fatal(err)
		}
		conn := adopt(socket)
		if conn != nil {
			conn.Close()
		}
		return conn == nil
	})
}
