package offline

import (
	"fmt"
	"net/http"
	"testing"
)

func TestClientIsTheOneThatCaddyFinds(t *testing.T) {
	t.Setenv("XDG_DATA_HOME", t.TempDir())
	hops := []string{"", "unknown", "192.0.2.1", " 2001:DB8::1", "10.0.0.7", "::ffff:10.0.0.7", "fe80::1%eth0", "192.0.2.2:80"}
	for _, strict := range []string{"0", "1"} {
		config, err := Load([]byte(`{"apps":{"http":{"servers":{"a":{"listen":[":80"],"trusted_proxies_strict":` + strict +
			`,"trusted_proxies":{"source":"static","ranges":["10.0.0.0/8"]}}}}}}`))
		if err != nil {
			t.Fatal(err)
		}
		server := config.Servers[0]
		if !server.IsProxy("10.0.0.5") || server.IsProxy("198.51.100.1") {
			t.Fatalf("the proxies are %v", server.Proxies)
		}
		for _, peer := range []string{"10.0.0.5:1", "198.51.100.1:1", "@"} {
			for _, first := range hops {
				for _, last := range hops {
					for _, lines := range [][]string{{first + "," + last}, {first, last}} {
						request := &Request{Peer: peer, Header: http.Header{"X-Forwarded-For": lines}}
						got, want := fmt.Sprint(server.clientOf(request)), fmt.Sprint(server.askCaddy(request))
						if got != want {
							t.Errorf("strict %s, from %s with %q: got %q, want %q", strict, peer, lines, got, want)
						}
					}
				}
			}
		}
	}
}
