package integration

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/fcgi"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// oneSlot puts every part of the transport in a request's way.
const oneSlot = "limit_conn c 1 key=$upstream_addr adaptive=1\nretry 2\nbreaker\n"

func listenOnLoopback(t *testing.T) net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { listener.Close() })
	return listener
}

func expectBody(t *testing.T, response testrig.Response, want string) {
	t.Helper()
	if response.Body != want {
		t.Errorf("got %d %q, want %q", response.Status, response.Body, want)
	}
}

func TestWrappedTLSAndHealthChecks(t *testing.T) {
	t.Parallel()
	upstream := testrig.StartCaddy(t, testrig.Config{Text: testrig.GlobalBlock("") +
		"https://:{$PORT} {\ntls {$TLS}\nlog\nrespond \"{scheme} {hostport}\"\n}"})
	caddy := startSite(t, "", limitedProxy("https://"+upstream.Addr, "health_uri /health\nhealth_interval 20ms\nhealth_timeout 1m",
		"limit_req zone=a rate=1r/h\n"+block("transport http", "tls_trust_pool file "+upstream.Path("cert.pem"))))
	testrig.Eventually(t, "health checks", func() bool { return strings.Count(upstream.Log(), `"uri":"/health"`) >= 5 })
	expectBody(t, caddy.Do(plainGet), "https "+upstream.Addr)
	expectRetryAfter(t, caddy.Expect(plainGet, 503), 3400, 3600)
}

// The scheme of an upstream must reach the wrapped transport as it reaches a bare one.
func TestWrappedTransportAdaptsAsWithoutTheWrapper(t *testing.T) {
	t.Parallel()
	transportOf := func(site string) map[string]json.RawMessage {
		output := testrig.NewCaddy(t, testrig.Config{Text: testrig.Caddyfile("", site)}).Run("adapt", "--config", "Caddyfile")
		must(t, output.Err)
		var transport map[string]json.RawMessage
		last := output.Stdout[strings.LastIndex(output.Stdout, `"transport":`)+len(`"transport":`):]
		must(t, json.NewDecoder(strings.NewReader(last)).Decode(&transport))
		return transport
	}
	for _, scheme := range []string{"https", "h2c"} {
		for _, wrapped := range []string{"", "transport http {\ndial_timeout 7s\n}"} {
			upstream := scheme + "://127.0.0.1:{$PORT2}"
			want, got := transportOf(block("reverse_proxy "+upstream, wrapped)), transportOf(limitedProxy(upstream, "", wrapped))
			if fmt.Sprintf("%s", got) != fmt.Sprintf("%s", want) {
				t.Errorf("%s: got %s, want %s", scheme, got, want)
			}
		}
	}
}

func TestWrappedGRPC(t *testing.T) {
	t.Parallel()
	listener, server, service := listenOnLoopback(t), grpc.NewServer(), health.NewServer()
	grpc_health_v1.RegisterHealthServer(server, service)
	go server.Serve(listener) //nolint:errcheck // it ends when it is stopped
	defer server.Stop()
	caddy := startSite(t, "servers {\nprotocols h1 h2c\n}", limitedProxy("h2c://"+listener.Addr().String(), "", oneSlot))

	conn, err := grpc.NewClient("passthrough:///"+caddy.Addr, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	must(t, err)
	defer conn.Close()
	client, request := grpc_health_v1.NewHealthClient(conn), new(grpc_health_v1.HealthCheckRequest)
	_, err = client.Check(t.Context(), request) // its result comes in a trailer
	must(t, err)
	stream, err := client.Watch(t.Context(), request)
	must(t, err)
	for _, want := range []string{"SERVING", "NOT_SERVING"} {
		update, err := stream.Recv()
		must(t, err)
		if update.Status.String() != want {
			t.Errorf("got %s, want %s", update.Status, want)
		}
		service.Shutdown()
	}
	if _, err := client.Check(t.Context(), request); err == nil || !strings.Contains(err.Error(), "Unavailable") {
		t.Errorf("a call beside the open stream got %v", err)
	}
}

func TestWrappedWebSocket(t *testing.T) {
	t.Parallel()
	// The upstream says its last word only after the client's half-close.
	upstream := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Upgrade") == "" {
			return
		}
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			defer conn.Close()
			fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
			_, _ = io.Copy(conn, conn) // the client checks what comes back
			fmt.Fprint(conn, "bye")
		}
	})
	caddy := startSite(t, "", limitedProxy(upstream, "", oneSlot))
	conn, err := caddy.Dial("")
	must(t, err)
	defer conn.Close()
	fmt.Fprint(conn, "GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
	reader := bufio.NewReader(conn)
	response, err := http.ReadResponse(reader, nil)
	must(t, err)
	if response.StatusCode != http.StatusSwitchingProtocols {
		t.Fatalf("got %s", response.Status)
	}
	caddy.Expect(plainGet, 503)
	fmt.Fprint(conn, "hello, ")
	must(t, conn.(*net.TCPConn).CloseWrite())
	if said, err := io.ReadAll(reader); err != nil || string(said) != "hello, bye" {
		t.Errorf("got %q, %v", said, err)
	}
	awaitStatus(t, caddy.Client, plainGet, 200)
}

func TestWrappedStreamsBothWays(t *testing.T) {
	t.Parallel()
	upstream := serve(t, func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		for lines := bufio.NewScanner(r.Body); lines.Scan(); w.(http.Flusher).Flush() {
			fmt.Fprintln(w, "heard", lines.Text())
		}
	})
	caddy := startSite(t, "servers {\nprotocols h1 h2c\n}", limitedProxy("h2c://"+upstream, "", oneSlot))
	transport := &http.Transport{Protocols: new(http.Protocols)}
	transport.Protocols.SetUnencryptedHTTP2(true)
	defer transport.CloseIdleConnections()
	body, say := io.Pipe()
	request, err := http.NewRequestWithContext(t.Context(), "PUT", "http://"+caddy.Addr, body)
	must(t, err)
	response, err := transport.RoundTrip(request)
	must(t, err)
	defer response.Body.Close()
	defer say.Close()
	heard := bufio.NewScanner(response.Body)
	for _, word := range []string{"one", "two"} {
		fmt.Fprintln(say, word)
		if !heard.Scan() || heard.Text() != "heard "+word {
			t.Fatalf("got %q for %q: %v", heard.Text(), word, heard.Err())
		}
	}
}

func TestWrappedFastCGI(t *testing.T) {
	t.Parallel()
	listener := listenOnLoopback(t)
	go fcgi.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { //nolint:errcheck // it ends with the listener
		body, _ := io.ReadAll(r.Body) // a short body shows in the answer
		fmt.Fprintf(w, "%s %d %s", fcgi.ProcessEnv(r)["FLAVOUR"], r.ContentLength, body)
	}))
	caddy := startSite(t, "", limitedProxy(listener.Addr().String(), "",
		"limit_conn c 1 key=$upstream_addr queue=1\nbreaker failures=1 cooldown=1h\ntransport fastcgi {\nenv FLAVOUR mint\n}"))
	caddy.Expect(testrig.Request{Target: "/a%00.php"}, 400)
	// FastCGI needs the length of a chunked body, for which its transport asks Caddy to buffer.
	response, err := http.Post("http://"+caddy.Addr, "text/plain", io.MultiReader(strings.NewReader("text")))
	must(t, err)
	defer response.Body.Close()
	if got, _ := io.ReadAll(response.Body); string(got) != "mint 4 text" {
		t.Errorf("got %s %q", response.Status, got)
	}
}

func TestWrappedProxyProtocol(t *testing.T) {
	t.Parallel()
	testrig.NeedLoopbackRange(t)
	upstream := testrig.StartNginx(t, testrig.Config{Text: testrig.NginxConf(
		"server { listen 127.0.0.1:{$PORT} proxy_protocol; return 200 $proxy_protocol_addr; }")})
	caddy := startSite(t, "", limitedProxy(upstream.Addr, "", "limit_req zone=a rate=1r/h capacity=2\ntransport http {\nproxy_protocol v2\n}"))
	// The clients must not share a connection to the upstream, but do share its limit.
	for _, client := range []string{"127.0.0.2", "127.0.0.3"} {
		expectBody(t, caddy.Do(testrig.Request{From: client}), client)
	}
	caddy.Expect(testrig.Request{From: "127.0.0.4"}, 503)
}

func TestWrappedUnixSocket(t *testing.T) {
	t.Parallel()
	caddy := testrig.StartCaddy(t, testrig.Config{Text: testrig.Caddyfile(
		"limits {\nmap $upstream_addr $quota {\nunix:{$DIR}/up.sock 2\ndefault 1\n}\n}",
		limitedProxy("unix/{$DIR}/up.sock", "", "limit_window zone=a limit=$quota window=1h"),
	) + ":{$PORT2} {\nbind unix/{$DIR}/up.sock\nrespond ok\n}"})
	caddy.Expect(plainGet, 200, 200, 503)
}
