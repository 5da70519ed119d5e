package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

const (
	viewersPassword = "Authorization: Basic dGVzdDp0ZXN0"
	guessedPassword = "Authorization: Basic dGVzdDp3cm9uZw=="
	asBrowser       = "Accept: text/html,*/*"
	viewer          = "192.0.2.1"
	stranger        = "198.51.100.1"
)

func visit(client, target string, header ...string) testrig.Request {
	return testrig.Request{Target: target, Header: append(header, "X-Forwarded-For: "+client)}
}

func TestViewersAreNotLimitedByAddress(t *testing.T) {
	t.Parallel()
	backend := testrig.StartBackend(t)
	allowed := func(head string) string { return block(head, "allow 192.0.2.0/24") }
	caddy := testrig.StartCaddy(t, testrig.Config{Vars: map[string]string{"BACKEND": backend.Addr}, Text: testrig.Caddyfile(block("servers", strictProxy), strings.Join([]string{
		"limit_window zone=everyone key=all limit=2 window=1h",
		"limit_conn slots 1 key=all",
		"deny 192.0.2.66",
		"header +X-Once yes",
		allowed("limits_dashboard /limits"),
		"rewrite /alias /limits",
		block("handle_path /admin/*", "limit_req zone=inner key=all rate=1r/d\n"+allowed("limits_dashboard /limits")+"\nreverse_proxy {$BACKEND}"),
		block("handle /status", "rewrite * /inner\n"+allowed("limits_dashboard /inner")),
		block("location /files", "deny all"), // with file_server, this puts hooks around handle_path
		"file_server /files/*",
		"@named header X-Page limits",
		block("handle @named", allowed("limits_dashboard")),
		// These seem to be for a dashboard, and are not.
		"rewrite /moved/away /elsewhere",
		allowed("limits_dashboard /moved/*"),
		block("route /taken", "reverse_proxy {$BACKEND}\n"+allowed("limits_dashboard")),
		"reverse_proxy {$BACKEND}",
		block("handle_errors 404", "reverse_proxy {$BACKEND}"),
	}, "\n"))})

	viewAll := func() {
		t.Helper()
		for _, r := range []testrig.Request{
			visit(viewer, "/limits"), visit(viewer, "/LIMITS?period=day"), visit(viewer, "/alias"), visit(viewer, "/status"),
			visit(viewer, "/admin/limits"), visit(viewer, "/any", "X-Page: limits"),
		} {
			if got := caddy.Expect(r, 200, 200, 200); !strings.Contains(got.Body, "Caddy limits") || len(got.Header.Values("X-Once")) != 1 {
				t.Errorf("%s: got %v and %.50q", r.Target, got.Header, got.Body)
			}
		}
	}
	viewAll()
	caddy.Expect(visit("192.0.2.66", "/limits"), 403)
	caddy.Expect(visit(stranger, "/limits"), 403, 429)
	viewAll()
	if got := testrig.Tally(caddy.Together(8, visit(viewer, "/limits"))); got[200] != 8 {
		t.Errorf("viewers at once get %v", got)
	}
	caddy.Expect(visit("192.0.2.66", "/limits"), 429)
	for _, target := range []string{"/", "/limits/", "/limits/../x", "/admin/limits/x", "/admin/x", "/moved/away", "/taken"} {
		caddy.Expect(visit(viewer, target), 429)
	}
	caddy.Expect(visit(viewer, "/limits?zone=none"), 404)
	expectHits(t, backend, 0)
	if got := caddy.Run("limits", "explain", "--config", "Caddyfile", "--client", viewer, "http://"+caddy.Addr+"/limits"); !strings.Contains(got.Stdout, "none of the limits") {
		t.Errorf("explain says: %+v", got)
	}
	if denials := strings.Count(caddy.Log(), "access forbidden by rule"); denials != 1 {
		t.Errorf("one denial is logged %d times", denials)
	}
}

func TestViewersAreNotLimitedByPassword(t *testing.T) {
	t.Parallel()
	caddy := startSite(t, block("servers", strictProxy), strings.Join([]string{
		"limit_window zone=everyone key=all limit=2 window=1h",
		block("basic_auth", testUser),
		block("limits_dashboard /limits", "user test"),
		"respond ok",
	}, "\n"))
	caddy.Expect(visit(viewer, "/limits", viewersPassword), 200, 200, 200)
	caddy.Expect(visit(stranger, "/limits", guessedPassword), 401, 401, 429)
	caddy.Expect(visit(viewer, "/", viewersPassword), 429)
	caddy.Expect(visit("192.0.2.2", "/limits", viewersPassword), 200, 200, 200, 200, 200, 200, 200)

	// A browser is asked for its password. Nobody else learns anything.
	caddy.Expect(visit(viewer, "/limits"), 429)
	caddy.Expect(visit(viewer, "/", asBrowser), 429)
	caddy.Expect(visit(stranger, "/limits", asBrowser, guessedPassword), 429)
	if got := caddy.Expect(visit(viewer, "/limits", asBrowser), 401, 401, 401, 401, 401, 401); !strings.HasPrefix(got.Header.Get("WWW-Authenticate"), "Basic") {
		t.Errorf("the browser gets %v", got.Header)
	}

	// After five failures, a right guess looks like a wrong one.
	caddy.Expect(visit(stranger, "/limits", guessedPassword), 429)
	caddy.Expect(visit(stranger, "/limits", viewersPassword), 429)
	for i := range 45 {
		caddy.Expect(visit(fmt.Sprint("203.0.113.", i), "/limits", guessedPassword), 429)
	}
	must(t, caddy.Reload("", "--force"))
	caddy.Expect(visit("203.0.113.200", "/limits", viewersPassword), 429)
	caddy.Expect(visit(viewer, "/limits", viewersPassword), 200)
}

func TestViewersAreNotLimitedByForwardAuth(t *testing.T) {
	t.Parallel()
	var asked atomic.Int64
	auth := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked.Add(1)
		if user := map[string]string{"s=1": "alice", "s=2": "bob"}[r.Header.Get("Cookie")]; user != "" {
			w.Header().Set("Remote-User", user)
		} else {
			http.Redirect(w, r, "/login", http.StatusFound)
		}
	}))
	defer auth.Close()
	caddy := startSite(t, block("servers", strictProxy), strings.Join([]string{
		"limit_window zone=everyone key=all limit=1 window=1h",
		block("handle /limits", block("forward_auth "+auth.Listener.Addr().String(), "uri /")+"\n"+block("limits_dashboard", "user alice\nuser_header Remote-User")),
		"respond ok",
	}, "\n"))
	caddy.Expect(visit(viewer, "/limits", "Cookie: s=1"), 200, 200)
	caddy.Expect(visit(stranger, "/"), 200, 429)
	caddy.Expect(visit(viewer, "/limits", "Cookie: s=1"), 200)
	lookup := visit(viewer, "/limits", "Cookie: s=1", "Content-Type: application/x-www-form-urlencoded")
	lookup.Method, lookup.Body = http.MethodPost, "client="+stranger
	if got := caddy.Expect(lookup, 200); !strings.Contains(got.Body, "refused under another key") {
		t.Error("the lookup's body did not reach the dashboard")
	}
	if got := caddy.Expect(visit(viewer, "/limits", asBrowser), 302); got.Header.Get("Location") != "/login" {
		t.Errorf("the browser gets %v", got.Header)
	}
	if got := testrig.Tally(caddy.Together(30, visit(stranger, "/limits", "Cookie: s=2"))); got[429] != 30 || asked.Load() != 5+5 {
		t.Errorf("another user gets %v, and the server was asked %d times", got, asked.Load())
	}
}

func TestAnotherSitesDashboardExemptsNobody(t *testing.T) {
	t.Parallel()
	caddy := testrig.StartCaddy(t, testrig.Config{Text: testrig.GlobalBlock(block("limits", "limit_window_zone all zone=everyone:1m limit=1 window=1h\nlimit_window zone=everyone")) +
		block("http://shop.test:{$PORT}", "limits\nrespond ok") + "\n" +
		block("http://:{$PORT}", "limits\n"+block("handle /api/*", "respond ok")+"\n"+block("handle", block("limits_dashboard", "allow all"))) + "\n"})
	caddy.Expect(testrig.Request{Target: "/"}, 200, 200)
	caddy.Expect(testrig.Request{Target: "/", Host: "shop.test"}, 200, 429)
	caddy.Expect(testrig.Request{Target: "/api/x"}, 429)
	caddy.Expect(testrig.Request{Target: "/"}, 200)
}
