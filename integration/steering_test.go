package integration

import (
	"encoding/json"
	"fmt"
	"net/url"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/testrig"
)

func expectPrinted(t *testing.T, output testrig.Output, patterns ...string) {
	t.Helper()
	must(t, output.Err)
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(output.Stdout) {
			t.Errorf("%q is not in:\n%s", pattern, output.Stdout)
		}
	}
}

// topOf runs "caddy limits top --json".
func topOf(t *testing.T, caddy *testrig.Caddy, args ...string) (top status.Top) {
	t.Helper()
	output := caddy.Run(append([]string{"limits", "top", "--json"}, args...)...)
	must(t, output.Err)
	must(t, json.Unmarshal([]byte(output.Stdout), &top))
	return top
}

// sharedStore has a timeout that a busy machine does not reach.
func sharedStore(redis *testrig.Redis) string {
	return block("limits", block("store redis://"+redis.Addr, "timeout 5s"))
}

func forwardedFor(client, target string) testrig.Request {
	return testrig.Request{Target: target, Header: []string{"X-Forwarded-For: " + client}}
}

func TestCommandsShowAndSteer(t *testing.T) {
	t.Parallel()
	caddy := startSite(t, block("servers", strictProxy), `
		limit_req /req zone=req rate=1r/d burst=2 nodelay
		limit_conn /conn conn 5 key=$binary_remote_addr
		respond ok`)
	limits := func(words string) testrig.Output { return caddy.Run(strings.Fields("limits " + words)...) }
	heavy, light := forwardedFor("2001:db8::7", "/req"), forwardedFor("192.0.2.1", "/req")
	caddy.Expect(heavy, 200, 200, 200, 503, 503)
	caddy.Expect(light, 200)
	must(t, caddy.Reload("", "--force"))
	caddy.Expect(heavy, 503)

	expectPrinted(t, limits("status"), `^req +req +1r/d +4 +0 +3 +2 +.* of 10 MiB +0$`, `^conn +conn +0 in progress`)
	expectPrinted(t, limits("status --json"), `"rejected": 3,`)
	expectPrinted(t, limits("top req"), `last hour:\n.*\n2001:db8::/64 +0 +3\n\n`, `\(2 of 2\):\n.*\n2001:db8::/64 +3 of 3 +over its limit\n192.0.2.1 +1 of 3$`)
	if top := topOf(t, caddy, "req", "-n", "1", "--period", "day"); len(top.Used.Keys) != 1 || top.Used.Total != 2 || top.Limited[0].Rejected != 3 {
		t.Errorf("the top is %+v", top)
	}
	expectPrinted(t, limits("show req 2001:db8::99"), `^req +2001:db8::/64 +3 of 3 +over its limit +0 +3$`)
	expectPrinted(t, limits("reset req 2001:db8::/64"), `nothing in use`)
	caddy.Expect(heavy, 200)

	for _, zone := range []string{"req", "conn"} {
		request := forwardedFor("192.0.2.1", "/"+zone)
		expectPrinted(t, limits("ban "+zone+" 192.0.2.1 15m"), `banned for (15m|14m)`)
		caddy.Expect(request, 503)
		expectPrinted(t, limits("top "+zone), `Banned \(1 of 1\):\n.*\n192.0.2.1 `)
		must(t, limits("unban "+zone+" 192.0.2.1").Err)
		caddy.Expect(request, 200)
	}
	caddy.WaitLog(`"action":"unban","zone":"conn","key":"192.0.2.1"`)

	for words, want := range map[string]string{
		"top reg":                    `did you mean "req"`,
		"top other":                  "the zones are conn, req",
		"top req --period week":      "hour or day",
		"top req -n 0":               "from 1 to 1000",
		"ban req 192.0.2.1":          "ban ZONE KEY DURATION",
		"ban req 192.0.2.1 soon":     "such as 30s",
		"ban req 192.0.2.1 0":        "such as 30s",
		"ban req 192.0.2.300 1h":     "are client addresses",
		"ban req 198.51.100.0/24 1h": "use a deny line",
		"status --address unix/" + caddy.Path("absent.sock"): "cannot reach Caddy's admin endpoint",
	} {
		if output := limits(words); output.Exit != 1 || !strings.Contains(output.Stderr, want) {
			t.Errorf("%s: exit %d, and %q is not in:\n%s", words, output.Exit, want, output.Stderr)
		}
	}
	order, asJSON := `{"zone":"req","key":"192.0.2.1","duration":"1h"}`, []string{"Content-Type: application/json"}
	caddy.Admin.Expect(testrig.Request{Target: "/limits/ban"}, 405)
	caddy.Admin.Expect(testrig.Request{Method: "POST", Target: "/limits/ban", Body: order, Header: []string{"Content-Type: text/plain"}}, 415)
	caddy.Admin.Expect(testrig.Request{Method: "POST", Target: "/limits/ban", Body: order[:20], Header: asJSON}, 400)
	caddy.Expect(light, 200)

	must(t, caddy.Reload(testrig.Caddyfile("", "respond ok")))
	if output := limits("status"); !strings.Contains(output.Stderr, "has no limits") {
		t.Errorf("without limits: %+v", output)
	}
}

func TestKeysStayTextInATerminal(t *testing.T) {
	t.Parallel()
	caddy := startSite(t, "", "limit_req zone=paths rate=1r/d key=$uri\nrespond ok")
	paths := []string{"/\x1b[2J", "/\u009b\u202e\n\t", "/\xff", "/a/readable/long/path", "/" + strings.Repeat("long", 100)}
	for _, path := range paths {
		caddy.Expect(testrig.Request{Target: "/" + url.PathEscape(path[1:])}, 200, 503)
	}
	output := caddy.Run("limits", "top", "paths")
	expectPrinted(t, output, `^"/\\x1b\[2J" +0 +1$`, `^/a/readable/long/path +0 +1$`, `^sha256:\w{28} /(long)+lon\.\.\. +0 +1$`)
	for _, text := range []string{output.Stdout, caddy.Run("limits", "top", "paths", "--json").Stdout} {
		if regexp.MustCompile(`[^\n -~]`).MatchString(text) {
			t.Errorf("a client's bytes reach the terminal: %q", text)
		}
	}
	for _, key := range topOf(t, caddy, "paths").Limited {
		must(t, caddy.Run("limits", "reset", "paths", key.Label()).Err)
	}
	if top := topOf(t, caddy, "paths"); len(top.Limited) != len(paths) || top.Used.Total != 0 {
		t.Errorf("after a reset of each key by the name that top gave it: %+v", top)
	}
}

func TestSteeringSharedZonesKeepsSecrets(t *testing.T) {
	t.Parallel()
	const secret = "hunter2"
	redis := testrig.StartRedis(t, testrig.Config{})
	site := "limit_window zone=api[1] limit=5 window=30m key=$http_x_api_key empty=skip sync\nlimits_dashboard /limits {\nallow 127.0.0.1\n}\nrespond ok"
	busy, idle := startSite(t, sharedStore(redis), site), startSite(t, sharedStore(redis), site)
	request := testrig.Request{Header: []string{"X-Api-Key: " + secret}}
	var printed strings.Builder
	steer := func(pattern string, words ...string) {
		t.Helper()
		output := idle.RunWithInput(secret+"\r\n", append([]string{"limits"}, words...)...)
		expectPrinted(t, output, pattern)
		printed.WriteString(output.Stdout + idle.Get("/limits").Body)
	}

	steer(`banned for`, "ban", "api[1]", secret, "10m") // before any node has seen the key
	busy.Expect(request, 429)
	steer(`Banned \(1 of 1\)`, "top", "api[1]")
	steer(`nothing in use`, "unban", "api[1]", "-")
	testrig.Eventually(t, "the other node to let the key in", func() bool { return busy.Do(request).Status == 200 })
	busy.Expect(request, 200, 200, 200)
	for n := range 40 {
		busy.Get("/", fmt.Sprint("X-Api-Key: key", n))
	}
	steer(`Used most \(10 of 41\):\n.*\nsha256:\w{28} +4 of 5 +near its limit`, "top", "api[1]")
	steer(`4 of 5`, "show", "api[1]", "-")
	steer(`0 of 5`, "reset", "api[1]", topOf(t, idle, "api[1]").Near.Keys[0].Key)
	busy.Expect(request, 200, 200, 200, 200, 200, 429)
	printed.WriteString(idle.Run("limits", "show", secret, "api[1]").Stderr + idle.Run("limits", "ban", "api[1]", "1h", secret).Stderr)

	_, port, _ := strings.Cut(redis.Addr, ":")
	names, err := exec.Command(testrig.Need(t, "redis-cli"), "-h", "127.0.0.1", "-p", port, "--scan").Output()
	must(t, err)
	for place, text := range map[string]string{"output": printed.String(), "logs": idle.Log() + busy.Log(), "store": string(names)} {
		if !strings.Contains(text, "api[1]") || strings.Contains(text, secret) || strings.Contains(text, fmt.Sprintf("%x", secret)) {
			t.Errorf("the %s should name the zone and not the secret:\n%s", place, text)
		}
	}

	redis.Stop()
	expectPrinted(t, busy.Run("limits", "top", "api[1]"), `5 of 5`, `Not complete: .*as this node last saw them`)
	if output := busy.Run("limits", "ban", "api[1]", "other", "1m"); output.Exit != 1 || !strings.Contains(output.Stderr, "the store failed") {
		t.Errorf("a ban without the store: %+v", output)
	}
}
