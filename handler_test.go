package limits

import (
	"net/http"
	"net/http/httptest"
	"strconv"
	"testing"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/logbudget"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// serveSite provisions a Caddyfile, and returns a function that gets a path's status and header.
func serveSite(t *testing.T, text string) (*app.Runtime, func(host, path string) *httptest.ResponseRecorder) {
	t.Helper()
	adapted, err := adapt("Caddyfile", text)
	if err != nil {
		t.Fatal(err)
	}
	ctx := provision(t, adapted)
	servers, err := ctx.App("http")
	if err != nil {
		t.Fatal(err)
	}
	runtime, err := app.Of(ctx)
	if err == nil {
		err = runtime.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	return runtime, func(host, path string) *httptest.ResponseRecorder {
		response := httptest.NewRecorder()
		servers.(*caddyhttp.App).Servers["srv0"].ServeHTTP(response, httptest.NewRequest(http.MethodGet, "http://"+host+path, nil))
		return response
	}
}

func TestOneLineLimitsSitesOfEveryShape(t *testing.T) {
	const line = "limit_req zone=a rate=1r/m\n"
	for _, site := range []string{
		line,
		line + "}\nhttp://b.localhost {\n" + line + "deny all",
		line + "deny 192.0.2.9",
		line + "handle /a {\n" + line + "}",
		line + "handle_errors {\n" + line + "}",
		line + "limit_headers x-ratelimit",
		line + "@a limit_var $uri /a\nrespond @a 403",
		"limit_req zone=a rate=1r/m key=$host",
	} {
		t.Run(site, func(t *testing.T) {
			_, get := serveSite(t, "http://a.localhost {\n"+site+"\n}")
			if first, second := get("a.localhost", "/").Code, get("a.localhost", "/").Code; first != 200 || second != 503 {
				t.Errorf("answers %d and %d", first, second)
			}
		})
	}
}

func TestLineWithAMatcherLiftsNoInheritedRule(t *testing.T) {
	_, get := serveSite(t, `{
		limits {
			limit_req zone=site rate=1r/m burst=1 nodelay
			deny all
		}
	}
	http://a.localhost {
		limit_req /login zone=login rate=1r/m
		allow /open all
	}`)
	for i, step := range []struct {
		path string
		want int
	}{{"/open", 200}, {"/", 403}, {"/open", 503}} {
		if got := get("a.localhost", step.path).Code; got != step.want {
			t.Errorf("step %d: got %d, want %d", i, got, step.want)
		}
	}
}

func TestSettingsCarryInwardButNotSideways(t *testing.T) {
	_, get := serveSite(t, `http://a.localhost {
		limit_req_status 418
		route {
			limit_req_dry_run on
			route {
				limit_req zone=inside rate=1r/m
			}
		}
		route {
			limit_req zone=beside rate=1r/m burst=1 nodelay
		}
	}`)
	for i, want := range []int{200, 200, 418} {
		if got := get("a.localhost", "/").Code; got != want {
			t.Errorf("request %d: got %d, want %d", i, got, want)
		}
	}
}

func TestLinesMeanWhatTheySay(t *testing.T) {
	type answers = []int
	for site, paths := range map[string]map[string]answers{
		"@bot limit_var $arg_a 1;\nrespond @bot 403":                                                          {"/?a=1": {403}, "/?a=2": {200}},
		"@none limit_var $arg_a ''\nrespond @none 403":                                                        {"/": {403}, "/?a=2": {200}},
		"location ~ `^/a\\\\d` {\ndeny all\n}":                                                                {"/a%5Cd": {403}, "/a1": {200}},
		"limit_window zone=w limit=3 window=1m count=401\nlimit_window zone=w limit=3 window=1m\nrespond 401": {"/": {401, 401, 401, 429}},
	} {
		t.Run(site, func(t *testing.T) {
			_, get := serveSite(t, "http://a.localhost {\n"+site+"\n}")
			for path, wanted := range paths {
				for i, want := range wanted {
					if got := get("a.localhost", path).Code; got != want {
						t.Errorf("%s, request %d: got %d, want %d", path, i, got, want)
					}
				}
			}
		})
	}
}

func TestFullWaitingRoomRefusesAndChargesNothing(t *testing.T) {
	runtime, get := serveSite(t, "http://a.localhost {\nlimit_req zone=a rate=1r/m burst=5\n}")
	runtime.Process.Waiting.Capacity = 0
	first, second := get("a.localhost", "/"), get("a.localhost", "/")
	if first.Code != 200 || second.Code != 503 || second.Header().Get("Retry-After") == "" {
		t.Errorf("got %d, then %d with %v", first.Code, second.Code, second.Header())
	}
	for usage := range runtime.Engine.Zone("a").Usages(clock.Now()) {
		if usage.Used > 1 {
			t.Errorf("%+v", usage)
		}
	}
}

func TestFloodIsAnsweredAlikeThroughout(t *testing.T) {
	runtime, get := serveSite(t, `http://a.localhost {
		limit_req zone=a rate=1r/d
		handle_errors {
			respond "{vars.limit_req_status} {vars.limit_zone}" {err.status_code}
		}
	}`)
	const flood = 3 * logbudget.Burst
	get("a.localhost", "/")
	for i := range flood {
		response := get("a.localhost", "/")
		if wait, _ := strconv.Atoi(response.Header().Get("Retry-After")); response.Code != 503 || response.Body.String() != "REJECTED a" || wait < 86_000 {
			t.Fatalf("request %d: %d %q %v", i, response.Code, response.Body, response.Header())
		}
	}
	if results := runtime.Engine.Zone("a").Stats().Results; results[zone.Rejected] != flood {
		t.Errorf("counted %v", results)
	}
}

func TestConfigThatFailsToStartJudgesNothing(t *testing.T) {
	ctx := provision(t, []byte(`{}`))
	handler, err := ctx.LoadModuleByID("http.handlers.limits", []byte(`{"rules":[{"allow":"all"}]}`))
	if err == nil {
		err = handler.(*Handler).runtime.Cleanup()
	}
	if err != nil {
		t.Fatal(err)
	}
	c := newCaller(handler.(*Handler), []any{"192.0.2.1"})
	if got := engine.StatusOf(c.handler.ServeHTTP(c.response, c.request, c)); got != 503 || c.admitted > 0 {
		t.Errorf("got %d, and %d admitted", got, c.admitted)
	}
}

func TestPlaceholdersAreOfferedWhereverTheConfigReadsThem(t *testing.T) {
	const global = "{\nlimits {\nmap $uri $kind {\ndefault page\n}\n}\n}\n"
	for _, site := range []string{
		"respond {limits.kind}",
		"@page vars {limits.kind} page\nrespond @page page",
		"@page `ph(req, 'limits.kind') == 'page'`\nrespond @page page",
		"handle {\nerror 500\n}\nhandle_errors {\nrespond {limits.kind}\n}",
	} {
		_, get := serveSite(t, global+"http://a.localhost {\nlimits\n"+site+"\n}")
		if got := get("a.localhost", "/").Body.String(); got != "page" {
			t.Errorf("%s: got %q", site, got)
		}
	}
}

func TestQuotaKeepsItsDefaultSizeBesideALineThatWrites10m(t *testing.T) {
	const line = "limit_window zone=w limit=5 window=1h"
	for _, lines := range []string{line + " size=10m\n" + line, line + "\n" + line + " size=10m"} {
		runtime, _ := serveSite(t, "http://a.localhost {\n"+lines+"\n}")
		if z := runtime.Engine.Zone("w"); z.Size != 320<<20 || !z.SizeIsDefault {
			t.Errorf("%s: the size is %d", lines, z.Size)
		}
	}
}
