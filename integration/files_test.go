package integration

import (
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

var pickedFiles = files{
	"index.html": "home", "index.php": "", "logo.png": "", "dump.sql": "secret", "page.html": "secret",
	"admin/index.html": "secret", "admin/index.txt": "text", "admin/run.php": "", "notes/index.txt": "secret",
}

func denied(location string) string { return block("location "+location, "deny all") }

func TestRequestMeetsTheLocationOfItsFile(t *testing.T) {
	const (
		phpLimit  = "location ~ \\.php$ {\nlimit_req zone=php rate=1r/m\n}\n"
		tryFiles  = "root * {$DIR}\ntry_files {path} /index.php\nreverse_proxy {$BACKEND}"
		nginxZone = "limit_req_zone $binary_remote_addr zone=site:1m rate=1r/m\nlimit_req_zone $binary_remote_addr zone=php:1m rate=1r/m"
	)
	backend := startFastCGI(t)
	scenarios := []scenario{{
		name: "index", server: denied("= /admin/index.html") + denied("= /notes/index.txt") + denied("= /index.txt"), caddy: "file_server",
		steps: "/ => 200\n/admin => 308\n/admin/index.txt => 200\n" + each("%s => 403", "/admin/", "/notes/", "//admin//", "/admin/./", "/%61dmin/"),
	}, {
		name: "hidden-index", server: denied("= /admin/index.txt") + denied("= /index.html"),
		caddy: "file_server {\nhide ./admin/index.html ./index.html\n}", steps: "/admin/ => 403\n/ => 404",
	}, {
		name: "own-index-and-root", server: denied("= /run.php"),
		caddy: "vars name run\nfile_server {\nroot admin\nindex absent {vars.name}.php\n}", steps: "/ => 403\n/index.txt => 200",
	}, {
		name: "no-redirects", server: denied("= /admin/index.html") + denied("= /dump.sql"),
		caddy: "file_server {\ndisable_canonical_uris\n}", steps: "/admin => 403\n/dump.sql/ => 403\n/notes => 200",
	}, {
		name: "front-controller", server: phpLimit, caddy: tryFiles,
		steps: "/some/page => 200 503\n/index.php => 503\n/logo.png => 200 200",
	}, {
		name: "added-extension", server: denied("= /page.html"), caddy: "try_files {path} {path}.html\nfile_server",
		steps: "/page => 403\n/index => 200",
	}, {
		name: "rewrite-if-no-file", server: phpLimit, caddy: "@absent not file\nrewrite @absent /index.php\nreverse_proxy {$BACKEND}",
		steps: "/some/page => 200 503\n/logo.png => 200",
	}, {
		name: "rewrite-to-a-file", server: denied("= /dump.sql"), caddy: "rewrite /backup /dump.sql\nfile_server",
		steps: "/backup => 403",
	}, {
		name: "rewrite-for-a-backend", server: denied("= /dump.sql"), caddy: "rewrite /backup /dump.sql\nreverse_proxy {$BACKEND}",
		steps: "/backup => 200",
	}, {
		name: "php", server: denied("= /admin/run.php") + phpLimit, caddy: "php_fastcgi " + backend + "\nfile_server",
		steps: "/admin/run.php/more => 403\n/some/page => 200 503\n/ => 503\n/logo.png => 200",
	}, {
		name: "bare-fastcgi", server: denied("= /admin/run.php"),
		caddy: "reverse_proxy " + backend + " {\ntransport fastcgi {\nsplit .php\n}\n}", steps: "/admin/run.php/more => 403\n/a.php/more => 200",
	}, {
		name: "fastcgi-behind-outbound-limits", server: denied("= /admin/run.php"), steps: "/admin/run.php/more => 403\n/a.php/more => 200",
		caddy: block("reverse_proxy "+backend, block("transport limited", block("transport fastcgi", "split .php"))),
	}, {
		name: "whole-path-outside-handle_path", server: denied("= /app/admin/index.html") + denied("/notes/"),
		caddy: "handle_path /app/* {\nfile_server\n}", steps: "/app/admin/ => 403\n/app/notes/ => 200",
	}, {
		name: "rest-of-the-path-inside-it", caddy: "handle_path /app/* {\n" + denied("= /admin/index.html") + "file_server\n}",
		steps: "/app/admin/ => 403\n/app/ => 200",
	}, {
		name: "named-route", sites: block("&(files)", "file_server") + block("http://a.test:{$PORT}", denied("= /admin/index.html")+"invoke files") +
			block("http://b.test:{$PORT}", "invoke files"),
		steps: "/admin/ host=a.test => 403\n/admin/ host=b.test => 200",
	}, {
		name: "error-page", server: denied("= /admin/index.html") + denied("= /page.html"),
		caddy: "file_server\nhandle_errors {\nrewrite * /page.html\nfile_server\n}", steps: "/admin/ body=secret => 403\n/absent body=secret => 404",
	}, {
		name: "file-that-the-backend-names", server: denied("= /dump.sql"),
		caddy: "reverse_proxy {$BACKEND} {\nhandle_response {\nrewrite * /dump.sql\nfile_server\n}\n}", steps: "/download => 200\n/dump.sql => 403",
	}, {
		name: "inherited-lines-apply-once", server: "limit_window zone=w key=$uri limit=2 window=1h\nallow /open/* all\ndeny all\n" + block(`location ~ \.php$`, "limit_req_status 418"),
		caddy: tryFiles, steps: "/open/a => 200 200 429\n/open/b => 200 200 429\n/closed => 403",
	}, {
		name: "a-zone-is-charged-once", caddy: tryFiles,
		server: "limit_window zone=w limit=2 window=1h\nlimit_conn c 1 key=$host\n" +
			block(`location ~ \.php$`, "limit_window zone=w limit=2 window=1h\nlimit_conn c 1 key=$host"),
		steps: "/a => 200 200 429",
	}, {
		name: "own-zones-add", server: "limit_req zone=site rate=1r/m burst=5 nodelay\n" + phpLimit, caddy: tryFiles,
		steps: "/a => 200 503",
	}, {
		name: "nginx-zones-count-in-one-location", http: nginxZone, caddy: tryFiles,
		server: "limit_req zone=site burst=2 nodelay\n" + block(`location ~ \.php$`, "limit_req zone=php"),
		steps:  "/a => 200 200 200 503\n/index.php => 200 503",
	}, {
		name: "slots-and-answers", caddy: tryFiles,
		server: block(`location ~ \.php$`, "limit_conn c 1 key=$host\nlimit_window zone=w limit=1 window=1h count=401\nlimit_headers x-ratelimit"),
		steps:  "/a has=X-Ratelimit-Limit:1 => 200 200\n/a?status=401 => 401 429",
	}, {
		name: "limit_rate", server: block(`location ~ \.php$`, "limit_rate 10k"), caddy: tryFiles,
		steps: "/a?bytes=20480 => 200@900-9000",
	}}
	for i := range scenarios {
		scenarios[i].files = pickedFiles
	}
	play(t, pasted, scenarios)
}

func TestExplainShowsTheLocationOfTheFile(t *testing.T) {
	t.Parallel()
	caddy := testrig.NewCaddy(t, testrig.Config{Files: pickedFiles, Text: testrig.Caddyfile(
		"limits {\nlimit_req_zone $uri zone=site:1m rate=1r/m\nlimit_req_zone $uri zone=php:1m rate=1r/m\n}",
		denied("= /static/admin/index.html")+block("location /blog/", "limit_req zone=site")+block(`location ~ \.php$`, "limit_req zone=php")+
			"handle_path /static/* {\nfile_server\n}\nphp_fastcgi 127.0.0.1:{$PORT_PHP}")})
	for args, wanted := range map[string][]string{
		"/static/admin/": {"location = /static/admin/index.html", "for the file /static/admin/index.html", "refused with 403"},
		"/static/notes/": {"passed on to file_server"},
		"/a/page":        {"for the file /index.php", "key $uri is /index.php", "PASSED", "passed on to reverse_proxy"},
		"/blog/page":     {"key $uri is /blog/page", "for the file /index.php", "limit_req zone=php (", "has been counted already"},
		"-X post /a":     {"refused with 400"},
	} {
		output := caddy.Run(append([]string{"limits", "explain"}, strings.Fields(args)...)...)
		for _, want := range wanted {
			if !strings.Contains(output.Stdout, want) {
				t.Errorf("%s: %q is not in\n%s%s", args, want, output.Stdout, output.Stderr)
			}
		}
	}
}

func TestLocationsUnderAStrippedPrefix(t *testing.T) {
	under := func(lines string) string { return block("handle_path /app/*", lines+"respond ok") }
	play(t, pasted, []scenario{
		{name: "prefix", caddy: under(denied("/app/admin/")), refused: `Caddyfile:\d+: .*handle_path.*write location /admin/`},
		{name: "exact", caddy: under(denied("= /app")), refused: `write location = /,`},
		{name: "regex", caddy: under(denied(`~* ^/app/(a|b)\.php$`)), refused: `take /app out of the pattern`},
		{name: "regex-for-a-folder", caddy: under(denied(`~ ^/app(/|$)`)), refused: `take /app out of the pattern`},
		{name: "nested-location", caddy: under(block("location /", denied("/app/x"))), refused: `write location /x`},
		{name: "inner-handle", caddy: under(block("handle", denied("/app/x"))), refused: `write location /x`},
		{name: "two-prefixes", caddy: under(block("handle_path /v1/*", denied("/app/v1/x"))), refused: `taken /app/v1 off.*write location /x`},
		{name: "uri-between-two-blocks", refused: `write location /x`,
			caddy: block("route", "deny 192.0.2.1\nuri strip_prefix /app\n"+block("route", denied("/app/x")))},
		{name: "uri", caddy: "uri strip_prefix /app\n" + block("handle", denied("/app/x")), refused: `write location /x`},
		{
			name: "those-that-can-match", server: denied("/app/site"),
			caddy: under(denied("/apple") + denied("~ ^/app/a|^/b") + denied("~ ^/apps?/c") + denied("~ ^(/app)/twice")),
			steps: each("/app%s => 403", "/site", "/apple", "/b", "/apps/c", "/app/twice") + "/app/x => 200",
		},
		{name: "put-back", caddy: under("rewrite * /app{path}\n" + block("handle", denied("/app/x"))), steps: "/app/x => 403"},
		{
			name: "outside-its-handle", caddy: block("handle /app/*", denied("/admin/")+denied("/app/x")+"respond ok"),
			steps: "log location /admin/: no such request enters this block\n/app/x => 403",
		},
	})
}

// A search that runs out of time answers 503, so 429 shows that the ban was looked at first.
func TestBanComesBeforeRegexLocations(t *testing.T) {
	const limit = "limit_window zone=w limit=1 window=1h ban=1h\n"
	slow := "/" + strings.Repeat("a", 4000) + "!"
	play(t, pasted, []scenario{{
		name: "in-every-location", server: limit + denied(`~ "^/(?=a)(a+)+$"`),
		steps: "/ => 200 429\n" + slow + " => 429\n" + slow + " client=192.0.2.2 => 503\n/ client=192.0.2.2 => 200",
	}, {
		name: "not-in-every-location", server: limit + block("location ~ ^/free", "limit_window zone=other limit=9 window=1h"),
		steps: "/ => 200 429\n/free => 200",
	}, {
		name: "in-dry-run-there", server: limit + block("location ~ ^/free", "limit_window_dry_run on"),
		steps: "/ => 200 429\n/free => 200",
	}})
}
