package integration

import (
	"bufio"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

// An identity is a throw-away certificate, with the intermediate ones that its holder sends.
type identity struct{ tls.Certificate }

// issue makes a certificate. With no issuer it is self-signed, and with no key it gets a new one.
func issue(t *testing.T, issuer *identity, name string, template x509.Certificate, key crypto.Signer) *identity {
	t.Helper()
	var err error
	if key == nil {
		key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
		must(t, err)
	}
	template.Subject, template.BasicConstraintsValid = pkix.Name{CommonName: name}, true
	template.NotBefore = time.Now().Add(-2 * time.Hour)
	if template.NotAfter.IsZero() {
		template.NotAfter = time.Now().Add(time.Hour)
	}
	parent, signer, above := &template, crypto.PrivateKey(key), [][]byte(nil)
	if issuer != nil {
		parent, signer = issuer.Leaf, issuer.PrivateKey
	}
	if parent.Issuer.CommonName != parent.Subject.CommonName && issuer != nil {
		above = issuer.Certificate.Certificate
	}
	der, err := x509.CreateCertificate(rand.Reader, &template, parent, key.Public(), signer)
	must(t, err)
	leaf, err := x509.ParseCertificate(der)
	must(t, err)
	return &identity{tls.Certificate{Certificate: append([][]byte{der}, above...), PrivateKey: key, Leaf: leaf}}
}

func (id *identity) pem() string {
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: id.Leaf.Raw}))
}

// clientsAndAuthorities returns clients of all kinds by name, and the files that servers can trust.
func clientsAndAuthorities(t *testing.T) (map[string]*identity, files) {
	authority, plain := x509.Certificate{IsCA: true}, x509.Certificate{}
	root, other := issue(t, nil, "root", authority, nil), issue(t, nil, "other", authority, nil)
	first := issue(t, root, "first", authority, nil)
	second := issue(t, first, "second", authority, nil)
	forAnyUse := issue(t, root, "any", x509.Certificate{IsCA: true, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageAny}}, nil)
	constrained := issue(t, root, "constrained", x509.Certificate{IsCA: true, PermittedDNSDomains: []string{"in.test"}}, nil)
	misnamed := &identity{root.Certificate}
	misnamed.Leaf = new(*root.Leaf)
	misnamed.Leaf.SubjectKeyId = []byte("another key")
	shortKey, err := rsa.GenerateKey(rand.Reader, 1024) //nolint:gosec // it is to be refused
	must(t, err)
	netscapeServer := pkix.Extension{Id: asn1.ObjectIdentifier{2, 16, 840, 1, 113730, 1, 1}, Value: []byte{3, 2, 6, 0x40}}
	usedFor := func(use x509.ExtKeyUsage) x509.Certificate {
		return x509.Certificate{ExtKeyUsage: []x509.ExtKeyUsage{use}}
	}
	clients := map[string]*identity{
		"none":              {},
		"direct":            issue(t, root, "ann", usedFor(x509.ExtKeyUsageClientAuth), nil),
		"one between":       issue(t, first, "bob", plain, nil),
		"two between":       issue(t, second, "cy", plain, nil),
		"other root":        issue(t, other, "di", plain, nil),
		"self-signed":       issue(t, nil, "ed", plain, nil),
		"expired":           issue(t, root, "x", x509.Certificate{NotAfter: time.Now().Add(-time.Hour)}, nil),
		"for servers":       issue(t, root, "x", usedFor(x509.ExtKeyUsageServerAuth), nil),
		"for any use":       issue(t, root, "x", usedFor(x509.ExtKeyUsageAny), nil),
		"issuer of any use": issue(t, forAnyUse, "x", plain, nil),
		"not for signing":   issue(t, root, "x", x509.Certificate{KeyUsage: x509.KeyUsageKeyEncipherment}, nil),
		"Netscape server":   issue(t, root, "x", x509.Certificate{ExtraExtensions: []pkix.Extension{netscapeServer}}, nil),
		"short key":         issue(t, root, "x", plain, shortKey),
		"outside its names": issue(t, constrained, "out.test", plain, nil),
		"misnamed issuer":   issue(t, misnamed, "x", plain, nil),
	}
	cert, key, _ := strings.Cut(testrig.CertificateAndKey(), "-----BEGIN PRIVATE")
	return clients, files{
		"root.pem": root.pem(), "other.pem": other.pem(), "first.pem": first.pem(), "gap.pem": root.pem() + second.pem(),
		"all.pem": root.pem() + first.pem() + second.pem(), "site.pem": cert, "site.key": "-----BEGIN PRIVATE" + key,
	}
}

// askWithCertificate returns the body of a 200, or "refused" for a 400, a 421 or a failed handshake.
func askWithCertificate(t *testing.T, addr, name, host string, client *identity) string {
	t.Helper()
	raw, err := testrig.NewClient(t, addr).Dial("")
	must(t, err)
	defer raw.Close()
	must(t, raw.SetDeadline(time.Now().Add(time.Minute)))
	conn := tls.Client(raw, &tls.Config{
		ServerName: name, InsecureSkipVerify: true, //nolint:gosec // the server's certificate is not under test
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &client.Certificate, nil },
	})
	fmt.Fprintf(conn, "GET / HTTP/1.1\r\nHost: %s\r\nConnection: close\r\n\r\n", host)
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if os.IsTimeout(err) {
		t.Fatal(err)
	}
	if err != nil {
		return "refused"
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	must(t, err)
	switch response.StatusCode {
	case http.StatusOK:
		return string(body)
	case http.StatusBadRequest, http.StatusMisdirectedRequest:
		return "refused"
	}
	return fmt.Sprint(response.StatusCode)
}

const siteCertificate = "ssl_certificate {$DIR}/site.pem; ssl_certificate_key {$DIR}/site.key; ssl_protocols TLSv1.2 TLSv1.3;\n"

func TestMigratedClientCertificates(t *testing.T) {
	t.Parallel()
	clients, beside := clientsAndAuthorities(t)
	servers := [][2]string{
		{"on.test", ""},
		{"open.test", "ssl_verify_client off;"},
		{"optional.test", "ssl_verify_client optional;"},
		{"tested.test", "ssl_verify_client optional; if ($ssl_client_verify != SUCCESS) { return 403; }"},
		{"depth0.test", "ssl_verify_depth 0;"},
		{"depth2.test", "ssl_verify_depth 2;"},
		{"other.test", "ssl_client_certificate {$DIR}/other.pem;"},
		{"both.test", "ssl_trusted_certificate {$DIR}/other.pem;"},
		{"rootless.test", "ssl_client_certificate {$DIR}/first.pem;"},
		{"bundle.test", "ssl_client_certificate {$DIR}/all.pem;"},
		{"gap.test", "ssl_client_certificate {$DIR}/gap.pem; ssl_verify_depth 2;"},
	}
	for _, defaultServer := range []string{"on.test", "open.test"} {
		t.Run(defaultServer, func(t *testing.T) {
			t.Parallel()
			conf, names := siteCertificate+"ssl_verify_client on; ssl_client_certificate {$DIR}/root.pem;\n", []string{"unknown.test"}
			for _, server := range servers {
				listen := "listen 127.0.0.1:{$PORT_TLS} ssl"
				if names = append(names, server[0]); server[0] == defaultServer {
					listen += " default_server"
				}
				conf += block("server", fmt.Sprintf("%s%s; server_name %s; %s return 200 '%[3]s $ssl_client_verify $ssl_client_s_dn';", listenOnPort, listen, server[0], server[1]))
			}
			nginx := testrig.StartNginx(t, testrig.Config{Text: testrig.NginxConf(conf), Files: beside})
			caddy, out := startMigrated(t, conf, beside, 0)
			ask := func(name, host, client string) (want, got string) {
				const addr = "127.0.0.1:{$PORT_TLS}"
				return askWithCertificate(t, nginx.Expand(addr), name, host, clients[client]), askWithCertificate(t, caddy.Expand(addr), name, host, clients[client])
			}
			if want, _ := ask("on.test", "on.test", "direct"); want != "on.test SUCCESS CN=ann" {
				t.Fatalf("nginx answers a good client with %q", want)
			}
			for _, host := range names {
				for client := range clients {
					// nginx takes a short key if its OpenSSL has a lower security level than Debian's.
					if want, got := ask(host, host, client); got != want && (client != "short key" || got != "refused") {
						t.Errorf("%s, client %q: nginx %q, Caddy %q", host, client, want, got)
					}
				}
				for _, name := range []string{"", "open.test", "other.test"} {
					if _, got := ask(name, host, "other root"); got != "refused" && name != host {
						t.Errorf("%s after a handshake for %q: Caddy %q", host, name, got)
					}
				}
				plain := testrig.Request{Host: host}
				if want, got := outcome(nginx.Do(plain)), outcome(caddy.Do(plain)); got != want {
					t.Errorf("%s without TLS: nginx %q, Caddy %q", host, want, got)
				}
			}
			for _, told := range []string{"fails the TLS handshake", "answers 421", "can issue client certificates too"} {
				if !strings.Contains(out.Stderr, told) {
					t.Errorf("the report lacks %q:\n%s", told, out.Stderr)
				}
			}
		})
	}
}

func TestMigratedClientCertificatesOnALoneServer(t *testing.T) {
	t.Parallel()
	clients, beside := clientsAndAuthorities(t)
	caddy, _ := startMigrated(t, siteCertificate+block("server", `listen 127.0.0.1:{$PORT} ssl; server_name a.test *.a.test ~^(b)\.test$;
		ssl_verify_client on; ssl_client_certificate {$DIR}/root.pem; return 200 in;`), beside, 0)
	for _, host := range []string{"a.test", "A.Test", "x.a.test", "x.y.a.test", "b.test", "unknown.test"} {
		for client, want := range map[string]string{"direct": "in", "none": "refused", "two between": "refused"} {
			if got := askWithCertificate(t, caddy.Addr, host, host, clients[client]); got != want {
				t.Errorf("%s, client %q: got %q, want %q", host, client, got, want)
			}
		}
	}

	// verify has no client's key. It must say what it left out, and never read the authorities.
	must(t, os.Remove(caddy.Path("root.pem")))
	must(t, os.Mkdir(caddy.Path("tmp"), 0o755))
	report := verifyAsJSON(t, caddy, 2)
	for _, what := range []string{"ssl_verify_client", "the tls option client_authentication"} {
		if len(report.Differences) > 0 || !slices.ContainsFunc(report.NotRun, func(o sandbox.Omission) bool { return o.What == what }) {
			t.Errorf("want no difference, and %s as not run:\n%s", what, &report)
		}
	}
}

// Caddy's handshake, its check of the Host and its routes each compare names in their own way.
func TestMigratedClientCertificatesWithOddNames(t *testing.T) {
	t.Parallel()
	clients, beside := clientsAndAuthorities(t)
	const listen = "listen 127.0.0.1:{$PORT} ssl;"
	caddy, _ := startMigrated(t, siteCertificate+block("server", listen+"return 200 open;")+
		block("server", listen+"server_name desk.test; ssl_verify_client on; ssl_client_certificate {$DIR}/root.pem; return 200 in;"), beside, 0)
	if got := askWithCertificate(t, caddy.Addr, "other.test", "other.test", clients["none"]); got != "open" {
		t.Errorf("the default server answers %q", got)
	}
	for _, name := range []string{"DESK.test", "de\u017fk.test", "des\u212a.test", "[desk.test]", "[desk.test", "desk.test]", "desk.test:1", "desk.test."} {
		for _, host := range []string{name, name + ":1", "desk.test"} {
			if got := askWithCertificate(t, caddy.Addr, name, host, clients["none"]); got == "in" {
				t.Errorf("Host %q after a handshake for %q needs no certificate", host, name)
			}
		}
	}
}
