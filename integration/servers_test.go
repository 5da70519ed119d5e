package integration

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"testing"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// None of these requests reaches a line of ours, yet the server checks them all.
func TestMalformedRequestsAreRefusedBeforeAnyRoute(t *testing.T) {
	const proxy = "reverse_proxy {$BACKEND}\n"
	steps := "/x => 200\nhttp://a.test => 200\npost /x => 400\n" +
		each("%s => 400", "x:http://h/admin/x", "x:admin/x", "x:/admin/x", "x:?a", "*") +
		each("/x host=%s => 400", "staff.test:80:80", "staff.test:x", "[staff.test]", "[::1]x", "::1", "a..test") +
		each("/x host=%s => 200", "staff.test:80", "staff.test:", "staff.test.", "[::1]", "[::1]:80", "192.0.2.1:80")
	play(t, pasted, []scenario{
		{name: "in-a-handle", steps: steps, caddy: "handle /admin/* {\ndeny all\n}\n" + proxy},
		{name: "in-a-matcher", steps: steps, caddy: "@a {\npath /admin/*\nnot access_list {\nallow 10.0.0.1\n}\n}\nrespond @a 403\n" + proxy},
		{name: "in-handle-errors", steps: steps, caddy: "handle_errors {\ndeny all\n}\n" + proxy},
		{name: "in-a-named-route", steps: steps, sites: block("&(closed)", "deny all") + block(":{$PORT}", "invoke /admin/* closed\n"+proxy)},
		{name: "in-another-site", steps: steps, sites: block("http://closed.test:{$PORT}", "deny all") + block("http://:{$PORT}", proxy)},
		{name: "in-a-wrapper", steps: steps, servers: block("listener_wrappers", "limit_connections total=100")},
		{
			name: "url-with-no-path", caddy: "handle / {\ndeny all\n}\n" + proxy,
			steps: "http://a.test => 403\nhttp://a.test?a => 403",
		},
		{
			name: "errors-that-are-proxied", caddy: "handle /admin/* {\ndeny all\n}\nhandle_errors {\nrewrite * /sorry\n" + proxy + "}",
			steps: "x:http://h/admin/x => 400\nx:http://h/admin/x host=. => 400",
		},
		{
			name: "not-on-other-servers", sites: block(":{$PORT_B}", "deny all") + block(":{$PORT}", "respond ok"),
			steps: "post / => 200",
		},
	})
}

// dialQUIC opens an HTTP/3 connection that stays until the test ends. It returns nil if it is refused at once.
func dialQUIC(t *testing.T, to, from string) *quic.Conn {
	t.Helper()
	socket, err := net.ListenPacket("udp", from+":0")
	must(t, err)
	t.Cleanup(func() { socket.Close() })
	address, err := net.ResolveUDPAddr("udp", to)
	must(t, err)
	conn, err := quic.Dial(t.Context(), socket, address, http3TLS(), nil)
	if err != nil {
		return nil
	}
	t.Cleanup(func() { hangUp(conn) })
	return conn
}

func isServedByQUIC(t *testing.T, conn *quic.Conn) bool {
	return conn != nil && roundTrip(t.Context(), new(http3.Transport).NewClientConn(conn), "https://localhost/") == http.StatusOK
}

func TestMalformedRequestOverHTTP3(t *testing.T) {
	t.Parallel()
	caddy := testrig.StartCaddy(t, testrig.Config{Text: testrig.GlobalBlock("") +
		block("https://localhost:{$PORT}", "tls {$TLS}\nhandle /admin/* {\ndeny all\n}\nrespond ok")})
	client := new(http3.Transport).NewClientConn(dialQUIC(t, caddy.Addr, "127.0.0.1"))
	for _, c := range []struct {
		method, host string
		want         int
	}{{"POST", "localhost", 200}, {"post", "localhost", 400}, {"GET", "localhost:80:80", 400}} {
		request, err := http.NewRequestWithContext(t.Context(), c.method, "https://localhost/x", nil)
		must(t, err)
		request.Host = c.host
		response, err := client.RoundTrip(request)
		must(t, err)
		must(t, response.Body.Close())
		if response.StatusCode != c.want {
			t.Errorf("%+v: got %d", c, response.StatusCode)
		}
	}
}

func TestConnectionLimitsCoverHTTP3(t *testing.T) {
	t.Parallel()
	testrig.NeedLoopbackRange(t)
	caddy := testrig.StartCaddy(t, testrig.Config{Text: wrappedTLSSite("limit_connections total=3 per_address=2\ntls")})
	served := func(from string) bool { return isServedByQUIC(t, dialQUIC(t, caddy.Addr, from)) }
	first := dialQUIC(t, caddy.Addr, "127.0.0.1")
	if !isServedByQUIC(t, first) || !served("127.0.0.1") || served("127.0.0.1") {
		t.Fatal("one address must get two connections")
	}
	caddy.WaitLog(`"limit":"per_address"`)
	testrig.Eventually(t, "the refused connection's place", func() bool { return served("127.0.0.2") })
	if served("127.0.0.3") {
		t.Fatal("served beyond the total")
	}
	caddy.WaitLog(`"127.0.0.3"`)
	if !isServed(tls.Client(connect(t, caddy, "", ""), testrig.ClientTLS())) {
		t.Error("the TCP socket must have counts of its own")
	}
	hangUp(first)
	testrig.Eventually(t, "the place to come back", func() bool { return served("127.0.0.1") })
}

func TestConnectionLimitsCoverRedirects(t *testing.T) {
	t.Parallel()
	const limit = "limit_connections total=3 per_address=2\ntls"
	for name, c := range map[string]struct {
		wrappers, more string
		want           int
	}{
		"of-caddy":          {limit, "", 2},
		"of-an-empty-site":  {limit, "http:// {\n}", 2},
		"behind-a-balancer": {block("proxy_protocol", "allow 127.0.0.1/32") + limit, "", 3},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			caddy := testrig.StartCaddy(t, testrig.Config{Text: fmt.Sprintf(
				"{\ndefault_bind 127.0.0.1\nauto_https disable_certs\nskip_install_trust\nhttp_port {$PORT}\nhttps_port {$PORT_TLS}\n%s}\n%s%s",
				withWrappers(c.wrappers), block("localhost", "tls {$TLS}\nrespond ok"), c.more)})
			for range c.want - 1 {
				connect(t, caddy, "", "")
			}
			caddy.Expect(testrig.Request{Host: "localhost"}, http.StatusPermanentRedirect)
			// The server gives a place back just after it hangs up, so some of these may be refused.
			testrig.Eventually(t, "the last place to be taken", func() bool {
				connect(t, caddy, "", "")
				return caddy.Get("/").Status == 0
			})
			caddy.WaitLog(map[int]string{2: `"limit":"per_address"`, 3: `"limit":"total"`}[c.want])
		})
	}
}
