package app

import (
	"context"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
)

func TestStandInIsNoEasierToReach(t *testing.T) {
	server := func(listen string, policies ...*caddytls.ConnectionPolicy) *caddyhttp.Server {
		return &caddyhttp.Server{Listen: []string{listen}, TLSConnPolicies: policies}
	}
	anyone := &caddytls.ConnectionPolicy{}
	certified := &caddytls.ConnectionPolicy{ClientAuthentication: &caddytls.ClientAuthentication{}}
	for name, c := range map[string]struct {
		failed, running *caddyhttp.Server
		want            bool
	}{
		"plain":               {server(":80"), server(":80"), true},
		"TLS":                 {server(":443", anyone), server(":443", anyone), true},
		"a private address":   {server(":80"), server("127.0.0.1:80"), false},
		"TLS turned off":      {server(":443"), server(":443", anyone), false},
		"TLS turned on":       {server(":443", anyone), server(":443"), false},
		"client certificates": {server(":443", anyone), server(":443", certified, anyone), false},
		"dropped handshakes":  {server(":443", anyone), server(":443", &caddytls.ConnectionPolicy{Drop: true}, anyone), false},
	} {
		running := &caddyhttp.App{Servers: map[string]*caddyhttp.Server{"it": c.running, "other": server(":9000")}}
		if got := standIn(c.failed, running); (got != nil) != c.want || (c.want && got != c.running) {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestRequestsWaitToSeeWhetherAReloadSucceeds(t *testing.T) {
	for _, accepted := range []bool{true, false} {
		r := &Runtime{accepted: make(chan struct{})}
		r.running, r.stop = context.WithCancel(t.Context())
		r.startOnce.Do(func() {})
		result := make(chan error)
		go func() { result <- r.Await() }()
		select {
		case err := <-result:
			t.Fatalf("went on before the config had started: %v", err)
		case <-time.After(50 * time.Millisecond):
		}
		if accepted {
			_ = acceptance{r}.Handle(t.Context(), caddy.Event{})
		} else {
			r.stop()
		}
		if err := <-result; (err == nil) != accepted {
			t.Errorf("accepted %t: got %v", accepted, err)
		}
	}
}
