package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

func TestDashboardMistakesStopTheLoad(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ options, site, want string }{
		{"", "limits_dashboard", "Caddyfile:7: limits_dashboard: must say who may look"},
		{"", block("limits_dashboard /limits", ""), "must say who may look"},
		{"", block("limits_dashboard", "alow 10.0.0.0/8"), `Caddyfile:8: alow: limits_dashboard takes only allow, user and user_header lines; did you mean`},
		{"", block("limits_dashboard", "allow 10.0.0.0/8 10.0.0.300"), "is not an address"},
		{"", block("limits_dashboard", `user ""`), "name is empty"},
		{"", block("limits_dashboard", "user"), "needs a value"},
		{"", block("limits_dashboard limits", "allow all"), "takes no arguments"},
		{"", block("limits_dashboard", "allow all\nuser_header Remote-User"), "needs a user line"},
		{block("servers", "trusted_proxies static 127.0.0.1"), block("limits_dashboard", "allow 10.0.0.0/8"), "trusted_proxies_strict"},
	} {
		output := testrig.NewCaddy(t, testrig.Config{Text: testrig.Caddyfile(c.options, c.site)}).Run("validate", "--config", "Caddyfile")
		if output.Err == nil || !strings.Contains(output.Stderr, c.want) {
			t.Errorf("%s\nshould fail with %q, and gives: %v", c.site, c.want, output.Err)
		}
	}
}

func TestWhoMaySeeTheDashboard(t *testing.T) {
	t.Parallel()
	// It knows two sessions, and lets guests in without naming them.
	auth := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user := map[string]string{"s=1": "alice", "s=2": "bob"}[r.Header.Get("Cookie")]; user != "" {
			w.Header().Set("Remote-User", user)
		}
	}))
	defer auth.Close()
	_, hash, _ := strings.Cut(testUser, " ")
	caddy := startSite(t, block("servers", strictProxy), strings.Join([]string{
		block("limits_dashboard /by-address", "allow 192.0.2.0/24 2001:db8::/32;"),
		block("basic_auth /basic", testUser+"\nother "+hash),
		block("limits_dashboard /basic", "user test"),
		block("limits_dashboard /no-auth", "user test\nallow 192.0.2.1"),
		block("forward_auth /forward "+auth.Listener.Addr().String(), "uri /\ncopy_headers Remote-User"),
		block("limits_dashboard /forward*", "user alice\nuser_header remote-user"),
		block("handle", "respond 404"),
	}, "\n"))

	const asTest, asOther = "Authorization: Basic dGVzdDp0ZXN0", "Authorization: Basic b3RoZXI6dGVzdA=="
	for _, c := range []struct {
		method, target, header string
		want                   int
	}{
		{"GET", "/by-address", "X-Forwarded-For: 192.0.2.9", 200},
		{"HEAD", "/by-address?period=day", "X-Forwarded-For: 2001:db8::1", 200},
		{"GET", "/by-address?period=year", "X-Forwarded-For: 192.0.2.9", 400},
		{"GET", "/by-address?zone=none", "X-Forwarded-For: 192.0.2.9", 404},
		{"POST", "/by-address", "X-Forwarded-For: 192.0.2.9", 405},
		{"POST", "/by-address", asTest, 403},
		{"GET", "/by-address", "X-Forwarded-For: 192.0.2.9, 198.51.100.1", 403},
		{"GET", "/basic", asTest, 200},
		{"GET", "/basic", asOther, 403},
		{"GET", "/basic", "Remote-User: test", 401},
		{"GET", "/no-auth", asTest, 403},
		{"GET", "/no-auth", "X-Forwarded-For: 192.0.2.1", 200},
		{"GET", "/forward", "Cookie: s=1", 200},
		{"GET", "/forward", "Cookie: s=2", 403},
		{"GET", "/forward", "Remote-User: alice", 403},
		{"GET", "/forward/past-the-auth", "Remote-User: alice", 403},
		{"GET", "/elsewhere", "X-Forwarded-For: 192.0.2.9", 404},
	} {
		got := caddy.Do(testrig.Request{Method: c.method, Target: c.target, Header: []string{c.header}})
		if shown := strings.Contains(got.Body, "Caddy limits"); got.Status != c.want || shown != (c.want == 200 && c.method == "GET") {
			t.Errorf("%+v: status %d, page shown: %t", c, got.Status, shown)
		}
	}
}

func TestDashboardInABrowser(t *testing.T) {
	t.Parallel()
	browser := newDashboardTab(t)
	caddy := startSite(t, block("limits", block("map $arg_plan $quota", "default 5\ngold 1000")), `
		limit_req /x/* zone=paths rate=1r/d key=$uri ban=10m
		limit_window /api zone=api limit=$quota window=1h key=$arg_key
		templates
		handle /limits {
			limits_dashboard {
				allow 127.0.0.1
			}
		}
		respond ok`)
	keys := []string{`/x/<img src=x onerror=alert(1)>`, `/x/"><script>alert(1)</script>`, `/x/{{placeholder "system.os"}}`, "/x/\u202e"}
	for _, key := range keys {
		caddy.Expect(testrig.Request{Target: (&url.URL{Path: key}).EscapedPath()}, 200, 503)
	}
	caddy.Expect(testrig.Request{Target: "/api?key=a"}, 200, 200, 200, 200)
	caddy.Expect(testrig.Request{Target: "/api?key=b&plan=gold"}, 200, 200, 200, 200, 200, 200)
	must(t, caddy.Reload("", "--force"))

	address := "http://" + caddy.Addr + "/limits"
	for _, period := range []string{"day", "hour"} {
		browser.Open(address+"?period="+period, testrig.Screen{Width: 1280})
		for selector, want := range map[string]string{
			"[aria-current]": "Last " + period, ".tiles .value": "14|0|4|0|0|1|4|0", ".zone h2": "paths|api", "#quotas b": "4 of 5",
		} {
			if got := browser.text(selector); got != want {
				t.Errorf("%s: %s is %q, want %q", period, selector, got, want)
			}
		}
	}
	for _, key := range keys {
		if shown := strings.Split(browser.text("#bans code"), "|"); !slices.Contains(shown, fmt.Sprintf("%q", key)) {
			t.Errorf("%q is not among %q", key, shown)
		}
	}
	if got := browser.Eval(`document.querySelectorAll("img, script").length + " " + document.querySelectorAll(".plot .rejected").length`); got != "1 1" {
		t.Errorf("images and scripts, and layers of refusals: %v", got)
	}

	caddy.Expect(testrig.Request{Target: "/api?key=a"}, 200, 429)
	browser.expect("#quotas b", "5 of 5")
	if complaints := browser.Complaints(); len(complaints) > 0 {
		t.Errorf("the browser complains: %q", complaints)
	}
	if requests := browser.Requests(); len(requests) < 3 || slices.ContainsFunc(requests, func(u string) bool { return !strings.HasPrefix(u, address+"?") }) {
		t.Errorf("the page asked for %q", requests)
	}
	if got := browser.Eval(`document.body.append(Object.assign(document.createElement("script"), {text: "window.ran = true"})), !!window.ran`); got != false {
		t.Error("the page's policy lets other scripts run")
	}
}
