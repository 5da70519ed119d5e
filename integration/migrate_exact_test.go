package integration

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/geoip2/geoip2test"
	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// startEcho starts a backend that answers with the request that it got, and returns its address.
// The request's X-Status header gives the status, and each X-Send line a header.
func startEcho(t *testing.T) string {
	t.Helper()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // a short one shows in the answer
		w.Header().Set("Content-Type", "text/plain")
		for _, line := range r.Header["X-Send"] {
			name, value, _ := strings.Cut(line, ": ")
			w.Header().Add(name, value)
		}
		if status, err := strconv.Atoi(r.Header.Get("X-Status")); err == nil {
			w.WriteHeader(status)
		}
		fmt.Fprintf(w, "%s %s on %s, %d bytes %.20q", r.Method, r.RequestURI, r.Host, r.ContentLength, body)
		for _, name := range slices.Sorted(maps.Keys(r.Header)) {
			if !slices.Contains([]string{"Via", "Accept-Encoding", "Connection", "Content-Length"}, name) {
				fmt.Fprintf(w, "\n%s: %q", name, r.Header[name])
			}
		}
	}))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

// ownHeaders are those in which the two servers are known to differ.
var ownHeaders = []string{"Server", "Date", "Connection", "Content-Length", "Etag", "Last-Modified", "Accept-Ranges", "Vary", "Retry-After"}

var (
	ownPage = regexp.MustCompile(`^(<html>|Forbidden\n$|Too many requests\.|$)`)
	aTime   = regexp.MustCompile(`\w{3}, \d\d \w{3} 20[2-9]\d \d\d:\d\d:\d\d GMT`)
)

// wholeAnswer describes a response, less what is a server's own: its address, folder and error pages.
func wholeAnswer(server *testrig.Server, request testrig.Request) string {
	r := server.Do(request)
	if r.Status >= 300 && ownPage.MatchString(r.Body) {
		r.Body = ""
		for _, name := range []string{"Content-Type", "X-Content-Type-Options", "Cache-Control"} {
			r.Header.Del(name)
		}
	}
	text := fmt.Sprintln(r.Status)
	for _, name := range slices.Sorted(maps.Keys(r.Header)) {
		if !slices.Contains(ownHeaders, name) {
			text += fmt.Sprintf("%s: %q\n", name, r.Header[name])
		}
	}
	port := server.Addr[strings.LastIndexByte(server.Addr, ':')+1:]
	return aTime.ReplaceAllString(strings.NewReplacer(server.Dir, "DIR", port, "PORT").Replace(text+r.Body), "TIME")
}

// answersExactly checks that nginx and the migrated Caddyfile give each request the same whole
// answer. ECHO in the configuration and the requests is the address of a backend from startEcho.
func answersExactly(t *testing.T, httpBlock string, beside files, requests ...testrig.Request) (*testrig.Nginx, *testrig.Caddy) {
	t.Helper()
	echo := startEcho(t)
	httpBlock = strings.NewReplacer("ECHO", echo, "LISTEN", "listen 127.0.0.1:{$PORT}").Replace(httpBlock)
	nginx := testrig.StartNginx(t, testrig.Config{Text: testrig.NginxConf(httpBlock), Files: beside})
	caddy, out := startMigrated(t, httpBlock, beside, 0)
	for _, request := range requests {
		request.Header = slices.Clone(request.Header)
		for i, line := range request.Header {
			request.Header[i] = strings.ReplaceAll(line, "ECHO", echo)
		}
		if want, got := wholeAnswer(nginx.Server, request), wholeAnswer(caddy.Server, request); got != want {
			t.Errorf("%s %s%.80s %.80q:\n-- nginx\n%s\n-- Caddy\n%s", request.Method, request.Host, request.Target, request.Header, want, got)
		}
	}
	if t.Failed() {
		t.Log(out.Stdout)
	}
	return nginx, caddy
}

func get(target string, header ...string) testrig.Request {
	return testrig.Request{Target: target, Header: header}
}

func post(target, body string, header ...string) testrig.Request {
	return testrig.Request{Method: "POST", Target: target, Body: body, Header: header}
}

func TestMigratedMediaTypesAndFiles(t *testing.T) {
	t.Parallel()
	tree := siteFiles()
	maps.Copy(tree, files{"www/empty/a": "a", "www/UPPER.TXT": "a", "www/.txt": "a", "www/x.own": "a", "www/a b/index.html": "a"})
	answersExactly(t, `types { text/html html; text/plain txt; } types { text/x-own own; } default_type application/x-any;
		server {
			LISTEN; root {$DIR}/www; charset utf-8;
			location /a/ { types { } default_type application/octet-stream; }
			location /b/ { charset off; etag off; index none.html page.html; }
			location /ab/ { charset_types application/x-any; }
			location = /icon { alias {$DIR}/www/x.txt; }
			location /say { return 200 "<b>$arg_a</b>"; }
			location = /json { default_type application/json; return 429 '{"status":$status}'; }
			location = /pixel { empty_gif; }
			location /tried/ { index /x.txt; try_files $uri $uri/ =404; }
			location /runs { if (-x $document_root/a) { return 200 yes; } }
			location /host/ { root {$DIR}/$arg_site; try_files /x.txt =410; }
			location /app { proxy_pass http://ECHO; override_charset on; }
		}`, tree,
		append(gets("/", "/x.txt", "/x.php", "/UPPER.TXT", "/.txt", "/x.own", "/a/page.html", "/a/", "/a", "/a?x=1", "/a%20b", "/b/", "/ab/x.php", "/ab/x.txt",
			"/empty/", "/empty", "/x.txt/", "/x.txt/.", "/a/b/..", "/icon", "/say?a=1", "/say.html", "/json", "/pixel", "/runs", "/tried/", "/host/?site=other", "/host/", "/app"),
			post("/x.txt", "a"), post("/none", "a"), post("/pixel", ""), testrig.Request{Method: "PUT", Target: "/"}, testrig.Request{Method: "TRACE", Target: "/app"})...)
}

func TestMigratedRedirects(t *testing.T) {
	t.Parallel()
	answersExactly(t, `server {
			LISTEN; server_name site.test;
			if ($arg_uri) { return 301 $uri; }
			if ($arg_sent) { return 302 $request_uri; }
			location /named { server_name_in_redirect on; port_in_redirect off; return 307 /there; }
			location /bare { absolute_redirect off; return 308 /there; }
			location /new { rewrite ^ https://new.test/?from=old permanent; }
			location /kept/ { rewrite ^/kept/(.*) /there/$1 redirect; }
			location /go/ { rewrite ^/go/(.*)$ /app?route=$1&host=$host break; proxy_pass http://ECHO; }
			location /tried/ { try_files $uri /app?q=$uri&$args; }
			location /whole/ { rewrite ^ /app$request_uri break; proxy_pass http://ECHO; }
			location /twice/ { rewrite ^/twice(/.*) /app/$1 break; proxy_pass http://ECHO; }
			location /empty { rewrite ^/empty(.*) $1 last; }
			location /args { set $args "a=$arg_b/c"; proxy_pass http://ECHO; }
			location /app { proxy_pass http://ECHO; }
			location /slash/ { add_header X-Own yes; proxy_pass http://ECHO; }
		}`, nil,
		append(gets("//other.test/?uri=1", "/%2Fother.test/?uri=1", "//other.test/?sent=1", "/named", "/bare", "/new", "/new?a=1", "/kept/a?b=1",
			"/go/a/b", "/go/a%20b%26c+d?e=%2F", "/go/", "/tried/a/b?c=d/e", "/tried/", "/args?b=1%202", "/slash", "/whole/a%20b?c=1", "/twice/a", "/empty"),
			testrig.Request{Host: "Other.Test.:1", Target: "/?uri=1"})...)
}

func TestMigratedResponseHeaders(t *testing.T) {
	t.Parallel()
	answersExactly(t, `limit_req_zone $arg_k zone=a:1m rate=1r/m;
		map $sent_http_content_type $lasts { default off; text/plain 1h; ~html epoch; }
		server {
			LISTEN; root {$DIR}/www;
			add_header X-Site always always; add_header X-Success yes; add_header X-Empty $arg_none; add_header X-Status $status always;
			location / { try_files $uri /app; }
			location /app { proxy_pass http://ECHO; expires $lasts; }
			location /api { limit_req zone=a; add_header X-Limit $limit_req_status always; proxy_pass http://ECHO; }
			location /shut { deny all; add_header X-Shut yes always; }
			location /down { proxy_pass http://127.0.0.1:1; add_header X-Down yes always; }
			location /paged { error_page 404 /err/x.txt; add_header X-First yes always; }
			location /lost { error_page 404 /shut; }
			location /err/ { add_header X-Page yes always; }
			location /a/ { expires max; add_header Cache-Control public; }
			location /b/ { expires -1; if ($arg_if) { add_header X-If $arg_if; return 200 if; } }
			location /ab/ { expires 1M; add_header X-From $upstream_http_x_from; proxy_pass http://ECHO; proxy_hide_header X-From; }
		}`, siteFiles(),
		append(gets("/x.txt", "/missing", "/api?k=1", "/api?k=1", "/shut", "/down", "/paged", "/lost", "/a/x.txt", "/a/none", "/b/x.txt", "/b/?if=1"),
			get("/app", "X-Status: 500"), get("/app", "X-Send: X-Site: backend"), get("/ab/", "X-Send: X-From: backend", "X-Send: Cache-Control: private"))...)
}

func TestMigratedBackendGetsWhatNginxSent(t *testing.T) {
	t.Parallel()
	forged := []string{"X-Forwarded-For: 192.0.2.1", "X-Forwarded-Proto: https", "X-User: root", "Connection: X-Real-IP", "Upgrade: h2c"}
	answersExactly(t, `upstream pool { server ECHO; } underscores_in_headers on;
		server {
			LISTEN; server_name site.test;
			location / { proxy_pass http://ECHO; }
			location /set/ {
				proxy_pass http://pool/v1/;
				proxy_set_header Host $host; proxy_set_header X-Path $uri; proxy_set_header X-Real-IP $remote_addr;
				proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for; proxy_set_header X-User $arg_user;
				proxy_set_header X-Names "$server_name $proxy_host $http_api_key";
			}
			location /whole/ { proxy_pass http://pool/api$request_uri; }
			location /query/ { proxy_pass http://pool/page?; }
			location /bare/ { proxy_pass http://pool; proxy_pass_request_body off; proxy_set_header Content-Length ""; proxy_pass_request_headers off; }
			location /other/ { proxy_pass http://pool; proxy_method PUT; proxy_set_body "was $request_method"; }
			location /stream/ { proxy_pass http://pool; proxy_request_buffering off; proxy_http_version 1.1; client_max_body_size 5; }
			location /any/ { proxy_pass http://$arg_to; }
			location /again/ { proxy_pass http://pool; proxy_intercept_errors on; error_page 404 = @again; }
			location @again { proxy_pass http://pool; proxy_set_header X-Status ""; }
		}`, nil,
		get("/a%2Fb/../c(1)?x=%20&", forged...), get("/set/docs/../a%20b(1)?user=ann", forged...), get("/set/", "X-User: root"),
		testrig.Request{Host: "Site.TEST:8443", Target: "/set/"}, get("/set/", "api_key: one", "other_name: two"), get("/set/", "Api-Key: one"),
		get("/whole/a%2Fb?c"), get("/query/a?b"), post("/bare/", "secret", "Cookie: a=1"), post("/other/", "text"), post("/stream/", "12345"),
		post("/stream/", "123456"), get("/any/?to=pool"), post("/again/", strings.Repeat("x", 100_000), "X-Status: 404"),
		post("/", strings.Repeat("x", 1<<20)), get("/"+strings.Repeat("x", 9000)), get("/", "X-Long: "+strings.Repeat("x", 9000)),
		get("/none/../set/", "A: "+strings.Repeat("a", 7000), "B: "+strings.Repeat("b", 7000), "C: "+strings.Repeat("c", 7000)))
}

func TestMigratedProxyEditsTheBackendsAnswer(t *testing.T) {
	t.Parallel()
	send := func(target string, lines ...string) testrig.Request {
		request := get(target)
		for _, line := range lines {
			request.Header = append(request.Header, "X-Send: "+line)
		}
		return request
	}
	answersExactly(t, `upstream pool { server ECHO; }
		server {
			LISTEN; root {$DIR}/www;
			location / { proxy_pass http://ECHO; proxy_set_header Host $host; }
			location /cut/ { proxy_pass http://pool/v1/; }
			location /own/ { proxy_pass http://pool; proxy_redirect http://old.test/ $scheme://new.test/; proxy_redirect ~^/(?<page>\w+)$ /own/$page; }
			location /off/ { proxy_pass http://pool; proxy_redirect off; proxy_ignore_headers X-Accel-Redirect; proxy_pass_header X-Pad; }
			location /cookie/ {
				proxy_pass http://pool;
				proxy_cookie_path / /app/; proxy_cookie_domain inner.test $host;
				proxy_cookie_flags one nosecure samesite=lax; proxy_cookie_flags ~ secure httponly;
			}
			location /private/ { internal; add_header X-Private yes; }
		}`, siteFiles(),
		send("/", "Location: http://ECHO/a", "Refresh: 1; url=http://ECHO/b", "X-Accel-Buffering: no", "X-Pad: a"), send("/", "Location: /a"),
		send("/cut/", "Location: http://pool/v1/a"), send("/cut/", "Location: http://pool/a"),
		send("/own/", "Location: http://old.test/a"), send("/own/", "Location: /login"), send("/own/", "Location: http://pool/a"),
		send("/off/", "Location: http://pool/a", "X-Accel-Redirect: /private/x.txt", "X-Pad: a"),
		send("/cookie/", "Set-Cookie: a=1; Path=/x;domain=.Inner.test", "Set-Cookie: one=1; Secure; SameSite=None", "Set-Cookie: b=2; secure"),
		send("/", "X-Accel-Redirect: /private/page.html", "Content-Disposition: attachment", "Set-Cookie: a=1", "X-Other: gone"),
		send("/", "X-Accel-Redirect: /private/%78.txt?a=1"), send("/", "X-Accel-Redirect: /private/none"), send("/", "X-Accel-Redirect: /private/../x.txt"),
		post("/", "body", "X-Send: X-Accel-Redirect: /private/x.txt"), get("/private/x.txt"))
}

func TestMigratedClientAddress(t *testing.T) {
	t.Parallel()
	const chain = "X-Forwarded-For: 192.0.2.1, 10.0.1.1"
	answersExactly(t, `set_real_ip_from localhost; set_real_ip_from 10.0.1.0/24;
		add_header X-Client "$remote_addr from $realip_remote_addr" always;
		server {
			LISTEN; root {$DIR}/www;
			location /a/ { real_ip_header X-Forwarded-For; deny 10.0.1.2; }
			location /b/ { real_ip_header X-Forwarded-For; real_ip_recursive on; allow 192.0.2.1; deny all; }
			location /ab/ { real_ip_header X-Own; add_header X-Port $remote_port; }
			location /err/ { set_real_ip_from 0.0.0.0/0; real_ip_header X-Forwarded-For; real_ip_recursive on; }
		}
		server { LISTEN; server_name other.test; set_real_ip_from 192.0.2.9; return 204; }`, siteFiles(),
		get("/"), get("/", "X-Real-IP: 192.0.2.1"), get("/", "X-Real-IP: none"), get("/", chain), get("/a/", chain), get("/a/", chain, "X-Forwarded-For: 10.0.1.2"),
		get("/b/", chain), get("/b/", "X-Forwarded-For: 10.0.1.2, 10.0.1.1"), get("/b/", "X-Forwarded-For: 192.0.2.1, junk, 10.0.1.1"),
		get("/b/", chain, "X-Real-IP: 192.0.2.7"), get("/ab/", "X-Own: 192.0.2.1:81"), get("/ab/", "X-Own: 2001:db8::1"), get("/err/", chain),
		testrig.Request{Host: "other.test", Header: []string{"X-Real-IP: 192.0.2.1"}})
}

func TestMigratedVariables(t *testing.T) {
	t.Parallel()
	nginx, caddy := answersExactly(t, `include kind.conf; include kind.conf;
		geo $arg_my-ip $office { default no; 192.0.2.0/24 yes; }
		map $server_name $named { site.test yes; }
		map $arg_a $stray { ~(a) $1$2; default none; }
		server {
			LISTEN; server_name site.test *.site.test; root {$DIR}/www;
			valid_referers none server_names friend.test/page;
			if ($arg_my-action = drop) { return 403; }
			location / { return 200 "$kind $office $named $stray [$invalid_referer] $arg_my-action $request_filename"; }
			location /b/ { valid_referers blocked a.test; if ($invalid_referer = 1) { return 403; } }
		}
		server { LISTEN; return 200 nameless; }`, files{"kind.conf": "map $uri $kind { default a; }"},
		get("/?my-action=drop"), get("/x/../y?my=1&a=a&my-ip=192.0.2.1"), get("/", "Referer: https://a.site.test/"), get("/", "Referer: https://friend.test/other"),
		get("/b/"), get("/b/", "Referer: hidden"), testrig.Request{Host: "a.site.test."})
	for _, server := range []*testrig.Server{nginx.Server, caddy.Server} {
		if got := exchangeRaw(t, server, "GET / HTTP/1.0\r\n\r\n"); !strings.HasSuffix(got, "nameless") {
			t.Errorf("a request with no Host got %q", got)
		}
	}
}

// exchangeRaw sends text as it is, and returns all that comes back.
func exchangeRaw(t *testing.T, server *testrig.Server, text string) string {
	t.Helper()
	conn, err := server.Dial("")
	must(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, text)
	must(t, err)
	answer, _ := io.ReadAll(conn) // a server may end with a reset
	return string(answer)
}

func TestMigratedAuthentication(t *testing.T) {
	t.Parallel()
	const ann, wrong = "Authorization: Basic YW5uOnNlY3JldA==", "Authorization: Basic YW5uOndyb25n"
	tree := siteFiles()
	tree["staff"] = "# staff\nann:{PLAIN}secret:Ann\n"
	requests := gets("/check", "/fixed/401", "/fixed/403", "/fixed/404", "/fixed/file", "/login/", "/open/", "/realm/?r=off", "/realm/?r=a", "/lan/")
	for _, target := range []string{"/basic/", "/both/", "/either/", "/file/?f=staff", "/file/?f=none", "/realm/?r=off&shut"} {
		requests = append(requests, get(target), get(target, ann), get(target, wrong), get(target, "X-Status: 403"), get(target, ann, "X-Status: 401"))
	}
	answersExactly(t, `limit_req_zone $host zone=a:1m rate=1r/m;
		server {
			LISTEN; root {$DIR}/www;
			auth_request /check;
			if ($uri ~ ^/gone) { return 410; }
			auth_request_set $user $upstream_http_x_user;
			auth_request_set $seen $upstream_status;
			proxy_set_header X-User $user; proxy_set_header X-Status "";
			add_header X-Seen $seen always;
			location / { proxy_pass http://ECHO; }
			location = /check {
				internal; deny all;
				proxy_pass http://ECHO; proxy_pass_request_body off; proxy_set_header Content-Length "";
				proxy_set_header X-Send "X-User: ann $request_method $request_uri $uri[$args]";
			}
			location /open/ { auth_request off; proxy_pass http://ECHO; }
			location /fixed/401 { auth_request /401; } location = /401 { return 401; }
			location /fixed/403 { auth_request /403; } location = /403 { return 403; }
			location /fixed/404 { auth_request /a/none; } location /fixed/file { auth_request /a/x.txt; }
			location /login/ { auth_request /401; error_page 401 = @login; }
			location @login { return 302 /login?to=$request_uri; }
			location /lan/ { satisfy any; allow 127.0.0.1; deny all; auth_request /403; proxy_pass http://ECHO; }
			location /basic/ { auth_request off; auth_basic "The staff"; auth_basic_user_file staff; auth_delay 1ms; proxy_pass http://ECHO; }
			location /both/ { auth_basic staff; auth_basic_user_file staff; proxy_pass http://ECHO; }
			location /either/ { satisfy any; deny all; auth_basic staff; auth_basic_user_file staff; proxy_pass http://ECHO; }
			location /file/ { auth_request off; auth_basic staff; auth_basic_user_file $arg_f; proxy_pass http://ECHO; }
			location /realm/ { auth_request off; satisfy any; deny all; auth_basic $arg_r; auth_basic_user_file staff; proxy_pass http://ECHO; }
		}`, tree,
		append(requests, get("/a?b=1", "X-User: root"), post("/a", "body"), get("/", "X-Status: 302"), get("/", "X-Status: 403"))...)
}

func TestMigratedAccessLogs(t *testing.T) {
	t.Parallel()
	nginx, caddy := answersExactly(t, `log_format own '$remote_addr $remote_user "$request" $status [$http_x_a] '
			'$uri $upstream_status $page $sent_http_content_type';
		log_format json escape=json '{"agent":"$http_x_a","status":$status}';
		map $status $failed { ~^[45] 1; default 0; }
		server {
			LISTEN; root {$DIR}/www; set $page none;
			access_log {$DIR}/all.log own;
			access_log {$DIR}/failed.log json if=$failed;
			location /quiet { access_log off; deny all; }
			location /app { set $page app; proxy_pass http://ECHO; }
			location /drop { return 444; }
			location /b/ { access_log {$DIR}/last.log; }
		}`, siteFiles(),
		get("/a/", "X-A: \"é\\\t<"), get("/quiet"), get("/app?a=1", "X-Status: 503", "X-A: \"é\\\t<", "Authorization: Basic YW5uOnNlY3JldA=="), get("/drop"),
		get("/b/x.txt", "Referer: here"))
	date := regexp.MustCompile(`\[\d\d/\w{3}/\d{4}:[\d:]{8} [+-]\d{4}\]`)
	for name, lines := range map[string]int{"all.log": 3, "failed.log": 2, "last.log": 1} {
		read := func(server *testrig.Server) (text string) {
			testrig.Eventually(t, name+" to be written", func() bool {
				content, _ := os.ReadFile(server.Path(name)) // it may not be there yet
				text = date.ReplaceAllString(string(content), "DATE")
				return strings.Count(text, "\n") >= lines
			})
			return strings.Join(slices.Sorted(strings.Lines(text)), "")
		}
		if want, got := read(nginx.Server), read(caddy.Server); got != want {
			t.Errorf("%s:\n-- nginx\n%s-- Caddy\n%s", name, want, got)
		}
	}
}

func TestMigratedGeoIP2(t *testing.T) {
	t.Parallel()
	caddy, _ := startMigrated(t, `geoip2 empty.mmdb { $country default=XX country iso_code; }
		map $country $shut { XX 1; }`+block("server", listenOnPort+"if ($shut) { return 403 $country; }"),
		files{"empty.mmdb": geoip2test.Database(t, 6, nil)}, 0)
	if got := caddy.Expect(testrig.Request{}, 403).Body; got != "XX" {
		t.Errorf("got %q", got)
	}
}
