package integration

import (
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// scripted is an upstream that gives its answers in turn, and then 200. It never answers /hang.
type scripted struct {
	addr string

	mu     sync.Mutex
	bodies []string
}

func startScripted(t *testing.T, answers ...http.HandlerFunc) *scripted {
	s := new(scripted)
	s.addr = serve(t, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // a short body shows in the comparison
		s.mu.Lock()
		turn := len(s.bodies)
		s.bodies = append(s.bodies, string(body))
		s.mu.Unlock()
		if r.URL.Path == "/hang" {
			<-r.Context().Done()
		} else if turn < len(answers) {
			answers[turn](w, r)
		}
	})
	return s
}

func (s *scripted) received() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.bodies)
}

// serve starts an upstream that speaks HTTP/1.1 and h2c, and returns its address.
func serve(t testrig.T, handler http.HandlerFunc) string {
	server := httptest.NewUnstartedServer(handler)
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetHTTP1(true)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	server.Start()
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return server.Listener.Addr().String()
}

func answering(status int, retryAfter, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if retryAfter != "" {
			w.Header().Set("Retry-After", retryAfter)
		}
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body) // the proxy may not want it all
	}
}

func hangingUp(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }

func neverEnding(w http.ResponseWriter, r *http.Request) {
	w.WriteHeader(http.StatusServiceUnavailable)
	w.(http.Flusher).Flush()
	<-r.Context().Done()
}

func TestRetry(t *testing.T) {
	t.Parallel()
	type script = []http.HandlerFunc
	busy, long := answering(503, "", "busy"), strings.Repeat("x", 100<<10)
	const retry = "retry 2 base=1ms\n"
	for name, c := range map[string]struct {
		lines    string
		request  testrig.Request
		answers  script
		status   int
		body     string
		attempts int
		atLeast  time.Duration
	}{
		"until it works":     {retry, plainGet, script{hangingUp, busy}, 200, "", 3, 0},
		"only so often":      {retry, plainGet, script{busy, busy, busy}, 503, "busy", 3, 0},
		"not a 404":          {retry, plainGet, script{answering(404, "", "")}, 404, "", 1, 0},
		"not a POST":         {retry, testrig.Request{Method: "POST"}, script{busy}, 503, "busy", 1, 0},
		"not a cut POST":     {retry, testrig.Request{Method: "POST", Body: "pay"}, script{hangingUp}, 502, "", 1, 0},
		"a POST with a key":  {retry, testrig.Request{Method: "POST", Body: "pay", Header: []string{"Idempotency-Key: 1"}}, script{busy}, 200, "", 2, 0},
		"a PUT":              {retry, testrig.Request{Method: "PUT", Body: "text"}, script{hangingUp, busy}, 200, "", 3, 0},
		"not a long body":    {retry, testrig.Request{Method: "PUT", Body: long}, script{busy}, 503, "busy", 1, 0},
		"body=":              {"retry 2 base=1ms body=1m", testrig.Request{Method: "PUT", Body: long}, script{busy}, 200, "", 2, 0},
		"after Retry-After":  {retry + "pause off", plainGet, script{answering(429, "1", "")}, 200, "", 2, time.Second},
		"after a pause":      {retry + "pause wait=0", plainGet, script{answering(429, "1", "")}, 200, "", 2, time.Second},
		"not beyond max":     {retry + "pause max=1s", plainGet, script{answering(429, "11", "later")}, 429, "later", 1, 0},
		"within the limits":  {retry + "limit_req zone=a rate=1r/h capacity=2", plainGet, script{busy, answering(500, "", "last")}, 500, "last", 2, 0},
		"with a single slot": {retry + "limit_conn c 1 key=$upstream_addr", plainGet, script{busy, answering(500, "", long)}, 200, "", 3, 0},
		"an endless error":   {retry + "limit_conn c 1 key=$upstream_addr", plainGet, script{neverEnding}, 200, "", 2, 0},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			upstream := startScripted(t, c.answers...)
			got := startSite(t, "", limitedProxy(upstream.addr, "", c.lines)).Expect(c.request, c.status)
			if got.Body != c.body || got.Took < c.atLeast {
				t.Errorf("got %.40q after %s, want %q after at least %s", got.Body, got.Took, c.body, c.atLeast)
			}
			if bodies := upstream.received(); !slices.Equal(bodies, slices.Repeat([]string{c.request.Body}, c.attempts)) {
				t.Errorf("the upstream got %.20q, want the request's body %d times", bodies, c.attempts)
			}
		})
	}
}

func TestNoRetryWhileTheBreakerIsOpen(t *testing.T) {
	t.Parallel()
	caddy := startLimited(t, "retry 2 base=1ms\nbreaker failures=1 cooldown=1h")
	slow := inBackground(caddy.Client, testrig.Request{Target: "/?status=500&gate=open"})
	awaitActive(t, caddy.Backend)
	caddy.Expect(testrig.Request{Method: "POST", Target: "/?status=500"}, 500)
	caddy.Backend.Open("open")
	if got := slow(); got != 500 {
		t.Errorf("got %d, want the upstream's last answer", got)
	}
	expectHits(t, caddy.Backend, 2)
}

func TestRetryOfAPostThatNeverConnected(t *testing.T) {
	t.Parallel()
	caddy := startSite(t, "", limitedProxy("127.0.0.1:{$PORT2}", "", "retry 2 base=1ms"))
	caddy.Expect(testrig.Request{Method: "POST", Body: "pay"}, 502)
	if got := strings.Count(caddy.Log(), "retrying request"); got != 2 {
		t.Errorf("%d retries, want 2", got)
	}
}

func TestRetryBudget(t *testing.T) {
	t.Parallel()
	caddy := startLimited(t, "retry 5 base=1ms max=1ms budget=10%")
	began := time.Now()
	caddy.Expect(asking(500), slices.Repeat([]int{500}, 50)...)
	spare := 10 * (1 + int(time.Since(began)/(10*time.Second)))
	if retries := caddy.Backend.Hits() - 50; retries < 10 || retries > spare+5 {
		t.Errorf("50 requests had %d retries, want from 10 to %d", retries, spare+5)
	}
}

func TestRetryStopsWhenTheClientLeaves(t *testing.T) {
	t.Parallel()
	caddy := startSite(t, "", "log\n"+limitedProxy("{$BACKEND}", "", "retry 3 max=1h"))
	conn, err := caddy.Dial("")
	must(t, err)
	_, err = io.WriteString(conn, "GET "+asking(503, "Retry-After:1000").Target+" HTTP/1.1\r\nHost: localhost\r\n\r\n")
	must(t, err)
	caddy.WaitLog("retrying request")
	conn.Close()
	caddy.WaitLog(`"status":499`)
	expectHits(t, caddy.Backend, 1)
}
