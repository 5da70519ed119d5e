package caddycompat

import (
	"net"
	"strings"
	"testing"
)

// Caddy's host matcher splits the port off with net.SplitHostPort. Backends often cut at the first colon.
func FuzzHostHasOneReading(f *testing.F) {
	for _, seed := range []string{"a.test", "a.test:80", "a.test:80:80", "a.test:", "[::1]:80", "[::1]", "[a.test]", "[::1]:80]", "::1", ":", "]"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, host string) {
		if !validHost(host) || strings.HasPrefix(host, "[") {
			return
		}
		byCaddy, _, err := net.SplitHostPort(host)
		if err != nil {
			byCaddy = host
		}
		if byBackend, _, _ := strings.Cut(host, ":"); byCaddy != byBackend {
			t.Errorf("%q is taken, though it may be read as %q or %q", host, byCaddy, byBackend)
		}
	})
}
