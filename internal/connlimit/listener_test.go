package connlimit

import (
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/pires/go-proxyproto"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

var open Counts

func listen(t *testing.T) net.Listener {
	t.Helper()
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		socket.Close()
		testrig.Eventually(t, "every count to be given back", func() bool { return open.bySocket.keys()+open.byClient.keys() == 0 })
	})
	return socket
}

func behindProxy(socket net.Listener) net.Listener {
	return &proxyproto.Listener{Listener: socket, ReadHeaderTimeout: time.Hour}
}

func (c *counts[K]) keys() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.open)
}

// echo serves a listener until it is closed.
func echo(l net.Listener) {
	for {
		c, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			_, _ = io.Copy(c, c)
			c.Close()
			c.Close() // servers do close twice
		}()
	}
}

func dial(t *testing.T, l net.Listener, first string) net.Conn {
	t.Helper()
	c, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close() })
	_, _ = io.WriteString(c, first) // a refusal shows in served
	return c
}

func served(c net.Conn) bool {
	_ = c.SetDeadline(time.Now().Add(time.Minute))
	_, _ = io.WriteString(c, "x")
	_, err := c.Read(make([]byte, 1))
	return err == nil
}

func from(address string) string {
	if net.ParseIP(address).To4() == nil {
		return fmt.Sprintf("PROXY TCP6 %s 2001:db8:ffff::1 1000 80\r\n", address)
	}
	return fmt.Sprintf("PROXY TCP4 %s 203.0.113.1 1000 80\r\n", address)
}

func TestLimitsRefuseAndRecover(t *testing.T) {
	for name, limits := range map[string]Limits{"total": {Total: 2}, "per_address": {PerAddress: 2}} {
		t.Run(name, func(t *testing.T) {
			refusals := make(chan string, 1)
			limits.Refused = func(limit string, peer net.Addr) {
				select {
				case refusals <- limit + " " + peer.String():
				default:
				}
			}
			socket := listen(t)
			go echo(limits.Wrap(socket, &open))

			first, second, third := dial(t, socket, ""), dial(t, socket, ""), dial(t, socket, "")
			if got := []bool{served(first), served(second), served(third)}; !slices.Equal(got, []bool{true, true, false}) {
				t.Fatalf("served: %v", got)
			}
			if got, want := <-refusals, name+" "+third.LocalAddr().String(); got != want {
				t.Errorf("reported %q, want %q", got, want)
			}
			first.Close()
			testrig.Eventually(t, "the place to come back", func() bool { return served(dial(t, socket, "")) })
			if served(dial(t, socket, "")) {
				t.Error("one close gave back two places")
			}
		})
	}
}

func TestProxiedClientsCountByTheirOwnAddress(t *testing.T) {
	socket := listen(t)
	go echo(Limits{PerAddress: 1}.Wrap(behindProxy(socket), &open))
	dial(t, socket, "PROXY TC") // a stalled peer holds up nobody

	for _, c := range []struct {
		address string
		want    bool
	}{
		{"192.0.2.1", true}, {"192.0.2.1", false}, {"192.0.2.2", true},
		{"2001:db8::1", true}, {"2001:db8::ffff:2", false}, {"2001:db8:0:1::1", true},
	} {
		if got := served(dial(t, socket, from(c.address))); got != c.want {
			t.Errorf("%s: served %v", c.address, got)
		}
	}
}

func TestStalledPeersCountTowardsTheTotal(t *testing.T) {
	socket := listen(t)
	go echo(Limits{Total: 1}.Wrap(behindProxy(socket), &open))
	dial(t, socket, "")
	silent := dial(t, socket, "")
	if _, err := silent.Read(make([]byte, 1)); err == nil {
		t.Error("the second connection stayed open")
	}
}

func TestCloseEndsTheWaitForAnAddress(t *testing.T) {
	socket := listen(t)
	dial(t, socket, "")
	c, err := Limits{PerAddress: 1}.Wrap(behindProxy(socket), &open).Accept()
	if err != nil {
		t.Fatal(err)
	}
	var reading sync.WaitGroup
	reading.Go(func() {
		if _, err := c.Read(make([]byte, 1)); err == nil {
			t.Error("read from a closed connection")
		}
	})
	c.Close()
	reading.Wait()
}

func TestCountsOutliveTheListener(t *testing.T) {
	socket, other := listen(t), listen(t)
	dial(t, socket, "")
	old, err := Limits{Total: 100}.Wrap(socket, &open).Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer old.Close()

	go echo(Limits{PerAddress: 1}.Wrap(socket, &open))
	go echo(Limits{PerAddress: 1}.Wrap(other, &open))
	if served(dial(t, socket, "")) {
		t.Error("the connection from before the reload was forgotten")
	}
	elsewhere := dial(t, other, "")
	defer elsewhere.Close()
	if !served(elsewhere) {
		t.Error("two sockets share a count")
	}
}

func TestParallelClientsGetExactlyTheLimit(t *testing.T) {
	socket := listen(t)
	go echo(Limits{PerAddress: 5}.Wrap(behindProxy(socket), &open))
	answers := make(chan bool)
	for range 50 {
		c := dial(t, socket, "")
		go func() {
			_, _ = io.WriteString(c, from("192.0.2.1"))
			answers <- served(c)
		}()
	}
	admitted := 0
	for range 50 {
		if <-answers {
			admitted++
		}
	}
	if admitted != 5 {
		t.Errorf("admitted %d", admitted)
	}
}

func TestMappedAddressIsIPv4(t *testing.T) {
	short, mapped := net.IP{192, 0, 2, 1}, net.ParseIP("::ffff:192.0.2.1")
	if clientOf("s", &net.TCPAddr{IP: short}) != clientOf("s", &net.TCPAddr{IP: mapped}) {
		t.Error("one address is two clients")
	}
}
