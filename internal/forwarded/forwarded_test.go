package forwarded

import (
	"net/http"
	"net/netip"
	"strings"
	"testing"
)

var trusted = netip.MustParsePrefix("10.0.0.0/8").Contains

func TestClient(t *testing.T) {
	for header, want := range map[string]string{
		"192.0.2.1, 198.51.100.1, 10.0.0.1": "198.51.100.1",
		"192.0.2.1, [2001:db8::1]:8080":     "2001:db8::1",
		"192.0.2.1, [2001:db8::1]":          "2001:db8::1",
		"192.0.2.1 198.51.100.1:80 ,":       "198.51.100.1",
		"192.0.2.1\n::ffff:10.0.0.1":        "192.0.2.1",
		"10.0.0.2, 10.0.0.1":                "10.0.0.2",
		"192.0.2.1, unknown, 10.0.0.1":      "10.0.0.1",
		"192.0.2.1, unknown":                "invalid IP",
		"192.0.2.1, 198.51.100.1:65536":     "invalid IP",
		"192.0.2.1, [198.51.100.1]:80":      "invalid IP",
		"192.0.2.1\n":                       "invalid IP",
	} {
		if got, _ := Client(strings.Split(header, "\n"), trusted); got.String() != want {
			t.Errorf("%q: got %s, want %s", header, got, want)
		}
	}
}

func TestUndeclaredProxy(t *testing.T) {
	for _, c := range []struct {
		peer, header  string
		trusted, want bool
	}{
		{"10.1.2.3:7", "X-Forwarded-For", false, true},
		{"[::ffff:127.0.0.1]:7", "X-Real-Ip", false, true},
		{"[fe80::1%eth0]:7", "Forwarded", false, true},
		{"100.64.0.1:7", "X-Forwarded-For", false, true},
		{"@", "X-Forwarded-For", false, true},
		{"10.1.2.3:7", "X-Forwarded-For", true, false},
		{"10.1.2.3:7", "Accept", false, false},
		{"192.0.2.1:7", "X-Forwarded-For", false, false},
	} {
		r := &http.Request{RemoteAddr: c.peer, Header: http.Header{c.header: {"x"}}}
		vars := map[string]any{"trusted_proxy": c.trusted, "client_ip": Peer(r).Addr().String()}
		if got := FromUndeclaredProxy(r, vars); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
		vars["client_ip"] = "203.0.113.9"
		if FromUndeclaredProxy(r, vars) {
			t.Errorf("%+v: although a handler has set the client's address", c)
		}
	}
}

// Nothing that a client puts before a proxy's entry can change the result, unless that entry is trusted.
func FuzzClient(f *testing.F) {
	f.Add("192.0.2.1", "[2001:db8::1]:80")
	f.Add("[::1", "unknown")
	f.Fuzz(func(t *testing.T, sent, appended string) {
		want, allTrusted := Client([]string{appended}, trusted)
		if allTrusted || strings.Trim(appended, ", ") == "" {
			return
		}
		for _, lines := range [][]string{{sent + ", " + appended}, {sent, appended}} {
			if got, _ := Client(lines, trusted); got != want {
				t.Fatalf("%q gives %s, not %s", lines, got, want)
			}
		}
	})
}
