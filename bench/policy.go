package main

import (
	"fmt"
	"strings"
)

// Each feature of API policy, beside a plain limit_req.
func init() {
	const (
		plan     = "map $http_x_plan $value {\ndefault "
		window   = "limit_window zone=a limit=1000000 "
		tokens   = "header X-Tokens 3"
		accounts = "map $remote_addr $account {\ndefault customer-number-$remote_addr\n}\nmap $http_x_plan $value {\nfile=list\n}"
		connZone = "limit_conn_zone $binary_remote_addr zone=c:10m\n"
	)
	for _, feature := range []struct {
		name   string
		server server
	}{
		{"cost", caddy("capacity= and cost=", ampleZone, "limit_req zone=a capacity=1000000 cost=$http_x_cost")},
		{"rate-tier", caddy("rate= from a map", plan+"1r/d\ngold 1000000r/s\n}", "limit_req zone=a rate=$value "+ampleBurst)},
		{"window-tier", caddy("limit= from a map", plan+"1\ngold 1000000\n}", "limit_window zone=a limit=$value window=1s")},
		{"conn-tier", caddy("limit_conn from a map", connZone+plan+"1\ngold 1000\n}", "limit_conn c $value")},
		{"quota", caddy("a saved monthly quota", "", window+"window=month")},
		{"settle", caddy("settle= from a response header", "", window+"window=month settle=$upstream_http_x_tokens\n"+tokens)},
		{"fixed-tokens", caddy("that header alone, for comparison", ampleZone, ampleRule+tokens)},
		{"refund", caddy("refund= of every request", "", window+"window=month refund=2xx")},
		{"burst-tier", caddy("burst= from a map", ampleZone+"\n"+plan+"1\ngold 1000000\n}", "limit_req zone=a burst=$value nodelay")},
		{"accounts", caddy("a monthly quota for named accounts, with plans from a file of 100,000 rows", accounts, "limit_window zone=a key=$account limit=$value window=month").
			withList(accountTable)},
		{"policies", caddy("three policies in draft-11's headers", ampleZone, ampleRule+
			"limit_window zone=b limit=1000000 window=1m\nlimit_window zone=c limit=1000000 window=month\nlimit_headers draft-11")},
		{"placeholder", caddy("a zone's remainder in a header", ampleZone, ampleRule+"header X-Left {limits.zone.a.remaining}")},
		{"x-ratelimit", caddy("limit_headers x-ratelimit", ampleZone, ampleRule+"limit_headers x-ratelimit")},
		{"draft-11", caddy("limit_headers draft-11", ampleZone, ampleRule+"limit_headers draft-11")},
		{"fixed-headers", caddy("Caddy's header directive with x-ratelimit's fields, for comparison", ampleZone, ampleRule+
			block("header", "X-RateLimit-Limit 1000001\nX-RateLimit-Remaining 1000000\nX-RateLimit-Reset 1800000000"))},
		{"count", caddy("count=401", "", window+"window=1m count=401")},
		{"flood", caddy("limit_flood and block=, with no block in force", ampleZone, "limit_flood\nlimit_req zone=a block=1m "+ampleBurst)},
		{"ban", caddy("ban=15m", ampleZone, "limit_req zone=a ban=15m "+ampleBurst)},
		{"queue", caddy("limit_conn with a queue", connZone, "limit_conn c 1000 queue=1000 timeout=10s")},
		{"live-list", caddy("limit_req and a watched list", ampleZone, ampleRule+"deny file=list").
			withList(func() string { return "192.0.2.1\n" })},
		{"limit-rate", caddy("limit_req and limit_rate", ampleZone, ampleRule+"limit_rate 1m")},
		{"connections", withConnectionCap(caddy("limit_req and limit_connections", ampleZone, ampleRule))},
	} {
		add(scenario{
			name:    "policy/" + feature.name,
			about:   feature.server.name + ", for 10,000 clients",
			load:    load{clients: 10_000, header: []string{"X-Plan: gold", "X-Cost: 2"}},
			servers: []server{caddy("limit_req", ampleZone, ampleRule), feature.server},
		})
	}
}

func withConnectionCap(s server) server {
	wrapper := block("listener_wrappers", "limit_connections total=1000 per_address=1000\ntls")
	s.text = strings.Replace(s.text, "servers {\n", "servers {\n"+wrapper, 1)
	return s
}

func accountTable() string {
	var table strings.Builder
	for n := range 100_000 {
		fmt.Fprintf(&table, "plan-%d,%d\n", n, n%50)
	}
	return table.String() + "gold,1000000\n"
}
