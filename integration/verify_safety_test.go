package integration

import (
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// newVerification writes the two configs. Its temporary folder is tmp, beside them.
func newVerification(t *testing.T, nginxConf, caddyfile string, config testrig.Config) *testrig.Caddy {
	t.Helper()
	config.Text = caddyfile
	caddy := testrig.NewCaddy(t, config)
	caddy.Write("nginx.conf", nginxConf)
	must(t, os.Mkdir(caddy.Path("tmp"), 0o755))
	return caddy
}

func verifyCommand(t *testing.T, caddy *testrig.Caddy, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.Command(testrig.CaddyBinary(t), slices.Concat([]string{"limits", "verify", "--nginx", testrig.Need(t, "nginx")}, args, []string{"nginx.conf"})...)
	cmd.Dir = caddy.Dir
	cmd.Env = append(os.Environ(), "TMPDIR="+caddy.Path("tmp"), "HOME="+caddy.Path("home"),
		"XDG_DATA_HOME="+caddy.Path("data"), "XDG_CONFIG_HOME="+caddy.Path("config"), "GORACE=atexit_sleep_ms=0")
	return cmd
}

func runVerify(t *testing.T, caddy *testrig.Caddy, args ...string) testrig.Output {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd := verifyCommand(t, caddy, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	return testrig.Output{Stdout: stdout.String(), Stderr: stderr.String(), Exit: cmd.ProcessState.ExitCode(), Err: err}
}

// tripwire stands for a live service, on TCP and UDP and a Unix socket, and counts what reaches it.
type tripwire struct {
	addr, socket string
	touched      atomic.Int64
}

func newTripwire(t *testing.T) *tripwire {
	dir, err := os.MkdirTemp("", "wire") // t.TempDir may be too long for a socket
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	w := &tripwire{addr: "127.0.0.1:0", socket: filepath.Join(dir, "live.sock")}
	for network, addr := range map[string]string{"tcp": w.addr, "unix": w.socket} {
		ln, err := net.Listen(network, addr)
		must(t, err)
		t.Cleanup(func() { ln.Close() })
		if network == "tcp" {
			w.addr = ln.Addr().String()
		}
		go func() {
			for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
				w.touched.Add(1)
				conn.Close()
			}
		}()
	}
	packets, err := net.ListenPacket("udp", w.addr)
	must(t, err)
	t.Cleanup(func() { packets.Close() })
	go func() {
		for {
			if _, _, err := packets.ReadFrom(make([]byte, 2000)); err != nil {
				return
			}
			w.touched.Add(1)
		}
	}()
	return w
}

func filesUnder(t *testing.T, dir string) (list []string) {
	must(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		if err == nil && !entry.IsDir() {
			path += fmt.Sprint(" ", info.Size(), " ", info.ModTime())
		}
		list = append(list, path)
		return err
	}))
	return list
}

// Both configs listen on the tripwire's port, as a live server's do, and name it wherever an
// address can stand. They name the test's folder wherever a file can be written.
const (
	liveNginx = `
load_module {$DIR}/module.so;
pid {$DIR}/live.pid;
error_log {$DIR}/error.log debug;
events {}
stream { server { listen {$LIVE}; proxy_pass {$LIVE}; } }
http {
	access_log {$DIR}/access.log;
	access_log syslog:server={$LIVE};
	error_log syslog:server={$LIVE};
	resolver {$LIVE};
	client_body_temp_path {$DIR}/bodies;
	client_body_in_file_only on;
	proxy_cache_path {$DIR}/cache keys_zone=cache:1m;
	init_by_lua_block { io.open("{$DIR}/lua", "w") }
	perl_set $from_perl 'sub { open(F, ">{$DIR}/perl") }';
	map $arg_to $chosen { default {$LIVE}; name app.test; socket unix:{$SOCKET}:; }
	upstream app { server {$LIVE}; server unix:{$SOCKET} backup; }
	server {
		listen {$LIVE} ssl;
		listen unix:{$SOCKET};
		server_name live.test;
		ssl_certificate {$DIR}/none.pem;
		ssl_certificate_key {$DIR}/none.key;
		ssl_stapling on;
		ssl_stapling_responder http://{$LIVE}/;
		root {$DIR}/www;
		location /direct/ { proxy_pass http://{$LIVE}; proxy_cache cache; add_header X-Perl $from_perl; }
		location /group/ { proxy_pass https://app/; proxy_store {$DIR}/stored; }
		location /socket/ { proxy_pass http://unix:{$SOCKET}:/path/; }
		location /variable/ { proxy_pass http://$chosen; }
		location /whole/ { set $url http://{$LIVE}/x; proxy_pass $url; }
		location /php/ { fastcgi_pass {$LIVE}; }
		location /php-variable/ { fastcgi_pass $chosen; }
		location /grpc/ { grpc_pass grpc://{$LIVE}; }
		location /uwsgi/ { uwsgi_pass {$LIVE}; }
		location /memcached/ { set $memcached_key $uri; memcached_pass {$LIVE}; }
		location /dav/ { dav_methods PUT DELETE; create_full_put_path on; }
		location /lua/ { content_by_lua_block { io.open("{$DIR}/lua", "w") } }
		location /quoted/ { add_header X-Text "\"; access_log {$DIR}/quoted.log; #"; }
		location /new/ { never_heard_of {$LIVE}; }
	}
}
`
	liveCaddyfile = `{
	admin {$LIVE}
	default_bind 127.0.0.1
	acme_ca http://{$LIVE}/directory
	storage file_system {$DIR}/storage
	log {
		output net {$LIVE}
	}
	on_demand_tls {
		ask http://{$LIVE}/ask
	}
	limits {
		store redis://{$LIVE}
		limit_req_zone $binary_remote_addr zone=shared:1m rate=5r/s sync
		limit_window_zone $binary_remote_addr zone=saved:1m limit=1000000 window=month
	}
}
https://live.test:{$LIVE_PORT} {
	tls {
		on_demand
	}
	log {
		output file {$DIR}/caddy.log
	}
	root * {$DIR}/www
	limit_req zone=shared burst=3 nodelay
	limit_window zone=saved
	deny url=http://{$LIVE}/list
	handle /direct/* {
		reverse_proxy {$LIVE} {
			health_uri /health
			health_upstream {$LIVE}
			health_interval 10ms
			transport http {
				resolvers {$LIVE}
				network_proxy url http://{$LIVE}
			}
		}
	}
	reverse_proxy /group/* https://{$LIVE}
	reverse_proxy /socket/* unix/{$SOCKET}
	vars chosen {$LIVE}
	reverse_proxy /variable/* {vars.chosen}
	reverse_proxy /whole/* {
		dynamic a app.test {$LIVE_PORT} {
			resolvers {$LIVE}
		}
	}
	php_fastcgi /php/* {$LIVE}
	forward_auth /grpc/* {$LIVE} {
		uri /check
	}
	templates /lua/*
	file_server
}
`
)

func TestVerifyTouchesNothingOutsideItsFolder(t *testing.T) {
	t.Parallel()
	wire := newTripwire(t)
	_, port, _ := strings.Cut(wire.addr, ":")
	caddy := newVerification(t, liveNginx, liveCaddyfile, testrig.Config{
		Vars:  map[string]string{"LIVE": wire.addr, "LIVE_PORT": port, "SOCKET": wire.socket},
		Files: files{"www/dav/verify.html": "a secret", "www/private.txt": "a secret", "module.so": "not a module"},
	})
	before := filesUnder(t, caddy.Dir)
	out := runVerify(t, caddy)
	if out.Exit != 1 {
		t.Fatalf("exit status %d, want 1, since the two differ:\n%s%s", out.Exit, out.Stdout, out.Stderr)
	}
	if n := wire.touched.Load(); n > 0 {
		t.Errorf("the live service was contacted %d times", n)
	}
	if after := filesUnder(t, caddy.Dir); !slices.Equal(before, after) {
		t.Errorf("the files were\n%s\nand are\n%s", strings.Join(before, "\n"), strings.Join(after, "\n"))
	}
	if strings.Contains(out.Stdout, "a secret") {
		t.Errorf("a real file was served:\n%s", out.Stdout)
	}
	_, notRun, _ := strings.Cut(out.Stdout, "Not run")
	for _, want := range []string{
		"nginx.conf:6: stream", "init_by_lua_block", "perl_set", "uwsgi_pass", "memcached_pass", "dav_methods", "content_by_lua_block",
		"never_heard_of", "the handler templates", "dynamic_upstreams", "deny url=",
	} {
		if !strings.Contains(notRun, want) {
			t.Errorf("the report does not say that %q was not run:\n%s", want, notRun)
		}
	}
}

// processesIn returns the processes whose working folder is under dir.
func processesIn(dir string) (pids []string) {
	links, _ := filepath.Glob("/proc/[0-9]*/cwd")
	for _, link := range links {
		if target, err := os.Readlink(link); err == nil && strings.HasPrefix(target, dir+"/") {
			pids = append(pids, filepath.Base(filepath.Dir(link)))
		}
	}
	return pids
}

func TestVerifyLeavesNoProcess(t *testing.T) {
	t.Parallel()
	if runtime.GOOS != "linux" {
		t.Skip("it reads /proc")
	}
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGKILL} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			// The delay keeps it busy until the signal comes.
			caddy := newVerification(t, "server { auth_basic staff; auth_basic_user_file users; auth_delay 10s; }",
				"http:// {\nrespond 401\n}\n", testrig.Config{Files: files{"users": "ann:x\n"}})
			cmd := verifyCommand(t, caddy)
			must(t, cmd.Start())
			t.Cleanup(func() { _ = cmd.Process.Kill() })
			testrig.Eventually(t, "both copies to run", func() bool { return len(processesIn(caddy.Path("tmp"))) == 2 })
			must(t, cmd.Process.Signal(signal))
			_ = cmd.Wait()
			if signal == syscall.SIGKILL {
				testrig.Eventually(t, "the copies to end", func() bool { return processesIn(caddy.Path("tmp")) == nil })
				return
			}
			if left := processesIn(caddy.Path("tmp")); left != nil || cmd.ProcessState.ExitCode() != 2 {
				t.Errorf("exit status %d, and processes %v are left", cmd.ProcessState.ExitCode(), left)
			}
			if left := filesUnder(t, caddy.Path("tmp")); len(left) > 1 {
				t.Errorf("files are left: %v", left)
			}
		})
	}
}
