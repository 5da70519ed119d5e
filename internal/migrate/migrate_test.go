package migrate

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddylimits/caddy-limits/internal/textfile"
)

var update = flag.Bool("update", false, "rewrite the golden files")

func must[V any](t testing.TB) func(V, error) V {
	return func(value V, err error) V {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

// TestGolden holds each testdata/NAME.conf to NAME.golden: the Caddyfile, the report, and the
// same for --limits-only. A new case is a new file.
func TestGolden(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("the golden files hold Unix paths")
	}
	t.Chdir("testdata")
	here := must[string](t)(os.Getwd())
	for _, name := range must[[]string](t)(filepath.Glob("*.conf")) {
		t.Run(name, func(t *testing.T) {
			var got string
			for _, options := range []Options{{}, {LimitsOnly: true}} {
				result := must[*Result](t)(Run(name, must[string](t)(textfile.Read(name)), options))
				if formatted := string(caddyfile.Format([]byte(result.Caddyfile))); formatted != result.Caddyfile {
					t.Errorf("caddy fmt changes\n%s\ninto\n%s", result.Caddyfile, formatted)
				}
				got += fmt.Sprintf("---------- %+v\n%s----------\n%s", options, result.Caddyfile, result.Report)
			}
			got = strings.ReplaceAll(got, here, "/etc/nginx")
			golden := strings.TrimSuffix(name, ".conf") + ".golden"
			if *update {
				must[any](t)(nil, os.WriteFile(golden, []byte(got), 0o644))
			}
			if want := must[string](t)(textfile.Read(golden)); got != want {
				t.Errorf("the result is not that of %s; if it is better, run with -update:\n%s", golden, got)
			}
		})
	}
}

func TestFaultsThatNginxRejects(t *testing.T) {
	const zone = "limit_req_zone $host zone=a:1m rate=1r/s;\n"
	for input, want := range map[string]string{
		"":                             "in.conf:1: there is no nginx configuration",
		"server {\nlisten 80\n}":       `in.conf:2: listen: the statement lacks its ";"`,
		"server {\nroot /a\nindex b;}": "in.conf:2: root: wrong number of arguments",
		"http {\nlocation / {}\n}":     "in.conf:2: location: nginx does not allow this directive here",
		"events {}\nserver {}":         "in.conf:2: server: belongs inside the http block",
		zone + zone:                    `in.conf:2: limit_req_zone: zone "a" is already declared at in.conf:1`,
		zone + "limit_conn a 1;":       `in.conf:2: limit_conn: zone "a" is declared by limit_req_zone`,
		zone + "limit_req zone=a;\nlimit_req zone=a burst=1;": "in.conf:3: limit_req: repeats in.conf:2",
		"http {\nlimit_req zone=b;\n}":                        `in.conf:2: limit_req: no limit_req_zone declares zone "b"`,
		"server {\n" + zone + "}":                             "in.conf:2: limit_req_zone: nginx allows this only directly in the http block",
		"\ndeny 192.0.2.300;":                                 "in.conf:2: deny:",
		"server {\nlisten ${PORT};}":                          "in.conf:2: listen:",
		"server {\nset_real_ip_from 10.0.0.300;}":             "in.conf:2: set_real_ip_from:",
		"location /a {}\nlocation /a {}":                      "in.conf:2: location:",
		"\nlocation ~ ( {}":                                   "in.conf:2: location:",
		"location /a {\nlocation @b {}}":                      "in.conf:2: location: a named location",
		"location /a {\nif ($a == 1) {}}":                     "in.conf:2: if: the condition",
		"location /a {\nif ($arg_a) { deny all; }}":           "in.conf:2: deny: nginx does not allow",
		"location /a {\nrewrite a b never;}":                  "in.conf:2: rewrite:",
		zone + "limit_req zone=a ban=1m;":                     "in.conf:2: limit_req: nginx has no parameter",
		"map $host $a {\ndefault 5$;}":                        "in.conf:2: map:",
		"upstream a {\nserver a:b;}":                          "in.conf:2: server: needs an address",
		"\nmap $host $a-b { default 1; }":                     "in.conf:2: map: \"$a-b\" is not a variable's name",
		"\ngeo $1 { default 1; }":                             "in.conf:2: geo:",
		"server {\nif ($host$) { return 403; }}":              "in.conf:2: if: \"$host$\" is not a variable's name",
		"server {\nif ($host = a$) { return 403; }}":          "in.conf:2: if: \"a$\" has a",
		"server {\nset $a 5$;}":                               "in.conf:2: set: \"5$\" has a",
		"server {\nserver_name ${DOMAIN};}":                   "in.conf:2: server_name: \"${DOMAIN}\" is not a host's name",
		"server {\nlisten unix:/run/a|b;}":                    "in.conf:2: listen:",
		"\nupstream a {}":                                     "in.conf:2: upstream: has no server",
		"location /a {\nfastcgi_pass unix//run/a.sock;}":      "in.conf:2: fastcgi_pass:",
		"location /a {\nproxy_pass http://a:0;}":              "in.conf:2: proxy_pass:",
		"location /a {\nreturn soon;}":                        "in.conf:2: return:",
		"location /a {\nerror_page 40x /a;}":                  "in.conf:2: error_page:",
		"location /a {\nexpires soon;}":                       "in.conf:2: expires:",
		"location /a {\nproxy_read_timeout 1x;}":              "in.conf:2: proxy_read_timeout:",
		"upstream a {\nserver a max_conns=x;}":                "in.conf:2: server: max_conns",
		"location /a {\nproxy_pass backend;}":                 "in.conf:2: proxy_pass:",
	} {
		if _, err := Run("in.conf", input, Options{}); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", input, err, want)
		}
	}
}

func TestDamagedTextIsRefusedByItsCause(t *testing.T) {
	for input, want := range map[string]string{
		"server {\nlocation /priv\xe9/ { deny all; } }":           `in.conf:2: location: "/priv\xe9/" is not UTF-8`,
		"server {\nif ($uri ~ \xe9) { return 403; } }":            `in.conf:2: if: "\xe9)" is not UTF-8`,
		"map $uri $a {\n/caf\xe9 1; }":                            `in.conf:2: /caf\xe9: "/caf\xe9" is not UTF-8`,
		"location / { if ($args) {\nreturn 200 caf\xe9; } }":      `in.conf:2: return: "caf\xe9" is not UTF-8`,
		"location / {\n\u00a0\u00a0deny all; }":                   `in.conf:2: \u00a0\u00a0deny: no directive's name holds U+00A0`,
		"server {\nlocation\u00a0/a { deny all; } }":              `in.conf:2: location\u00a0/a: no directive's name holds U+00A0`,
		"events {}\n\u200bhttp { }":                               `in.conf:2: \u200bhttp: no directive's name holds U+200B`,
		"upstream a { server a;\n\x1b[32mserver b; } server { } ": `in.conf:2: \x1b[32mserver: no directive's name holds U+001B`,
	} {
		if _, err := Run("in.conf", input, Options{}); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", input, err, want)
		}
	}
	// These bytes reach the Caddyfile only in comments.
	must[*Result](t)(Run("in.conf", "# caf\xe9\nserver { sub_filter caf\xe9 tea; }", Options{}))
}

func TestWhatCannotBeCarriedIsClosed(t *testing.T) {
	const refusal = `respond @unfinished "Closed until the migration is finished" 503`
	site := func(lines string) string { return "server { " + lines + " location / { proxy_pass http://a:1; } }" }
	const byURI = "map $uri $x { /login 1; } limit_req_zone $x zone=a:1m rate=1r/s;"
	tested := site("if ($x) { return 403; }")
	for _, input := range []string{
		site("modsecurity on;"),
		site("some_new_module_directive 1;"),
		site("listen 443 ssl; ssl_verify_client optional;"),
		"include absent.conf;" + site(""),
		"geo $x { include absent.conf; }" + tested,
		"geo $binary_remote_addr $x { default 1; }" + tested,
		"map $y $x { default 1; } map $x $y { default 1; }" + tested,
		"map $geoip_country_code $x { default 1; }" + tested,
		`map $host $x { default "{env.HOME}"; }` + tested,
		"map $host $t { default $msec; } split_clients $t $x { 50% 1; * 0; }" + tested,
		"split_clients $geoip_city $x { 50% 1; * 0; }" + tested,
		"split_clients $uri $x { 50% 1; } location / { if ($x = 2) { return 410; } rewrite ^ /app break; if ($x) { return 403; } }",
		site("set $x 0; if ($unknown) { set $x 1; } if ($x) { return 403; }"),
		site("disable_symlinks on;"),
		site("auth_basic $geoip_city; auth_basic_user_file users;"),
		"limit_req_zone $upstream_http_x_user zone=a:1m rate=1r/s;" + site("limit_req zone=a;"),
		site("listen 80 proxy_protocol; server_name a; set_real_ip_from 10.0.0.1; real_ip_header proxy_protocol;") +
			site("server_name b; allow 10.0.0.0/8; deny all;"),
		"location / { proxy_pass $arg_to; }",
		"location / { try_files $uri @elsewhere; }",
		byURI + "server { if ($x = 2) { return 410; } location / { try_files $uri /app; } location /app { limit_req zone=a; } }",
		byURI + "location / { if ($x = 2) { return 410; } rewrite ^ /app break; if ($x) { return 403; } }",
		byURI + "server { if ($x) { set $unread 1; } location / { try_files $uri /app; } location /app { limit_req zone=a; } }",
		byURI + "server { set $y $x; if ($y) { return 403; } location / { try_files $uri /app; } }",
	} {
		result := must[*Result](t)(Run("in.conf", input, Options{}))
		if !strings.Contains(result.Caddyfile, refusal) || result.Report.Actions() == 0 {
			t.Errorf("%s\nis left open:\n%s%s", input, result.Caddyfile, result.Report)
		}
	}
	for _, input := range []string{
		site("modsecurity off; ssl_verify_client off; proxy_cache a; sendfile on;"),
		byURI + "server { if ($x) { return 301 /new; } location / { try_files $uri /app; } }",
		byURI + "server { limit_req zone=a; location / { try_files $uri /app; } location /app { } }",
		byURI + "server { location / { try_files $uri /app; } location /app { limit_req zone=a; proxy_pass http://a:1; } }",
		"include mime.types; include conf.d/none*.conf;" + site("include proxy_params;"),
		"map $geoip_country_code $x { default 1; }" + site("add_header X-Country $x; if ($x) { set $unused 1; }"),
	} {
		if result := must[*Result](t)(Run("in.conf", input, Options{})); strings.Contains(result.Caddyfile, refusal) || result.Report.Actions() > 0 {
			t.Errorf("%s\nis closed for nothing:\n%s%s", input, result.Caddyfile, result.Report)
		}
	}
}

func TestWhatCannotBeServedAsksForAction(t *testing.T) {
	for _, input := range []string{
		"server { server_name $hostname; }",
		"gzip on; sendfile on;",
		"upstream a { server 0.0.0.1; balancer_by_lua_block { pick() } } location / { proxy_pass http://a; }",
	} {
		if result := must[*Result](t)(Run("in.conf", input, Options{})); result.Report.Actions() != 1 {
			t.Errorf("%s\nwant one action:\n%s", input, result.Report)
		}
	}
}

func TestTrapsAreReported(t *testing.T) {
	for input, want := range map[string]string{
		"server { set_real_ip_from 0.0.0.0/0; }":                              "can choose its own",
		"location / { proxy_pass http://$arg_to; }":                           "a client can choose where",
		"location / { proxy_pass https://a; }":                                "does not check the upstream's certificate",
		"server { if ($http_x-key = a) { return 403; } }":                     "always empty",
		"location /a/\u00a0{ deny all; }":                                     "holds U+00A0",
		"server { if ($http_user_agent ~ \u201cbot\u201d) { return 403; } }":  "holds U+201C",
		"server { server_name a.test\ndeny all; }":                            `takes deny for one more name`,
		"location / { try_files $uri @app =404; }":                            "takes @app for a file's name",
		"location ~ ^/a/(.*) { alias /b/$1; try_files $uri =404; }":           "adds the whole path to the alias",
		"location /a/ { alias /b/; include fastcgi.conf; fastcgi_pass a:1; }": "write $request_filename",
		"location ~ ^/a/(.*) { if ($args ~ x) { return 403; } alias /b/$1; }": "empties the location's $1",
	} {
		_, traps, _ := strings.Cut(must[*Result](t)(Run("in.conf", input, Options{})).Report.String(), "Traps in the original")
		if traps, _, _ = strings.Cut(traps, "\n\n"); !strings.Contains(traps, want) {
			t.Errorf("%s\nwant %q among the traps:%s", input, want, traps)
		}
	}
}

func TestWhatChangesAnAnswerIsNeverCalledTuning(t *testing.T) {
	for _, line := range []string{
		"proxy_cache a", "gzip_types *", "max_ranges 0", "merge_slashes off", "ssl_ciphers HIGH", "proxy_ignore_client_abort on", "proxy_bind 10.0.0.1",
		"if_modified_since off", "recursive_error_pages on", "source_charset koi8-r", "proxy_unheard_of 1", "ssl_unheard_of 1", "unheard_of_timeout 1s",
	} {
		report := must[*Result](t)(Run("in.conf", "server { "+line+"; }", Options{})).Report
		if name, _, _ := strings.Cut(line, " "); strings.Contains(report.String(), "Tuning") || strings.Contains(report.Carried(), name) ||
			!strings.Contains(report.String(), "in.conf:1: ") {
			t.Errorf("%s:\n%s%s", line, report, report.Carried())
		}
	}
}

func TestTheOwnersCommentsSurvive(t *testing.T) {
	const input = `# one
		limit_req_zone $host zone=a:1m rate=1r/s; # two
		map $arg_a $a {
			# three

			b "not # this"; # four
		}
		# five
		upstream app { server 10.0.0.1; }
		# six
		server {
			listen 80; # seven
			# eight
			add_header X-A $a;
			# nine
			if ($a) {
				return 403; # ten
			}
			# eleven
			location /api/ {
				limit_req zone=a; # twelve
				proxy_pass http://app; # thirteen {$HOME} \
			}
			# fourteen
			location /same/ { }
		}`
	got := must[*Result](t)(Run("in.conf", input, Options{})).Caddyfile
	for word := range strings.FieldsSeq("one two three four five six seven eight nine ten eleven twelve thirteen fourteen") {
		if strings.Count(got, "# "+word+"\n")+strings.Count(got, "# "+word+" { $HOME}\n") != 1 {
			t.Errorf("want the comment %q once in\n%s", word, got)
		}
	}
	if strings.Count(got, "this") != 1 {
		t.Errorf("a quoted value became a comment:\n%s", got)
	}
}

func TestACaddyfileThatDoesNotLoadIsNotCalledReady(t *testing.T) {
	for _, options := range []Options{{}, {LimitsOnly: true}} {
		var loaded string
		options.Load = func(caddyfile string) error {
			loaded = caddyfile
			return errors.New("no such module")
		}
		report := must[*Result](t)(Run("in.conf", "server { server_name a.test; deny all; }", options)).Report
		if report.Actions() != 1 || !strings.HasPrefix(report.String(), "The Caddyfile is not finished") || !strings.Contains(report.String(), "no such module") {
			t.Errorf("%+v:\n%s", options, report)
		}
		if !strings.Contains(loaded, "http://a") {
			t.Errorf("no site was tried:\n%s", loaded)
		}
	}
}

func TestLimitsOnlyClosesOnlyWhatLeadsToMoreRules(t *testing.T) {
	const front = "location / { try_files $uri /index.php$request_uri; }"
	for other, closed := range map[string]bool{
		`location ~ ^/(?:data|indie)(?:$|/) { deny all; }`:                false,
		`location ~ \.php { if (!-f $request_filename) { return 404; } }`: false,
		`location ~* ^/(?:data|INDEX)\.php/admin { deny all; }`:           true,
		`location ~ \.php { if ($arg_debug) { return 403; } }`:            true,
		`location /index.php/admin { allow 192.0.2.1; deny all; }`:        true,
	} {
		result := must[*Result](t)(Run("in.conf", front+other, Options{LimitsOnly: true}))
		if strings.Contains(result.Caddyfile, "TODO ") != closed || result.Report.Actions() > 0 != closed {
			t.Errorf("%s\nwant closed %t:\n%s", other, closed, result.Caddyfile)
		}
	}
}

func TestWhatNothingReadsIsLeftOut(t *testing.T) {
	result := must[*Result](t)(Run("in.conf", `map $http_upgrade $upgrade { default upgrade; }
		map $arg_a $inner { default 1; } map $inner $outer { default 1; }
		server {
			set $skip 0;
			if ($request_method = POST) { set $skip 1; }
			if ($outer) { set $shut 1; }
			if ($shut) { return 403; }
			location / { proxy_pass http://a:1; proxy_cache_key $upgrade; proxy_cache_bypass $skip; }
		}`, Options{}))
	for word, want := range map[string]bool{"$upgrade": false, "skip": false, "POST": false, "map $arg_a": true, "map $inner": true, "shut 1": true} {
		if strings.Contains(result.Caddyfile, word) != want {
			t.Errorf("has %s: want %t in\n%s", word, want, result.Caddyfile)
		}
	}
	if want := "in.conf:4-5: set: left out"; !strings.Contains(result.Report.String(), want) {
		t.Errorf("want %q in\n%s", want, result.Report)
	}
}

func writeTree(t *testing.T, tree map[string]string) string {
	dir := t.TempDir()
	for name, content := range tree {
		must[any](t)(nil, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		must[any](t)(nil, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
	}
	return dir
}

func TestEveryFormOfInputGivesTheSameCaddyfile(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("the inputs hold Unix paths")
	}
	const (
		main  = "events {}\nhttp {\ninclude /etc/nginx/sites-enabled/*;\n}\n"
		site  = "server {\nlisten 8080;\ninclude snippets/rules.conf;\n}\n"
		rules = "types { text/html html; }\ndefault_type text/plain;\n# café\nroot /srv;\nlocation /a {\ndeny all;\n}\n"
	)
	dir := writeTree(t, map[string]string{
		"sites-available/site": site, "sites-enabled/.site.swp": "}", "snippets/rules.conf": "\uFEFF" + strings.ReplaceAll(rules, "\n", "\r\n"),
	})
	must[any](t)(nil, os.Symlink("/etc/nginx/sites-available/site", filepath.Join(dir, "sites-enabled", "site")))
	dump := "nginx: the configuration file /etc/nginx/nginx.conf syntax is ok\n# configuration file /etc/nginx/nginx.conf:\n" + main +
		"\n# configuration file /etc/nginx/sites-enabled/site:\n" + site + "\n# configuration file /etc/nginx/snippets/rules.conf:\n" + rules +
		"nginx: configuration file /etc/nginx/nginx.conf test is successful\n"

	want := must[*Result](t)(Run("in.conf", "server {\nlisten 8080;\n"+rules+"}", Options{})).Caddyfile
	for name, form := range map[string]struct {
		file, input string
		Options
	}{
		"with --conf-dir":    {"stdin", main, Options{ConfDir: dir}},
		"in a copied folder": {filepath.Join(dir, "nginx.conf"), main, Options{}},
		"a lone site file":   {filepath.Join(dir, "sites-available", "site"), site, Options{}},
		"a fragment":         {"in.conf", "listen 8080;\n" + rules, Options{}},
		"nginx -T":           {"stdin", dump, Options{}},
		"from a terminal":    {"stdin", strings.ReplaceAll(dump, "\n", " \t\n"), Options{}},
	} {
		if got := must[*Result](t)(Run(form.file, form.input, form.Options)); got.Caddyfile != want || got.Report.Actions() > 0 {
			t.Errorf("%s: got\n%s%s\nwant\n%s", name, got.Caddyfile, got.Report, want)
		}
	}
}

func TestListOfADumpStaysAFileOnlyIfItIsOnDisk(t *testing.T) {
	list := filepath.Join(writeTree(t, map[string]string{"list.conf": "deny 192.0.2.1;\n"}), "list.conf")
	for printed, want := range map[string]string{"deny 192.0.2.1;": "\tinclude ", "deny 192.0.2.2;": "\tdeny 192.0.2.2\n"} {
		dump := fmt.Sprintf("# configuration file /a/nginx.conf:\nhttp { server { include %q; } }\n\n# configuration file %s:\n%s\n\n", list, list, printed)
		if got := must[*Result](t)(Run("stdin", dump, Options{})).Caddyfile; !strings.Contains(got, want) {
			t.Errorf("%q: want %q in\n%s", printed, want, got)
		}
	}
}

func TestRoutesThatMultiplyAreRefused(t *testing.T) {
	var input strings.Builder
	input.WriteString("location / { add_header X $x; try_files $uri @n0; }")
	for i := range 10 {
		fmt.Fprintf(&input, "location @n%d { %s try_files $uri @n%d; }", i, strings.Repeat("rewrite a b break; set $x 1;", 9), (i+1)%10)
	}
	if _, err := Run("in.conf", input.String(), Options{}); err == nil || !strings.Contains(err.Error(), "too many routes") {
		t.Errorf("got %v", err)
	}
}

func FuzzRun(f *testing.F) {
	for _, name := range must[[]string](f)(filepath.Glob("testdata/*.conf")) {
		f.Add(must[string](f)(textfile.Read(name)))
	}
	f.Add("server { listen 80 ssl; }")
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, input string) {
		// As a dump, the input can include no file of this machine.
		input = "# configuration file " + filepath.Join(dir, "nginx.conf") + ":\n" + input
		for _, options := range []Options{{}, {LimitsOnly: true}} {
			result, err := Run("stdin", input, options)
			if err != nil {
				return
			}
			tokens, err := caddyfile.Tokenize([]byte(result.Caddyfile), "Caddyfile")
			depth := 0
			for _, token := range tokens {
				if !token.Quoted() {
					depth += map[string]int{"{": 1, "}": -1}[token.Text]
				}
			}
			if err != nil || depth != 0 {
				t.Fatalf("%v, %d blocks open:\n%s\n%s", err, depth, result.Caddyfile, result.Report)
			}
		}
	})
}

func BenchmarkManyServers(b *testing.B) {
	var input strings.Builder
	for i := range 1000 {
		fmt.Fprintf(&input, `server { server_name s%d.test; deny 192.0.2.1; location /api/ { proxy_pass http://a:1; } location ~ /\. { deny all; } }`, i)
	}
	input.WriteString("server { deny 192.0.2.1;")
	for i := range 3000 {
		fmt.Fprintf(&input, "location = /old/%d { return 301 /new/%d; }", i, i)
	}
	for b.Loop() {
		must[*Result](b)(Run("in.conf", input.String()+"}", Options{}))
	}
}

func TestTheManualShowsWhatMigratePrints(t *testing.T) {
	manual := must[string](t)(textfile.Read(filepath.Join("..", "..", "docs", "migration.md")))
	_, before, _ := strings.Cut(manual, "```nginx\n")
	before, _, _ = strings.Cut(before, "```")
	if after := must[*Result](t)(Run("in.conf", before, Options{})).Caddyfile; !strings.Contains(manual, "```caddyfile\n"+after+"```") {
		t.Errorf("docs/migration.md lacks:\n%s", after)
	}
}
