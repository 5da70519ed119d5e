package main

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"sync"
	"time"

	"golang.org/x/net/http2"
)

// The flooder is this program again, so that its goroutines do not hold up the visitors'. Unlike
// wrk and h2load, it can use many addresses, and comes straight back when a connection ends.
const flooderVariable = "BENCH_FLOOD"

const floodRequest = "GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"

// startFlooder floods one of the benchmark's own servers until stop is called, or for so long at most.
func startFlooder(t *task, number int, address string, longest time.Duration) (stop func()) {
	self, err := os.Executable()
	t.must(err)
	_, port, err := net.SplitHostPort(address)
	t.must(err)
	cmd := exec.Command("nice", self)
	cmd.Env, cmd.Stderr = append(os.Environ(), fmt.Sprint(flooderVariable, "=", number, " ", port, " ", int64(longest))), os.Stderr
	output, err := cmd.StdoutPipe()
	t.must(err)
	t.must(cmd.Start())
	if _, err := output.Read(make([]byte, 1)); err != nil {
		t.Fatalf("the flooder never got an answer: %v", cmd.Wait())
	}
	return func() {
		_ = cmd.Process.Kill() // Wait tells whether it had ended already
		_ = cmd.Wait()
		if cmd.ProcessState.Exited() {
			t.Errorf("the flood ended before the measurement did")
		}
	}
}

// beFlooder runs the flood that startFlooder describes.
func beFlooder(description string) {
	var number, port int
	var longest time.Duration
	if _, err := fmt.Sscan(description, &number, &port, &longest); err != nil {
		log.Fatal(err)
	}
	f, target := floods[number], &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port}
	for i := range f.connections {
		client := i % f.addresses
		from := &net.TCPAddr{IP: net.IPv4(127, 1, byte(client/250), byte(1+client%250))}
		go func() {
			for {
				if conn, err := net.DialTCP("tcp", from, target); err == nil {
					_ = conn.SetLinger(0) // or the flooder would run out of ports
					f.attempt(conn)
					conn.Close()
				}
			}
		}()
	}
	time.Sleep(longest)
}

// reportAnswer shows the benchmark that the flood's requests reach the server's limits.
var reportAnswer = sync.OnceFunc(func() { fmt.Println("answered") })

// flooderTLS checks no certificate, since only the benchmark's own process knows it.
func flooderTLS(protocol string) *tls.Config {
	config := floodTLS(protocol)
	config.InsecureSkipVerify = true
	return config
}

func keepAlive(conn net.Conn) {
	secure := tls.Client(conn, flooderTLS("http/1.1"))
	for reader := bufio.NewReader(secure); exchange(secure, reader); {
	}
}

func oneRequest(conn net.Conn) {
	secure := tls.Client(conn, flooderTLS("http/1.1"))
	exchange(secure, bufio.NewReader(secure))
}

// exchange reports whether a request got a whole answer.
func exchange(conn io.Writer, reader *bufio.Reader) bool {
	if _, err := io.WriteString(conn, floodRequest); err != nil {
		return false
	}
	response, err := http.ReadResponse(reader, nil)
	if err != nil {
		return false
	}
	reportAnswer()
	return response.Body.Close() == nil
}

func manyStreams(conn net.Conn) {
	secure := tls.Client(conn, flooderTLS("h2"))
	if secure.Handshake() != nil {
		return
	}
	client, err := new(http2.Transport).NewClientConn(secure) //nolint:staticcheck // its successor takes no open connection
	if err != nil {
		return
	}
	var streams sync.WaitGroup
	for range 64 {
		streams.Go(func() {
			for client.CanTakeNewRequest() {
				request, _ := http.NewRequest(http.MethodGet, "https://localhost/", nil) // the URL is fixed
				if response, err := client.RoundTrip(request); err == nil {
					reportAnswer()
					response.Body.Close()
				}
			}
		})
	}
	streams.Wait()
}

// neverWait floods as keepAlive does for a second, so that servers know the address. From then on
// it sends a ClientHello and hangs up, at a fixed rate so that all servers get the same.
func neverWait() func(net.Conn) {
	const pause = time.Second / 5000
	var hello []byte
	var next time.Time
	return func(conn net.Conn) {
		if hello == nil {
			_ = conn.SetDeadline(time.Now().Add(time.Second))
			keepAlive(conn)
			hello, next = clientHello(), time.Now()
			return
		}
		_, _ = conn.Write(hello) // the server may have hung up first
		next = next.Add(pause)
		time.Sleep(time.Until(next))
	}
}

func clientHello() []byte {
	client, server := net.Pipe()
	defer server.Close()
	go tls.Client(client, flooderTLS("http/1.1")).Handshake() //nolint:errcheck // it ends with the pipe
	hello := make([]byte, 4096)
	n, _ := server.Read(hello) // a pipe gives one write whole
	return hello[:n]
}
