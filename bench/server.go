package main

import (
	"cmp"
	"strings"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// The cores that the servers and the load are pinned to.
const serverCore, loadCore = "0", "1"

// A server is one row of a scenario.
type server struct {
	program string // caddy, nginx or haproxy
	name    string
	text    string // its whole configuration, in the words of testrig.Config
	status  int    // of every answer under load; by default 200

	// prepare, if set, runs before the start: it may add files, or start a Redis and add its address to Vars.
	prepare func(*task, *testrig.Config)
	// started, if set, runs before the load: it may check that a rule is in force.
	started func(*task, *testrig.Server)
}

// caddy returns a site that answers "ok" behind the rules. Zones go in the global
// limits block. Like the other programs, it takes the client's address from X-Forwarded-For.
func caddy(name, zones, rules string) server {
	return server{program: "caddy", name: name, text: caddyGlobals(zones) + block(":{$PORT}", rules+"\nrespond ok")}
}

func caddyGlobals(zones string) string {
	options := block("servers", "trusted_proxies static 127.0.0.1/32\ntrusted_proxies_strict")
	if zones != "" {
		options += block("limits", zones)
	}
	return testrig.GlobalBlock(options)
}

// nginx answers with empty_gif, since return would run before the limits.
func nginx(name, zones, rules string) server {
	return server{program: "nginx", name: name, text: nginxConf(zones + block("server", nginxListen+rules+"\n"+nginxContent))}
}

const (
	nginxListen  = "listen 127.0.0.1:{$PORT};\n"
	nginxContent = "location / {\nempty_gif;\n}"
)

func nginxConf(http string) string {
	return "master_process off;\n" + testrig.NginxConf(`
		keepalive_requests 1000000000;
		set_real_ip_from 127.0.0.1;
		real_ip_header X-Forwarded-For;
		`+http)
}

func haproxy(name, rules string) server {
	return server{program: "haproxy", name: name, text: `
		global
			nbthread 1
			maxconn 1000
		frontend site
			mode http
			timeout client 1m
			bind 127.0.0.1:{$PORT}
			http-request set-src hdr(x-forwarded-for)
			` + rules + `
			http-request return status 200 content-type text/plain string ok
`}
}

// bothReading returns Caddy and nginx without limits, and then with the same lines.
func bothReading(name, zones, rules string) []server {
	return []server{
		caddy(noLimits, "", ""), caddy(name, zones, rules),
		nginx(noLimits, "", ""), nginx(name, zones, rules),
	}
}

const noLimits = "no limits"

func block(head, body string) string { return head + " {\n" + body + "\n}\n" }

// withHostNames gives each Caddy's site the load's host name.
func withHostNames(servers []server) (named []server) {
	for _, s := range servers {
		s.text = strings.Replace(s.text, "\n:{$PORT}", "\nhttp://localhost:{$PORT}", 1)
		named = append(named, s)
	}
	return named
}

// answering says which status the server gives under load.
func (s server) answering(status int) server { //nolint:unparam // a scenario should state its status
	s.status = status
	return s
}

// withList adds the file "list", whose text is made only if the scenario runs.
func (s server) withList(text func() string) server {
	s.prepare = func(_ *task, config *testrig.Config) { config.Files["list"] = text() }
	return s
}

// denying has the server show, before the load, that it denies a request.
func (s server) denying(request testrig.Request) server {
	request.Host = cmp.Or(request.Host, "localhost")
	s.started = func(_ *task, process *testrig.Server) { process.Expect(request, 403) }
	return s
}

func (s server) installed() bool {
	return s.program == "caddy" || testrig.Find(s.program) != ""
}

func (s server) start(t *task) (*testrig.Server, result) {
	config := testrig.Config{
		Text: s.text, Files: map[string]string{}, Vars: map[string]string{},
		Env:     []string{"GOMAXPROCS=1"},
		Wrapper: []string{testrig.Need(t, "taskset"), "-c", serverCore},
	}
	if s.prepare != nil {
		s.prepare(t, &config)
	}
	timed := func(step func() error) time.Duration {
		began := time.Now()
		t.must(step())
		return time.Since(began)
	}
	var process *testrig.Server
	r := result{server: s}
	switch s.program {
	case "caddy":
		c := testrig.NewCaddy(t, config)
		r.loadTime = timed(c.Start)
		r.reloadTime = timed(func() error { return c.Reload("", "--force") })
		process = c.Server
	case "nginx":
		n := testrig.NewNginx(t, config)
		r.loadTime = timed(n.Start)
		process = n.Server
	case "haproxy":
		r.loadTime = timed(func() error {
			process = testrig.StartServer(t, config, "haproxy", "-db", "-f", "server.conf")
			return nil
		})
	}
	if s.started != nil {
		s.started(t, process)
	}
	return process, r
}
