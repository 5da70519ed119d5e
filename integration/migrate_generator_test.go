package integration

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// siteGenerator writes whole nginx servers, with content, for migrate to translate.
type siteGenerator struct {
	*generator
	// plain leaves out what makes a request choose a location twice, as most real servers do.
	plain bool
	// breaks is set if the server's script has a break, after which nginx ignores the path of a
	// proxy_pass and fails on an alias. migrate reports that as a difference.
	breaks bool
	zone   string // what the current server's zones start with
}

var (
	siteFolders = []string{"/", "/a/", "/a/b/", "/a/b/c/", "/b/", "/ab/", "/private/", "/err/"}
	siteLeaves  = []string{"index.html", "x.txt", "x.php", "page.html", ".env"}

	sitePrefixes = []string{"/", "/a", "/a/", "/a/b/", "/a/b/c/", "/ab/", "/b/", "/private/", "/err/", "/old/"}
	siteExacts   = []string{"/", "/a", "/a/", "/index.html", "/a/x.txt", "/a/b/index.html", "/b/page.html", "/a/b/", "/a/b/x.php"}
	siteRegexes  = []string{`~ \.php$`, `~* \.(txt|html)$`, `~ /\.(?!well-known)`, `~ ^/a/b`, `~ /b/`, `~ ^/(a|b)/x`, `~ /$`, `~ index\.html$`}
	siteTargets  = []string{"/index.html", "/a/x.txt", "/a/x.php", "/private/x.txt", "/b/", "/a/b", "/err/page.html", "/b/page.html", "/none"}
)

// siteFiles is a tree in which each file holds its own path. Every folder has an index.html,
// since without one nginx answers 403 and Caddy 404.
func siteFiles() files {
	tree := files{
		"users":     "test:$2a$04$gvbCUF5SsDcylcxpbzWp1..IabEpyTDq11QRCieGMZu3mFaoUUldK\n",
		"list.conf": "deny 192.0.2.3;\nallow 192.0.2.0/30;\n",
	}
	for _, root := range []string{"www", "other"} {
		for _, folder := range siteFolders {
			for _, leaf := range siteLeaves {
				tree[root+folder+leaf] = root + folder + leaf
			}
		}
		tree[root+"/a/index.php"], tree[root+"/index.php"] = root+"/a/index.php", root+"/index.php"
	}
	return tree
}

const siteVariables = `
set_real_ip_from 127.0.0.1;
real_ip_header X-Forwarded-For;
real_ip_recursive on;
absolute_redirect off;
geo $outside { default 1; 192.0.2.0/31 0; }
map $outside $outsider { 0 ""; 1 $binary_remote_addr; }
map $http_user_agent $bot { default 0; ~*bot 1; }
map $request_method $writer { POST $binary_remote_addr; }
`

// http returns an http block with servers named s0.test, s1.test and so on.
func (g *siteGenerator) http(servers int) (head string, bodies []string) {
	head = siteVariables
	g.zone = "all"
	head += g.zones() + g.maybe(4, g.limits)
	for i := range servers {
		g.zone = fmt.Sprint("s", i)
		head += g.zones()
		bodies = append(bodies, block("server", fmt.Sprintf("listen 127.0.0.1:{$PORT};\nserver_name s%d.test;\nroot {$DIR}/www;\n", i)+g.server()))
	}
	return head, bodies
}

func (g *siteGenerator) zones() (text string) {
	keys := []string{"$binary_remote_addr", "$binary_remote_addr", "$outsider", "$writer", "$remote_addr$uri"}
	if !g.plain {
		keys = append(keys, "$chosen")
	}
	for i := range 3 {
		text += fmt.Sprintf("limit_req_zone %s zone=%s_%d:64k rate=1r/m;\n", pick(g.generator, keys...), g.zone, i)
	}
	return text
}

func (g *siteGenerator) maybe(oneIn int, write func() string) string {
	if !g.oneIn(oneIn) {
		return ""
	}
	return write()
}

func (g *siteGenerator) maybeOneOf(oneIn int, lines ...string) string {
	return g.maybe(oneIn, func() string { return pick(g.generator, lines...) + "\n" })
}

func (g *siteGenerator) limits() (text string) {
	for _, zone := range g.Perm(3)[:g.IntN(3)] {
		text += fmt.Sprintf("limit_req zone=%s_%d burst=%d nodelay;\n", g.zone, zone, 1+g.IntN(6))
	}
	return text + g.maybeOneOf(4, "limit_req_status 429;", "limit_req_status 418;", "limit_req_status 444;") +
		g.maybeOneOf(10, "limit_req_dry_run on;", "limit_req_dry_run off;") + g.maybe(3, g.access)
}

func (g *siteGenerator) access() string {
	return pick(g.generator, "deny all;", "allow all;", "deny 192.0.2.1;", "allow 192.0.2.0/31; deny all;", "include list.conf; deny 192.0.2.4;") + "\n"
}

func (g *siteGenerator) password() string {
	return g.maybeOneOf(12, "auth_basic staff; auth_basic_user_file users;", "auth_basic off;") + g.maybeOneOf(12, "satisfy any;", "satisfy all;")
}

// headers returns lines that change a response's headers, or what the backend receives.
func (g *siteGenerator) headers() string {
	return g.maybeOneOf(4, "add_header X-Frame-Options DENY;", "add_header X-Seen $uri always;", `add_header X-Arg "$arg_k" always; add_header X-Status $status;`,
		"add_header X-From-Backend again;", "add_header Cache-Control public;") +
		g.maybeOneOf(10, "expires 1h;", "expires -1;", "expires off;") +
		g.maybeOneOf(10, "charset utf-8;", "default_type application/octet-stream;", "types { text/css txt; }", "types { }") +
		g.maybeOneOf(4, "proxy_set_header Host $host;", "proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;",
			"proxy_set_header X-Real-IP $remote_addr; proxy_set_header X-Uri $uri$is_args$args;", `proxy_set_header User-Agent "";`, "proxy_set_header X-Site $server_name;") +
		g.maybeOneOf(10, "proxy_hide_header X-From-Backend;", "proxy_pass_request_headers off;", "proxy_cookie_path / /shop/;")
}

func (g *siteGenerator) errorPages() string {
	return pick(g.generator,
		"error_page 404 /err/page.html;", "error_page 403 429 503 /err/x.txt;", "error_page 404 = @app;", "error_page 403 418 @file;",
		"error_page 404 =200 /index.html;", "error_page 429 503 =302 http://elsewhere.test/;", "error_page 410 = /a/x.php;") + "\n"
}

func (g *siteGenerator) server() string {
	text := g.maybe(2, g.limits) + g.password() + g.maybe(5, g.errorPages) + g.headers()
	if !g.plain {
		text += g.maybeOneOf(2, "set $chosen $binary_remote_addr;") + g.maybeOneOf(3, "index index.php index.html;") + g.maybe(3, func() string { return g.script(true) })
	}
	g.breaks = strings.Contains(text, "break;")
	text += g.locations("", 1+g.IntN(6))
	text += block("location @app", g.maybe(2, g.limits)+g.password()+g.headers()+"proxy_pass http://{$BACKEND};")
	return text + block("location @file", g.maybe(3, g.limits)+pick(g.generator, "rewrite ^ /err/x.txt break;", "return 202 named;", "try_files /b/x.txt =404;"))
}

func (g *siteGenerator) condition() string {
	return pick(g.generator, "$outside", "$bot", "$request_method = POST", "$request_method !~ ^(GET|HEAD)$", "$uri ~ ^/a/", "$arg_k = 1", "$arg_k",
		"$http_user_agent ~* bot", "-f $request_filename", "!-e $request_filename", "-d $request_filename", "$request_uri ~ x",
		"$request_filename ~ www/a/", "-f $document_root$uri")
}

func (g *siteGenerator) action(inServer bool) string {
	target := pick(g.generator, siteTargets...)
	flag := pick(g.generator, "", " last", " last", " break")
	actions := []string{
		"return 403;", "return 444;", "return 404;", "return 410;", "return 200 ok;", "return 301 /moved$request_uri;", "break;",
		"set $chosen $binary_remote_addr;", `set $chosen "";`,
		"rewrite ^/old/(.*)$ /$1" + flag + ";", "rewrite ^/old/(.*)$ /private/$1" + flag + ";", "rewrite ^/a/(x.*)$ /b/$1?k=1" + flag + ";",
		"rewrite \\.txt$ " + target + flag + ";", "rewrite ^/b/(.*) /a/$1 redirect;", "rewrite ^/ab/ " + target + "?" + flag + ";",
	}
	if !inServer {
		actions = append(actions, "rewrite ^ "+target+flag+";")
	}
	return pick(g.generator, actions...) + "\n"
}

func (g *siteGenerator) script(inServer bool) (text string) {
	for left := g.IntN(3); left >= 0; left-- {
		action := g.action(inServer)
		if g.oneIn(2) || inServer && strings.HasPrefix(action, "return") {
			action += g.maybe(4, func() string { return g.action(inServer) })
			if !inServer && left == 0 { // nginx fails if a later if takes the place of one that proxies
				action += g.maybeOneOf(8, "proxy_pass http://{$BACKEND};", "root {$DIR}/other;")
			}
			action = block("if ("+g.condition()+")", action)
		}
		text += action
	}
	return text
}

func (g *siteGenerator) locations(parent string, n int) (text string) {
	var used []string
	for range n {
		var head, prefix string
		switch g.IntN(5) {
		case 0:
			prefix = pick(g.generator, siteExacts...)
			head = "= " + prefix
		case 1, 2:
			prefix = pick(g.generator, sitePrefixes...)
			head = prefix
		default:
			head = pick(g.generator, siteRegexes...)
		}
		if slices.Contains(used, head) || prefix != "" && !strings.HasPrefix(prefix, parent) {
			continue
		}
		used = append(used, head)
		body := g.location(head)
		if head == prefix {
			if !strings.Contains(body, "alias") {
				body += g.maybe(3, func() string { return g.locations(prefix, 1+g.IntN(4)) })
			}
			head = pick(g.generator, "", "", "^~ ") + head
		}
		text += block("location "+head, body)
	}
	return text
}

func (g *siteGenerator) location(head string) string {
	text := g.maybe(2, g.limits) + g.password() + g.maybe(15, g.errorPages) + g.headers()
	text += g.maybe(10, func() string { return block("limit_except GET", g.access()) })
	isFolder := !g.breaks && strings.HasPrefix(head, "/") && strings.HasSuffix(head, "/")
	if isFolder && g.oneIn(8) {
		// nginx answers 500 to a rewritten path under an alias, so there is no script here.
		return text + "alias {$DIR}/other" + pick(g.generator, "/a/", head) + ";\n" +
			g.maybeOneOf(2, "try_files $uri @app;", "try_files $uri $uri/ =404;", "try_files $uri /x.txt =404;")
	}
	contents := []string{"proxy_pass http://{$BACKEND};", "proxy_pass http://{$BACKEND};", "", "root {$DIR}/other;", "return 200 plain;", "return 403;",
		"try_files $uri $uri/ =404;", "try_files $uri @app;", "try_files $uri $uri/ @app;", "try_files $uri $uri.html @file;", "try_files /dev/null @app;"}
	if isFolder {
		contents = append(contents, "proxy_pass http://{$BACKEND}/v1/;")
	}
	if !g.plain {
		target := pick(g.generator, siteTargets...)
		text += g.maybe(3, func() string { return g.script(false) }) + g.maybeOneOf(12, "internal;")
		contents = append(contents, "try_files $uri "+target+";", "try_files $uri $uri/ "+target+"?$args;", "try_files /b$uri $uri/ /index.html;")
	}
	return text + pick(g.generator, contents...) + "\n"
}

// siteRequest returns a request that both servers must answer alike.
func (g *siteGenerator) siteRequest(host string) testrig.Request {
	target := pick(g.generator, siteFolders...) + pick(g.generator, append([]string{"", "", "none", "page", "index.php"}, siteLeaves...)...)
	switch g.IntN(8) {
	case 0:
		target = "/old" + target
	case 1:
		target = path.Clean(target)
	}
	request := testrig.Request{
		Method: pick(g.generator, "GET", "GET", "GET", "POST"), Host: host, Target: target + pick(g.generator, "", "", "?k=1"),
		Header: []string{fmt.Sprint("X-Forwarded-For: 192.0.2.", g.IntN(5)), "User-Agent: " + pick(g.generator, "browser", "browser", "a-Bot")},
	}
	if request.Method == "POST" {
		request.Body = "a=1"
	}
	if g.oneIn(3) {
		request.Header = append(request.Header, "Authorization: Basic "+pick(g.generator, "dGVzdDp0ZXN0", "dGVzdDp0ZXN0", "dGVzdDpub3Bl"))
	}
	return request
}

// disguise spells a path in a way that nginx, Caddy's router and a file system may read differently.
func (g *siteGenerator) disguise(target string) string {
	target, _, _ = strings.Cut(target, "?")
	return pick(g.generator,
		target+"/.", target+"/x/..", target+"/", target+"/%2e", strings.ToUpper(target), "/"+target, "/b/.."+target, "/b/%2e%2e"+target, "/.."+target,
		"/old/%252e%252e"+target, "/a/%252e%252e"+target, strings.Replace(target, "/x", "/%78", 1), "/a%2f..%2f"+target[1:], target+"%3f", target+"%23")
}
