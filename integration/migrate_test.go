package integration

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

const listenOnPort = "listen 127.0.0.1:{$PORT};\n"

// answersAlike checks that nginx and the migrated Caddyfile answer each request with the same
// outcome and the same values of some headers.
func answersAlike(t *testing.T, httpBlock string, beside files, headers []string, requests ...testrig.Request) {
	t.Helper()
	httpBlock = "absolute_redirect off;\n" + httpBlock
	nginx := testrig.StartNginx(t, testrig.Config{Text: testrig.NginxConf(httpBlock), Files: beside})
	caddy, out := startMigrated(t, httpBlock, beside, 0)
	describe := func(server *testrig.Server, request testrig.Request) string {
		r := server.Do(request)
		text := outcome(r)
		for _, name := range headers {
			text += fmt.Sprintf(", %s: %s", name, strings.Join(r.Header.Values(name), ", "))
		}
		return strings.ReplaceAll(text, server.Dir, "")
	}
	for _, request := range requests {
		if want, got := describe(nginx.Server, request), describe(caddy.Server, request); got != want {
			t.Errorf("%s %s%s:\nnginx %q\nCaddy %q", request.Method, request.Host, request.Target, want, got)
		}
	}
	if t.Failed() {
		t.Log(out.Stdout)
	}
}

func gets(targets ...string) (requests []testrig.Request) {
	for _, target := range targets {
		requests = append(requests, testrig.Request{Target: target})
	}
	return requests
}

func TestMigratedServerNames(t *testing.T) {
	t.Parallel()
	conf := block("server", listenOnPort+"server_name first.test; allow 127.0.0.1; deny all; return 302 /first;")
	for _, names := range []string{"a.test www.a.test", "*.a.test", ".b.a.test", "mail.*"} {
		conf += block("server", listenOnPort+fmt.Sprintf("server_name %s; return 200 '%[1]s';", names))
	}
	conf += block("server", listenOnPort+`server_name ~^(?<user>\w+)\.home\.test$; return 200 $user;`)
	var requests []testrig.Request
	for _, host := range strings.Fields(`first.test other.test a.test A.Test:1 www.a.test x.a.test x.y.a.test b.a.test x.b.a.test
		x.y.b.a.test mail.test mail.x.test mail.a.test ann.home.test`) {
		requests = append(requests, testrig.Request{Host: host})
	}
	answersAlike(t, conf, nil, nil, requests...)
}

func TestMigratedDefaultServerDoesNotAnswerForAProtectedName(t *testing.T) {
	t.Parallel()
	const proxy = "location / { proxy_pass http://{$BACKEND}; proxy_set_header Host $host; }"
	caddy, _ := startMigrated(t, block("server", listenOnPort+proxy)+block("server", listenOnPort+"server_name admin.test; deny all;"+proxy), nil, 0)
	caddy.Expect(testrig.Request{Host: "other.test"}, 200)
	caddy.Expect(testrig.Request{Host: "admin.test"}, 403)
	caddy.Expect(testrig.Request{Host: "admin.test."}, 403)
}

func TestMigratedProxyPaths(t *testing.T) {
	t.Parallel()
	answersAlike(t, "upstream pool { server {$BACKEND} weight=2; server {$BACKEND}; }\nmap $arg_to $to { default pool; direct {$BACKEND}; }"+block("server", listenOnPort+`
		location /raw/ { proxy_pass http://pool; }
		location /cut/ { proxy_pass http://pool/; }
		location /odd { proxy_pass http://pool/v1/; }
		location = /one { proxy_pass http://pool/two; }
		location ~ ^/id/(\d+)$ { proxy_pass http://pool/item/$1$is_args$args; }
		location /whole/ { proxy_pass http://pool/api$request_uri; }
		location /set/ { set $backend http://pool; proxy_pass $backend; }
		location /map/ { proxy_pass http://$to; }
		location /kept/ { rewrite ^/kept/(.*)$ /x/$1 break; proxy_pass http://pool/ignored/; }
		location /file { set $name $arg_name; rewrite ^ /files/$name? break; proxy_pass http://pool; }
		location /caught/ { proxy_pass http://pool; proxy_intercept_errors on; error_page 404 = /one; }
		location /small/ { client_max_body_size 10; proxy_pass http://pool; }`), nil, nil,
		append(gets("/raw/a%2Fb//c?x=%20", "/raw", "/cut/a/b?x=1", "/cut/a%20b", "/cut/%2e%2e/cut/a", "/cut/%252e%252e/a", "/cut/a%3Fb", "/odd", "/oddity",
			"/one?x=1", "/id/7?x=1", "/id/7", "/whole/a?x=1", "/set/a", "/map/a", "/map/a?to=direct", "/kept/a?x=1", "/file?name=%2e%2e/a%3Fb",
			"/caught/?status=404", "/caught/?status=500"),
			testrig.Request{Method: "POST", Target: "/small/", Body: "0123456789"}, testrig.Request{Method: "POST", Target: "/small/", Body: "0123456789+"})...)
}

func TestMigratedFilesAndHeaders(t *testing.T) {
	t.Parallel()
	answersAlike(t, `map $arg_v $version { default ", immutable"; "" ""; }
		map $sent_http_content_type $framing { ~*^TEXT/html DENY; default SAMEORIGIN; }
		types { text/html html; }`+block("server", listenOnPort+`
		root {$DIR}/www;
		location /err/ { add_header X-Always $framing always; }
		add_header X-Always yes always;
		add_header X-Success yes;
		location /files/ { alias {$DIR}/other/a/; location ~ \.txt$ { expires 1h; } }
		location /near { alias {$DIR}/other/a; }
		location = /icon { alias {$DIR}/other/b/x.txt; }
		location ~ ^/pick/(\w+)$ { alias {$DIR}/other/$1/page.html; }
		location /b/ { add_header Cache-Control "public$version"; }
		location /ab/ { valid_referers none *.friend.test; if ($invalid_referer) { return 403; } }
		location /a/ { try_files $uri $uri.html $uri/ =404; }`), siteFiles(), []string{"X-Always", "X-Success", "Cache-Control"},
		append(gets("/", "/none", "/files/", "/files/x.txt", "/files/b/page.html", "/near/x.txt", "/nearb/x.txt", "/icon", "/pick/b", "/pick/none",
			"/b/x.txt", "/b/x.txt?v=1", "/ab/x.txt", "/a/page", "/a/b", "/a/b/", "/a/none", "/err/page.html", "/err/x.txt"),
			testrig.Request{Target: "/ab/x.txt", Header: []string{"Referer: https://www.friend.test/a"}},
			testrig.Request{Target: "/ab/x.txt", Header: []string{"Referer: https://www.friend.test.example/"}})...)
}

func TestMigratedSiteNeverSendsAScriptAsText(t *testing.T) {
	t.Parallel()
	const script = `location ~ \.php$ { return 200 ran; }`
	answersAlike(t, block("server", listenOnPort+`
		index index.php;
		location /tool { alias {$DIR}/app; `+script+` }
		location /top { alias {$DIR}/app/; `+script+` }
		location /tried/ { alias {$DIR}/app/; try_files $uri $uri.html $uri/ =404; `+script+` }
		location /front/ { alias {$DIR}/app/; try_files $uri /front//front/index.php?$args; `+script+` }
		location /old/ { rewrite ^/old/(.*)\.htm$ /app/$1 last; }
		location /app/ { root {$DIR}; `+script+` }
		location ~ ^/view/(.*)x$ { alias {$DIR}/app/$1; }
		location /typo/ { root {$DIR}; try_files $uri = 404; }`),
		files{"app/index.php": "source", "app/sub/index.php": "source", "app/page.html": "page"}, nil,
		gets("/tool", "/tool/", "/tool/sub", "/tool/sub/", "/top", "/top/", "/top/sub/", "/tried/", "/tried/sub", "/tried/sub/", "/tried/page",
			"/front/none", "/old/page.html.htm", "/old/index.php/.htm", "/old/index.php.htm", "/view/page.htmlx", "/view/index.php/x", "/typo/none")...)
}

func TestMigratedIfThatLosesItsUpstreamServesNoFile(t *testing.T) {
	t.Parallel()
	caddy, _ := startMigrated(t, block("server", listenOnPort+`
		root {$DIR}/www;
		location / { if ($arg_a) { proxy_pass http://{$BACKEND}; } if ($arg_b) { expires 1h; } }`), siteFiles(), 0)
	for target, status := range map[string]int{"/x.txt?b=1": 200, "/none?a=1": 200, "/none?b=1": 404, "/x.txt?a=1&b=1": 500} {
		caddy.Expect(testrig.Request{Target: target}, status)
	}
}

func TestMigratedVariablesOutliveAnUnusedMap(t *testing.T) {
	t.Parallel()
	answersAlike(t, "map $host $unused { default 1; }"+block("server", listenOnPort+`
		deny 192.0.2.1;
		location / { add_header X-Name $arg_name; proxy_pass http://{$BACKEND}; }`), nil, []string{"X-Name"}, gets("/?name=a")...)
}

func TestMigratedTextStaysText(t *testing.T) {
	t.Parallel()
	var conf string
	var targets []string
	for i, text := range []string{`{env.HOME} {host} {"a": {"b": 1}}`, `/a`, `@a`, `*`, `404`, `a "b" ` + "`c`", `<<EOF\nb # c\n`, `} {`, `{$kind}`, `$kind`, `a\\`, `$code`} {
		conf += fmt.Sprintf("location = /%d { set $code 007; return 200 '%s'; }\n", i, text)
		targets = append(targets, fmt.Sprint("/", i))
	}
	answersAlike(t, `map $arg_k $kind { default "two words;"; import 'say "hi"'; "~^\d{2}$" "back\\slash\\n"; "#" "{$host}"; 1 '"\\n"'; }`+block("server", listenOnPort+conf),
		nil, nil, gets(append(targets, "/9?k=import", "/9?k=12", "/9?k=1")...)...)
}

func TestMigratedFastCGI(t *testing.T) {
	t.Parallel()
	pass := startScriptNamer(t)
	answersAlike(t, block("server", listenOnPort+`
		root {$DIR}/www;
		index index.php index.html;
		fastcgi_param REQUEST_METHOD $request_method;
		fastcgi_param SERVER_PROTOCOL $server_protocol;
		fastcgi_param SCRIPT_FILENAME $document_root$fastcgi_script_name;
		fastcgi_param MODE "q=$args";
		location / { try_files $uri $uri/ /index.php?from=$arg_k; }
		location = /b/x.php { deny all; }
		location ~ ^/a/.*\.php(/|$) { fastcgi_split_path_info ^(.+?\.php)(/.*)$; try_files $fastcgi_script_name =404; `+pass+` }
		location ~ \.php$ { `+pass+` }`), siteFiles(), nil,
		gets("/", "/a/", "/b/", "/post/1?k=2", "/x.php?k=1", "/b/x.php", "/b/x.phpy.php", "/a/x.php/more", "/a/none.php", "/a/x.txt")...)
}

func TestMigratedErrorPageAnswersARefusal(t *testing.T) {
	t.Parallel()
	for _, page := range []string{"/err/x.txt", "/err/"} {
		answersAlike(t, "limit_req_zone $host zone=a:1m rate=1r/m;"+block("server", listenOnPort+`
			root {$DIR}/www;
			limit_req zone=a;
			error_page 503 `+page+`;
			location /a/ { proxy_pass http://{$BACKEND}; }`), siteFiles(), nil, gets("/x.txt", "/x.txt", "/a/")...)
	}
}

func TestMigratedRequestMeetsOnlyItsFirstLimitConn(t *testing.T) {
	t.Parallel()
	caddy, _ := startMigrated(t, "limit_conn_zone $host zone=wide:1m; limit_conn_zone $host zone=narrow:1m;"+block("server", listenOnPort+`
		location / { limit_conn wide 2; try_files $uri /app/?$args; }
		location /app/ { limit_conn narrow 1; proxy_pass http://{$BACKEND}; }`), nil, 0)
	held := make(chan []testrig.Response)
	go func() { held <- caddy.Together(2, testrig.Request{Target: "/page?gate=a"}) }()
	testrig.Eventually(t, "both requests to reach the backend", func() bool { return caddy.Backend.Active() == 2 })
	caddy.Expect(testrig.Request{Target: "/page"}, 503)
	caddy.Expect(testrig.Request{Target: "/app/"}, 200)
	caddy.Backend.Open("a")
	<-held
}

func TestMigrateClosesWhatItCannotCarry(t *testing.T) {
	t.Parallel()
	caddy, out := startMigrated(t, block("server", listenOnPort+`
		deny 192.0.2.1;
		location / { proxy_pass http://{$BACKEND}; }
		location /lua { access_by_lua_block { ngx.exit(403) } proxy_pass http://{$BACKEND}; }
		location /old { rewrite ^ /lua last; }
		location /variable { if ($banned) { return 403; } deny 192.0.2.2; proxy_pass http://{$BACKEND}; }
		location /include { include absent.conf; proxy_pass http://{$BACKEND}; }
		location /staff { auth_basic staff; auth_basic_user_file users; proxy_pass http://{$BACKEND}; }`),
		files{"users": "test:$y$j9T$SECRET$hash\n"}, 1)
	for target, status := range map[string]int{"/": 200, "/lua": 503, "/old": 503, "/variable": 503, "/include": 503, "/staff": 401} {
		caddy.Expect(testrig.Request{Target: target, Header: []string{"Authorization: Basic dGVzdDp0ZXN0"}}, status)
	}
	if strings.Contains(out.Stdout+out.Stderr, "SECRET") {
		t.Errorf("a password was printed:\n%s%s", out.Stdout, out.Stderr)
	}
}

func TestMigrateLimitsOnly(t *testing.T) {
	t.Parallel()
	caddy := testrig.NewCaddy(t, testrig.Config{})
	out := caddy.RunWithInput(`
		limit_req_zone $key zone=a:1m rate=1r/m;
		server {
			server_name shop.test;
			if ($arg_bot) { return 444; }
			location /api/ { set $key $binary_remote_addr; if ($arg_free) { set $key ""; } limit_req zone=a; }
			location /api/old/ { return 410; }
			location /forms/ { if ($request_method = POST) { return 405; } }
			location /forms/open/ { }
			location /files/ { root /srv; if ($request_filename ~ ^/srv/files/key) { return 403; } }
			location /kept/ { set $path $uri; if ($path = /kept/key) { return 403; } }
			location /named/ { if ($server_name = shop.test) { return 403; } }
			location /staff/ { auth_basic staff; auth_basic_user_file users; }
			location /lan/ { satisfy any; allow 127.0.0.1; auth_basic staff; auth_basic_user_file users; }
			location /wan/ { satisfy any; allow 192.0.2.1; auth_basic staff; auth_basic_user_file users; }
			location /moved/ { rewrite ^/moved/staff/(.*) /staff/$1; rewrite ^/moved/open/(.*) /forms/open/$1; }
			location /tried/ { try_files $uri @inner; }
			location @inner { allow 192.0.2.1; deny all; }
		}`, "limits", "migrate", "--limits-only", "-")
	if out.Err == nil {
		t.Errorf("the exit status hides what is closed:\n%s", out.Stderr)
	}
	caddy.Write("Caddyfile", out.Stdout+"http://:{$PORT} {\nbind 127.0.0.1\nimport shop_test_limits\nhandle /* {\nreverse_proxy {$BACKEND}\n}\n}\n")
	must(t, caddy.Start())
	caddy.Expect(testrig.Request{Target: "/?bot=1"}, 0)
	caddy.Expect(testrig.Request{Target: "/api/"}, 200, 503)
	caddy.Expect(testrig.Request{Target: "/api/?free=1"}, 200, 200)
	caddy.Expect(testrig.Request{Target: "/api/old/"}, 403)
	caddy.Expect(testrig.Request{Method: "POST", Target: "/forms/"}, 405)
	caddy.Expect(testrig.Request{Method: "POST", Target: "/forms/open/"}, 200)
	for target, status := range map[string]int{"/staff/": 403, "/lan/": 200, "/wan/": 403, "/moved/staff/a": 503, "/moved/open/a": 200, "/tried/": 403,
		"/files/key": 403, "/files/a": 200, "/kept//key": 403, "/kept/a": 200, "/named/": 403} {
		caddy.Expect(testrig.Request{Target: target}, status)
	}
}

// TestMigratedExamplesLoad validates what migrate makes of its golden inputs, and starts none.
func TestMigratedExamplesLoad(t *testing.T) {
	t.Parallel()
	inputs, err := filepath.Glob(filepath.Join(testrig.Root(t), "internal", "migrate", "testdata", "*.conf"))
	if err != nil || len(inputs) == 0 {
		t.Fatalf("no inputs: %v", err)
	}
	for _, input := range inputs {
		t.Run(filepath.Base(input), func(t *testing.T) {
			t.Parallel()
			caddy := testrig.NewCaddy(t, testrig.Config{})
			whole := caddy.Run("limits", "migrate", input).Stdout
			snippets := caddy.Run("limits", "migrate", "--limits-only", input).Stdout
			for i, name := range regexp.MustCompile(`(?m)^\((\w+)\)`).FindAllStringSubmatch(snippets, -1) {
				snippets += fmt.Sprintf("http://s%d.test {\nimport %s\n}\n", i, name[1])
			}
			for _, text := range []string{whole, snippets} {
				caddy.Write("Caddyfile", tlsFiles.ReplaceAllString(text, "$1 {$$TLS}"))
				must(t, caddy.Run("validate", "--config", "Caddyfile").Err)
			}
		})
	}
}

func TestRerouteAndTheLocationMatcher(t *testing.T) {
	t.Parallel()
	caddy := testrig.StartCaddy(t, testrig.Config{Text: testrig.Caddyfile("", `
		reroute_point
		limit_req zone=a rate=1r/m burst=1 nodelay key={query.k} empty=skip
		@old location ~ ^/old/(?<page>.*)
		handle @old {
			reroute * /new/{location.page}
		}
		@new location /new/ /newer/
		handle @new {
			respond "{vars.limit_rest} {vars.rerouted}"
		}
		@loop location = /loop
		reroute @loop
		@lost location = /lost
		reroute @lost /new/ point=elsewhere
		respond 404`)})
	if got := caddy.Expect(testrig.Request{Target: "/old/%2541?k=1"}, 200).Body; got != "%41 yes" {
		t.Errorf("got %q", got)
	}
	caddy.Expect(testrig.Request{Target: "/old/?k=1"}, 200, 503) // each request was charged once
	for target, status := range map[string]int{"/x/..//newer/": 200, "/NEW/": 404, "/loop": 500, "/lost": 500, "/new/.": 400, "/../new/": 400} {
		caddy.Expect(testrig.Request{Target: target}, status)
	}
}

func TestExplainFollowsAMigratedSiteToItsIndex(t *testing.T) {
	t.Parallel()
	caddy, _ := startMigrated(t, block("server", listenOnPort+`
		root {$DIR}/www; index index.php;
		location ~ \.php$ { deny all; }`), siteFiles(), 0)
	caddy.Expect(testrig.Request{Target: "/a/"}, 403)
	if out := caddy.Run("limits", "explain", "--config", "Caddyfile", "http://"+caddy.Addr+"/a/"); !strings.Contains(out.Stdout, "403") {
		t.Errorf("%s%s", out.Stdout, out.Stderr)
	}
}

func TestMistakesInTheNginxDirectives(t *testing.T) {
	t.Parallel()
	for lines, want := range map[string]string{
		"nginx {\nadd_headr X-A b\n}":            `Caddyfile:\d+: add_headr: .*did you mean add_header`,
		"nginx {\nadd_header X-A b allways\n}":   `Caddyfile:\d+: add_header: takes always`,
		"nginx {\nadd_header X-A 'b c'\n}":       `Caddyfile:\d+: add_header: .*no single quotes`,
		"nginx {\nexpires 1h; etag off;\n}":      `Caddyfile:\d+: expires: has more after its semicolon`,
		"nginx {\nproxy_set_header X-A $hots\n}": `Caddyfile:\d+: proxy_set_header: unknown variable \$hots`,
		"nginx_auth {\nauth_basic staff\n}":      `need each other.*Caddyfile:\d+`,
		"nginx_auth {\nauth_request /check\n}":   `a block of the routes.*Caddyfile:\d+`,
		"nginx_proxy url=/a":                     `unexpected .*Caddyfile:\d+`,
	} {
		out := testrig.NewCaddy(t, testrig.Config{Text: testrig.Caddyfile("", lines)}).Run("validate", "--config", "Caddyfile")
		if out.Err == nil || !regexp.MustCompile(want).MatchString(out.Stderr) {
			t.Errorf("%q: want %s in\n%s", lines, want, out.Stderr)
		}
	}
}

func TestNginxAuthThatGetsNoAnswerLetsNobodyIn(t *testing.T) {
	t.Parallel()
	caddy := testrig.StartCaddy(t, testrig.Config{Text: testrig.Caddyfile("", `
		nginx
		handle /silent {
			nginx_auth {
				auth_request /check {
					vars a b
				}
			}
			respond open
		}
		handle /lost {
			nginx_auth {
				auth_request /check {
					reroute *
				}
			}
			respond open
		}`)})
	caddy.Expect(testrig.Request{Target: "/silent"}, 500)
	caddy.Expect(testrig.Request{Target: "/lost"}, 500)
}
