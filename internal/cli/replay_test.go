package cli

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

const (
	oneADay        = ":80 {\nlimit_req zone=a rate=1r/d\nrespond hello\n}"
	behindProxies  = trustedProxies + oneADay
	trustedProxies = "{\nservers {\ntrusted_proxies static 10.0.0.0/8\ntrusted_proxies_strict\ntrusted_proxies_unix\n}\n}\n"
)

func mainLine(peer, forwarded string) string {
	return fmt.Sprintf(`%s - - [02/Jan/2027:10:00:00 +0100] "GET / HTTP/1.1" 200 5 "-" "curl" "%s"`+"\n", peer, forwarded)
}

func TestReplayFindsClientsAsTheConfigWould(t *testing.T) {
	caddyLine := func(client, forwarded string) string {
		return fmt.Sprintf(`{"ts":1.8e9,"request":{"remote_ip":"10.0.0.5","client_ip":%q,"uri":"/","headers":{"X-Forwarded-For":[%q]}}}`+"\n", client, forwarded)
	}
	twoClients := mainLine("10.0.0.5", "192.0.2.1") + mainLine("10.0.0.5", "192.0.2.2")
	for name, c := range map[string]struct {
		config, log string
		rejected    int64
		note        string
	}{
		"a trusted proxy":         {behindProxies, twoClients, 0, ""},
		"a proxy on a socket":     {behindProxies, strings.ReplaceAll(twoClients, "10.0.0.5", "unix:"), 0, ""},
		"no trusted proxy":        {oneADay, twoClients, 1, "2 requests were counted under the address that they came from, such as 10.0.0.5"},
		"forged before the proxy": {behindProxies, mainLine("10.0.0.5", "192.0.2.8, 192.0.2.1") + mainLine("10.0.0.6", "192.0.2.9, 192.0.2.1, 10.0.0.7"), 1, ""},
		"forged with no proxy":    {behindProxies, strings.ReplaceAll(twoClients, "10.0.0.5", "198.51.100.1"), 1, "such as 198.51.100.1"},
		"nothing forwarded":       {behindProxies, combinedLines(2, "10.0.0.5", 0, "/", 200), 1, "under a trusted proxy's own address"},
		"real_ip was on":          {oneADay, mainLine("192.0.2.1", "192.0.2.1") + mainLine("192.0.2.2", "192.0.2.2"), 0, ""},
		"Caddy trusted none":      {behindProxies, caddyLine("10.0.0.5", "192.0.2.1") + caddyLine("10.0.0.5", "192.0.2.2"), 0, ""},
		"Caddy found the client":  {oneADay, caddyLine("192.0.2.1", "192.0.2.1") + caddyLine("192.0.2.2", "192.0.2.2"), 0, ""},
	} {
		t.Run(name, func(t *testing.T) {
			report := replayJSON(t, map[string]string{"Caddyfile": c.config, "log": c.log}, "log")
			notes := strings.Join(report.Notes, "\n")
			if report.Requests != 2 || report.Rejected != c.rejected || !strings.Contains(notes, c.note) || strings.Contains(notes, "counted under") != (c.note != "") {
				t.Errorf("%+v", report)
			}
		})
	}
}

func TestReplayLeavesOutOnlyRedirectsToHTTPS(t *testing.T) {
	var log string
	for _, status := range []int{308, 200, 404} {
		log += fmt.Sprintf(`{"ts":1.8e9,"status":%d,"request":{"remote_addr":"192.0.2.1:5000","host":"a.localhost","uri":"/"}}`+"\n", status)
	}
	report := replayJSON(t, map[string]string{"Caddyfile": "a.localhost {\nlimit_req zone=a rate=1r/d\n}", "log": log}, "log")
	if report.Requests != 2 || report.Rejected != 1 {
		t.Errorf("%+v", report)
	}
}

func TestReplayFailsWithTheCause(t *testing.T) {
	files := map[string]string{
		"Caddyfile": "http://a.localhost {\nlimit_req zone=a rate=1r/d\n}",
		"other":     "b.localhost " + mainLine("192.0.2.1", "-"),
		"errors":    "2027/01/02 09:00:00 [error] 7#7: *1 limiting requests\n",
	}
	for cause, args := range map[string][]string{
		"The first was for b.localhost":      {"other"},
		"not requests that a limit would":    {"errors"},
		"--log-format: has no time":          {"--log-format", "$remote_addr $request", "other"},
		"other:1: does not fit --log-format": {"--log-format", "$msec $remote_addr $request", "other"},
		"--duration-format is s, ms or ns":   {"--duration-format", "us", "other"},
	} {
		if _, err := runCommand(t, replayCommand(), files, args...); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%q: got %v, want %s", args, err, cause)
		}
	}
}

func BenchmarkReplay(b *testing.B) {
	const (
		lines   = 1_000_000
		agent   = `"Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"`
		request = ` - - [02/Jan/2027:10:%02[2]d:%02[3]d +0000] "GET /shop/%[4]d HTTP/1.1" 200 5120 "https://a.localhost/" ` + agent
	)
	for _, shape := range []struct{ name, line string }{
		{"combined", `%[1]s` + request},
		{"balancer", `10.0.0.5` + request + ` "%[1]s"`},
		{"docker", `2027-01-02T10:00:00.000000000Z %[1]s` + request},
		{"caddy", `{"level":"info","ts":"2027-01-02T10:%02[2]d:%02[3]d.5Z","logger":"http.log.access","msg":"handled request","request":{"remote_ip":"%[1]s",` +
			`"remote_port":"5000","client_ip":"%[1]s","proto":"HTTP/2.0","method":"GET","host":"a.localhost","uri":"/shop/%[4]d",` +
			`"headers":{"User-Agent":[` + agent + `]},"tls":{"version":772}},"duration":0.002,"size":5120,"status":200}`},
	} {
		b.Run(shape.name, func(b *testing.B) {
			var log strings.Builder
			log.Grow(lines * (len(shape.line) + 20))
			for line := range lines {
				i := line / 10
				fmt.Fprintf(&log, shape.line+"\n", netip.AddrFrom4([4]byte{byte(i), byte(i >> 8), byte(i >> 16), 1}), i/6000, i/100%60, line)
			}
			b.Chdir(writeFiles(b, map[string]string{"log": log.String(), "Caddyfile": trustedProxies + `a.localhost {
				limit_req zone=a rate=2r/s burst=7 nodelay
				limit_conn c 10 key=$binary_remote_addr
				location /admin/ {
					deny all
				}
				reverse_proxy 127.0.0.1:1
			}`}))
			for b.Loop() {
				var out strings.Builder
				cmd := replayCommand()
				cmd.SetOut(&out)
				cmd.SetErr(new(strings.Builder))
				cmd.SetArgs([]string{"log"})
				if err := cmd.Execute(); err != nil || !strings.HasPrefix(out.String(), fmt.Sprint(lines, " requests")) {
					b.Fatal(err, out.String())
				}
			}
			b.ReportMetric(float64(lines*b.N)/b.Elapsed().Seconds(), "lines/s")
		})
	}
}
