package verify

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/caddylimits/caddy-limits/internal/verify/backend"
	"github.com/caddylimits/caddy-limits/internal/verify/nginxcopy"
	"github.com/caddylimits/caddy-limits/internal/verify/probe"
	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

// answerTimeout is how long an answer that is not expected to be delayed may take.
const answerTimeout = 15 * time.Second

// client sends requests to one of the two copies. It is not safe for concurrent use, except for dial.
type client struct {
	ctx context.Context
	// abort ends the run. Two servers that are both out of reach must not be reported as equal.
	abort    context.CancelCauseFunc
	timeouts int
	folder   *sandbox.Folder
	backends *backend.Set
	// addr returns the loopback address that takes a request.
	addr func(probe.Request) string
	// isCaddy is set if the copy's own PROXY line comes before the one that the config expects.
	isCaddy bool
	idle    *connection
}

// connection is an open connection, on which requests are written byte for byte.
type connection struct {
	net.Conn
	reader     *bufio.Reader
	origin     origin
	stopCloser func() bool
}

// origin is what two requests must share to use one connection.
type origin struct {
	addr, host       string
	client, balancer netip.Addr
}

func (c *client) originOf(r probe.Request) origin {
	return origin{c.addr(r), r.Socket.Addr.String() + r.Host, r.Client, r.Balancer}
}

// proxyLine returns the PROXY protocol header that a balancer would send.
func proxyLine(client netip.Addr, server netip.AddrPort) string {
	const clientPort = 40000
	family, local := "TCP4", "192.0.2.1"
	if client.Is6() {
		family, local = "TCP6", "2001:db8::1"
	}
	if addr := server.Addr(); !addr.IsUnspecified() && addr.Is6() == client.Is6() {
		local = addr.String()
	}
	return fmt.Sprintf("PROXY %s %s %s %d %d\r\n", family, client, local, clientPort, server.Port())
}

// sandboxProxyLine is the PROXY header by which verify tells a copy the client and the listener. So it has
// the listener's real address, even if the client's is of the other family.
func sandboxProxyLine(client netip.Addr, server netip.AddrPort) string {
	fields := strings.Fields(proxyLine(client, server))
	if !server.Addr().IsUnspecified() {
		fields[3] = server.Addr().String()
	}
	return strings.Join(fields, " ") + "\r\n"
}

func (c *client) dial(r probe.Request) (*connection, error) {
	raw, err := (&net.Dialer{Timeout: answerTimeout}).DialContext(c.ctx, "tcp", c.addr(r))
	if err != nil {
		c.abort(fmt.Errorf("a copy cannot be reached: %w", err))
		return nil, err
	}
	_ = raw.(*net.TCPConn).SetReadBuffer(64 << 10) // a small buffer lets an unread download stall
	_ = raw.(*net.TCPConn).SetLinger(0)            // thousands of closed connections must not use up the ports
	conn := &connection{Conn: raw, origin: c.originOf(r), stopCloser: context.AfterFunc(c.ctx, func() { raw.Close() })}
	conn.setTimeout(answerTimeout)
	opening := sandboxProxyLine(r.Client, r.Socket.Addr)
	if c.isCaddy && r.Socket.ProxyProtocol {
		if r.Balancer.IsValid() {
			opening = sandboxProxyLine(r.Balancer, r.Socket.Addr)
		}
		opening += proxyLine(r.Client, r.Socket.Addr)
	}
	_, err = io.WriteString(raw, opening)
	if r.Socket.TLS && err == nil {
		secure := tls.Client(raw, &tls.Config{ServerName: serverName(r), InsecureSkipVerify: true, CurvePreferences: []tls.CurveID{tls.X25519, tls.CurveP256}})
		conn.Conn, err = secure, secure.Handshake()
	}
	if err != nil {
		conn.close()
		return nil, err
	}
	conn.reader = bufio.NewReader(conn.Conn)
	return conn, nil
}

var hostName = regexp.MustCompile(`^[a-z0-9.-]+$`)

// serverName returns the name for a request's TLS handshake. The certificate has them all.
func serverName(r probe.Request) string {
	name := strings.TrimSuffix(strings.ToLower(r.Host), ".")
	if _, err := netip.ParseAddr(name); err == nil || strings.Contains(name, "..") || !hostName.MatchString(name) {
		return "unnamed.test"
	}
	return name
}

// setTimeout sets how long the connection may take from now.
func (c *connection) setTimeout(d time.Duration) {
	_ = c.SetDeadline(time.Now().Add(d)) // it fails only when closed, and then so does what follows
}

func (c *connection) close() {
	c.stopCloser()
	c.Close()
}

// send writes a request. A body goes in the background, since a refusal may come before it is read.
func (c *connection) send(r probe.Request, number int) {
	var head bytes.Buffer
	if r.Host == "" {
		fmt.Fprintf(&head, "%s %s HTTP/1.0\r\n", r.Method, r.Target)
	} else {
		fmt.Fprintf(&head, "%s %s HTTP/1.1\r\nHost: %s\r\n", r.Method, r.Target, r.HostHeader())
	}
	for _, field := range r.WithHeader("User-Agent", userAgent(r)).Header {
		fmt.Fprintf(&head, "%s: %s\r\n", field.Name, field.Value)
	}
	fmt.Fprintf(&head, "%s: %d\r\n", nginxcopy.RequestHeader, number)
	if r.Chunked {
		head.WriteString("Transfer-Encoding: chunked\r\n")
	} else if r.BodySize > 0 {
		fmt.Fprintf(&head, "Content-Length: %d\r\n", r.BodySize)
	}
	head.WriteString("\r\n")
	// A failed write shows in the answer.
	switch {
	case r.Chunked:
		chunks := httputil.NewChunkedWriter(&head)
		_, _ = io.Copy(chunks, sandbox.Filler(r.BodySize))
		chunks.Close()
		head.WriteString("\r\n")
	case r.BodySize > 32<<10:
		go func() { _, _ = io.Copy(c, io.MultiReader(&head, sandbox.Filler(r.BodySize))) }()
		return
	default:
		_, _ = io.Copy(&head, sandbox.Filler(r.BodySize))
	}
	_, _ = c.Write(head.Bytes())
}

func userAgent(r probe.Request) string {
	if agent := r.Get("User-Agent"); agent != "" {
		return agent
	}
	return "Mozilla/5.0"
}

// readHead returns the response, or else the answer that stands for there being none.
func (c *connection) readHead(r probe.Request) (*http.Response, answer) {
	response, err := http.ReadResponse(c.reader, &http.Request{Method: r.Method})
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, answer{status: statusTimeout}
	}
	if err != nil {
		return nil, answer{status: statusClosed}
	}
	return response, answer{status: response.StatusCode, header: response.Header}
}

// longestBody bounds what is read of an answer.
const longestBody = 64 << 10

// receive reads an answer, and reports whether the connection can take another request.
func (c *connection) receive(r probe.Request) (_ answer, reusable bool) {
	response, a := c.readHead(r)
	if response == nil {
		return a, false
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, longestBody))
	a.body = string(body)
	return a, err == nil && len(body) < longestBody && !response.Close && r.BodySize == 0 && r.Host != ""
}

// do sends a request, and returns the answer with what the backends received for it.
func (c *client) do(r probe.Request, number int) answer {
	c.backends.Expect(backend.Reply{Status: r.BackendStatus})
	conn := c.take(r)
	if conn == nil {
		return answer{status: statusClosed}
	}
	conn.setTimeout(answerTimeout)
	start := time.Now()
	conn.send(r, number)
	a, reusable := conn.receive(r)
	a.took, a.received = time.Since(start), c.backends.Received()
	c.putBack(conn, reusable)
	if a.status == statusTimeout {
		c.timeouts++
		if c.timeouts == 3 {
			c.abort(fmt.Errorf("a copy has left three requests unanswered for %s; the last was %s", answerTimeout, r))
		}
	}
	return c.restore(a, r)
}

// take returns a connection for the request, or nil if the server will not have one.
func (c *client) take(r probe.Request) *connection {
	conn := c.idle
	if conn != nil && conn.origin == c.originOf(r) {
		c.idle = nil
		return conn
	}
	c.closeIdle()
	conn, _ = c.dial(r)
	return conn
}

func (c *client) putBack(conn *connection, reusable bool) {
	if reusable {
		c.idle = conn
	} else {
		conn.close()
	}
}

func (c *client) closeIdle() {
	if c.idle != nil {
		c.idle.close()
		c.idle = nil
	}
}

// restore replaces the copy's paths, ports and upstreams with the real ones, wherever an answer shows them.
func (c *client) restore(a answer, r probe.Request) answer {
	_, copyPort, _ := net.SplitHostPort(c.addr(r))
	r.Host = "host" // HostHeader gives no port for an empty host
	realPort := strings.TrimPrefix(r.HostHeader(), r.Host)
	restore := func(text string) string {
		return strings.ReplaceAll(c.backends.Restore(strings.ReplaceAll(text, c.folder.Files, "")), ":"+copyPort+"/", realPort+"/")
	}
	restoreHeader := func(header http.Header) {
		for _, values := range header {
			for i := range values {
				values[i] = restore(values[i])
			}
		}
	}
	a.body = restore(a.body)
	restoreHeader(a.header)
	for _, received := range a.received {
		restoreHeader(received.Header)
		for name, value := range received.Params {
			received.Params[name] = restore(value)
		}
	}
	return a
}
