package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

func TestCaddyRatelimitBlocksKeepTheirMeaning(t *testing.T) {
	t.Parallel()
	limit := func(matcher, name, options string) string {
		return block("rate_limit "+matcher, block("zone "+name, "events 2\nwindow 1m\n"+options))
	}
	const (
		strict   = "servers {\ntrusted_proxies static 127.0.0.1\ntrusted_proxies_strict\n}"
		password = "basic_auth {\ntest $2a$04$gvbCUF5SsDcylcxpbzWp1..IabEpyTDq11QRCieGMZu3mFaoUUldK\n}\n"
		signedIn = "Authorization: Basic dGVzdDp0ZXN0"
	)
	// Each step is a status, a method, a path and perhaps a header.
	for name, c := range map[string]struct {
		options, site string
		steps         []string
	}{
		"guesses are counted": {"order rate_limit before basicauth", password + limit("", "a", "key {remote_host}"),
			[]string{"401 GET /", "401 GET /", "429 GET / " + signedIn}},
		"after the password": {"order rate_limit after basic_auth", password + limit("", "a", "key {http.auth.user.id}"),
			[]string{"401 GET /", "401 GET /", "401 GET /", "200 GET / " + signedIn, "200 GET / " + signedIn, "429 GET / " + signedIn}},
		"around the password": {"", block("route", limit("/none", "a", "")+password+limit("", "b", "")),
			[]string{"401 GET /", "401 GET /", "401 GET /", "200 GET / " + signedIn, "200 GET / " + signedIn, "429 GET / " + signedIn}},
		"behind a proxy": {strict, limit("", "a", "key {remote_host}"),
			[]string{"200 GET / X-Forwarded-For: 192.0.2.1", "200 GET / X-Forwarded-For: 192.0.2.1", "429 GET / X-Forwarded-For: 192.0.2.1", "200 GET / X-Forwarded-For: 192.0.2.2"}},
		"after a rewrite": {"", "rewrite /old /new\n" + limit("", "a", "match {\npath /new\n}"),
			[]string{"200 GET /old", "200 GET /new", "429 GET /old", "200 GET /"}},
		"either match, and the block's": {"", "@api path /api/*\n" + limit("@api", "a", "match {\nmethod POST\n}\nmatch path */write"),
			[]string{"200 POST /api/write", "200 POST /x/write", "200 GET /api/", "200 GET /api/write", "429 POST /api/", "200 GET /api/"}},
		"an empty key": {"", limit("", "a", "key {http.request.uri.path.1}"),
			[]string{"200 GET /", "200 GET /", "429 GET /", "200 GET /a/b"}},
		"the zone's name": {"", limit("", "a", "") + "handle_errors {\nrespond {http.rate_limit.exceeded.name} 418\n}\n",
			[]string{"200 GET /", "200 GET /", "418 GET /"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			caddy := testrig.NewCaddy(t, testrig.Config{Text: testrig.Caddyfile(c.options, c.site+"respond ok")})
			out := caddy.Run("limits", "migrate", "Caddyfile")
			must(t, out.Err)
			caddy.Write("Caddyfile", out.Stdout)
			must(t, caddy.Start())
			for i, step := range c.steps {
				words := strings.SplitN(step, " ", 4)
				got := caddy.Do(testrig.Request{Method: words[1], Target: words[2], Header: words[3:]})
				if fmt.Sprint(got.Status) != words[0] || got.Status == 418 && got.Body != "a" {
					t.Fatalf("step %d, %s: got %d %q from\n%s", i+1, step, got.Status, got.Body, out.Stdout)
				}
			}
		})
	}

	for want, caddyfile := range map[string]string{
		"each node now counts alone": testrig.Caddyfile("", strings.Replace(limit("", "a", ""), "{\n", "{\ndistributed\n", 1)),
		"trusted_proxies_strict":     testrig.Caddyfile("servers {\ntrusted_proxies static 127.0.0.1\n}", limit("", "a", "key {remote_host}")),
		"basic_auth":                 testrig.Caddyfile("", password+limit("", "a", "key {http.auth.user.id}")),
	} {
		out := testrig.NewCaddy(t, testrig.Config{Text: caddyfile}).Run("limits", "migrate", "Caddyfile")
		if out.Exit != 1 || !strings.Contains(out.Stderr, want) || !strings.Contains(out.Stdout, "limit_window") {
			t.Errorf("exit status %d, want 1 and %q:\n%s%s", out.Exit, want, out.Stdout, out.Stderr)
		}
	}
}
