package integration

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
	"golang.org/x/net/http2"
	"golang.org/x/net/websocket"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// The tests here connect from 127.0.0.1, and trust no proxy there.

func TestABlockEndsConnectionsOfEveryProtocol(t *testing.T) {
	t.Parallel()
	echo := serve(t, websocket.Handler(func(conn *websocket.Conn) { _, _ = io.Copy(conn, conn) }).ServeHTTP)
	caddy := testrig.StartCaddy(t, testrig.Config{Text: testrig.GlobalBlock("") + block("https://localhost:{$PORT}", `
		tls {$TLS}
		deny /trap all block=1h
		reverse_proxy /socket `+echo+`
		respond / ok`)})
	url := "https://" + caddy.Addr
	dialTLS := func(protocol string, patience time.Duration) (*tls.Conn, error) {
		config := testrig.ClientTLS()
		config.NextProtos = []string{protocol}
		return tls.DialWithDialer(&net.Dialer{Timeout: patience}, "tcp", caddy.Addr, config)
	}

	for _, trapped := range []string{"HTTP/2", "HTTP/3"} {
		idle, err := dialTLS("http/1.1", time.Minute)
		must(t, err)
		hijacked, err := dialTLS("http/1.1", time.Minute)
		must(t, err)
		config, err := websocket.NewConfig("wss://localhost/socket", "https://localhost")
		must(t, err)
		_, err = websocket.NewClient(config, hijacked)
		must(t, err)
		multiplexed, err := dialTLS("h2", time.Minute)
		must(t, err)
		h2, err := new(http2.Transport).NewClientConn(multiplexed) //nolint:staticcheck // its successor takes no open connection
		must(t, err)
		overUDP, err := quic.DialAddr(t.Context(), caddy.Addr, http3TLS(), nil)
		must(t, err)
		transport := map[string]http.RoundTripper{"HTTP/2": h2, "HTTP/3": new(http3.Transport).NewClientConn(overUDP)}[trapped]

		if first, next := roundTrip(t.Context(), transport, url+"/trap"), roundTrip(t.Context(), transport, url); first != 403 || next != 0 {
			t.Errorf("%s: got %d and then %d, want 403 and no answer", trapped, first, next)
		}
		for _, conn := range []net.Conn{idle, hijacked} {
			must(t, conn.SetReadDeadline(time.Now().Add(50*time.Second))) // before Caddy's own timeout
			if _, err := io.Copy(io.Discard, conn); errors.Is(err, os.ErrDeadlineExceeded) {
				t.Error("a connection stayed open")
			}
			conn.Close()
		}
		testrig.Eventually(t, "HTTP/2 and HTTP/3 to end", func() bool { return h2.Ping(t.Context()) != nil && overUDP.Context().Err() != nil })
		if _, timedOut := errors.AsType[*quic.IdleTimeoutError](context.Cause(overUDP.Context())); timedOut {
			t.Error("an HTTP/3 connection stayed open until it timed out")
		}

		if _, err := dialTLS("h2", 300*time.Millisecond); err == nil {
			t.Error("a blocked client got a TLS handshake")
		}
		brief, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
		if _, err := quic.DialAddr(brief, caddy.Addr, http3TLS(), nil); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("a blocked client's QUIC handshake got %v, not silence", err)
		}
		cancel()
		must(t, runLimits(caddy, "unblock 127.0.0.1").Err)
	}
}

func TestAProxysConnectionStays(t *testing.T) {
	t.Parallel()
	caddy := startSite(t, block("servers", block("listener_wrappers", block("proxy_protocol", "allow 127.0.0.1/32"))), trapSite)
	conn := connect(t, caddy, "", "PROXY TCP4 192.0.2.1 127.0.0.1 1000 80\r\n")
	answers := bufio.NewReader(conn)
	for _, target := range []string{"/trap", "/", "/"} {
		_, err := io.WriteString(conn, "GET "+target+" HTTP/1.1\r\nHost: a\r\n\r\n")
		must(t, err)
		response, err := http.ReadResponse(answers, nil)
		must(t, err)
		response.Body.Close()
		if response.StatusCode != http.StatusForbidden {
			t.Errorf("%s: got %d", target, response.StatusCode)
		}
		time.Sleep(400 * time.Millisecond) // in which a direct client's connection would end
	}
	caddy.Expect(testrig.Request{Target: "/trap"}, 403) // the proxy's own request
	expectBlocked(t, caddy, "192.0.2.1")
}

// Caddy finds a pending challenge in its storage, as it does one that another node has begun.
func TestABlockedAuthorityStillValidates(t *testing.T) {
	t.Parallel()
	const pending = `{"type": "%s", "token": "a-token", "keyAuthorization": "a-token.a-key", "identifier": {"type": "dns", "value": "localhost"}}`
	const tokenFile = "data/caddy/acme/127.0.0.1-{$PORT_CA}-ca/challenge_tokens/localhost.json"
	caddy := testrig.StartCaddy(t, testrig.Config{
		Text: testrig.Caddyfile("", trapSite) + block("https://localhost:{$PORT2}", block("tls {$TLS}", "issuer acme https://127.0.0.1:{$PORT_CA}/ca")),
	})
	caddy.Expect(testrig.Request{Target: "/trap"}, 403)

	caddy.Write(caddy.Expand(tokenFile), fmt.Sprintf(pending, "http-01"))
	expectBody(t, caddy.Do(testrig.Request{Host: "localhost", Target: "/.well-known/acme-challenge/a-token"}), "a-token.a-key")

	caddy.Write(caddy.Expand(tokenFile), fmt.Sprintf(pending, "tls-alpn-01"))
	// The certificate that answers the challenge is self-signed.
	config := &tls.Config{ServerName: "localhost", NextProtos: []string{"acme-tls/1"}, InsecureSkipVerify: true}
	conn, err := tls.Dial("tcp", caddy.At("PORT2").Addr, config)
	must(t, err)
	defer conn.Close()
	if protocol := conn.ConnectionState().NegotiatedProtocol; protocol != "acme-tls/1" {
		t.Errorf("the handshake chose %q", protocol)
	}
}

func TestAnotherProgramsChallengeGetsThrough(t *testing.T) {
	t.Parallel()
	caddy := startSite(t, "", trapSite)
	caddy.Expect(testrig.Request{Target: "/trap"}, 403)
	caddy.Expect(testrig.Request{Target: "/.well-known/acme-challenge/a-token"}, 200)
	caddy.Expect(testrig.Request{Target: "/.well-known/acme-challenge/../../page"}, 0)
}
