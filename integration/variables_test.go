package integration

import (
	"bufio"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"fmt"
	"io"
	"math/big"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// comparedVariables are those that both servers write in every answer.
var comparedVariables = strings.Fields(`
	binary_remote_addr remote_addr remote_port remote_user realip_remote_addr realip_remote_port proxy_protocol_addr
	proxy_protocol_port proxy_add_x_forwarded_for request_method uri document_uri request_uri request args query_string is_args
	arg_a http_x_a http_cookie http_x_forwarded_for http_transfer_encoding cookie_sid content_type content_length invalid_referer
	host server_name server_addr server_port hostname scheme https server_protocol http2 ssl_protocol ssl_server_name
	ssl_client_verify ssl_client_s_dn ssl_client_i_dn ssl_client_serial ssl_client_fingerprint time_iso8601 time_local msec request_time`)

// answeredVariables are written in a header, once the backend has answered.
var answeredVariables = strings.Fields("status limit_req_status limit_conn_status upstream_http_x_up upstream_cookie_up sent_http_x_up")

const validReferers = `valid_referers none blocked server_names *.friend.test shop.* other.test/gallery/ ~\.search\.`

// A probe is one request, as it goes over the wire.
type probe struct {
	port  string // "PORT", "PORT_TLS" or "PORT_PROXY"
	from  string
	proxy string // the PROXY line
	cert  *tls.Certificate
	text  string // the request line and headers; a Host is added if there is none
}

func oddProbes(t *testing.T) (probes []probe) {
	for _, target := range []string{
		"/", "/a/../b%20c//d/./?a=%31&A=2", "/%2e%2e%2e/x%2Fy/%25?", "/caf\xc3\xa9/%ff?ba=1&a&a==&a=2", "/?a=&a=1", "/?A=x+y;a=2&", "/a/..",
		"/?a=1?b", "/{x}|[y]?%61=1", "http://site.test/a|b/../c?a={1}", "http://site.test",
	} {
		probes = append(probes, probe{text: "GET " + target + " HTTP/1.1"})
	}
	probes = append(probes, probe{text: "PROPFIND / HTTP/1.0"}, probe{text: "POST / HTTP/1.1\nTransfer-Encoding: chunked\nConnection: close"})
	for _, header := range []string{
		"Host: SITE.test.:81", "Host: www.site.test", "X-A:  two  words ", "x-a:", "X_A: underscore", "X-A: caf\xc3\xa9\xff",
		"X-A: one\nX-A: two", "X-A:\nX-A: two", "Content-Type: a/b; c=d\nContent-Length: 0",
		"Cookie: SID = 7 ; b=2", "Cookie: sid;xsid=1;sid=\"a b\"=;sid=2", "Cookie: a=1\nCookie: sid=2", "Cookie: sid=",
	} {
		probes = append(probes, probe{text: "GET / HTTP/1.1\n" + header})
	}
	for name, values := range map[string][]string{
		"Authorization": {
			"Basic YWxpY2U6cHc=", "bASIC   YWxpY2U6cHc", "Basic YWxpY2U6cHc=junk", "Basic YWxpY2U6cHd=", "Basic YWxpY2U=", "Basic OnB3",
			"Basic YWxpY2U6cHcxY", "Basic YWxp Y2U6cHc=", "Basic\tYWxpY2U6cHc=", "Basic", "Bearer YWxpY2U6cHc=", "Basic w6k6Og==",
		},
		"X-Forwarded-For": {
			"192.0.2.1", "192.0.2.1:8080", "192.0.2.1, [2001:DB8:0::1]:8080", "192.0.2.1,2001:db8::1", "192.0.2.1, unknown",
			"192.0.2.1, unknown, 10.0.0.1", "192.0.2.1, 10.0.0.2:80, 10.0.0.1", "10.0.0.2, 10.0.0.1", "192.0.2.1 192.0.2.2 ,,",
			"192.0.2.1, 192.0.2.2:0", "192.0.2.1, 192.0.2.2:x", "192.0.2.1, 192.000.002.002", "192.0.2.1, fe80::1%eth0",
			"192.0.2.1, ::ffff:10.0.0.1", "192.0.2.1,\t192.0.2.2", "192.0.2.1, [fd00::1]:80", "192.0.2.1\nX-Forwarded-For: 10.0.0.1",
		},
		"Referer": {
			"", "blocked", "http://a.b", "ftp://evil.test/", "http://evil.test/", "HTTPS://A.Friend.test:8/x", "http://friend.test/",
			"http://a.friend.test.evil.test/", "http://a.friend.test./", "http://shop.any/", "http://www.site.test", "http://other.test/",
			"http://other.test:8/gallery/a", "http://other.test/Gallery/", "https://www.SEARCH.test/", "http://evil.test/?.search.",
		},
	} {
		for _, value := range values {
			probes = append(probes, probe{text: "GET / HTTP/1.1\n" + name + ": " + value})
		}
	}
	const plain = "GET / HTTP/1.1"
	return append(probes,
		probe{from: "127.0.0.2", text: plain + "\nX-Forwarded-For: 192.0.2.1"},
		probe{port: "PORT_PROXY", proxy: "PROXY TCP4 192.0.2.1 198.51.100.1 1111 2222", text: plain},
		probe{port: "PORT_PROXY", proxy: "PROXY TCP6 2001:db8::1 2001:db8::2 1111 2222", text: plain},
		probe{port: "PORT_PROXY", proxy: "PROXY UNKNOWN", text: plain},
		probe{port: "PORT_TLS", text: plain},
		probe{port: "PORT_TLS", text: plain, cert: &oddCertificates(t)[0]},
		probe{port: "PORT_TLS", text: plain, cert: &oddCertificates(t)[1]},
		probe{text: "GET /backend?status=201&header=X-Up:one&header=Set-Cookie:a=1&header=Set-Cookie:UP=2%3BPath=/ HTTP/1.1"},
		probe{text: "GET /backend HTTP/1.1"},
	)
}

// oddCertificates returns self-signed client certificates whose names Go and OpenSSL write differently.
func oddCertificates(t *testing.T) (certificates []tls.Certificate) {
	x520 := func(number int, value string) pkix.AttributeTypeAndValue {
		return pkix.AttributeTypeAndValue{Type: asn1.ObjectIdentifier{2, 5, 4, number}, Value: value}
	}
	for i, name := range []pkix.RDNSequence{
		{{x520(3, "Zoë, \"Z\" <z>+;=\\ ")}, {x520(6, "DE")}, {x520(10, "#one"), x520(11, " two\t")}, {x520(5, "7")}, {x520(9, "a")}, {x520(42, "b")}},
		{
			{{Type: asn1.ObjectIdentifier{0, 9, 2342, 19200300, 100, 1, 25}, Value: "test"}},
			{{Type: asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 9, 1}, Value: "z@site.test"}},
			{{Type: asn1.ObjectIdentifier{1, 2, 3, 4}, Value: "unknown"}},
		},
	} {
		key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
		must(t, err)
		template := &x509.Certificate{SerialNumber: big.NewInt(int64(0xa + 0xff00*i)), NotAfter: time.Now().Add(time.Hour)}
		template.RawSubject, err = asn1.Marshal(name)
		must(t, err)
		der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
		must(t, err)
		certificates = append(certificates, tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key})
	}
	return certificates
}

// send returns the values in the answer, with what must differ from one server to the next replaced by a word.
func (p probe) send(t *testing.T, server *testrig.Server) []string {
	t.Helper()
	client := server.Client
	if p.port != "" {
		client = server.At(p.port)
	}
	conn, err := client.Dial(p.from)
	must(t, err)
	defer conn.Close()
	must(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	port := func(address string) string { return address[strings.LastIndex(address, ":")+1:] }
	ports := map[string]string{port(client.Addr): "server's port", port(conn.LocalAddr().String()): "client's port"}
	if p.port == "PORT_TLS" {
		config := testrig.ClientTLS()
		if p.cert != nil {
			config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return p.cert, nil }
		}
		conn = tls.Client(conn, config)
	}
	text := p.text
	if !strings.Contains(text, "Host:") {
		line, rest, _ := strings.Cut(text+"\n", "\n")
		text = strings.TrimSuffix(line+"\nHost: "+map[bool]string{false: "site.test", true: "localhost"}[p.port == "PORT_TLS"]+"\n"+rest, "\n")
	}
	_, err = io.WriteString(conn, strings.ReplaceAll(strings.TrimPrefix(p.proxy+"\n", "\n")+text+"\n\n", "\n", "\r\n"))
	must(t, err)
	answer, err := http.ReadResponse(bufio.NewReader(conn), nil)
	must(t, err)
	defer answer.Body.Close()
	if strings.HasPrefix(p.text, "GET /backend") {
		return strings.Split(answer.Header.Get("X-Values"), "~")
	}
	body, err := io.ReadAll(answer.Body)
	must(t, err)
	values := strings.Split(string(body), "~")
	if len(values) != len(comparedVariables) {
		t.Fatalf("%q: %s, %q", p.text, answer.Status, body)
	}
	for i, name := range comparedVariables {
		if strings.HasSuffix(name, "_port") && ports[values[i]] != "" {
			values[i] = ports[values[i]]
		} else if name == "request_time" {
			values[i] = regexp.MustCompile(`^\d+\.\d{3}$`).ReplaceAllString(values[i], "seconds")
		} else if strings.HasPrefix(name, "time_") || name == "msec" {
			values[i] = regexp.MustCompile(`[A-Z][a-z]{2}|\d`).ReplaceAllString(values[i], "0")
		}
	}
	return values
}

func TestVariablesAgreeWithNginx(t *testing.T) {
	t.Parallel()
	testrig.NeedLoopbackRange(t)
	probes, authorities := oddProbes(t), ""
	for _, p := range probes {
		if p.cert != nil {
			authorities += string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: p.cert.Certificate[0]}))
		}
	}
	nginx, caddy := startEchoingNginx(t, authorities), startEchoingCaddy(t, authorities)
	minor, err := strconv.Atoi(strings.Split(nginx.Get("/version").Body, ".")[1])
	must(t, err)

	for _, p := range probes {
		got := p.send(t, caddy.Server)
		if minor < 23 { // which reads only the first line of a repeated header
			p.text = strings.Replace(strings.Replace(p.text, "one\nX-A:", "one,", 1), "X-A:\nX-A:", "X-A: ,", 1)
		}
		want, names := p.send(t, nginx.Server), comparedVariables
		if strings.HasPrefix(p.text, "GET /backend") {
			names = answeredVariables
		}
		if len(got) != len(names) || len(want) != len(names) {
			t.Fatalf("%q: got %q, and nginx %q", p.text, got, want)
		}
		for i, name := range names {
			midChunk := name == "content_length" && strings.Contains(p.text, "chunked") // nginx shows how much more it expects
			if got[i] != want[i] && !midChunk {
				t.Errorf("%s%q: $%s is %q, and in nginx %q", p.proxy, p.text, name, got[i], want[i])
			}
		}
	}

	// nginx 1.22 has no HTTP/3. The others have their own tests, since nginx sets them at another time or has none.
	elsewhere := []string{"http3", "upstream_addr", "limit_rate", "limit_window_status"}
	for _, name := range variables.Names() {
		if !slices.Contains(slices.Concat(comparedVariables, answeredVariables, elsewhere), name) {
			t.Errorf("$%s is not compared", name)
		}
	}
}

func echo(format string, names []string) string {
	var texts []string
	for _, name := range names {
		texts = append(texts, fmt.Sprintf(format, name))
	}
	return `"` + strings.Join(texts, "~") + `"`
}

func startEchoingNginx(t *testing.T, authorities string) *testrig.Nginx {
	site := validReferers + `;
		set_real_ip_from 127.0.0.1;
		set_real_ip_from 10.0.0.0/8;
		set_real_ip_from fd00::/8;
		real_ip_recursive on;
		location / { return 200 ` + echo("${%s}", comparedVariables) + `; }
		location /version { return 200 $nginx_version; }
		location /backend {
			limit_req zone=r burst=9 nodelay;
			limit_conn c 9;
			add_header X-Values ` + echo("${%s}", answeredVariables) + `;
			proxy_pass http://{$BACKEND};
		}`
	nginx := testrig.NewNginx(t, testrig.Config{Files: files{"ca.pem": authorities}})
	cert, key, _ := strings.Cut(nginx.Expand("{$TLS}"), " ")
	nginx.Write("nginx.conf", testrig.NginxConf(`
		limit_req_zone all zone=r:1m rate=9r/s;
		limit_conn_zone all zone=c:1m;
		real_ip_header X-Forwarded-For;`+
		block("server", "listen 127.0.0.1:{$PORT};\nserver_name site.test www.site.test;\n"+site)+
		block("server", "listen 127.0.0.1:{$PORT_PROXY} proxy_protocol;\nserver_name site.test;\nreal_ip_header proxy_protocol;\n"+site)+
		block("server", "listen 127.0.0.1:{$PORT_TLS} ssl;\nserver_name localhost;\nssl_certificate "+cert+";\nssl_certificate_key "+key+
			";\nssl_protocols TLSv1.3;\nssl_verify_client optional;\nssl_client_certificate {$DIR}/ca.pem;\n"+site)))
	must(t, nginx.Start())
	return nginx
}

func startEchoingCaddy(t *testing.T, authorities string) *testrig.Caddy {
	site := validReferers + `
		limit_req /backend zone=r key=all rate=9r/s burst=9 nodelay
		limit_conn /backend c 9 key=all
		header /backend >X-Values ` + echo("{limits.%s}", answeredVariables) + `
		reverse_proxy /backend {$BACKEND}
		@other not path /backend
		respond @other ` + echo("{limits.%s}", comparedVariables)
	options := block("servers 127.0.0.1:{$PORT}", "trusted_proxies static 127.0.0.1/32 10.0.0.0/8 fd00::/8\ntrusted_proxies_strict") +
		block("servers 127.0.0.1:{$PORT_PROXY}", "protocols h1\n"+block("listener_wrappers", block("proxy_protocol", "allow 127.0.0.1/32")))
	clientAuth := block("tls {$TLS}", block("client_auth", "mode verify_if_given\ntrust_pool file {$DIR}/ca.pem"))
	return testrig.StartCaddy(t, testrig.Config{Files: files{"ca.pem": authorities}, Text: testrig.GlobalBlock(options) +
		block("http://site.test:{$PORT}, http://www.site.test:{$PORT}, http://site.test.:{$PORT}", site) +
		block("http://site.test:{$PORT_PROXY}", site) +
		block("https://localhost:{$PORT_TLS}", clientAuth+site)})
}
