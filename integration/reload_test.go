package integration

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// brokenVersions returns Caddyfiles like the scenario's that fail, each at a
// later stage: adapting, provisioning and starting. The last two would change every key.
func brokenVersions(s scenario, busyAddr string) []string {
	unreadable := s
	unreadable.server += "\ndeny 192.0.2.300"
	s.http = strings.ReplaceAll(s.http, "_zone ", "_zone changed:")
	_, busyPort, _ := strings.Cut(busyAddr, ":")
	return []string{
		unreadable.caddyfile(),
		s.caddyfile() + block(":{$PORT_BROKEN}", "@bad path_regexp (\nrespond @bad no"),
		s.caddyfile() + block(":"+busyPort, "respond no"),
	}
}

func TestReloadsUnderLoad(t *testing.T) {
	t.Parallel()
	const limit, triesPerKey = 5, 20
	s := scenario{
		http: `
			limit_req_zone $arg_req zone=r:1m rate=1r/d
			limit_window_zone $arg_window zone=w:1m empty=skip limit=5 window=30m`,
		server: `
			limit_req zone=r burst=4 nodelay
			limit_req_status 429
			limit_window zone=w
			deny /denied all`,
	}
	server := s.mustStart(t, pasted)

	// The keys keep changing, so that reloads fall in the middle of some key's burst.
	var mutex sync.Mutex
	answers := map[string]map[int]int{}
	var sent atomic.Int64
	var stop atomic.Bool
	var clients sync.WaitGroup
	for range 4 {
		clients.Go(func() {
			for ; !stop.Load(); time.Sleep(time.Millisecond) {
				key := sent.Add(1) / triesPerKey
				target := fmt.Sprint([]string{"/?req=", "/?window=", "/denied?"}[key%3], key)
				status := server.Get(target).Status
				mutex.Lock()
				if answers[target] == nil {
					answers[target] = map[int]int{}
				}
				answers[target][status]++
				mutex.Unlock()
			}
		})
	}
	for round := range 3 {
		for _, text := range brokenVersions(s, server.Backend.Addr) {
			if server.caddy.Reload(text) == nil {
				t.Errorf("this was accepted:\n%s", text)
			}
			if err := server.caddy.Reload(s.caddyfile(), "--force"); err != nil {
				t.Errorf("round %d: %v", round, err)
			}
		}
	}
	stop.Store(true)
	clients.Wait()

	// Status 0 is a connection that a closing listener had yet to accept.
	for target, tally := range answers {
		answered := tally[200] + tally[429] + tally[403]
		want := min(answered, limit)
		if strings.HasPrefix(target, "/denied") {
			want = 0
		}
		delete(tally, 0)
		if tally[200] != want || len(tally) > 2 {
			t.Errorf("%s: %v, want %d admitted", target, tally, want)
		}
	}
	if len(answers) < 3 {
		t.Errorf("only %d keys were tried", len(answers))
	}
}

func TestFailedReloadAnswersNothing(t *testing.T) {
	t.Parallel()
	for name, site := range map[string]string{
		"in a site":    "deny /denied all\nreverse_proxy {$BACKEND}",
		"in a block":   "handle {\ndeny /denied all\nreverse_proxy {$BACKEND}\n}",
		"in transport": "reverse_proxy {$BACKEND} {\ntransport limited {\nretry 1\n}\n}",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := scenario{caddy: "header +Config running\n" + site}.mustStart(t, pasted)

			// Opening many sockets keeps the config half started for a while, until the last one fails.
			sockets := "bind"
			for i := range 50 {
				sockets += fmt.Sprint(" unix/", server.Path(fmt.Sprint(i)))
			}
			broken := scenario{caddy: "header +Config failed\n" + site}.caddyfile() +
				block("http://slow.test", sockets+" unix/"+server.Path("zz/missing"))

			var stop atomic.Bool
			var answered atomic.Int64
			var clients sync.WaitGroup
			for range 4 {
				clients.Go(func() {
					for ; !stop.Load(); time.Sleep(time.Millisecond) {
						got := server.Get("/")
						if got.Status == 0 { // a closing listener had yet to accept it
							continue
						}
						answered.Add(1)
						if by := got.Header["Config"]; got.Status != http.StatusOK || !slices.Equal(by, []string{"running"}) {
							t.Errorf("got %d from %v", got.Status, by)
							return
						}
					}
				})
			}
			for range 8 { // servers start in any order
				if err := server.caddy.Reload(broken); err == nil || !strings.Contains(err.Error(), "zz/missing") {
					t.Errorf("the reload gave %v", err)
				}
			}
			stop.Store(true)
			clients.Wait()
			if answered.Load() == 0 {
				t.Error("no request was answered")
			}
		})
	}
}

func TestReloadKeepsRequestsInProgress(t *testing.T) {
	t.Parallel()
	s := scenario{http: "limit_conn_zone $binary_remote_addr zone=c:1m", server: "limit_conn c 2"}
	server := s.mustStart(t, pasted)
	held := make(chan []testrig.Response)
	go func() { held <- server.Together(2, testrig.Request{Target: "/?gate=g"}) }()
	server.waitActive(t, 2)

	for _, text := range append(brokenVersions(s, server.Backend.Addr), s.caddyfile()) {
		if err := server.caddy.Reload(text, "--force"); (err == nil) != (text == s.caddyfile()) {
			t.Errorf("reloading gave %v for:\n%s", err, text)
		}
		server.Expect(testrig.Request{}, 503)
	}
	server.Backend.Open("g")
	if tally := testrig.Tally(<-held); tally[http.StatusOK] != 2 {
		t.Errorf("the held requests got %v", tally)
	}
	expectSteps(t, server, `
		& together /?gate=again => 200 200
		active 2
		/ => 503
		open again`)
}

func TestReloadChangesAZone(t *testing.T) {
	play(t, included, []scenario{{
		name:   "a-new-rate-applies-at-once",
		http:   "limit_req_zone $binary_remote_addr zone=a:1m rate=1r/d;",
		server: "limit_req zone=a;",
		files:  files{"next.conf": "limit_req_zone $binary_remote_addr zone=a:1m rate=1000r/s;"},
		steps: `
			/ => 200 503
			copy next.conf http.conf
			reload
			sleep 10
			/ => 200`,
	}, {
		name:   "a-new-limit-keeps-what-was-used",
		http:   "limit_window_zone $binary_remote_addr zone=a:1m limit=2 window=10m;",
		server: "limit_window zone=a;",
		files:  files{"next.conf": "limit_window_zone $binary_remote_addr zone=a:1m limit=3 window=10m;"},
		steps: `
			/ => 200 200 429
			copy next.conf http.conf
			reload
			/ => 200 429`,
	}, {
		name:   "a-new-size-keeps-what-was-used",
		http:   "limit_req_zone $binary_remote_addr zone=a:1m rate=1r/d;",
		server: "limit_req zone=a;",
		files:  files{"next.conf": "limit_req_zone $binary_remote_addr zone=a:2m rate=1r/d;"},
		steps: `
			/ => 200
			copy next.conf http.conf
			reload
			/ => 503`,
	}, {
		name:   "a-new-key-starts-afresh",
		http:   "limit_req_zone $arg_old zone=a:1m rate=1r/d;",
		server: "limit_req zone=a;",
		files:  files{"next.conf": "limit_req_zone $arg_new zone=a:1m rate=1r/d;"},
		steps: `
			/?old=1 => 200 503
			copy next.conf http.conf
			reload
			/?new=1 => 200 503`,
	}})
}
