package integration

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"path"
	"strings"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/testrig"
)

// startMigrated migrates an http block and runs the result.
func startMigrated(t *testing.T, httpBlock string, beside files, wantExit int) (*testrig.Caddy, testrig.Output) {
	t.Helper()
	caddy := testrig.NewCaddy(t, testrig.Config{Files: beside})
	caddy.Write("nginx.conf", testrig.NginxConf(httpBlock))
	out := caddy.Run("limits", "migrate", caddy.Path("nginx.conf"))
	if out.Exit != wantExit {
		t.Fatalf("migrate exited with %d, want %d:\n%s", out.Exit, wantExit, out.Stderr)
	}
	caddy.Write("Caddyfile", out.Stdout)
	if err := caddy.Start(); err != nil {
		t.Fatalf("%v\n%s", err, out.Stdout)
	}
	return caddy, out
}

// outcome is what must be alike in the two servers' answers.
func outcome(r testrig.Response) string {
	switch {
	case r.Status/100 == 3:
		return fmt.Sprint(r.Status, " to ", r.Header.Get("Location"))
	case r.Header.Get("X-Backend-Saw") != "":
		return fmt.Sprint(r.Status, " from the backend's ", r.Header.Get("X-Backend-Saw"))
	case r.Status == 0 || ownPage.MatchString(r.Body):
		return fmt.Sprint(r.Status)
	}
	return fmt.Sprint(r.Status, " ", r.Body)
}

// startReportingBackend starts a backend whose answer tells the target, and all else that it received.
func startReportingBackend(t *testing.T) (addr string) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Header.Del("Accept-Encoding") // as documented, Caddy asks for gzip if the client names no encoding
		w.Header().Set("X-Backend-Saw", r.RequestURI)
		w.Header().Set("X-Backend-Got", fmt.Sprintf("%s for %s with %q and %s", r.Method, r.Host, body, siteHeaders(r.Header)))
		w.Header().Set("X-From-Backend", "yes")
		w.Header().Set("Set-Cookie", "a=1; Path=/")
		fmt.Fprint(w, "ok")
	}))
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

// siteHeaders lists the headers, less those that belong to the connection, the server or the clock.
func siteHeaders(header http.Header) string {
	header = header.Clone()
	for _, name := range strings.Fields("Accept-Ranges Connection Content-Length Date Etag Last-Modified Retry-After Server Vary Via") {
		header.Del(name)
	}
	if header.Get("Expires") != "" {
		header.Set("Expires", "a time")
	}
	return fmt.Sprint(header)
}

// headersOf returns an answer's headers, which hold what the backend received if one answered.
// Where nginx made up the page, Caddy's is of another type.
func headersOf(r, fromNginx testrig.Response) string {
	header := r.Header.Clone()
	if strings.HasPrefix(fromNginx.Body, "<html>") {
		header.Del("Content-Type")
	}
	return siteHeaders(header)
}

// servedFrom names the file or the backend's resource that a request was given, if any.
func servedFrom(r testrig.Response) string {
	if r.Status/100 != 2 {
		return ""
	}
	saw, _, _ := strings.Cut(r.Header.Get("X-Backend-Saw"), "?")
	if decoded, err := url.PathUnescape(saw); err == nil && saw != "" {
		return "the backend's " + path.Clean(decoded)
	}
	return r.Body
}

// TestMigratedSitesAnswerAsNginx gives random servers, with maps, scripts, fallbacks, passwords
// and error pages, to nginx and through migrate to Caddy. Ordinary requests must get the same
// answers and headers, and reach the backend alike. A disguised path may be refused where nginx serves it, but never the other way round.
func TestMigratedSitesAnswerAsNginx(t *testing.T) {
	t.Parallel()
	first := sizeFromEnv(t, "CADDY_LIMITS_MIGRATE_FIRST", 1)
	for seed := first; seed < first+sizeFromEnv(t, "CADDY_LIMITS_MIGRATE_SEEDS", 12); seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			g := &siteGenerator{generator: newGenerator(seed), plain: seed%3 == 0}
			head, servers := g.http(pick(g.generator, 1, 8, 8))
			// nginx rejects a variable that nothing sets.
			conf := head + strings.Join(servers, "") + "server { listen 127.0.0.1:{$PORT}; server_name set.test; set $chosen 1; return 204; }"
			if g.plain {
				conf = head + strings.Join(servers, "")
			}
			conf = strings.ReplaceAll(conf, "{$BACKEND}", startReportingBackend(t))
			nginx := testrig.StartNginx(t, testrig.Config{Text: testrig.NginxConf(conf), Files: siteFiles()})
			caddy, out := startMigrated(t, conf, siteFiles(), 0)
			for i, server := range servers {
				if fault := compareSite(g, fmt.Sprintf("s%d.test", i), nginx.Client, caddy.Client); fault != "" {
					t.Fatalf("%s\n\nnginx:\n%s%s\nCaddyfile:\n%s", fault, head, server, out.Stdout)
				}
			}
		})
	}
}

// compareSite returns the first difference.
func compareSite(g *siteGenerator, host string, nginx, caddy testrig.Client) string {
	const ordinary, disguised = 120, 40
	for i := range ordinary {
		request := g.siteRequest(host)
		want, got := nginx.Do(request), caddy.Do(request)
		if outcome(got) != outcome(want) {
			return fmt.Sprintf("request %d, %+v: nginx %s, Caddy %s", i, request, outcome(want), outcome(got))
		}
		if a, b := headersOf(want, want), headersOf(got, want); a != b {
			return fmt.Sprintf("request %d, %+v: both %s, with\nnginx %s\nCaddy %s", i, request, outcome(want), a, b)
		}
	}
	for i := range disguised {
		request := g.siteRequest(host)
		// A client of its own, because the two servers may charge it differently.
		request.Target, request.Header[0] = g.disguise(request.Target), fmt.Sprint("X-Forwarded-For: 10.0.", host[1:2], ".", i)
		want, got := nginx.Do(request), caddy.Do(request)
		served := servedFrom(got)
		if served == "" || served == servedFrom(want) {
			continue
		}
		if served != servedFrom(want) {
			return fmt.Sprintf("%+v: nginx %s, Caddy %s", request, outcome(want), outcome(got))
		}
	}
	return ""
}
