package transport

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/outbound"
	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/table"
)

func FuzzTransportCaddyfile(f *testing.F) {
	f.Add("limit_req zone=a rate=5r/s burst=20\nlimit_conn c 8 key=$upstream_addr adaptive=2")
	f.Add("retry 3 base=100ms max=10s budget=20% body=1m; breaker failures=5 cooldown=30s;")
	f.Add("pause max=1m wait=0 credential=$http_x_key\ntransport http {\ntls\n}")
	f.Add("pause off {\n}\n; # nothing")
	f.Fuzz(func(t *testing.T, lines string) {
		tokens, err := caddyfile.Tokenize([]byte("limited {\n"+lines+"\n}"), "Caddyfile")
		if err != nil || strings.Contains(lines, "include") { // which would read this machine's files
			return
		}
		var read, loaded Transport
		if read.UnmarshalCaddyfile(caddyfile.NewDispenser(tokens)) != nil {
			return
		}
		text, err := json.Marshal(&read)
		if err == nil {
			err = caddy.StrictUnmarshalJSON(text, &loaded)
		}
		if err != nil || (read.complete() == nil) != (loaded.complete() == nil) {
			t.Errorf("%s does not load as it was read: %v", text, err)
		}
	})
}

func TestUpstreamStatuses(t *testing.T) {
	process := app.NewProcess()
	const now = 1e6
	transport := &Transport{
		Breaker: &Breaker{Failures: 1},
		runtime: &app.Runtime{Process: process},
		engine:  &engine.Engine{Env: engine.Env{Now: func() clock.Time { return now }}},
		proxy:   &reverseproxy.Handler{Upstreams: reverseproxy.UpstreamPool{{Dial: "B.test:80"}, {Dial: "unix//a.sock"}}},
	}
	transport.fixed = fixedUpstreams(transport.proxy.Upstreams)
	if err := transport.complete(); err != nil {
		t.Fatal(err)
	}
	for address, answer := range map[string]int{"down.test:80": 500, "up.test:80": 200} {
		process.Upstreams.Of(outbound.ID{Address: address, Breaker: transport.breaker}, now).End(now, 0, answer)
	}
	process.Pauses.Add(outbound.Target{Tenant: table.Key{1}}, "b.test:80", now, 5e6, 5e6)

	want := []status.Upstream{
		{Address: "b.test:80", Breaker: "closed", Pauses: 1, LongestPauseSeconds: 5},
		{Address: "unix:/a.sock", Breaker: "closed"},
	}
	if got := transport.upstreamStatuses(); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	transport.proxy.Upstreams = append(transport.proxy.Upstreams, &reverseproxy.Upstream{Dial: "{http.vars.to}"})
	want = slices.Insert(want, 1, status.Upstream{Address: "down.test:80", Breaker: "open"})
	if got := transport.upstreamStatuses(); !slices.Equal(got, want) {
		t.Errorf("with a placeholder: got %v, want %v", got, want)
	}
}
