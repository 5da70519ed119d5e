package integration

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
	"github.com/caddylimits/caddy-limits/internal/verify"
)

func verifyAsJSON(t *testing.T, caddy *testrig.Caddy, wantExit int) (report verify.Report) {
	t.Helper()
	out := runVerify(t, caddy, "--json")
	if err := json.Unmarshal([]byte(out.Stdout), &report); err != nil || out.Exit != wantExit {
		t.Fatalf("exit status %d, want %d:\n%s%s", out.Exit, wantExit, &report, out.Stderr)
	}
	return report
}

// A seededEdit is one location in both languages, and a mistake to make in the Caddyfile's.
type seededEdit struct {
	name         string
	nginx, caddy string
	// old becomes new, and verify must then report an aspect that starts with what.
	old, new, what string
}

// nginxToApp and caddyToApp end each location that names no backend or answer of its own.
const (
	nginxToApp = "proxy_pass http://app.test:3000;"
	caddyToApp = "reverse_proxy app.test:3000 {\nheader_up Host app.test:3000\nheader_down Location ^http://app.test:3000/ /\n}"
)

var seededEdits = []seededEdit{
	{"burst-larger", "limit_req zone=a burst=5 nodelay;", "limit_req zone=a burst=5 nodelay", "=5", "=6", "limit_req"},
	{"burst-smaller", "limit_req zone=a burst=40 nodelay;", "limit_req zone=a burst=40 nodelay", "=40", "=39", "limit_req"},
	{"nodelay-lost", "limit_req zone=a burst=4 nodelay;", "limit_req zone=a burst=4 nodelay", " nodelay", "", "limit_req"},
	{"nodelay-added", "limit_req zone=a burst=3;", "limit_req zone=a burst=3", "=3", "=3 nodelay", "limit_req"},
	{"delay", "limit_req zone=a burst=6 delay=2;", "limit_req zone=a burst=6 delay=2", "delay=2", "delay=3", "limit_req"},
	{"limit-lost", "limit_req zone=a;", "limit_req zone=a", "limit_req zone=a", "", "limit_req"},
	{"limit-added", "", "# none", "# none", "limit_req zone=a burst=9 nodelay", "limit_req"},
	{"rate", "limit_req zone=own1;", "limit_req zone=own1", "own1", "faster", "limit_req"},
	{"zone-shared", "limit_req zone=own2;", "limit_req zone=own2", "own2", "a", "limit_req"},
	{"key", "limit_req zone=token;", "limit_req zone=token", "=token", "=own4", "limit_req"},
	{"two-headers", "limit_req zone=users burst=2 nodelay;", "limit_req zone=users burst=2 nodelay", "=2", "=3", "limit_req"},
	{"exemption", "limit_req zone=outsiders;", "limit_req zone=outsiders", "=outsiders", "=own5", "limit_req"},
	{"second-limit", "limit_req zone=a burst=2 nodelay; limit_req zone=slow burst=8 nodelay;", "limit_req zone=a burst=2 nodelay\nlimit_req zone=slow burst=8 nodelay", "=8", "=9", "limit_req"},
	{"limit-status", "limit_req zone=own6; limit_req_status 429;", "limit_req zone=own6\nlimit_req_status 429", "429", "503", "limit_req"},
	{"dry-run", "limit_req zone=own7;", "limit_req zone=own7\nlimit_req_dry_run off", "off", "on", "limit_req"},
	{"connections", "limit_conn perip 3;", "limit_conn perip 3", "3", "4", "limit_conn"},
	{"connections-key", "limit_conn perip 2;", "limit_conn perip 2", "perip", "persite", "limit_conn"},
	{"connections-status", "limit_conn perip 1; limit_conn_status 429;", "limit_conn perip 1\nlimit_conn_status 429", "429", "503", "limit_conn"},
	{"speed", "limit_rate 50k;", "limit_rate 50k", "50k", "100k", "limit_rate"},
	{"deny-lost", "deny 192.0.2.7;", "deny 192.0.2.7", "deny 192.0.2.7", "", "status"},
	{"range-wider", "allow 10.1.0.0/24; deny all;", "allow 10.1.0.0/24\ndeny all", "/24", "/23", "status"},
	{"range-narrower", "deny 10.2.0.0/24;", "deny 10.2.0.0/24", "/24", "/25", "status"},
	{"range-ipv6", "allow 2001:db8::/48; deny all;", "allow 2001:db8::/48\ndeny all", "/48", "/47", "status"},
	{"order", "deny 10.3.0.1; allow 10.3.0.0/24; deny all;", "deny 10.3.0.1\nallow 10.3.0.0/24\ndeny all", "deny 10.3.0.1\nallow 10.3.0.0/24", "allow 10.3.0.0/24\ndeny 10.3.0.1", "status"},
	{"deny-all-lost", "allow 10.4.0.0/24; deny all;", "allow 10.4.0.0/24\ndeny all", "deny all", "", "status"},
	{"allow-added", "deny all;", "deny all", "deny all", "allow 203.0.113.200\ndeny all", "status"},
	{"method", "limit_except GET { deny all; }", "location / {\nlimit_except GET {\ndeny all\n}\n}", "GET", "GET DELETE", "status"},
	{"geo", "if ($office) { return 403; }", "@office limit_var $office 1\nrespond @office 403", "$office", "$smaller_office", "status"},
	{"map", "if ($bot) { return 403; }", "@bot limit_var $bot 1\nrespond @bot 403", "$bot", "$fewer_bots", "status"},
	{"condition", "if ($arg_debug = on) { return 403; }", "@debug query debug=on\nrespond @debug 403", "=on", "=yes", "status"},
	{"password-lost", "auth_basic staff; auth_basic_user_file users;", "basic_auth bcrypt staff {\nann HASH\nbob HASH\n}", "basic_auth bcrypt staff {\nann HASH\nbob HASH\n}", "", "status"},
	{"user-lost", "auth_basic staff; auth_basic_user_file users;", "basic_auth bcrypt staff {\nann HASH\nbob HASH\n}", "bob HASH\n", "", "status"},
	{"status", "return 410;", "respond 410", "410", "404", "status"},
	{"text", "return 200 ok;", "respond ok", " ok", " okay", "body"},
	{"redirect", "return 302 https://other.test/a;", "redir https://other.test/a", "/a", "/b", "header Location"},
	{"header-lost", "add_header X-Frame-Options DENY always;", "header X-Frame-Options DENY", "header X-Frame-Options DENY", "", "header X-Frame-Options"},
	{"header-shown", "proxy_hide_header X-Version;", "header -X-Version", "header -X-Version", "", "header X-Version"},
	{"root", `root /srv/a; try_files /page.txt =404;`, "root * /srv/a\nrewrite * /page.txt\n@write not method GET HEAD\nrespond @write 405\nfile_server", "/srv/a", "/srv/b", "status"},
	{"variable-backend", "set $app app.test:3000; proxy_pass http://$app; proxy_redirect off;", "vars app app.test:3000\nreverse_proxy {vars.app} {\nheader_up Host {vars.app}\n}", "app app.test:3000", "app app.test:3001", "backend"},
	{"backend", "", "", "reverse_proxy app.test:3000", "reverse_proxy app.test:3002", "backend"},
	{"backend-path", "rewrite ^ /v1 break;", "rewrite * /v1", "/v1", "/v2", "backend's request"},
	{"backend-header", "proxy_set_header X-Client $remote_addr;", "request_header X-Client {client_ip}", "{client_ip}", "{remote}", "backend's header X-Client"},
	{"body-size", "client_max_body_size 10k;", "request_body {\nmax_size 10KiB\n}", "10KiB", "11KiB", "status"},
	{"parameter", `fastcgi_param SCRIPT_FILENAME /srv/a.php; fastcgi_param PATH_INFO $uri; fastcgi_param HTTPS on;
		fastcgi_param QUERY_STRING $args; fastcgi_param CONTENT_LENGTH $content_length; fastcgi_pass unix:/run/php.sock;`,
		"reverse_proxy unix//run/php.sock {\nrequest_buffers 3MB\ntransport fastcgi {\nenv SCRIPT_FILENAME /srv/a.php\n}\n}", "a.php", "b.php", "FastCGI parameter SCRIPT_FILENAME"},
}

// seededConfigs returns the two configs. Each edit has a location, named after it.
func seededConfigs(edited bool) (nginx, caddy string) {
	declarations := `
limit_req_zone $binary_remote_addr zone=a:1m rate=10r/s;
limit_req_zone $binary_remote_addr zone=slow:1m rate=30r/m;
limit_req_zone $binary_remote_addr zone=faster:1m rate=30r/m;
limit_req_zone $http_x_token zone=token:1m rate=10r/s;
limit_req_zone $user zone=users:1m rate=10r/s;
map $http_x_service $user { "" $http_x_token; default ""; }
limit_req_zone $outsider zone=outsiders:1m rate=10r/s;
limit_conn_zone $binary_remote_addr zone=perip:1m;
limit_conn_zone $host zone=persite:1m;
geo $office { default 0; 10.9.0.0/16 1; }
geo $smaller_office { default 0; 10.9.0.0/17 1; }
map $office $outsider { 0 $binary_remote_addr; 1 ""; }
map $http_user_agent $bot { default 0; ~*(crawl|spider) 1; }
map $http_user_agent $fewer_bots { default 0; ~*crawl 1; }
`
	for i := range 7 {
		declarations += fmt.Sprintf("limit_req_zone $binary_remote_addr zone=own%d:1m rate=10r/s;\n", i+1)
	}
	nginx = declarations + `types {} default_type "text/plain; charset=utf-8"; server { listen 443 ssl; server_name shop.test; client_max_body_size 0; location / { return 404; }` + "\n"
	caddy = "{\nlimits {\n" + strings.NewReplacer("{ ", "{\n", " }", "\n}").Replace(declarations) + "}\n}\nshop.test, https://:443 {\n"
	for _, edit := range seededEdits {
		if !strings.Contains(edit.nginx, "_pass") && !strings.HasPrefix(edit.nginx, "return") && !strings.HasPrefix(edit.nginx, "root") {
			edit.nginx, edit.caddy = edit.nginx+nginxToApp, edit.caddy+"\n"+caddyToApp
		}
		if edited {
			edit.caddy = strings.Replace(edit.caddy, edit.old, edit.new, 1)
		}
		edit.caddy = strings.ReplaceAll(edit.caddy, "HASH", "$2a$04$gvbCUF5SsDcylcxpbzWp1..IabEpyTDq11QRCieGMZu3mFaoUUldK")
		nginx += fmt.Sprintf("location = /%s {\n%s\n}\n", edit.name, edit.nginx)
		caddy += fmt.Sprintf("@%[1]s location = /%[1]s\nhandle @%[1]s {\n%s\n}\n", edit.name, edit.caddy)
	}
	return nginx + "}\n", caddy + "handle {\nrespond 404\n}\n}\n"
}

func newSeededVerification(t *testing.T, edited bool) *testrig.Caddy {
	nginx, caddy := seededConfigs(edited)
	return newVerification(t, nginx, caddy, testrig.Config{Files: files{"users": "ann:x\nbob:y\n"}})
}

func TestVerifyFindsNoDifferenceBetweenEquals(t *testing.T) {
	t.Parallel()
	report := verifyAsJSON(t, newSeededVerification(t, false), 0)
	var unreached []string
	for _, line := range report.NotReached {
		unreached = append(unreached, line.Text)
	}
	// Only the edits use these two.
	if want := []string{"geo $smaller_office", "map $http_user_agent $fewer_bots"}; !slices.Equal(unreached, want) {
		t.Errorf("not reached: %q, want %q", unreached, want)
	}
}

// TestVerifyFindsSeededEdits makes every edit at once. Each is in a location of its own, which the
// difference must name.
func TestVerifyFindsSeededEdits(t *testing.T) {
	t.Parallel()
	report := verifyAsJSON(t, newSeededVerification(t, true), 1)
	for _, edit := range seededEdits {
		if !slices.ContainsFunc(report.Differences, func(d verify.Difference) bool {
			return strings.HasPrefix(d.What, edit.what) && d.Lines[0].Text == "location = /"+edit.name
		}) {
			t.Errorf("%s: no difference in %s is reported", edit.name, edit.what)
		}
	}
	if t.Failed() {
		t.Log(&report)
	}
}

func TestVerifyTellsTrustedProxiesApart(t *testing.T) {
	t.Parallel()
	const nginx = `set_real_ip_from 10.0.0.0/24; real_ip_header X-Forwarded-For;
		server { location / { default_type "text/plain; charset=utf-8"; return 200 "$remote_addr"; } }`
	for trusted, wantExit := range map[string]int{"10.0.0.0/24": 0, "10.0.0.0/25": 1, "10.0.0.0/23": 1} {
		t.Run(trusted, func(t *testing.T) {
			t.Parallel()
			caddy := "{\nservers {\ntrusted_proxies static " + trusted + "\ntrusted_proxies_strict\n}\n}\n:80 {\nrespond {client_ip}\n}\n"
			verifyAsJSON(t, newVerification(t, "types {}\n"+nginx, caddy, testrig.Config{}), wantExit)
		})
	}
}

// Neither config leads to this request, so only the log shows that Caddy refuses it.
func TestVerifyAddsLoggedRequests(t *testing.T) {
	t.Parallel()
	caddy := newVerification(t, "server { return 204; }", ":80 {\n@item query a=2\nrespond @item 403\nrespond 204\n}\n", testrig.Config{Files: files{
		"access.log": `192.0.2.9 - - [04/Jan/2026:10:00:00 +0000] "GET /cart?a=1 HTTP/1.1" 204 0 "-" "\x1B[2J"` + "\n" +
			`192.0.2.9 - - [04/Jan/2026:10:00:01 +0000] "GET /cart?a=2 HTTP/1.1" 204 0 "-" "browser"` + "\n",
	}})
	verifyAsJSON(t, caddy, 0)
	out := runVerify(t, caddy, "--log", "access.log")
	const want = `1. status (1 request)
   GET http://unnamed.test/cart?a=2 from 192.0.2.9, User-Agent: browser
   nginx: 204
   Caddy: 403
   nginx.conf:1: server
   nginx.conf:1: return 204
`
	if out.Exit != 1 || !strings.Contains(out.Stdout, want) {
		t.Errorf("exit status %d and\n%s\nwant 1 and\n%s", out.Exit, out.Stdout, want)
	}
}

func TestVerifyTriesWhatOnlyCaddyNames(t *testing.T) {
	t.Parallel()
	const table = "map $http_user_agent $bot {\ncrawler 1;\n}\n"
	caddy := "{\nlimits {\n" + strings.Replace(table, "}", "spider 1;\n}", 1) + "}\n}\n" +
		":80 {\n@bot limit_var $bot 1\nrespond @bot 403\nrespond /debug/* 500\nrespond 204\n}\nhttp://old.test {\nrespond 410\n}\n"
	report := verifyAsJSON(t, newVerification(t, table+"server { if ($bot) { return 403; } return 204; }", caddy, testrig.Config{}), 1)
	var requests []string
	for _, d := range report.Differences {
		requests = append(requests, d.Request)
	}
	for _, want := range []string{"user-agent: spider", "/debug/", "//old.test/"} {
		if !strings.Contains(strings.Join(requests, "\n"), want) {
			t.Errorf("no request with %q differs:\n%s", want, &report)
		}
	}
}

func TestVerifyComparesTablesWithNoServer(t *testing.T) {
	t.Parallel()
	const table = "map $http_user_agent $bot {\ndefault 0;\n~*crawl 1;\n~*spider 2;\n}\n"
	for value, wantExit := range map[string]int{"2": 0, "3": 1} {
		verifyAsJSON(t, newVerification(t, table, "{\nlimits {\n"+strings.Replace(table, "2", value, 1)+"}\n}\n", testrig.Config{}), wantExit)
	}
}

func TestVerifySaysWhyItCannotCompare(t *testing.T) {
	t.Parallel()
	const site, sameSite = "server { return 204; }", ":80 {\nrespond 204\n}\n"
	for name, c := range map[string]struct {
		nginx, caddy string
		args         []string
		want         string
	}{
		"syntax":          {"server {\nreturn 204\n}", sameSite, nil, "nginx.conf:2: return"},
		"refused":         {"server {\n\nexpires soon; }", sameSite, nil, `nginx.conf:3: nginx refuses this line: "expires" directive invalid value`},
		"missing include": {"server { include rules.conf; }", sameSite, nil, "rules.conf cannot be read"},
		"no server":       {"gzip on;", sameSite, nil, "has no server"},
		"lua":             {"server { return 204; log_by_lua_block { x() } }", sameSite, nil, "nginx.conf:1: log_by_lua_block"},
		"bad Caddyfile":   {site, ":80 {\nlimit_req zone=none\n}\n", nil, "none"},
		"no Caddyfile":    {site, sameSite, []string{"--config", "absent"}, "absent"},
		"no nginx":        {site, sameSite, []string{"--nginx", "./absent"}, "--nginx"},
		"no log":          {site, sameSite, []string{"--log", "nginx.conf"}, "nginx.conf has no request"},
		"unknown flag":    {site, sameSite, []string{"--fast"}, "unknown flag"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if out := runVerify(t, newVerification(t, c.nginx, c.caddy, testrig.Config{}), c.args...); out.Exit != 2 || !strings.Contains(out.Stdout+out.Stderr, c.want) {
				t.Errorf("exit status %d, want 2 and %q:\n%s%s", out.Exit, c.want, out.Stdout, out.Stderr)
			}
		})
	}
}
