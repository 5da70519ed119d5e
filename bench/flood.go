package main

import (
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// A flood is one row of the table that -floods prints.
type flood struct {
	name        string
	connections int
	addresses   int
	// attempt uses one connection until it ends.
	attempt func(net.Conn)
}

var floods = []flood{
	{name: "No flood"},
	{"256 kept-alive connections", 256, 1, keepAlive},
	{"A handshake for each request", 32, 1, oneRequest},
	{"HTTP/2, 32 connections of 64 streams", 32, 1, manyStreams},
	{"1,000 addresses, a kept-alive connection each", 1000, 1000, keepAlive},
	{"5,000 connections a second that never wait", 1, 1, neverWait()},
}

// floodedServers each allow an address 1 request a second, and 20 more at once.
func floodedServers(f flood) []server {
	// Among a thousand addresses on one core, none is refused often enough for limit_flood's default.
	rules := "limit_req zone=a rate=1r/s burst=20 nodelay\nlimit_flood"
	if f.addresses > 1 {
		rules = "limit_req zone=a rate=1r/s burst=20 nodelay block=10m"
	}
	withPEM := func(_ *task, config *testrig.Config) { config.Files["both.pem"] = testrig.CertificateAndKey() }
	return []server{
		{program: "caddy", text: testrig.GlobalBlock("") + block("https://localhost:{$PORT}", "tls {$TLS}\n"+rules+"\nrespond ok")},
		{program: "nginx", prepare: withPEM, text: `master_process off;
			daemon off;
			pid {$DIR}/nginx.pid;
			error_log stderr crit;
			events { worker_connections 4000; }
			http {
				access_log off;
				client_body_temp_path {$DIR}; proxy_temp_path {$DIR}; fastcgi_temp_path {$DIR}; uwsgi_temp_path {$DIR}; scgi_temp_path {$DIR};
				limit_req_zone $binary_remote_addr zone=a:10m rate=1r/s;
				server {
					listen 127.0.0.1:{$PORT} ssl http2 backlog=4096;
					ssl_protocols TLSv1.3;
					ssl_certificate {$DIR}/both.pem;
					ssl_certificate_key {$DIR}/both.pem;
					limit_req zone=a burst=20 nodelay;
					location / { empty_gif; }
				}
			}`},
		{program: "haproxy", prepare: withPEM, text: `
			global
				nbthread 1
				maxconn 4000
			frontend site
				mode http
				timeout client 1m
				bind 127.0.0.1:{$PORT} ssl crt {$DIR}/both.pem alpn h2,http/1.1
				stick-table type ip size 100k expire 10m store gpc0,http_req_rate(10s)
				tcp-request connection track-sc0 src
				tcp-request connection reject if { sc0_get_gpc0 gt 0 }
				http-request reject if { sc0_http_req_rate gt 30 } { sc0_inc_gpc0 gt 0 }
				http-request return status 200 content-type text/plain string ok
`},
	}
}

// measureFloods prints what each flood costs each server, and reports whether all went well.
// The servers take turns, since a flood takes all of the core that it is given. A word chooses floods by name.
func measureFloods(only, word string, duration time.Duration) (ok bool) {
	fmt.Print("Each cell has the share of a core that the flood adds, and the median wait of other visitors.\n\n")
	fmt.Print("| Flood | Caddy | nginx `limit_req` | HAProxy, rejecting at accept |\n|---|--:|--:|--:|\n")
	ok = !run("floods", func(t *task) {
		t.must(exec.Command(testrig.Need(t, "taskset"), "-a", "-p", "-c", loadCore, strconv.Itoa(os.Getpid())).Run())
	})
	idle := map[string]float64{}
	for number, f := range floods {
		if number > 0 && !strings.Contains(f.name, word) {
			continue
		}
		row := "| " + f.name + " |"
		for _, s := range floodedServers(f) {
			cell := ""
			if s.installed() && (only == "" || only == s.program) {
				ok = !run(f.name+", "+s.program, func(t *task) {
					share, wait := measureFlood(t, s, number, duration)
					if number == 0 {
						idle[s.program] = share
					}
					cell = fmt.Sprintf("%.3f, %.1f ms", max(0, share-idle[s.program]), wait.Seconds()*1000)
				}) && ok
			}
			row += " " + cell + " |"
		}
		fmt.Println(row)
	}
	return ok
}

// measureFlood returns the share of its core that a server uses once the flood is under way, and
// the median wait of its visitors.
func measureFlood(t *task, s server, number int, duration time.Duration) (share float64, wait time.Duration) {
	process, _ := s.start(t)
	if f := floods[number]; f.connections > 0 {
		onset := 2*time.Second + time.Duration(f.addresses)*6*time.Millisecond
		stop := startFlooder(t, number, process.Addr, onset+duration+10*time.Second)
		defer stop()
		time.Sleep(onset)
	}
	var waits []time.Duration
	before, began := process.Usage().CPU, time.Now()
	for visitor := 0; time.Since(began) < duration; visitor++ {
		time.Sleep(100 * time.Millisecond)
		took, err := visit(process, fmt.Sprint("127.2.0.", 1+visitor%250))
		t.must(err)
		waits = append(waits, took)
	}
	slices.Sort(waits)
	return float64(process.Usage().CPU-before) / float64(time.Since(began)), waits[len(waits)/2]
}

// visit gets a page over a new connection.
func visit(process *testrig.Server, from string) (time.Duration, error) {
	transport := &http.Transport{DisableKeepAlives: true, TLSClientConfig: floodTLS("http/1.1")}
	transport.DialContext = (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}).DialContext
	request, err := http.NewRequest(http.MethodGet, "https://"+process.Addr, nil)
	if err != nil {
		return 0, err
	}
	request.Host = "localhost"
	began := time.Now()
	response, err := (&http.Client{Transport: transport, Timeout: time.Minute}).Do(request)
	if err != nil {
		return 0, fmt.Errorf("a visitor got no answer: %w", err)
	}
	defer response.Body.Close()
	if _, err := io.Copy(io.Discard, response.Body); err != nil || response.StatusCode != http.StatusOK {
		return 0, fmt.Errorf("a visitor got status %d, or only part of the page", response.StatusCode)
	}
	return time.Since(began), nil
}

// floodTLS has one cheap key exchange that all three servers know.
func floodTLS(protocol string) *tls.Config {
	config := testrig.ClientTLS()
	config.NextProtos, config.CurvePreferences = []string{protocol}, []tls.CurveID{tls.X25519}
	return config
}
