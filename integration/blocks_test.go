package integration

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/testrig"
)

const trapSite = "deny /trap all block=1h\nrespond ok"

func startBehindProxy(t *testing.T, options, site string) *testrig.Caddy {
	testrig.NeedLoopbackRange(t)
	return startSite(t, block("servers", strictProxy)+options, site)
}

func forwardedWith(client, target, header string) testrig.Request {
	return testrig.Request{Target: target, Header: []string{"X-Forwarded-For: " + client, header}}
}

func runLimits(caddy *testrig.Caddy, words string) testrig.Output {
	return caddy.Run(strings.Fields("limits " + words)...)
}

// blocksOn returns the blocks in force, by address.
func blocksOn(t *testing.T, caddy *testrig.Caddy) map[string]status.Block {
	t.Helper()
	var listed status.Blocks
	must(t, json.Unmarshal([]byte(caddy.Admin.Get("/limits/blocks").Body), &listed))
	blocks := map[string]status.Block{}
	for _, b := range listed.Blocks {
		blocks[b.Address] = b
	}
	return blocks
}

func expectBlocked(t *testing.T, caddy *testrig.Caddy, addresses ...string) {
	t.Helper()
	blocks := blocksOn(t, caddy)
	if len(blocks) != len(addresses) || slices.ContainsFunc(addresses, func(a string) bool { return blocks[a].Address == "" }) {
		t.Errorf("the blocks are %v, not those of %v", blocks, addresses)
	}
}

func expectNoAnswer(t *testing.T, client testrig.Client, from string) {
	t.Helper()
	client.Expect(testrig.Request{From: from, Timeout: 300 * time.Millisecond}, 0)
}

func TestATrapShutsItsClientOutOfEverySite(t *testing.T) {
	t.Parallel()
	testrig.NeedLoopbackRange(t)
	caddy := testrig.StartCaddy(t, testrig.Config{Text: testrig.Caddyfile(block("servers", strictProxy)+debugEvents, trapSite+`
		handle_errors {
			limits
			respond "our page" 418
		}`) + block(":{$PORT2}", "respond bare")})
	bare := caddy.At("PORT2")

	expectBody(t, caddy.Expect(forwardedFor("2001:db8::7", "/trap"), 418), "our page")
	expectBody(t, caddy.Expect(forwardedFor("2001:db8::8", "/"), 403), "")
	bare.Expect(forwardedFor("2001:db8::8", "/"), 403)
	bare.Expect(forwardedFor("2001:db8:0:1::7", "/"), 200)

	caddy.Expect(testrig.Request{From: "127.0.0.9", Target: "/trap"}, 418)
	must(t, caddy.Reload("", "--force"))
	expectNoAnswer(t, caddy.Client, "127.0.0.9")
	expectNoAnswer(t, bare, "127.0.0.9")
	bare.Expect(testrig.Request{From: "127.0.0.8", Method: "get"}, 200) // the server is otherwise left alone

	expectEvents(t, caddy, `limit_blocked .*"address":"2001:db8::/64".*"seconds":3600`, `limit_blocked .*"address":"127.0.0.9".*"rule":"Caddyfile:\d+"`)
	expectMetrics(t, caddy.Admin, map[string]float64{"blocks": 2, "blocks_total": 2, "blocked_requests_total": 2})
	caddy.WaitLog(`"blocking client","client_ip":"127.0.0.9"`)
	expectPrinted(t, runLimits(caddy, "explain --config Caddyfile "+caddy.Expand("http://localhost:{$PORT}/trap")), `blocks 192.0.2.1 from every site for 1h`)
}

func TestBlocksGrowAndOutliveACrash(t *testing.T) {
	t.Parallel()
	caddy := startBehindProxy(t, "", "limit_window zone=scan limit=1 window=1m count=404 block=100ms,1h,1d\nreverse_proxy {$BACKEND}")
	scan := forwardedFor("192.0.2.1", "/?status=404")
	caddy.Expect(scan, 404, 429)
	awaitStatus(t, caddy.Client, scan, 429)
	expectPrinted(t, runLimits(caddy, "block 198.51.100.0/24 2h"), `^198.51.100.0/24 +2h +an operator$`)
	waitUntilSaved(t, caddy, func() { must(t, runLimits(caddy, "block 203.0.113.1 2h").Err) })
	must(t, runLimits(caddy, "unblock 203.0.113.1").Err)
	waitUntilSaved(t, caddy, func() { must(t, runLimits(caddy, "block 198.51.100.0/24 2h").Err) })
	caddy.Kill()
	must(t, caddy.Start())

	expectBlocked(t, caddy, "192.0.2.1", "198.51.100.0/24")
	caddy.Expect(forwardedFor("198.51.100.7", "/"), 403)
	if b := blocksOn(t, caddy)["192.0.2.1"]; b.Offences != 2 || math.Abs(b.SecondsLeft-3500) > 101 {
		t.Errorf("the second block came back as %+v", b)
	}
}

func TestLimitFlood(t *testing.T) {
	t.Parallel()
	caddy := startBehindProxy(t, block("limits", "limit_flood refusals=3/1h\ngeo $land {\ndefault a\n}"), `
		limit_req /own zone=own rate=1r/d
		limit_req /api zone=api rate=1r/d key=$http_x_api_key
		limit_req /all zone=all rate=1r/d key=$host
		limit_req /land zone=land rate=1r/d key=$land
		deny /denied all
		handle /relaxed {
			limit_flood off
			deny all
		}
		handle /dry {
			limit_req zone=dry rate=1r/d block=1h
			limit_req_dry_run on
		}
		respond ok`)
	caddy.Expect(forwardedFor("192.0.2.1", "/own"), 200, 503, 503, 503, 403)
	caddy.Expect(forwardedWith("192.0.2.2", "/api", "X-Api-Key: a"), 200, 503, 503, 503, 403)
	caddy.Expect(forwardedFor("192.0.2.3", "/denied"), 403, 403, 403)

	caddy.Expect(forwardedFor("192.0.2.10", "/own"), 200, 503, 503)
	for _, shared := range []string{"/all", "/land"} {
		caddy.Expect(forwardedFor("192.0.2.10", shared), 200, 503, 503, 503, 503)
	}
	caddy.Expect(forwardedFor("192.0.2.10", "/relaxed"), 403, 403, 403)
	caddy.Expect(forwardedFor("192.0.2.10", "/dry"), 200, 200, 200, 200, 200)
	caddy.Expect(forwardedWith("192.0.2.10", "/denied", "Sec-Fetch-Site: cross-site"), slices.Repeat([]int{403}, 12)...)
	expectBlocked(t, caddy, "192.0.2.1", "192.0.2.2", "192.0.2.3")

	image := forwardedWith("192.0.2.4", "/own", "Sec-Fetch-Dest: image")
	caddy.Expect(image, slices.Concat([]int{200}, slices.Repeat([]int{503}, 30), []int{403})...)
}

func TestWhoIsNeverBlocked(t *testing.T) {
	t.Parallel()
	testrig.NeedLoopbackRange(t)
	caddy := testrig.StartCaddy(t, testrig.Config{
		Files: files{"office.txt": "192.0.2.2\n", "bad.txt": "192.0.2.66\n"},
		Text: testrig.Caddyfile(block("servers", strictProxy), `
			@bad access_list {
				allow file=bad.txt
			}
			deny @bad all block=1h
			`+trapSite) + block(":{$PORT2}", "allow 192.0.2.1 2001:db8::1 127.0.0.7\nallow file=office.txt\nallow all"),
	})
	for _, request := range []testrig.Request{
		{Target: "/trap"}, // the trusted proxy itself
		{Target: "/trap", From: "127.0.0.5", Header: []string{"X-Forwarded-For: 192.0.2.9"}},
		{Target: "/trap", From: "127.0.0.5"}, // that undeclared proxy's own request
		{Target: "/trap", From: "127.0.0.7"},
		forwardedFor("192.0.2.1", "/trap"),
		forwardedFor("192.0.2.2", "/trap"),
		forwardedWith("192.0.2.3", "/trap", "Sec-Fetch-Site: cross-site"),
		forwardedWith("192.0.2.3", "/trap", "Sec-Fetch-Site: same-site"),
	} {
		caddy.Expect(request, 403)
	}
	expectBlocked(t, caddy)

	caddy.Expect(forwardedFor("192.0.2.66", "/"), 403)
	caddy.Expect(forwardedFor("2001:db8::2", "/trap"), 403)
	must(t, runLimits(caddy, "block 127.0.0.0/24 1h").Err)
	expectBlocked(t, caddy, "192.0.2.66", "2001:db8::/64", "127.0.0.0/24")
	caddy.Expect(forwardedFor("2001:db8::1", "/"), 200)
	caddy.Expect(testrig.Request{From: "127.0.0.7"}, 200)
	expectNoAnswer(t, caddy.Client, "127.0.0.8")
}

func TestBlockCommands(t *testing.T) {
	t.Parallel()
	caddy := startBehindProxy(t, "", "allow 192.0.2.200\n"+trapSite)
	expectPrinted(t, runLimits(caddy, "blocks"), "Nobody is blocked")
	caddy.Expect(forwardedFor("192.0.2.1", "/trap"), 403)
	expectPrinted(t, runLimits(caddy, "block 198.51.100.0/24 15m"), `^198.51.100.0/24 +15m`)
	expectPrinted(t, runLimits(caddy, "blocks"), `an operator\n192.0.2.1 .* Caddyfile:\d+, offence 1$`)
	expectPrinted(t, runLimits(caddy, "status"), `^Blocks: 2 in force`)
	for words, want := range map[string]string{
		"block 127.0.0.1 1h":    "it is a trusted proxy",
		"block 192.0.2.200 1h":  "an allow line names it",
		"block 0.0.0.0/0 1h":    "too wide",
		"block 192.0.2.1/8 1h":  "write 192.0.0.0/8",
		"block 1h 192.0.2.1":    "not an address",
		"block 192.0.2.1 later": "needs a duration",
		"unblock 198.51.100.7":  "the block of 198.51.100.0/24",
	} {
		if output := runLimits(caddy, words); output.Exit == 0 || !strings.Contains(output.Stderr, want) {
			t.Errorf("%s: got %+v, want an error with %q", words, output, want)
		}
	}
	expectPrinted(t, runLimits(caddy, "unblock 192.0.2.0/24"), "Lifted 1 block")
	caddy.Expect(forwardedFor("192.0.2.1", "/"), 200)
	expectBlocked(t, caddy, "198.51.100.0/24")
}

func TestBlocksAreShared(t *testing.T) {
	t.Parallel()
	redis := testrig.StartRedis(t, testrig.Config{})
	one, two := startBehindProxy(t, sharedStore(redis), trapSite), startBehindProxy(t, sharedStore(redis), trapSite)
	visit := func(n int) testrig.Request { return forwardedFor(fmt.Sprint("192.0.2.", n), "/") }
	trap := func(node *testrig.Caddy, n int) { node.Expect(forwardedFor(fmt.Sprint("192.0.2.", n), "/trap"), 403) }

	trap(one, 1)
	trap(two, 2)
	awaitStatus(t, two.Client, visit(1), 403)
	awaitStatus(t, one.Client, visit(2), 403)

	// A node that was away while a block was lifted does not bring it back from its file.
	one.Stop()
	must(t, runLimits(two, "unblock 192.0.2.1").Err)
	must(t, one.Start())
	awaitStatus(t, one.Client, visit(1), 200)
	two.Expect(visit(1), 200)

	// Blocks hold and begin during an outage, and fill a store that comes back empty.
	redis.Kill()
	trap(one, 3)
	one.Expect(visit(2), 403)
	one.Expect(visit(3), 403)
	redis.Start()
	three := startBehindProxy(t, sharedStore(redis), trapSite)
	awaitStatus(t, two.Client, visit(3), 403)
	awaitStatus(t, three.Client, visit(3), 403)
	awaitStatus(t, three.Client, visit(2), 403)
	expectBlocked(t, three, "192.0.2.2", "192.0.2.3")
}

func TestAStoreThatIsDownBlocksNobody(t *testing.T) {
	t.Parallel()
	redis := testrig.StartRedis(t, testrig.Config{})
	redis.Kill()
	store := block("store redis://"+redis.Addr, "on_error deny")
	caddy := startBehindProxy(t, block("limits", store), "limit_req zone=a rate=1r/m sync block=1h\nlimit_flood refusals=2/1h")
	caddy.Expect(forwardedFor("192.0.2.1", "/"), 503, 503, 503, 503)
	expectBlocked(t, caddy)
}

func TestBlockMistakes(t *testing.T) {
	t.Parallel()
	for line, want := range map[string]string{
		"limit_req zone=a rate=1r/s key=all block=1h":                         "clients share the key all",
		"limit_req zone=a rate=1r/s key=$request_uri block=1h":                "clients share the key",
		"limit_req zone=a rate=1r/s key=$http_user_agent block=1h":            "clients share the key",
		"limit_window zone=a limit=1 window=1s key={host} block=1h":           "clients share the key",
		limitedProxy("{$BACKEND}", "", "limit_req zone=a rate=1r/s block=1h"): "outbound limit",
	} {
		err := testrig.NewCaddy(t, testrig.Config{Text: testrig.Caddyfile("", line)}).Run("validate", "--config", "Caddyfile").Err
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "Caddyfile:") {
			t.Errorf("%s: got %v, want an error with %q", line, err, want)
		}
	}
	forgeable := testrig.Caddyfile(block("servers", "trusted_proxies static 127.0.0.1/32"), "limit_flood")
	expectNoStart(t, testrig.NewCaddy(t, testrig.Config{Text: forgeable}), "any client can forge")
}
