package integration

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

const phpScript = `<?php
if (isset($_GET['status'])) http_response_code((int)$_GET['status']);
if (isset($_GET['send'])) header($_GET['send']);
$own = ['REMOTE_PORT', 'SERVER_SOFTWARE', 'REQUEST_TIME', 'REQUEST_TIME_FLOAT', 'HTTP_TRANSFER_ENCODING'];
ksort($_SERVER);
foreach ($_SERVER as $name => $value) if (!in_array($name, $own) && is_string($value)) echo "$name=$value\n";
echo strlen(file_get_contents('php://input')), " bytes\n";
`

// startPHP starts Debian's PHP-FPM, and returns its socket and a folder of scripts.
func startPHP(t *testing.T) (socket, root string) {
	t.Helper()
	binary := testrig.Need(t, "php-fpm8.2")
	root, err := os.MkdirTemp("", "php") // nginx's workers cannot enter a test's own folder
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(root) })
	socket = filepath.Join(root, "fpm.sock")
	must(t, os.Chmod(root, 0o755))
	must(t, os.Mkdir(filepath.Join(root, "blog"), 0o755))
	for name, content := range map[string]string{
		"index.php": phpScript, "blog/index.php": phpScript, "upload.jpg": phpScript,
		"fpm.conf": "[global]\nerror_log = /dev/null\n[test]\nlisten = " + socket + "\nlisten.mode = 0666\npm = static\npm.max_children = 2\n",
	} {
		must(t, os.WriteFile(filepath.Join(root, name), []byte(content), 0o644))
	}
	fpm := exec.Command(binary, "--nodaemonize", "--no-php-ini", "--allow-to-run-as-root", "--fpm-config", filepath.Join(root, "fpm.conf"))
	must(t, fpm.Start())
	t.Cleanup(func() {
		must(t, fpm.Process.Signal(syscall.SIGTERM))
		_ = fpm.Wait() // it may report the signal
	})
	testrig.Eventually(t, "PHP-FPM to listen", func() bool {
		_, err := os.Stat(socket)
		return err == nil
	})
	return "unix:" + socket, root
}

// stockParams returns the text of one of the files of parameters that come with nginx.
func stockParams(t *testing.T, name string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join("/etc/nginx", name))
	if err != nil {
		testrig.Lacks(t, name)
	}
	return string(content)
}

// startDropper starts a backend that reads a request and hangs up.
func startDropper(t *testing.T) string {
	t.Helper()
	return serveEach(t, func(conn net.Conn) {
		_ = conn.SetReadDeadline(time.Now().Add(100 * time.Millisecond)) // or the read lasts until the peer leaves
		_, _ = io.Copy(io.Discard, conn)
	})
}

func serveEach(t *testing.T, serve func(net.Conn)) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				serve(conn)
			}()
		}
	}()
	return listener.Addr().String()
}

func TestMigratedPHP(t *testing.T) {
	t.Parallel()
	socket, root := startPHP(t)
	withBody := func(target string) testrig.Request {
		return testrig.Request{Target: target, Body: strings.Repeat("x", 5000)}
	}
	nginx, caddy := answersExactly(t, strings.NewReplacer("ROOT;", root+";", "FPM", socket, "DROPS", startDropper(t)).Replace(`
		upstream php { server DROPS; server FPM backup; }
		upstream app { server DROPS; server ECHO backup; }
		server {
			LISTEN; server_name site.test; root ROOT; index index.php;
			include params;
			fastcgi_param SCRIPT_FILENAME $document_root$fastcgi_script_name;
			location / { try_files $uri $uri/ /index.php?q=$uri&$args; }
			location ~ [^/]\.php(/|$) {
				fastcgi_split_path_info ^(.+?\.php)(/.*)$;
				if (!-f $document_root$fastcgi_script_name) { return 404; }
				include params;
				fastcgi_param SCRIPT_FILENAME $document_root$fastcgi_script_name;
				fastcgi_param PATH_INFO $fastcgi_path_info;
				fastcgi_param HTTP_X_ADMIN "";
				fastcgi_param MODE $arg_mode if_not_empty;
				fastcgi_hide_header X-Powered-By;
				fastcgi_pass FPM;
			}
			location ^~ /blog/ { fastcgi_index index.php; fastcgi_pass FPM; fastcgi_intercept_errors on; error_page 410 =200 /index.php; }
			location ^~ /backup/ { rewrite ^ /index.php break; fastcgi_pass php; }
			location ^~ /app/ { proxy_pass http://app; }
			location ^~ /files { internal; alias ROOT; }
		}`), files{"params": stockParams(t, "fastcgi_params")},
		append(gets("/", "/index.php/a/b?mode=1", "/index.php/a%20b%2Fc", "/none.php/a", "/upload.jpg/a.php", "/index.phpx.php", "/post/1?a=b/c", "/blog/", "/blog/index.php/a",
			"/blog/none.php", "/blog/?status=410", "/index.php?status=418", "/index.php?send=Location:/there", "/index.php?send=X-Accel-Redirect:/files/upload.jpg"),
			testrig.Request{Host: "evil.test:81", Header: []string{"Authorization: Basic YW5uOnNlY3JldA==", "X-Admin: 1", "X-Forwarded-For: 192.0.2.1"}},
			post("/index.php", strings.Repeat("x", 200_000)), testrig.Request{Method: "OPTIONS", Target: "/index.php", Body: "a"},
			testrig.Request{Method: "HEAD", Target: "/index.php"}, withBody("/backup/"), withBody("/app/"))...)
	chunked := "POST /index.php HTTP/1.1\r\nHost: a\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n1388\r\n" + strings.Repeat("x", 5000) + "\r\n0\r\n\r\n"
	for _, server := range []*testrig.Server{nginx.Server, caddy.Server} {
		if got := exchangeRaw(t, server, chunked); !strings.Contains(got, "\nCONTENT_LENGTH=5000\n") || !strings.Contains(got, "\n5000 bytes\n") {
			t.Errorf("a chunked body gave %s", got)
		}
	}
}

// answerWithParams answers with the parameters and the body that it is given.
func answerWithParams(conn net.Conn, start string, pairs []string, body io.Reader) {
	var lines []string
	for pair := range slices.Chunk(pairs, 2) {
		if pair[0] == "CONTENT_LENGTH" {
			length, _ := strconv.Atoi(pair[1]) // empty with no body
			content, _ := io.ReadAll(io.LimitReader(body, int64(length)))
			lines = append(lines, "body="+string(content))
		}
		if pair[0] != "REMOTE_PORT" {
			lines = append(lines, strings.Join(pair, "="))
		}
	}
	fmt.Fprintf(conn, "%s 201 Created\r\nContent-Type: text/plain\r\n\r\n%s", start, strings.Join(slices.Sorted(slices.Values(lines)), "\n"))
}

func TestMigratedUWSGIAndSCGI(t *testing.T) {
	t.Parallel()
	uwsgi := serveEach(t, func(conn net.Conn) {
		head := make([]byte, 4)
		_, _ = io.ReadFull(conn, head) // a short request shows in the answer
		packet := make([]byte, binary.LittleEndian.Uint16(head[1:]))
		_, _ = io.ReadFull(conn, packet)
		var pairs []string
		for rest := bytes.NewBuffer(packet); rest.Len() >= 2; {
			pairs = append(pairs, string(rest.Next(int(binary.LittleEndian.Uint16(rest.Next(2))))))
		}
		answerWithParams(conn, "HTTP/1.1", pairs, conn)
	})
	scgi := serveEach(t, func(conn net.Conn) {
		reader := bufio.NewReader(conn)
		var length int
		_, _ = fmt.Fscanf(reader, "%d:", &length) // a short request shows in the answer
		packet := make([]byte, length+1)
		_, _ = io.ReadFull(reader, packet)
		answerWithParams(conn, "Status:", strings.Split(strings.TrimSuffix(string(packet), "\x00,"), "\x00"), reader)
	})
	answersExactly(t, `server { LISTEN; root /srv;
			location /u/ { include uwsgi; uwsgi_param MODE $arg_mode; uwsgi_pass `+uwsgi+`; }
			location /s/ { include scgi; scgi_param MODE $arg_mode; scgi_pass `+scgi+`; }
		}`, files{"uwsgi": stockParams(t, "uwsgi_params"), "scgi": stockParams(t, "scgi_params")},
		get("/u/a%20b?mode=1", "X-A: 1"), post("/u/", "text"), get("/s/a%20b?mode=1", "X-A: 1"), post("/s/", "text"))
}

func TestMigratedBoundsOnABackend(t *testing.T) {
	t.Parallel()
	caddy, _ := startMigrated(t, "upstream one { zone one 64k; server {$BACKEND} max_conns=1; } limit_conn_zone $host zone=a:1m;"+block("server", listenOnPort+`
		location /silent { proxy_read_timeout 200ms; proxy_pass http://{$BACKEND}; }
		location /one { proxy_pass http://one; }
		location /slow { proxy_limit_rate 10000; proxy_pass http://{$BACKEND}; }
		location /chosen { limit_rate 1; proxy_pass http://{$BACKEND}; }
		location /held { limit_conn a 1; proxy_pass http://{$BACKEND}; }
		location /files/ { internal; proxy_pass http://{$BACKEND}; }
		location /paced { alias {$DIR}/large; limit_rate 10000; limit_rate_after 1k; }
		location /wait { auth_basic a; auth_basic_user_file users; auth_delay 300ms; }`), files{"large": strings.Repeat("x", 16000)}, 0)
	caddy.Expect(testrig.Request{Target: "/silent?gate=never"}, 504)
	for target, least := range map[string]time.Duration{
		"/slow?bytes=15000": 400 * time.Millisecond, "/chosen?bytes=15000&header=X-Accel-Limit-Rate:10000": 400 * time.Millisecond,
		"/paced": 400 * time.Millisecond, "/wait": 300 * time.Millisecond,
	} {
		if r := caddy.Get(target); r.Err != nil || r.Took < least {
			t.Errorf("%s took %v: %v", target, r.Took, r.Err)
		}
	}
	// As in nginx, a request keeps its limit_conn slot through X-Accel-Redirect.
	for first, second := range map[string]struct {
		target string
		status int
	}{"/one?gate=": {"/one", 502}, "/held?header=X-Accel-Redirect:/files/?gate=": {"/held", 503}} {
		testrig.Eventually(t, "the backend to be idle", func() bool { return caddy.Backend.Active() == 0 })
		hits, done := caddy.Backend.Hits()+1+strings.Count(first, "Accel"), make(chan testrig.Response)
		go func() { done <- caddy.Get(first + second.target) }()
		testrig.Eventually(t, "the first request to wait", func() bool { return caddy.Backend.Hits() == hits })
		caddy.Expect(testrig.Request{Target: second.target}, second.status)
		caddy.Backend.Open(second.target)
		if r := <-done; r.Status != 200 {
			t.Errorf("%s: got %d", first, r.Status)
		}
	}
}

func TestMigratedWebSocket(t *testing.T) {
	t.Parallel()
	backend := serveEach(t, func(conn net.Conn) {
		reader := bufio.NewReader(conn)
		if r, err := http.ReadRequest(reader); err == nil && r.Header.Get("Upgrade") == "websocket" {
			fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n")
			line, _ := reader.ReadString('\n')
			fmt.Fprint(conn, "heard "+line)
		}
	})
	caddy, _ := startMigrated(t, `map $http_upgrade $connection_upgrade { default upgrade; "" close; }`+block("server", listenOnPort+`
		add_header X-Site yes always;
		location / { proxy_pass http://`+backend+`; proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $connection_upgrade; }`), nil, 0)
	got := exchangeRaw(t, caddy.Server, "GET / HTTP/1.1\r\nHost: a\r\nConnection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n\r\nhello\n")
	if !strings.HasPrefix(got, "HTTP/1.1 101") || !strings.Contains(got, "X-Site: yes") || !strings.HasSuffix(got, "heard hello\n") {
		t.Errorf("got %q", got)
	}
}

func TestMigratedClientTimeouts(t *testing.T) {
	t.Parallel()
	nginx, caddy := answersExactly(t, `server { LISTEN; client_header_timeout 1s; large_client_header_buffers 2 1k;
			location / { client_body_timeout 1s; send_timeout 5s; proxy_connect_timeout 5s; proxy_send_timeout 5s; proxy_pass http://ECHO; } }`, nil,
		get("/"), get("/"+strings.Repeat("x", 1100)), get("/", "X-Long: "+strings.Repeat("x", 1100)))
	for _, server := range []*testrig.Server{nginx.Server, caddy.Server} {
		for _, start := range []string{"GET / HTTP/1.1\r\nHost: a\r\n", "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\nslow"} {
			began := time.Now()
			if got := exchangeRaw(t, server, start); strings.Contains(got, " 200 ") || time.Since(began) > 30*time.Second {
				t.Errorf("%q: after %v got %q", start, time.Since(began), got)
			}
		}
	}
}

func TestMigratedMoreHeaders(t *testing.T) {
	t.Parallel()
	const module = "/usr/lib/nginx/modules/ngx_http_headers_more_filter_module.so"
	if _, err := os.Stat(module); err != nil {
		testrig.Lacks(t, module)
	}
	conf := block("server", listenOnPort+`
		more_set_headers "X-Site: $host" "X-A: site";
		more_clear_headers Server X-Hidden-*;
		location / { proxy_pass http://{$BACKEND}; add_header X-A added; more_set_headers -s "404 500" "X-Failed: yes"; more_set_headers "X-B:"; }
		location /shut { deny all; more_set_headers "X-A: shut"; }
		location /text { default_type text/css; more_set_headers -t text/css "X-Styled: yes"; return 200 a; }`)
	nginx := testrig.StartNginx(t, testrig.Config{Text: "load_module " + module + ";\n" + testrig.NginxConf(conf)})
	caddy, _ := startMigrated(t, conf, nil, 0)
	for _, request := range gets("/?header=X-A:backend&header=X-B:b&header=X-Hidden-One:1", "/?status=404", "/shut", "/text") {
		if want, got := wholeAnswer(nginx.Server, request), wholeAnswer(caddy.Server, request); got != want || caddy.Do(request).Header["Server"] != nil {
			t.Errorf("%s:\n-- nginx\n%s\n-- Caddy\n%s", request.Target, want, got)
		}
	}
}
