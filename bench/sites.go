package main

import "github.com/caddylimits/caddy-limits/internal/testrig"

// What most sites have: some addresses are exempt, and a few paths have rules of their own.
const (
	typicalZones = `geo $office {
			default 0;
			172.16.0.0/12 1;
			2001:db8:ffff::/48 1;
		}
		map $office $client {
			0 $binary_remote_addr;
			1 "";
		}
		limit_req_zone $client zone=a:10m ` + ampleRate + `;
		limit_req_zone $client zone=b:10m ` + ampleRate + `;
		limit_conn_zone $client zone=c:10m;
		`
	typicalRules = ampleRule + `limit_conn c 100;
		deny 11.0.0.0/24;
		location /admin/ {
			deny all;
		}
		location ~* \.(css|js|png)$ {
			limit_req zone=b ` + ampleBurst + `;
		}
		`
)

// Whole sites of several shapes, each beside the same site with no limits.
func init() {
	const (
		headers = "header X-Frame-Options DENY\nencode gzip\n"
		routes  = "handle /static/* {\nrespond static\n}\nhandle /shop/* {\n"
	)
	listed := testrig.Request{Header: []string{"X-Forwarded-For: 11.0.0.0"}}
	visitors := load{clients: 10_000, target: "/shop/item-#?page=2", header: []string{"X-Api-Key: customer-key-#"}}
	add(scenario{
		name:    "sites/typical",
		about:   "geo and map into the key, limit_req, limit_conn, a deny, a prefix and a regex location",
		load:    visitors,
		servers: []server{caddy(noLimits, "", ""), caddy("typical", typicalZones, typicalRules).denying(listed)},
	}, scenario{
		name:  "sites/nested",
		about: "a site with headers and handle blocks: a limit for the site, and a quota and a cap in one handle",
		load:  visitors,
		servers: []server{
			caddy(noLimits, "", headers+routes+"respond ok\n}"),
			caddy("nested", ampleZone, headers+ampleRule+routes+
				"limit_window zone=q key=$http_x_api_key limit=1000000 window=day\nlimit_conn c 100 key=$http_x_api_key\nrespond ok\n}"),
		},
	})
}
