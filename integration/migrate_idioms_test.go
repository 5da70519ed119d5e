package integration

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/fcgi"
	"net/http/httptest"
	"path"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

func TestMigratedAliasFindsOnlyWhatNginxFinds(t *testing.T) {
	t.Parallel()
	answersAlike(t, block("server", listenOnPort+`
		location ~ ^/named/(.*)$ { alias {$DIR}/disk/$1; try_files $uri $uri/ =404; }
		location ~ ^/bare/(.*)$ { alias {$DIR}/disk/$1; try_files "" =404; }
		location ~ ^/whole/ { alias {$DIR}/disk/; try_files $uri $uri.txt =410; }
		location /disk/ { alias {$DIR}/disk/; try_files $uri /a.txt =404; }
		location /sub/ { alias {$DIR}/disk/sub/; try_files $uri /sub/b.txt /sub/$arg_f =404; }
		location /guard/ { alias {$DIR}/disk/; if (!-f $document_root$uri) { return 410; } }
		location /whole { alias {$DIR}/disk/whole; if (-f $document_root/c.txt) { return 410; } }
		location /plain/ { alias {$DIR}/disk/; if (!-f $request_filename) { return 410; } }`),
		files{"a.txt": "outside", "disk/a.txt": "a", "disk/sub/b.txt": "b", "disk/sub/index.html": "index", "disk/whole/c.txt": "c"}, nil,
		gets("/named/a.txt", "/named/sub/", "/named/sub", "/bare/a.txt", "/bare/none", "/whole/c.txt", "/whole/c", "/whole/a.txt", "/disk/none",
			"/disk/sub/b.txt", "/sub/none", "/sub/none?f=b.txt", "/guard/a.txt", "/whole", "/plain/a.txt", "/plain/none")...)
}

func TestMigratedFileMeetsOnlyTheRulesOfItsURI(t *testing.T) {
	t.Parallel()
	answersAlike(t, block("server", listenOnPort+`
		root {$DIR}/www;
		location / { deny all; }
		location /files/ { alias {$DIR}/other/; }
		location /a/ { try_files $uri /b/x.txt =404; }`), siteFiles(), nil, gets("/x.txt", "/files/x.txt", "/files/a/", "/a/none")...)
}

func TestMigratedTryFilesTakesOnlyItsLastNameForARedirect(t *testing.T) {
	t.Parallel()
	answersAlike(t, block("server", listenOnPort+`
		root {$DIR}/www;
		location /a/ { try_files /index.php?$args $uri =404; }
		location /b/ { try_files $uri @app =410; }
		location /never/ { try_files /dev/null @app; }
		location /shut/ { allow 127.0.0.1; try_files /dev/null @shut; }
		location @shut { deny 127.0.0.1; proxy_pass http://{$BACKEND}; }
		location /err/ { try_files /dev/null /b/x.txt; }
		location @app { proxy_pass http://{$BACKEND}; }`), siteFiles(), nil, gets("/a/x.txt", "/a/none", "/b/x.txt", "/b/none", "/never/a", "/shut/a", "/err/x.txt")...)
}

// startScriptNamer starts a FastCGI server that answers with the script that it is asked to run,
// and returns the directive that passes to it.
func startScriptNamer(t *testing.T) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		_ = fcgi.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { // ends with the listener
			fmt.Fprint(w, path.Clean(fcgi.ProcessEnv(r)["SCRIPT_FILENAME"]), " ", fcgi.ProcessEnv(r)["MODE"])
		}))
	}()
	return "fastcgi_pass " + listener.Addr().String() + ";"
}

func TestMigratedFastCGIRunsTheScriptThatNginxNames(t *testing.T) {
	t.Parallel()
	pass := startScriptNamer(t) + `fastcgi_param REQUEST_METHOD $request_method; fastcgi_param SERVER_PROTOCOL $server_protocol;
		fastcgi_param MODE $fastcgi_script_name; fastcgi_index index.php; fastcgi_param SCRIPT_FILENAME`
	const usual, split = " $document_root$fastcgi_script_name;", `fastcgi_split_path_info ^(.+?\.php)(/.*)$;`
	answersAlike(t, block("server", listenOnPort+`
		root {$DIR}/www;
		location /whole/ { alias {$DIR}/app/; `+pass+usual+split+` }
		location /app/ { alias {$DIR}/app/; `+pass+usual+` }
		location /file/ { alias {$DIR}/app/; location ~ \.php$ { try_files $uri =404; `+pass+` $request_filename; } }
		location /tried/ { alias {$DIR}/app/; try_files $fastcgi_script_name =404; `+split+pass+` $request_filename; }
		location /twice/ { alias {$DIR}/app/; `+pass+usual+` fastcgi_param SCRIPT_FILENAME $request_filename; }
		location /fixed/ { alias {$DIR}/app/; `+pass+` /srv$fastcgi_script_name; }
		location ~ ^/group/(.*)$ { alias {$DIR}/app/$1; `+pass+` $document_root; }
		location /cut/ { fastcgi_split_path_info ^/cut(/.*)()$; `+pass+` /srv$fastcgi_script_name; }
		location /blog/ { fastcgi_split_path_info ^/blog(/.+\.php)(.*)$; `+pass+usual+` }
		location /own/ { `+split+pass+` /srv$fastcgi_script_name; }`), files{"app/x.php": "source"}, nil,
		gets("/whole/x.php", "/whole/x.php/more", "/whole/", "/app/x.php", "/file/x.php", "/file/none.php", "/tried/x.php/more", "/twice/x.php", "/fixed/x.php",
			"/group/x.php", "/cut/x.php", "/cut/a/", "/blog/x.php/more", "/blog/x.txt", "/own/x.php/more", "/own/x.php")...)
}

func TestMigratedFastCGIStaysInsideAnAlias(t *testing.T) {
	t.Parallel()
	caddy, _ := startMigrated(t, block("server", listenOnPort+`
		location /tool { alias /srv/tool/; include fastcgi_params; fastcgi_param SCRIPT_FILENAME $request_filename; `+startScriptNamer(t)+` }`), nil, 0)
	if got := caddy.Expect(testrig.Request{Target: "/tool/x.php"}, 200).Body; got != "/srv/tool/x.php " {
		t.Errorf("ran %q", got)
	}
	for _, target := range []string{"/tool../x.php", "/tool%2e%2e/x.php"} {
		caddy.Expect(testrig.Request{Target: target}, 404)
	}
}

func TestMigratedErrorPageHasItsOwnRootAfterAFileTest(t *testing.T) {
	t.Parallel()
	answersAlike(t, block("server", listenOnPort+`
		root {$DIR}/www;
		index index.php index.html;
		error_page 404 /err/page.html;
		if (-d $request_filename) { rewrite ^/old/(.*)$ /$1 last; }
		location /a/ { try_files $uri /b/x.txt; }
		location /err/ { root {$DIR}/other; }`), siteFiles(), nil, gets("/none", "/a/none")...)
}

func TestMigratedBodySizeIsThatOfEachLocationChosen(t *testing.T) {
	t.Parallel()
	var posts []testrig.Request
	for _, target := range []string{"/small/", "/large/", "/front/", "/app"} {
		for _, size := range []int{10, 11, 21, 31} {
			posts = append(posts, testrig.Request{Method: "POST", Target: target, Body: strings.Repeat("x", size)})
		}
	}
	answersAlike(t, block("server", listenOnPort+`
		client_max_body_size 20;
		location /small/ { client_max_body_size 10; try_files $uri @app; }
		location /large/ { client_max_body_size 30; try_files $uri @app; }
		location /front/ { client_max_body_size 10; try_files $uri /app; }
		location /app { proxy_pass http://{$BACKEND}; }
		location @app { proxy_pass http://{$BACKEND}; }`), nil, nil, posts...)
}

func TestMigratedRegexEmptiesTheNumberedGroups(t *testing.T) {
	t.Parallel()
	answersAlike(t, block("server", listenOnPort+`
		location ~ ^/none/(.*)$ { rewrite ^ /to/$1 break; proxy_pass http://{$BACKEND}; }
		location ~ ^/fewer/(.)(.)$ { rewrite ^/(f) /to/$1$2 break; proxy_pass http://{$BACKEND}; }
		location ~ ^/named/(?<name>.*)$ { rewrite ^ /to/$name break; proxy_pass http://{$BACKEND}; }
		location ~ ^/inside/(.*)$ { if ($uri ~ inside) { return 200 "[$1]"; } }
		location ~ ^/before/(.*)$ { set $kept $1; if ($args ~ k=(.)) { set $seen 1; } return 200 "[$kept $1]"; }
		location ~ ^/file/(.*)$ { if ($http_user_agent ~ bot) { return 403; } alias {$DIR}/www/$1.txt; }
		location ~ ^/equal/(.*)$ { if ($arg_k = 1) { return 403; } alias {$DIR}/www/$1.txt; }`), siteFiles(), nil,
		gets("/none/a", "/fewer/ab", "/named/a", "/inside/a", "/before/a", "/before/a?k=b", "/file/x", "/equal/x")...)
}

func TestMigratedConditionsSeeNginxsValues(t *testing.T) {
	t.Parallel()
	answersAlike(t, block("server", listenOnPort+`
		server_name a.test;
		root {$DIR}/www;
		location /b/ { root {$DIR}/other; if ($request_filename ~ other/b/x\.txt$) { return 403; } }
		location /near/ { alias {$DIR}/other/a/; if ($request_filename ~ other/a/x\.txt$) { return 403; } }
		location /gone { error_page 410 = /near/x.txt; return 410; }
		location /ab/ { root {$DIR}/other; set $file $document_root$uri; if ($file = $request_filename) { return 403; } }
		location /a/ { set $path $uri; if ($path = /a/x.txt) { return 403; } }
		location /host { set $name $host; if ($name = a.test) { return 403; } return 200 open; }
		location /name { if ($server_name = a.test) { return 403; } return 200 open; }
		location /same { if ($server_name = $host) { return 403; } return 200 open; }`), siteFiles(), nil,
		append(gets("/b/x.txt", "/b//x.txt", "/b/page.html", "/near/x.txt", "/near/page.html", "/gone", "/ab/x.txt", "/a//x.txt", "/a/page.html", "/name", "/same"),
			testrig.Request{Host: "A.test", Target: "/host"}, testrig.Request{Host: "A.test", Target: "/same"})...)
}

func TestMigratedProxyKeepsTheClientsHeadersBack(t *testing.T) {
	t.Parallel()
	backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "%s %q %q", r.Host, r.Header.Get("Cookie"), r.Header.Get("X-Forwarded-Proto"))
	}))
	t.Cleanup(backend.Close)
	cookie := []string{"Cookie: a=1"}
	answersAlike(t, block("server", listenOnPort+`
		proxy_set_header Host $host;
		proxy_set_header X-Forwarded-Proto $scheme;
		proxy_pass_request_headers off;
		location / { proxy_pass `+backend.URL+`; }
		location /all { proxy_pass_request_headers on; proxy_pass `+backend.URL+`; }`), nil, nil,
		testrig.Request{Host: "a.test", Header: cookie}, testrig.Request{Host: "a.test", Target: "/all", Header: cookie})
}

func TestMigratedFileNamesAreNoPatterns(t *testing.T) {
	t.Parallel()
	answersAlike(t, block("server", listenOnPort+`
		root {$DIR}/www;
		location /posts/ { try_files $uri /posts/[id].html =404; }
		location /shop/ { try_files $uri /shop/[...slug].html; }
		location /any/ { try_files $uri /posts/*.html =404; }
		location /if/ { if (-f $document_root/posts/[id].html) { return 403; } }`),
		files{"www/posts/[id].html": "a post", "www/posts/d.html": "a draft", "www/shop/[...slug].html": "an item"}, nil,
		gets("/posts/7", "/posts/d.html", "/shop/a/b", "/any/x", "/if/")...)
}

func TestMigratedListingLeavesOutNamesThatStartWithADot(t *testing.T) {
	t.Parallel()
	nginx, caddy := answersExactly(t, block("server", listenOnPort+`
		root {$DIR}/www;
		autoindex on;
		location /other/ { alias {$DIR}/www/.well-known/; }`),
		files{"www/shown.txt": "a", "www/.secret": "b", "www/.well-known/shown.txt": "c", "www/.well-known/.secret/d": "d"},
		gets("/.secret", "/.well-known/shown.txt")...)
	for _, folder := range []string{"/", "/.well-known/", "/other/"} {
		for name, server := range map[string]*testrig.Server{"nginx": nginx.Server, "Caddy": caddy.Server} {
			page := server.Do(get(folder)).Body
			if shown, secret := strings.Contains(page, "shown.txt"), strings.Contains(page, ".secret"); !shown || secret {
				t.Errorf("%s's listing of %s: has shown.txt: %t, has .secret: %t", name, folder, shown, secret)
			}
		}
	}
}

func TestMigratedAccelRedirectDoesNotWaitForTheBackendsBody(t *testing.T) {
	t.Parallel()
	// Many applications state the length of the file that they name, and send no body.
	backend := serveEach(t, func(conn net.Conn) {
		r, err := http.ReadRequest(bufio.NewReader(conn))
		if err != nil {
			return
		}
		_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: 6\r\nX-Accel-Redirect: /files/a.txt\r\n\r\n")
		if r.URL.Path == "/stays" {
			_, _ = io.Copy(io.Discard, conn)
		}
	})
	answersExactly(t, block("server", listenOnPort+`
		root {$DIR};
		location / { proxy_pass http://`+backend+`; }
		location /files/ { internal; }`), files{"files/a.txt": "a file"}, gets("/hangs-up", "/stays")...)
}
