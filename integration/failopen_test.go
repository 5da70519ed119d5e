package integration

// Each case here is a way in which a request might pass a rule that its author meant it to meet.

import (
	"fmt"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// each returns the step for every word, which stands in it as %s.
func each(step string, words ...string) string {
	var steps strings.Builder
	for _, word := range words {
		fmt.Fprintf(&steps, step+"\n", word)
	}
	return steps.String()
}

func TestPathSpellings(t *testing.T) {
	const shut = "%s => 403|400"
	play(t, onNginx|pasted, []scenario{{
		name:   "prefix",
		server: "location /admin/ {\ndeny all;\n}",
		steps: "/administrator => 200\n" + each(shut,
			"/admin/", "//admin/x", "/admin//x", "/./admin/x", "/x/../admin/x", "/../admin/x", "/%61dmin/x", "/admin%2fx",
			"/admin%2Fx", "/x/%2e%2e/admin/x", "/x/..%2fadmin/x", "/x//../admin/x", "/admin/.", "/admin/x/..", "/admin/x%00",
			"/admin/%ff", "/admin/x;y", "/admin/x?/../../y", "/admin/...", "/admin/%252e%252e/x"),
	}, {
		name:   "absolute-and-opaque-targets",
		server: "location /admin/ {\ndeny all;\n}",
		steps: "http://a.test/open => 200\n" + each(shut,
			"http://a.test/admin/x", "HTTP://A.TEST:80//admin/x", "https://u@a.test/admin/x", "http:/admin/x",
			"x:http://a.test/admin/x", "x:admin/x"),
	}, {
		name:   "no-path-at-all",
		server: "location / {\ndeny all;\n}",
		steps:  each(shut, "http://a.test", "http://a.test?x=1", "GET *", "x:y") + "CONNECT a.test:80 => 403|400|405",
	}, {
		name:   "regex",
		server: "location ~ \\.sql$ {\ndeny all;\n}",
		steps:  "/a.sqlx => 200\n" + each(shut, "/a.sql?x", "/a%2esql", "/a.sql%0a", "/%0a/a.sql", "/%ff/a.sql"),
	}, {
		// nginx ends the path at "#". Caddy does not, and must then pass it on as an ordinary character.
		name:   "fragment",
		modes:  pasted,
		server: "location = /secret {\ndeny all\n}",
		steps:  "/secret#x has=X-Backend-Saw:(/secret%23x)? => 200|403|400",
	}, {
		name:   "methods",
		server: "location / {\nlimit_except GET {\ndeny all;\n}\n}",
		steps:  "HEAD / => 200\n" + each("%s / => 403|400|405", "POST", "get", "PROPFIND", "ANYTHING", "TRACE"),
	}, {
		// U+0130 and U+212A become i and k in lower case.
		name:  "as-caddy's-router-reads-them",
		modes: pasted,
		server: `
			location /wiki/ {
				deny all
			}
			location = /status {
				deny all
			}
			location /Staff/ {
				deny all
			}
			location ~ ^/keys$ {
				deny all
			}
			location /wiki/open/ {
				allow all
			}`,
		caddy: "@secret path /wiki/* /status /Staff/* /keys\nrespond @secret secret",
		steps: "/wiki/open/ => 200\n" + each(shut,
			"/WIKI/x", "/w%C4%B0ki/x", "/wi%E2%84%AAi/x", "/status/.", "/status/x/..", "/STATUS", "/status/%2e", "/staff/x",
			"/KEYS", "/keys/.", "/%E2%84%AAeys", "/wiki/open/../x", "/wiki/open/%2e%2e/x", "/wiki/open/.."),
	}, {
		name:  "every-kind-of-rule-meets-both-readings",
		modes: pasted,
		http:  "limit_conn_zone all zone=c:1m",
		server: block("location /login", "limit_window zone=w limit=1 window=1m count=401") + block("location /conn", "limit_conn c 1") +
			block("location /slow", "limit_rate 10k") + block("location /data", block("limit_except GET", "deny all")),
		steps: `
			/LOGIN?status=401 => 401 429
			POST /DATA => 403
			/SLOW?bytes=30720 => 200@1900-20000
			& /CONN?gate=g => 200
			active 1
			/conn => 503
			open g`,
	}, {
		name:   "static-files",
		modes:  pasted,
		server: "location = /dump.sql {\ndeny all\n}",
		caddy:  "file_server",
		files:  files{"dump.sql": "secret"},
		steps: each("%s => 403|400|404|308",
			"/dump.sql", "/dump.sql/", "/dump.sql/.", "/dump.sql//", "/dump.sql/x/..", "/../dump.sql", "//dump.sql", "/dump.sql%00"),
	}})
}

// Many backends read "post" as POST.
func TestMethodSpellings(t *testing.T) {
	misspelt := each("%s / => 400", "post", "Post", "POSt")
	play(t, everyMode, []scenario{{
		name:   "one-limit",
		server: "limit_req zone=a;",
		http:   "limit_req_zone $binary_remote_addr zone=a:1m rate=1r/m;",
		steps:  misspelt + "PROPFIND / => 200\n/ => 503",
	}, {
		name:   "in-a-key",
		http:   "map $request_method $writer {\n~^POST$ $binary_remote_addr;\n}\nlimit_req_zone $writer zone=a:1m rate=1r/m;",
		server: "limit_req zone=a;",
		steps:  "POST / => 200 503\n" + misspelt + "/ => 200",
	}, {
		name:   "in-a-matcher",
		modes:  pasted,
		server: "@post method POST\nlimit_req @post zone=a rate=1r/m",
		steps:  "POST / => 200 503\n" + misspelt + "/ => 200",
	}, {
		name:   "in-an-if",
		modes:  onNginx | migrated,
		server: block("if ($request_method = POST)", "return 405;"),
		steps:  "POST / => 405\n" + misspelt + "/ => 200",
	}, {
		name:   "in-an-if-with-a-regex",
		modes:  onNginx | migrated,
		server: block("if ($request_method ~ ^(POST|PUT)$)", "return 405;"),
		steps:  "POST / => 405\n" + misspelt + "/ => 200",
	}})
}

// No handler of ours stands before this transport.
func TestOutboundRequestLines(t *testing.T) {
	t.Parallel()
	caddy := startLimited(t, "limit_req zone=a key=$request_method$uri rate=1r/m")
	caddy.Expect(testrig.Request{Method: "POST", Target: "/a"}, 200, 503)
	for _, odd := range []testrig.Request{{Method: "post", Target: "/a"}, {Method: "POST", Target: "x:http://a.test/a"}} {
		if wait := caddy.Expect(odd, 400).Header.Get("Retry-After"); wait != "" {
			t.Errorf("%+v: Retry-After is %q, though waiting cannot help", odd, wait)
		}
	}
}

func TestKeySpellings(t *testing.T) {
	const limited = "limit_req zone=a;"
	keyed := func(key string) string { return "limit_req_zone " + key + " zone=a:1m rate=1r/m;" }
	play(t, onNginx|pasted, []scenario{{
		name: "host", http: keyed("$host"), server: limited,
		steps: "/ host=a.test => 200\n" + each("/ host=%s => 503", "A.TEST", "a.test:1", "a.test.", "a.test.:1", "a.test:") +
			"http://a.test/ host=other.test => 503",
	}, {
		name: "no-host", modes: pasted, http: keyed("$host"), server: limited,
		steps: "/ 'host= ' => 200|400 503|400\n" + each("/ host=%s => 200|400|503 503|400", ".", ":80"),
	}, {
		name: "server-name", modes: pasted, http: keyed("$server_name"),
		sites: block("http://*.test:{$PORT}", limited),
		steps: "/ host=a.test => 200\n/ host=b.test => 503",
	}, {
		name: "uri", http: keyed("$uri"), server: limited,
		steps: "/a/b => 200\n" + each("%s => 503", "/a/b?x", "//a/b", "/a/./b", "/a%2fb", "/a/x/../b", "http://a.test/a/b"),
	}, {
		name: "address", http: keyed("$remote_addr"), server: limited,
		steps: "/ client=2001:db8::1 => 200\n" + each("/ client=%s => 503", "2001:DB8::1", "2001:db8:0:0:0:0:0:1", "[2001:db8::1]:80"),
	}, {
		name: "mapped-address", modes: pasted, server: "limit_req zone=a rate=1r/m\nlimit_req zone=b key=$remote_addr rate=1r/m",
		steps: "/ client=192.0.2.1 => 200\n" + each("/ client=%s => 503", "::ffff:192.0.2.1", "::ffff:c000:201", "192.0.2.1:80") +
			"/ client=::ffff:192.0.2.2 => 200",
	}, {
		// Some backends read the first of a repeated header, and some the last.
		name: "repeated-header", modes: pasted, http: keyed("$http_x_api_key"), server: limited,
		steps: `
			/ header=X-Api-Key:one => 200
			/ header=x-api-key:one => 503
			/ 'header=X-Api-Key:  one  ' => 503
			/ header=X-Api-Key:one header=X-Api-Key:two => 400
			/ header=X-Api-Key: header=X-Api-Key:one => 503
			/ header=X-Api-Key:one header=Connection:X-Api-Key => 503`,
	}, {
		name: "repeated-header-as-a-placeholder", modes: pasted, http: keyed("{header.X-Api-Key}"), server: limited,
		steps: `
			/ header=X-Api-Key:one => 200
			/ header=X-Api-Key:one header=X-Api-Key:two => 400`,
	}, {
		name: "cookie", http: keyed("$cookie_sid"), server: limited,
		steps: "/ header=Cookie:sid=7 => 200\n/ header=Cookie:a=1 header=Cookie:sid=7 => 503\n" +
			each("/ 'header=Cookie:%s' => 503", "xsid=1; sid=7", "sid=7; sid=8", `bad="; sid=7`, "a=1;sid=7"),
	}, {
		name: "argument", http: keyed("$arg_key"), server: limited,
		steps: "/?key=7 => 200\n" + each("/?%s => 503", "xkey=1&key=7", "key=7&key=7", "bad=%zz&key=7", "a=1;b&key=7", "&&key=7"),
	}, {
		name: "host-as-a-placeholder", modes: pasted, http: keyed("{host}"), server: limited,
		steps: "/ host=a.test => 200\n" + each("/ host=%s => 503", "A.TEST", "a.test:1"),
	}, {
		name: "path-as-a-placeholder", modes: pasted, http: keyed("{path}"), server: limited,
		steps: "/a/b => 200\n" + each("%s => 503", "/a/%62", "/a//b", "/a/./b"),
	}, {
		name: "argument-as-a-placeholder", modes: pasted, http: keyed("{query.key}"), server: limited,
		steps: "/?key=7 => 200\n/?key=%37 => 503\n/?key=7&key=8 => 400",
	}, {
		name: "a-prefix-holds-through-a-map", modes: pasted, server: limited,
		http:  "map $http_x_api_key $account {\ndefault $remote_addr\n}\n" + keyed("$account ipv6_prefix=64"),
		steps: "/ client=2001:db8::1 => 200\n/ client=2001:db8::2 => 503\n/ client=2001:db8:1::1 => 200",
	}, {
		name: "no-user-yet", modes: pasted, http: keyed("{http.auth.user.id}"), server: limited,
		steps: "/ => 200 503\n/ client=192.0.2.1 => 200",
	}, {
		name: "odd-costs", modes: pasted, server: "limit_req zone=a key=$arg_k rate=1r/m capacity=1 cost=$arg_cost",
		steps: each("/?k=%[1]s&cost=%[1]s => 200|503 503", "0", "-1", "0.1", "NaN", "1e-9", "4294967296", "9223372036854775807",
			"18446744073709551616"),
	}, {
		name: "unusable-limits", modes: pasted, http: "limit_conn_zone all zone=c:1m",
		server: `
			limit_req /req zone=r rate=$arg_n
			limit_window /window zone=w limit=$arg_n window=1m
			limit_conn /conn c $arg_n`,
		steps: each("/req?n=%[1]s => 500|503\n/window?n=%[1]s => 500|429\n/conn?n=%[1]s => 500|503", "", "0", "-1", "lots"),
	}})
}

func TestForgedAddresses(t *testing.T) {
	const lax = "trusted_proxies static 127.0.0.1/32"
	scenarios := []scenario{{
		name:   "only-the-proxy-is-believed",
		modes:  onNginx | pasted,
		server: "allow 192.0.2.1;\ndeny all;",
		steps: `
			/ client=198.51.100.7 client=192.0.2.1 => 200
			/ client=192.0.2.1 from=127.0.0.2 => 403
			/ client=192.0.2.1,198.51.100.7 => 403
			/ client=192.0.2.1 client=198.51.100.7 => 403
			/ client=192.0.2.1,198.51.100.7,127.0.0.1 => 403
			/ client=nonsense => 403
			/ header=X-Real-IP:192.0.2.1 header=Forwarded:for=192.0.2.1 header=X_Forwarded_For:192.0.2.1 => 403`,
	}, {
		name:    "no-proxy-is-trusted",
		servers: "protocols h1",
		server:  "limit_req zone=a rate=1r/m",
		steps:   "/ client=192.0.2.1 => 200\n/ client=192.0.2.2 => 503",
	}, {
		name:    "a-lax-proxy-does-no-harm-to-other-keys",
		servers: lax,
		server:  "limit_req zone=a key=$http_x_api_key rate=1r/m empty=skip",
		steps:   "/ header=X-Api-Key:one => 200 503",
	}, {
		name: "a-lax-proxy-and-a-missing-key", servers: lax, server: "limit_req zone=a key=$http_x_api_key rate=1r/m",
		refused: "without the key.*trusted_proxies_strict.*empty=skip",
	}, {
		name: "a-lax-unix-proxy", servers: "trusted_proxies_unix", server: "deny 192.0.2.1", refused: "trusted_proxies_strict",
	}, {
		name:    "everyone-is-a-proxy",
		servers: "trusted_proxies static 0.0.0.0/0\ntrusted_proxies_strict",
		server:  "deny 192.0.2.1",
		refused: "trusted_proxies",
	}}
	const geo = "geo $office {\n192.0.2.1 1\n}\n"
	for name, s := range map[string]scenario{
		"default-key":   {server: "limit_window zone=a limit=1 window=1m"},
		"variable":      {server: "limit_req zone=a key=$host$remote_addr rate=1r/m"},
		"placeholder":   {server: "limit_req zone=a key={client_ip} rate=1r/m"},
		"caddy-var":     {server: "limit_req zone=a key={vars.client_ip} rate=1r/m"},
		"user-fallback": {server: "limit_req zone=a key={http.auth.user.id} rate=1r/m"},
		"conn":          {http: "limit_conn_zone $binary_remote_addr zone=c:1m", server: "limit_conn c 1"},
		"list":          {server: "deny file=list", files: files{"list": "192.0.2.1\n"}},
		"limit-except":  {server: "location / {\nlimit_except GET {\ndeny 192.0.2.1\n}\n}"},
		"geo-and-map":   {http: geo + "map $office $key {\ndefault $host\n1 \"\"\n}", server: "limit_req zone=a key=$key rate=1r/m"},
		"tier":          {http: "geo $n {\ndefault 1\n192.0.2.1 9\n}", server: "limit_window zone=a key=$host limit=$n window=1m"},
		"limit-var":     {http: geo, caddy: "@office limit_var $office 1\nrespond @office secret"},
		"access-list":   {caddy: "@office access_list {\nallow 192.0.2.1\n}\nrespond @office secret"},
		"global-rule":   {http: "deny 192.0.2.1", server: "limits"},
		"handle":        {caddy: "handle /a {\nroute {\ndeny 192.0.2.1\n}\n}"},
		"handle-errors": {caddy: "handle_errors {\ndeny 192.0.2.1\n}"},
		"named-route":   {sites: "&(app) {\ndeny 192.0.2.1\n}\n:{$PORT} {\ninvoke app\n}"},
	} {
		s.name, s.servers, s.refused = "a-lax-proxy-and-"+name, lax, "trusted_proxies_strict"
		scenarios = append(scenarios, s)
	}
	play(t, pasted, scenarios)
}

func TestErrorsHalfWay(t *testing.T) {
	play(t, pasted, []scenario{{
		name: "a-matcher-fails",
		server: `
			@big expression int({query.n}) > 5
			deny @big all`,
		steps: "/?n=1 => 200\n/?n=9 => 403\n/?n=many => 403|500",
	}, {
		name:   "a-location's-regex-runs-out-of-time",
		server: "location ~ ^/(?=a)(a+)+$ {\ndeny all\n}",
		steps:  "/b => 200\n/" + strings.Repeat("a", 60) + "! => 403|500|503",
	}, {
		name:   "a-map's-regex-runs-out-of-time",
		http:   "map $arg_k $key {\n~^(?=a)(a+)+$ slow\n}",
		server: "limit_req /line zone=a key=$key rate=1r/m",
		caddy:  "@slow limit_var $key slow\nhandle /matcher {\nrespond @slow 403\n}",
		steps:  "/line?k=b => 200*2\n" + each("/%s?k="+strings.Repeat("a", 60)+"! => 403|500|503", "line", "matcher"),
	}, {
		name:   "slots-come-back-and-charges-stay",
		http:   "limit_conn_zone all zone=c:1m",
		server: "limit_conn c 1\nlimit_window zone=w limit=7 window=1m\ndeny /denied all",
		caddy:  "abort /abort\nerror /error 500\nreverse_proxy /down 127.0.0.1:{$PORT_UNUSED}",
		steps:  "/abort => 0*2\n/error => 500*2\n/down => 502*2\n/denied => 403\n/ => 429",
	}, {
		name:   "a-second-conn-zone-refuses",
		http:   "limit_conn_zone $arg_a zone=a:1m\nlimit_conn_zone $arg_b zone=b:1m",
		server: "limit_conn a 1\nlimit_conn b 1",
		steps:  "& /?b=1&gate=g => 200\nactive 1\n/?a=1&b=1 => 503*2\n/?a=1 => 200\nopen g",
	}, {
		name:   "a-failure-counts-though-an-error-page-hides-it",
		server: "limit_window zone=w limit=2 window=1m count=401",
		caddy:  "error 401\nhandle_errors 401 {\nredir * /login\n}",
		steps:  "/ => 302 302 429",
	}, {
		name:   "a-failure-counts-after-early-hints",
		server: "limit_window zone=w limit=2 window=1m count=401",
		caddy:  "route {\nrespond 103\nrespond 401\n}",
		steps:  "/ => 401 401 429",
	}, {
		// The backend has checked the password by then, and its slowness may tell the result.
		name:   "a-guess-counts-though-the-client-leaves",
		server: "limit_window zone=w limit=2 window=1m count=401",
		steps:  "/?status=401&gate=answer leave=300 => 0*2\nactive 2\nopen answer\nactive 0\n/?status=401 => 429",
	}})
}
