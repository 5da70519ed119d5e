package integration

import (
	"fmt"
	"strings"
	"testing"
)

const (
	copiesUser = "forward_auth {$BACKEND} {\nuri /?header=X-User:ann\ncopy_headers X-User\n}\n"
	proxies    = "\nreverse_proxy {$BACKEND}"
)

func quota(parameters string) string {
	return "limit_window zone=w limit=1 window=1h " + parameters + "\n"
}

func TestKeysThatCannotWorkDoNotLoad(t *testing.T) {
	const beforeAuth = `(?s)Caddyfile:\d+: limit_\w+: .*header X-User before forward_auth.*handle \{`
	basicAuth := block("basic_auth", testUser)
	play(t, pasted, []scenario{
		{name: "header-before-forward-auth", server: quota("key={header.x-user}"), caddy: copiesUser + proxies, refused: beforeAuth},
		{
			name: "through-a-map-in-a-global-line", http: "map $http_x_user $k {\ndefault $http_x_user\n}\nlimit_conn_zone $k zone=c:1m\nlimit_conn c 1",
			server: "limits", caddy: block("handle /a/*", copiesUser+proxies), refused: beforeAuth,
		},
		{
			name: "tier-in-a-location", http: "map $http_x_user $n {\ndefault 1\n}", caddy: copiesUser + proxies,
			server: block("location /a", "limit_window zone=w limit=$n window=1h"), refused: beforeAuth,
		},
		{name: "in-one-handle", caddy: block("handle", copiesUser+quota("key=$http_x_user")+proxies), refused: beforeAuth},
		{name: "named-route", sites: block("&(auth)", copiesUser) + block(":{$PORT}", quota("key=$http_x_user")+"invoke auth"), refused: beforeAuth},
		{name: "user-before-basic-auth", server: quota("key={http.auth.user.id}"), caddy: basicAuth + proxies, refused: `before basic_auth.*handle`},
		{
			name: "header-made-from-the-user", server: quota("key=$http_x_user"),
			caddy: basicAuth + "request_header X-User {http.auth.user.id}" + proxies, refused: `X-User before request_header`,
		},
		{name: "with-the-port", server: quota("key=a:{remote}"), refused: `Caddyfile:\d+.*has the port.*\{client_ip\}`},
		{name: "the-proxy", server: quota("key={http.request.remote.host/24}"), refused: `proxy's address.*\{client_ip\}`},
		{name: "hyphens", server: quota("key=$http_x-api-key"), refused: `Caddyfile:\d+.*write \$http_x_api_key`},
		{name: "hyphens-in-a-map", http: "map $http_user-agent $bot {\n~bot 1\n}", refused: `Caddyfile:\d+.*write \$http_user_agent`},
		{name: "var-that-nothing-sets", server: "vars tenant a\n" + quota("key={vars.tennant}"), refused: `Caddyfile:\d+.*tennant.*nothing sets`},
		{name: "var-set-later", server: quota("key={vars.tenant}"), caddy: block("handle", "vars tenant a"+proxies), refused: `before it is set`},
		{name: "cost-from-the-upstream", server: quota("cost=$upstream_http_x_tokens"), refused: `cost= reads the response`},
		{name: "cost-from-the-proxy", server: quota("cost={rp.header.X-Tokens}"), refused: `cost= reads the response`},
		{name: "cost-from-intercept", server: quota("cost={resp.header.X-Tokens}"), refused: `cost= reads the response`},
		{name: "empty-takes-skip", server: quota("key=$arg_k empty=allow"), refused: `empty= takes only skip`},
	})
}

// Each of these regexes is quick enough by itself, and the request has time for only some of them.
func TestRegexesShareTheRequestsTime(t *testing.T) {
	var maps, key, locations strings.Builder
	for i := range 300 {
		regex := fmt.Sprintf(`^/(?=a)(a|aa)+\1[b-z]{%d}$`, i+1)
		maps.WriteString(block(fmt.Sprintf("map $arg_m $m%d", i), `"~`+regex+`" 1`))
		fmt.Fprintf(&key, "$m%d", i)
		locations.WriteString(block(`location ~ "`+regex+`"`, "deny all"))
	}
	slow := "/" + strings.Repeat("a", 22) + "!"
	play(t, pasted, []scenario{
		{name: "maps", http: maps.String(), server: quota("key=" + key.String()), steps: "/?m=/b => 200\n/?m=" + slow + " => 429"},
		{name: "locations", server: locations.String(), steps: "/b => 200\n" + slow + " => 503"},
	})
}

func TestKeysThatWork(t *testing.T) {
	play(t, pasted, []scenario{{
		name: "where-their-inputs-are-set",
		caddy: "vars tenant {query.t}\n" +
			block("handle /open", "limit_window zone=open key=$http_x_user limit=1 window=1h"+proxies) +
			block("handle /var", "limit_window zone=var key={vars.tenant} limit=1 window=1h"+proxies) +
			block("handle /peer", "limit_window zone=peer key=$realip_remote_addr limit=1 window=1h"+proxies) +
			block("handle", block("route", copiesUser+quota("key=$http_x_user{rp.header.X-User}")+proxies)),
		steps: `
			/open header=X-User:a => 200 429
			/var?t=a => 200 429
			/var?t=b => 200
			/peer client=192.0.2.1 => 200
			/peer client=192.0.2.2 => 429
			/ header=X-User:a => 200
			/ header=X-User:b => 429`,
	}, {
		name: "missing",
		http: `
			limit_window_zone $cookie_k zone=window:1m limit=1 window=1h
			limit_window_zone $arg_k zone=skips:1m limit=1 window=1h empty=skip
			limit_req_zone $arg_k zone=nginx:1m rate=1r/d`,
		server: `
			limit_window /window zone=window
			limit_window /skips zone=skips
			limit_req /nginx zone=nginx
			limit_window /same-key zone=same key=$arg_k limit=1 window=1h
			limit_req /in-place zone=own key=$http_x_k rate=1r/d`,
		steps: `
			/window client=192.0.2.1 => 200 429
			/window client=192.0.2.2 header=Cookie:k=192.0.2.1 => 200
			/window client=192.0.2.2 header=Cookie:k= => 200 429
			/in-place client=2001:db8::1 => 200
			/in-place client=2001:db8::2 => 503
			/same-key => 200 429
			/skips => 200*3
			/nginx => 200*3`,
	}, {
		name:   "repeated",
		http:   "limit_req_zone $arg_k zone=r:1m rate=1r/d",
		server: "limit_req /arg zone=r\n" + quota("key=$http_x_k") + "@joined limit_var $http_x_a \"1, 2\"\ndeny @joined all",
		steps: `
			/ header=X-K:k => 200 429
			/ header=X-K:junk header=X-K:k => 400
			/ header=X-K:k header=X-K:k => 429
			/arg?k=junk&k=k header=X-K:1 => 400
			/ header=X-K:2 header=X-A:1 header=X-A:2 => 403`,
	}, {
		name: "variables-of-the-limits",
		http: "map $arg_plan $limit_rate {\ndefault 0\n}\ngeo $net {\nvolatile\ndefault 1\n}",
		server: quota("") + `header >X-Seen {limits.status}/{limits.limit_window_status}/{limits.limit_rate}/{limits.arg_my-action}
			@drop limit_var $arg_my-action drop
			deny @drop all`,
		caddy: "respond 201",
		steps: `
			/?my-action=keep has=X-Seen:201/PASSED/0/keep => 201
			/ has=X-Seen:429/REJECTED/0/ => 429
			/?my-action=drop client=192.0.2.1 => 403`,
	}, {
		name:   "limit-rate-in-force",
		server: "limit_rate 1m\nheader >X-Seen {limits.limit_rate}\n" + block("location /free", "limit_rate 0"),
		steps:  "/ has=X-Seen:1048576 => 200\n/free has=X-Seen:0 => 200",
	}, {
		name:   "referers-by-location",
		server: "valid_referers a.test\nvalid_referers none\n@hotlink limit_var $invalid_referer 1\ndeny @hotlink all\n" + block("location /b", "valid_referers b.test"),
		steps: `
			/ => 200
			/ header=Referer:http://a.test/ => 200
			/ header=Referer:http://b.test/ => 403
			/b header=Referer:http://b.test/ => 200
			/b => 403`,
	}})
}
