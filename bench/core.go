package main

import (
	"fmt"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// A limit that does all of its work and that no load here can reach.
const (
	ampleRate  = "rate=1000000r/s"
	ampleBurst = "burst=1000000 nodelay"
	ampleZone  = "limit_req_zone $binary_remote_addr zone=a:10m " + ampleRate + ";\n"
	ampleRule  = "limit_req zone=a " + ampleBurst + ";\n"
)

// haproxyLimit refuses a key's requests beyond a number in ten minutes.
func haproxyLimit(keyType, key string, limit int) string {
	return fmt.Sprintf(`stick-table type %s size 300k expire 10m store http_req_rate(10m)
		http-request track-sc0 %s
		http-request return status 503 if { sc_http_req_rate(0) gt %d }`, keyType, key, limit)
}

func haproxyAmple(keyType, key string) []server {
	return []server{haproxy(noLimits, ""), haproxy("stick-table", haproxyLimit(keyType, key, 1e9))}
}

// denyList returns a million lines in a format. The addresses are scattered, no
// two are neighbours, the first is 11.0.0.0, and none is a client's.
func denyList(format string) func() string {
	return func() string {
		var text strings.Builder
		for i := range uint32(1_000_000) {
			a := 11<<24 + i*2654435761%(1<<29)*2
			fmt.Fprintf(&text, format, fmt.Sprintf("%d.%d.%d.%d", a>>24, byte(a>>16), byte(a>>8), byte(a)))
		}
		return text.String()
	}
}

func init() {
	const spentZone = "limit_req_zone $binary_remote_addr zone=a:10m rate=1r/m;\n"
	listed := testrig.Request{Header: []string{"X-Forwarded-For: 11.0.0.0"}}
	add(scenario{
		name:    "core/noise",
		about:   "two equal servers; their ratio shows how far to trust the others",
		servers: []server{caddy(noLimits, "", ""), caddy("no limits again", "", "")},
	}, scenario{
		name:    "core/reference",
		about:   "one of Caddy's own handlers, which sets one variable; and a site with no rules behind the gate",
		servers: []server{caddy(noLimits, "", ""), caddy("log_skip", "", "log_skip"), caddy("the gate alone", ampleZone, "")},
	}, scenario{
		name:    "core/admitted",
		about:   "one limit_req by address; every request passes",
		servers: append(bothReading("limit_req", ampleZone, ampleRule), haproxyAmple("ip", "src")...),
	}, scenario{
		name:  "core/refused",
		about: "every request is refused, with default logging",
		servers: []server{
			caddy(noLimits, "", ""),
			caddy("limit_req", "", "limit_req zone=a rate=1r/d").answering(503),
			nginx(noLimits, "", ""),
			nginx("limit_req", spentZone, "limit_req zone=a;").answering(503),
			haproxy(noLimits, ""),
			haproxy("stick-table", haproxyLimit("ip", "src", 1)).answering(503),
		},
	}, scenario{
		name:  "core/deny-list",
		about: "1,000,000 deny entries that no client matches",
		load:  load{clients: 10_000},
		servers: []server{
			caddy(noLimits, "", ""),
			caddy("deny file=", "", "deny file=list").withList(denyList("%s\n")).denying(listed),
			caddy("include", "", "include list").withList(denyList("deny %s;\n")).denying(listed),
			nginx(noLimits, "", ""),
			nginx("include", "", "include list;").withList(denyList("deny %s;\n")).denying(listed),
			haproxy(noLimits, ""),
			haproxy("acl file", "http-request deny if { src -f list }").withList(denyList("%s\n")).denying(listed),
		},
	})
}
