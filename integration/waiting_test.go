package integration

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

func awaitWaiting(t *testing.T, caddy *testrig.Caddy, want int) {
	t.Helper()
	testrig.Eventually(t, fmt.Sprint(want, " waiting requests"), func() bool {
		return caddy.Admin.SumMetric("caddy_limits_requests_waiting") == float64(want)
	})
}

func TestAPostWhoseClientLeftReachesNoBackend(t *testing.T) {
	t.Parallel()
	const queue = "limit_conn c 1 key=all queue=5\n"
	for name, site := range map[string]string{
		"a queue":             queue + "reverse_proxy {$BACKEND}",
		"a delay":             "limit_req zone=a rate=1r/h burst=5\nreverse_proxy {$BACKEND}",
		"a turn":              "limit_window zone=w limit=1 window=1m count=401\nreverse_proxy {$BACKEND}",
		"a transport's queue": limitedProxy("{$BACKEND}", "", queue+"breaker"),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			caddy := startSite(t, "", site)
			first := inBackground(caddy.Client, testrig.Request{Target: "/?gate=end"})
			awaitActive(t, caddy.Backend)
			for _, body := range []string{
				"Content-Length: 5\r\n\r\nsmall", "Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n", "Content-Length: 9\r\n\r\ncut",
				"Content-Length: 1000000\r\n\r\n" + strings.Repeat("x", 1_000_000),
			} {
				conn, err := caddy.Dial("")
				must(t, err)
				_, err = io.WriteString(conn, "POST / HTTP/1.1\r\nHost: localhost\r\n"+body)
				must(t, err)
				awaitWaiting(t, caddy, 1)
				conn.Close()
				awaitWaiting(t, caddy, 0)
			}
			caddy.Backend.Open("end")
			first()
			expectHits(t, caddy.Backend, 1)
		})
	}
}

func TestABodyThatWaitedArrivesWhole(t *testing.T) {
	t.Parallel()
	digests := serve(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // the digest shows a fault
		fmt.Fprintf(w, "%x", sha256.Sum256(body))
	})
	const line = "limit_req zone=a rate=4r/s burst=50\n"
	for _, site := range []string{line + "reverse_proxy " + digests, limitedProxy(digests, "", line+"retry 1")} {
		caddy := startSite(t, "", site)
		for _, repeats := range []int{1, 10_000, 500_000} {
			body := strings.Repeat("0123456", repeats)
			for _, got := range caddy.Together(2, testrig.Request{Method: "POST", Body: body}) {
				if got.Body != fmt.Sprintf("%x", sha256.Sum256([]byte(body))) {
					t.Errorf("a body of %d bytes arrived changed: %d %v", len(body), got.Status, got.Err)
				}
			}
		}
	}
}

func TestDelaysDoNotHoldUpARestart(t *testing.T) {
	t.Parallel()
	const site = "limit_req zone=a rate=1r/m burst=20\nlimit_window zone=q limit=3 window=month\nreverse_proxy {$BACKEND}"
	first := startSite(t, "", site)
	first.Expect(plainGet, 200)
	delayed := inBackground(first.Client, plainGet)
	awaitWaiting(t, first, 1)
	began := time.Now()
	first.Stop()
	if got, took := delayed(), time.Since(began); got != 503 || took > 30*time.Second {
		t.Errorf("the delayed request got %d, and the stop took %s", got, took)
	}
	// The request that was refused has used none of the quota.
	first.Write("Caddyfile", testrig.Caddyfile("", strings.SplitN(site, "\n", 2)[1]))
	must(t, first.Start())
	first.Expect(plainGet, 200, 200, 429)
}

func TestASuccessorStartsWhileARequestGoesOn(t *testing.T) {
	t.Parallel()
	const site = "limit_window zone=q limit=3 window=month\nreverse_proxy {$BACKEND}"
	first := testrig.StartCaddy(t, savingConfig(site))
	first.Expect(plainGet, 200)
	slow := inBackground(first.Client, testrig.Request{Target: "/?gate=end"})
	awaitActive(t, first.Backend)
	first.Signal(syscall.SIGTERM)
	second := testrig.StartCaddy(t, savingConfig(site, sameDataFolder(first)))
	second.Expect(plainGet, 200, 429)
	first.Backend.Open("end")
	if got := slow(); got != 200 {
		t.Errorf("the request in progress got %d", got)
	}
}

func TestFairQueue(t *testing.T) {
	t.Parallel()
	served := make(chan string, 10)
	release := make(chan struct{})
	backend := serve(t, func(_ http.ResponseWriter, r *http.Request) {
		served <- r.URL.Path[1:]
		<-release
	})
	caddy := startSite(t, "", "limit_conn c 1 key=all queue=5 priority=$arg_p fair=$arg_g\nreverse_proxy "+backend)
	send := func(target string, waiting int) func() testrig.Response {
		response := make(chan testrig.Response, 1)
		go func() { response <- caddy.Get(target) }()
		awaitWaiting(t, caddy, waiting)
		return func() testrig.Response { return <-response }
	}
	send("/first", 0)
	<-served
	var crawler []func() testrig.Response
	for i := 1; i <= 5; i++ {
		crawler = append(crawler, send(fmt.Sprintf("/a%d?g=a", i), i))
	}
	expectRetryAfter(t, caddy.Expect(testrig.Request{Target: "/a6?g=a"}, 503), 1, 1)
	expectRetryAfter(t, caddy.Expect(testrig.Request{Target: "/low?g=c&p=-1"}, 503), 1, 1)
	for i, target := range []string{"/b?g=b&p=junk", "/urgent?g=a&p=1"} {
		send(target, 5)
		dropped := crawler[4-i]()
		expectRetryAfter(t, dropped, 1, 1)
		if dropped.Status != 503 {
			t.Errorf("the newest request of the largest group got %d", dropped.Status)
		}
	}
	close(release)
	var order []string
	for range 5 {
		order = append(order, <-served)
	}
	if got := strings.Join(order, " "); got != "urgent a1 b a2 a3" {
		t.Errorf("served %s", got)
	}
}

func TestQueueMistakes(t *testing.T) {
	const line = "limit_conn c 1 key=all "
	play(t, pasted, []scenario{
		{name: "no-queue", server: line + "fair=$host", refused: `Caddyfile:\d+: limit_conn: .*add queue=N`},
		{name: "a-word-for-a-priority", server: line + "queue=1 priority=high", refused: `priority takes a whole number or a variable, not .+high`},
		{name: "one-group", server: line + "queue=1 fair=network", refused: `fair takes a variable`},
		{name: "an-unknown-variable", server: line + "queue=1 fair=$asn", refused: `Caddyfile:\d+: limit_conn: unknown variable \$asn`},
	})
}
