package integration

import (
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// fail2banFinds returns the address of each line that the filter matches, and checks its time.
func fail2banFinds(t *testing.T, log, options string) (addresses []string) {
	t.Helper()
	filter := filepath.Join(testrig.Root(t), "contrib", "fail2ban", "filter.d", "caddy-limits.conf")
	output, err := exec.Command(testrig.Need(t, "fail2ban-regex"), "--timezone", "UTC", "--out", "<ip> <time>", log, filter+options).CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	for line := range strings.Lines(string(output)) {
		address, seconds, _ := strings.Cut(strings.TrimSpace(line), " ")
		if at, err := strconv.ParseFloat(seconds, 64); err != nil || time.Since(time.Unix(int64(at), 0)).Abs() > 10*time.Minute {
			t.Errorf("fail2ban does not read the time in %s as now: %s", log, line)
		}
		addresses = append(addresses, address)
	}
	return addresses
}

func TestFail2banMatchesOnlyRefusedClients(t *testing.T) {
	t.Parallel()
	testrig.Need(t, "fail2ban-regex")
	formats := map[string]string{"json": "json", "console": "console", "json-color": block("json", "level_format color")}
	for _, timeFormat := range []string{
		"unix_seconds_float", "unix_milli_float", "unix_nano", "iso8601", "rfc3339", "rfc3339_nano", "wall", "wall_milli", "wall_nano", "common_log",
	} {
		for _, encoder := range []string{"json", "console"} {
			formats[encoder+"-"+timeFormat] = block(encoder, "time_format "+timeFormat)
		}
	}
	options := block("servers", strictProxy+"\n"+block("listener_wrappers", "limit_connections per_address=20"))
	for name, format := range formats {
		options += block("log "+name, "output file {$DIR}/"+name+".log\ninclude limits caddy.listeners.limit_connections\nformat "+format)
	}
	caddy := startSite(t, options, `
		location /req {
			limit_req zone=req rate=1r/d
		}
		location /window {
			limit_window zone=window limit=1 window=30m key=$uri
		}
		location /conn {
			limit_conn conn 1 key=$host
		}
		location /dry {
			limit_window zone=window limit=1 window=30m key=$uri
			limit_window_dry_run on
		}
		location /delay {
			limit_req zone=delay rate=20r/m burst=9
		}
		location /denied {
			deny all
		}
		`+block("handle /out", limitedProxy("{$BACKEND}", "", "limit_req zone=out rate=1r/d"))+`
		reverse_proxy {$BACKEND}`)

	// Paths that read as the log lines of a client that did nothing.
	const framed = `"client_ip":"203.0.113.1"`
	now := time.Now().UTC()
	forged := []string{
		`",` + framed,
		"\n" + `{"level":"error","ts":` + strconv.FormatInt(now.Unix(), 10) + `,"logger":"limits","msg":"limiting requests","zone":"req",` + framed + "}",
		"\n" + now.Format("2006/01/02 15:04:05.000") + "\tERROR\tlimits\tlimiting requests\t" + `{"zone": "req", ` + framed + "}",
	}
	for _, text := range forged {
		caddy.Expect(forwardedFor("198.51.100.1", "/dry"+url.PathEscape(text)), 200, 200)
		caddy.Expect(forwardedFor("192.0.2.2", "/window"+url.PathEscape(text)), 200, 429)
	}
	caddy.Together(2, forwardedFor("198.51.100.2", "/delay"))
	caddy.Expect(forwardedFor("198.51.100.3", "/out"), 200, 503)
	caddy.Expect(forwardedFor("2001:db8::1", "/req"), 200, 503)
	caddy.Expect(forwardedFor("192.0.2.3", "/denied"), 403)
	done := make(chan testrig.Response)
	go func() { done <- caddy.Get("/conn?gate=g") }()
	testrig.Eventually(t, "a request in progress", func() bool { return caddy.Backend.Active() == 1 })
	caddy.Expect(forwardedFor("192.0.2.4", "/conn"), 503)
	caddy.Backend.Open("g")
	<-done
	for range 21 {
		conn, err := caddy.Dial("")
		must(t, err)
		defer conn.Close()
		_, _ = conn.Write([]byte("G")) // the last may be closed already
	}
	for name := range formats {
		testrig.Eventually(t, "all kinds of line in "+name, func() bool {
			text, _ := os.ReadFile(caddy.Path(name + ".log"))
			return !slices.ContainsFunc([]string{"dry run", "delaying request", "198.51.100.3", "203.0.113.1", "per_address"},
				func(word string) bool { return !strings.Contains(string(text), word) })
		})
	}

	expect := func(name, options, want string) {
		t.Helper()
		if got := strings.Join(slices.Compact(fail2banFinds(t, caddy.Path(name+".log"), options)), " "); got != want {
			t.Errorf("%s%s: fail2ban finds %q, want %q", name, options, got, want)
		}
	}
	for name := range formats {
		expect(name, "", "192.0.2.2 2001:db8::1 192.0.2.3 192.0.2.4 127.0.0.1")
	}
	expect("json", `[mode=limits, zones="req|conn"]`, "2001:db8::1 192.0.2.4 127.0.0.1")
}
