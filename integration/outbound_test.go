package integration

import (
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// limitedProxy returns a reverse_proxy with its own options and the lines of its limited transport.
func limitedProxy(upstreams, options, lines string) string {
	return block("reverse_proxy "+upstreams, options+"\n"+block("transport limited", lines))
}

func startSite(t testrig.T, options, site string) *testrig.Caddy {
	t.Helper()
	return testrig.StartCaddy(t, testrig.Config{Text: testrig.Caddyfile(options, site)})
}

func startLimited(t *testing.T, lines string) *testrig.Caddy {
	t.Helper()
	return startSite(t, "", limitedProxy("{$BACKEND}", "", lines))
}

// asking returns a request that the backend answers with the status and header lines.
func asking(status int, header ...string) testrig.Request {
	return testrig.Request{Target: "/?" + url.Values{"status": {strconv.Itoa(status)}, "header": header}.Encode()}
}

func sentWith(r testrig.Request, header ...string) testrig.Request {
	r.Header = header
	return r
}

var plainGet = testrig.Request{}

func expectHits(t *testing.T, backend *testrig.Backend, want int) {
	t.Helper()
	if got := backend.Hits(); got != want {
		t.Errorf("the upstream got %d requests, want %d", got, want)
	}
}

func expectRetryAfter(t *testing.T, response testrig.Response, least, most int) {
	t.Helper()
	if got, _ := strconv.Atoi(response.Header.Get("Retry-After")); got < least || got > most {
		t.Errorf("Retry-After is %q, want from %d to %d", response.Header.Get("Retry-After"), least, most)
	}
}

// inBackground sends a request, and returns a function that waits for its status.
func inBackground(client testrig.Client, r testrig.Request) func() int {
	status := make(chan int, 1)
	go func() { status <- client.Do(r).Status }()
	return func() int { return <-status }
}

// awaitActive waits until one request is at the backend.
func awaitActive(t *testing.T, backend *testrig.Backend) {
	t.Helper()
	testrig.Eventually(t, "a request at the upstream", func() bool { return backend.Active() == 1 })
}

func awaitStatus(t *testing.T, client testrig.Client, r testrig.Request, want int) {
	t.Helper()
	testrig.Eventually(t, fmt.Sprint("status ", want), func() bool { return client.Do(r).Status == want })
}

func TestOutboundRefusalIsNoFaultOfTheUpstream(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ global, line string }{
		"limit_req":    {"", "limit_req zone=a rate=1r/h burst=1 nodelay"},
		"limit_window": {"", "limit_window zone=a limit=2 window=1h"},
		"global zone":  {"limit_req_zone $upstream_addr zone=a:1m rate=1r/h\nlimit_req_dry_run on\nlimit_req_status 429", "limit_req zone=a capacity=2;"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			caddy := startSite(t, block("limits", c.global), limitedProxy("{$BACKEND}", "fail_duration 1h\nheader_down X-Zone {vars.limit_zone}", c.line))
			// Had a refusal counted against the upstream, the next 503 would be Caddy's, with no Retry-After.
			refusal := caddy.Expect(plainGet, 200, 200, 503, 503, 503)
			expectRetryAfter(t, refusal, 3400, 3600)
			expectHits(t, caddy.Backend, 2)
			if got := refusal.Header.Get("X-Zone"); got != "a" {
				t.Errorf("{vars.limit_zone} is %q", got)
			}
			must(t, caddy.Reload("", "--force"))
			caddy.Expect(plainGet, 503)
		})
	}
}

func TestOutboundSettings(t *testing.T) {
	t.Parallel()
	const line = "limit_req zone=a rate=1r/h\n"
	startLimited(t, line+"limit_req_status 429").Expect(plainGet, 200, 429)
	startLimited(t, line+"limit_req_status 444").Expect(plainGet, 200, 0)
	startLimited(t, line+"limit_req_dry_run on").Expect(plainGet, 200, 200)

	counting := startLimited(t, "limit_window zone=a limit=1 window=1h count=401")
	counting.Expect(plainGet, 200, 200)
	counting.Expect(asking(401), 401, 503)
}

func TestOutboundKeepsTheSitesGraverResult(t *testing.T) {
	t.Parallel()
	caddy := startSite(t, "", "limit_req zone=in rate=1r/h\nlimit_req_dry_run on\n"+
		limitedProxy("{$BACKEND}", "header_down X-Result {vars.limit_req_status}", "limit_req zone=out rate=1r/h capacity=9"))
	if got := caddy.Expect(plainGet, 200, 200).Header.Get("X-Result"); got != "REJECTED_DRY_RUN" {
		t.Errorf("the result is %q", got)
	}
}

func TestOutboundSlotLastsUntilTheBodyCloses(t *testing.T) {
	t.Parallel()
	caddy := startSite(t, "", limitedProxy("{$BACKEND}", "@teapot status 418\nhandle_response @teapot {\nabort\n}",
		"limit_conn c 1 key=$upstream_addr\nlimit_window zone=quota limit=100 window=1h"))
	download, err := http.Get("http://" + caddy.Addr + "/?bytes=2000000000&chunks=50000")
	must(t, err)
	// More than the quota, which requests that were never sent must not use.
	for range 101 {
		expectRetryAfter(t, caddy.Expect(plainGet, 503), 1, 1)
	}
	download.Body.Close()
	awaitStatus(t, caddy.Client, plainGet, 200)

	caddy.Expect(asking(418), 0)
	awaitStatus(t, caddy.Client, plainGet, 200)

	odd := startSite(t, "", limitedProxy(serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/" {
			return
		}
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			defer conn.Close()
			fmt.Fprint(conn, "HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\ncut")
		}
	}), "", "limit_conn c 1 key=$upstream_addr"))
	odd.Expect(testrig.Request{Target: "/cut"}, 0)
	odd.Expect(plainGet, 200)

	unreachable := startSite(t, "", limitedProxy("127.0.0.1:{$PORT2}", "", "limit_conn c 1 key=$upstream_addr"))
	unreachable.Expect(plainGet, 502, 502, 502)
}

func TestOutboundQueue(t *testing.T) {
	t.Parallel()
	caddy := startLimited(t, "limit_conn c 2 key=$upstream_addr queue=20")
	began := time.Now()
	got := testrig.Tally(caddy.Together(10, testrig.Request{Target: "/?hold=100"}))
	if took := time.Since(began); !maps.Equal(got, map[int]int{200: 10}) || took < 500*time.Millisecond {
		t.Errorf("got %v in %s, want ten answers, two at a time", got, took)
	}
}

func TestPauseIsPerUpstreamKeyAndCredential(t *testing.T) {
	t.Parallel()
	const secret = "Authorization: Bearer a-secret"
	caddy := startSite(t, "", limitedProxy("{$BACKEND}", "header_down X-Why {vars.limit_upstream_status}",
		"limit_req zone=a key=$http_x_tenant rate=1000r/s capacity=1000"))
	told := caddy.Expect(sentWith(asking(429, "Retry-After:300", "X-RateLimit-Limit:60"), secret, "X-Tenant: one"), 429)
	if told.Header.Get("Retry-After") != "300" || told.Header.Get("X-RateLimit-Limit") != "60" {
		t.Errorf("the upstream's header did not reach the client: %v", told.Header)
	}
	must(t, caddy.Reload("", "--force"))
	refusal := caddy.Expect(sentWith(plainGet, secret, "X-Tenant: one", "Cookie: a=b"), 503)
	expectRetryAfter(t, refusal, 200, 300)
	expectHits(t, caddy.Backend, 1)
	if got := refusal.Header.Get("X-Why"); got != "PAUSED" {
		t.Errorf("{vars.limit_upstream_status} is %q", got)
	}
	caddy.Expect(sentWith(plainGet, secret, "X-Tenant: two"), 200)
	caddy.Expect(sentWith(plainGet, "Authorization: Bearer other", "X-Tenant: one"), 200)

	caddy.Expect(sentWith(asking(429, "Retry-After:300"), "Cookie: session=1"), 429, 503)
	caddy.Expect(sentWith(plainGet, "Cookie: session=2"), 200)
	caddy.WaitLog("upstream asked for a pause")
	if strings.Contains(caddy.Log(), "a-secret") {
		t.Error("the log shows a credential")
	}
}

func TestPauseSignalsAndOptions(t *testing.T) {
	t.Parallel()
	later, told := time.Now().Add(5*time.Minute), asking(429, "Retry-After:300")
	for name, c := range map[string]struct {
		lines string
		first testrig.Request
		// pause is what a second request, with the key "two", is told; 0 if it passes.
		pause int
	}{
		"date":            {"", asking(503, "Retry-After:"+later.UTC().Format(http.TimeFormat)), 300},
		"x-ratelimit":     {"", asking(200, "X-RateLimit-Remaining:0", fmt.Sprint("X-RateLimit-Reset:", later.Unix())), 300},
		"draft":           {"", asking(200, `RateLimit:"day";r=0;t=300`), 300},
		"some left":       {"", asking(200, "X-RateLimit-Remaining:1", "X-RateLimit-Reset:300"), 0},
		"GitHub's 403":    {"", asking(403, "Retry-After:300"), 300},
		"OpenAI's":        {"", asking(200, "x-ratelimit-remaining-tokens:0", "x-ratelimit-reset-tokens:4m59.5s"), 300},
		"Anthropic's":     {"", asking(200, "anthropic-ratelimit-requests-remaining:0", "anthropic-ratelimit-requests-reset:"+later.UTC().Format(time.RFC3339)), 300},
		"cached":          {"", asking(429, "Retry-After:300", "Age:12"), 0},
		"a cache's miss":  {"", asking(429, "Retry-After:300", "Age:0"), 300},
		"redirect":        {"", asking(302, "Retry-After:300"), 0},
		"default cap":     {"", asking(429, "Retry-After:99999"), 600},
		"cap":             {"pause max=200s", told, 200},
		"off":             {"pause off", told, 0},
		"no credential":   {"pause credential=off", sentWith(told, "Authorization: one"), 300},
		"same credential": {"pause credential=$http_x_key", sentWith(told, "X-Key: two", "Authorization: one"), 300},
		"own credential":  {"pause credential={header.X-Key}", sentWith(told, "X-Key: one"), 0},
	} {
		t.Run(name, func(t *testing.T) {
			caddy := startLimited(t, c.lines)
			caddy.Do(c.first)
			if second := sentWith(plainGet, "X-Key: two"); c.pause == 0 {
				caddy.Expect(second, 200)
			} else {
				expectRetryAfter(t, caddy.Expect(second, 503), c.pause-120, c.pause)
			}
		})
	}
}

func TestAPauseHoldsOnlyRequestsLikeItsOwn(t *testing.T) {
	const spent = "?status=429&header=Retry-After:600"
	play(t, pasted, []scenario{{
		name:  "the-same-client-and-endpoint",
		caddy: limitedProxy("{$BACKEND}", "", ""),
		steps: `
			POST /login` + spent + ` client=192.0.2.1 header=Cookie:consent=yes => 429
			POST /login client=192.0.2.1 header=Cookie:consent=yes => 503
			POST /login client=192.0.2.2 header=Cookie:consent=yes => 200
			/login client=192.0.2.1 header=Cookie:consent=yes => 200
			/page client=192.0.2.1 header=Cookie:consent=yes => 200`,
	}, {
		name:  "it-widens-to-one-clients-endpoints-and-no-further",
		caddy: limitedProxy("{$BACKEND}", "", ""),
		steps: `
			/a` + spent + ` client=2001:db8::1 => 429
			/b` + spent + ` client=2001:db8::2 => 429
			/c client=2001:db8::3 => 503
			/a client=192.0.2.2 => 200`,
	}, {
		name:  "a-credential-is-paused-for-all-who-use-it",
		caddy: limitedProxy("{$BACKEND}", `header_up Authorization "Bearer ours"`, ""),
		steps: "/search" + spent + " => 429\n/search client=192.0.2.2 => 503\n/repos => 200",
	}, {
		name:  "a-missing-credential-is-not-shared",
		caddy: limitedProxy("{$BACKEND}", "", "pause credential=$http_x_key"),
		steps: "/" + spent + " client=192.0.2.1 => 429\n/ client=192.0.2.1 => 503\n/ client=192.0.2.2 => 200",
	}, {
		name:  "off-pauses-the-whole-proxy",
		caddy: limitedProxy("{$BACKEND}", "", "pause credential=off"),
		steps: "/a" + spent + " client=192.0.2.1 => 429\n/b client=192.0.2.2 => 503",
	}})
}

func TestWhatOpensNoBreaker(t *testing.T) {
	play(t, pasted, []scenario{{
		name:  "one-keys-429s",
		caddy: limitedProxy("{$BACKEND}", "", "pause off\nbreaker failures=3"),
		steps: "/?status=429 header=X-Api-Key:a => 429*6\n/ header=X-Api-Key:b => 200",
	}, {
		name:  "one-requests-retries",
		caddy: limitedProxy("{$BACKEND}", "", "retry 4 base=1ms\nbreaker failures=2"),
		steps: "/?status=500 => 500\n/ => 200\n/?status=500 => 500 500 503",
	}})
}

func TestShortPauseHoldsRequests(t *testing.T) {
	t.Parallel()
	caddy := startLimited(t, "")
	began := time.Now()
	caddy.Expect(asking(429, "Retry-After:1"), 429)
	caddy.Expect(plainGet, 200)
	if time.Since(began) < time.Second {
		t.Errorf("a request was sent %s into a pause of a second", time.Since(began))
	}
}

func TestPauseCatchesRequestsThatWereWaiting(t *testing.T) {
	t.Parallel()
	caddy := startLimited(t, "limit_conn c 1 key=$upstream_addr queue=1")
	told := asking(429, "Retry-After:300")
	told.Target += "&gate=answer"
	first := inBackground(caddy.Client, told)
	awaitActive(t, caddy.Backend)
	// Once one of these two has been refused, the other is in the queue.
	second, third := inBackground(caddy.Client, plainGet), inBackground(caddy.Client, plainGet)
	caddy.WaitLog("limiting connections")
	caddy.Backend.Open("answer")
	if got := [...]int{first(), second(), third()}; got != [...]int{429, 503, 503} {
		t.Errorf("got %v", got)
	}
	expectHits(t, caddy.Backend, 1)
}

func TestBreaker(t *testing.T) {
	t.Parallel()
	caddy := startLimited(t, "breaker failures=3 cooldown=1h\ntransport http {\nresponse_header_timeout 2s\n}")
	caddy.Expect(asking(500), 500, 500)
	caddy.Expect(asking(404), 404)
	caddy.Expect(asking(500), 500)
	caddy.Expect(testrig.Request{Target: "/?gate=never"}, 504)
	expectRetryAfter(t, caddy.Expect(asking(502), 502, 503), 3400, 3600)
	must(t, caddy.Reload("", "--force"))
	caddy.Expect(plainGet, 503)
	expectHits(t, caddy.Backend, 6)
	caddy.WaitLog("breaker opened")
}

func TestBreakerClosesAfterAGoodProbe(t *testing.T) {
	t.Parallel()
	caddy := startLimited(t, "breaker failures=2 cooldown=300ms")
	caddy.Expect(asking(500), 500, 500)
	awaitStatus(t, caddy.Client, asking(500), 500)
	awaitStatus(t, caddy.Client, plainGet, 200)
	caddy.Expect(plainGet, 200, 200)
	caddy.WaitLog("breaker closed")
	if got := strings.Count(caddy.Log(), "breaker opened"); got != 1 {
		t.Errorf("one episode was reported %d times", got)
	}
}

func TestClientsCannotOpenABreaker(t *testing.T) {
	t.Parallel()
	upstream := startScripted(t)
	caddy := startSite(t, "", "request_body {\nmax_size 10\n}\n"+
		limitedProxy(upstream.addr, "header_up X-Name {query.name}", "breaker failures=1 cooldown=1h"))
	for name, misbehave := range map[string]func(){
		"leaves":          func() { caddy.Expect(testrig.Request{Target: "/hang", Timeout: 300 * time.Millisecond}, 0) },
		"sends too much":  func() { caddy.Expect(testrig.Request{Method: "POST", Body: strings.Repeat("x", 100)}, 413) },
		"sends a newline": func() { caddy.Expect(testrig.Request{Target: "/?name=a%0Ab"}, 502) },
	} {
		misbehave()
		if caddy.Do(plainGet).Status != http.StatusOK {
			t.Fatalf("a client that %s opened the breaker", name)
		}
	}
}

// startPair returns a proxy to two upstreams, the first of which is its Backend, and the second.
func startPair(t *testing.T, global, options, lines string) (*testrig.Caddy, *testrig.Backend) {
	t.Helper()
	second := testrig.StartBackend(t)
	return startSite(t, block("limits", global), limitedProxy("{$BACKEND} "+second.Addr, options, lines)), second
}

func TestPolicyPassesOverSpentUpstreams(t *testing.T) {
	t.Parallel()
	for _, policy := range []string{"", "first", "round_robin", "weighted_round_robin 5 1", "cookie"} {
		t.Run("among "+policy, func(t *testing.T) {
			t.Parallel()
			caddy, second := startPair(t, "map $upstream_addr $quota {\n{$BACKEND} 2\ndefault 4\n}", "lb_policy limited "+policy,
				"limit_window zone=a limit=$quota window=1h")
			expectRetryAfter(t, caddy.Expect(plainGet, 200, 200, 200, 200, 200, 200, 503), 3400, 3600)
			expectHits(t, caddy.Backend, 2)
			expectHits(t, second, 4)
		})
	}
}

func TestPolicyPassesOverUpstreamsThatCannotServeNow(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		options, lines string
		first          testrig.Request
	}{
		"open":    {"", "breaker failures=1 cooldown=1h", asking(500)},
		"delayed": {"", "limit_req zone=a rate=1r/h burst=5", plainGet},
		"full":    {"", "limit_conn c 1 key=$upstream_addr queue=5", testrig.Request{Target: "/?gate=end"}},
		// The credential is not on the request yet when the policy runs.
		"paused": {`header_up Authorization "key for {upstream_hostport}"`, "", asking(429, "Retry-After:300")},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			caddy, second := startPair(t, "", "lb_policy limited first\n"+c.options, c.lines)
			if first := inBackground(caddy.Client, c.first); name == "full" {
				awaitActive(t, caddy.Backend)
				defer caddy.Backend.Open("end")
			} else {
				first()
			}
			caddy.Expect(plainGet, 200)
			expectHits(t, caddy.Backend, 1)
			expectHits(t, second, 1)
		})
	}
}

func TestUpstreamsFromPlaceholdersAreLimitedApart(t *testing.T) {
	t.Parallel()
	caddy := startSite(t, "", limitedProxy("{header.X-To}", "", "limit_req zone=a rate=1r/h capacity=2\nbreaker failures=1 cooldown=1h"))
	one, two := testrig.StartBackend(t), testrig.StartBackend(t)
	caddy.Expect(sentWith(asking(500), "X-To: "+one.Addr), 500, 503)
	caddy.Expect(sentWith(plainGet, "X-To: "+two.Addr), 200, 200, 503)
}

func TestOutboundConfigFaults(t *testing.T) {
	t.Parallel()
	const upstream = "127.0.0.1:{$PORT2}"
	faults := map[string]string{
		"reverse_proxy " + upstream + " {\nlb_policy limited\n}":         `add a "transport limited" block`,
		"reverse_proxy " + upstream + " {\ntransport limited now\n}":     "takes no arguments",
		limitedProxy("https://"+upstream, "", "transport fastcgi"):       "the transport fastcgi has no TLS",
		limitedProxy("http://"+upstream, "", "transport http {\ntls\n}"): "scheme is HTTP but transport",
	}
	for lines, want := range map[string]string{
		"retyr 3":                        `Caddyfile:10: retyr: unknown directive; did you mean "retry"?`,
		"tls":                            `go in a "transport http" block`,
		"retry":                          "Caddyfile:10: retry: takes the number of retries first",
		"retry 1000":                     "Caddyfile:10: retry: the number of retries must be from 1 to 100",
		"retry 3 base=5s max=1s":         "base=5s is longer than max=1s",
		"retry 3 body=much":              `"much" is not a size`,
		"retry 3; retry 2;":              "is already given in this block",
		"breaker failures=0":             "not a whole number of 1 or more",
		"breaker cooldwn=1s":             `did you mean "cooldown"?`,
		"pause credential=Authorization": "takes a variable",
		"pause credential=$htp_x":        "Caddyfile:10: pause: credential:",
		"deny all":                       "cannot stand here",
		"limit_conn c 5":                 "key=$upstream_addr",
		"transport http\ntransport http": "is given twice",
		"transport http {\nbogus\n}":     "unrecognized subdirective bogus",
		"limit_conn c 5 key=$upstream_addr adaptive=6": "adaptive must be from 0 to 5",
	} {
		faults[limitedProxy(upstream, "", lines)] = want
	}
	for site, want := range faults {
		output := testrig.NewCaddy(t, testrig.Config{Text: testrig.Caddyfile("", site)}).Run("validate", "--config", "Caddyfile")
		if said := strings.ReplaceAll(output.Stderr, `\"`, `"`); output.Err == nil || !strings.Contains(said, want) {
			t.Errorf("%s\nwant an error with %q, got: %v", site, want, output.Err)
		}
	}
}

func TestOutboundJSON(t *testing.T) {
	t.Parallel()
	caddy := testrig.StartCaddy(t, testrig.Config{Text: `{"apps": {"http": {"servers": {"s": {
		"listen": ["127.0.0.1:{$PORT}"],
		"routes": [{"handle": [{
			"handler": "reverse_proxy",
			"upstreams": [{"dial": "{$BACKEND}"}],
			"load_balancing": {"selection_policy": {"policy": "limited", "among": {"policy": "first"}}},
			"transport": {
				"protocol": "limited",
				"rules": [{"limit_req": {"zone": "vendor", "declare": {"rate": "1r/h"}, "burst": 3, "nodelay": true}}],
				"pause": {"max": "10m", "wait": -1, "credential": "$http_x_tenant"},
				"retry": {"times": 2, "base": "1ms", "max": "10s", "budget": 20, "body": 65536},
				"breaker": {"failures": 5, "cooldown": "30s"},
				"transport": {"protocol": "http"}
			}
		}]}]
	}}}}}`})
	caddy.Expect(asking(500), 500)
	caddy.Expect(plainGet, 200, 503)
	expectHits(t, caddy.Backend, 4)
}
