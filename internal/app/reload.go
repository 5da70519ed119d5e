package app

import (
	"context"
	"errors"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/caddylimits/caddy-limits/internal/engine"
)

// In a reload, Caddy opens the new config's listeners before it knows that the whole config will
// start. A request that comes in there waits to see, or a config that is then thrown away would
// have judged it, perhaps by other keys or with no limit at all. If the reload fails, the config
// that is still running answers it.

var errReloadFailed = engine.Unavailable(errors.New("the request reached a config that failed to start"), 0).AsError()

func (r *Runtime) holdDuringReload(ctx caddy.Context) error {
	if Running() == nil {
		return nil
	}
	events, err := ctx.App("events")
	if err != nil {
		return err
	}
	r.accepted, r.gated = make(chan struct{}), map[*caddyhttp.Server]bool{}
	return events.(*caddyevents.App).On("started", acceptance{r})
}

// gate has a server's requests wait before any of its handlers can change them. A plugin first
// meets the http.Server in the context of a connection, before that is served. Where it does not,
// as in HTTP/3, requests still wait in our own handlers.
func (r *Runtime) gate(server *caddyhttp.Server) {
	if r.accepted == nil || server == nil || r.gated[server] {
		return
	}
	r.gated[server] = true
	var first sync.Once
	server.RegisterConnContext(func(ctx context.Context, _ net.Conn) context.Context {
		first.Do(func() {
			if listening, ok := ctx.Value(http.ServerContextKey).(*http.Server); ok && !r.ready.Load() {
				listening.Handler = &gatedServer{r, server, listening.Handler}
			}
		})
		return ctx
	})
}

type gatedServer struct {
	runtime *Runtime
	server  *caddyhttp.Server
	next    http.Handler
}

func (g *gatedServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	next := g.next // with no stand-in, the failed config's limits refuse the request
	if g.runtime.Await() != nil {
		loaded, _ := caddy.ActiveContext().AppIfConfigured("http")
		if running, ok := loaded.(*caddyhttp.App); ok {
			if server := standIn(g.server, running); server != nil {
				next = server
			}
		}
	}
	next.ServeHTTP(w, r)
}

// standIn returns the running server that may answer on the connections of a failed one, or nil.
// It must be one that would have let the same clients connect.
func standIn(failed *caddyhttp.Server, running *caddyhttp.App) *caddyhttp.Server {
	restricts := func(p *caddytls.ConnectionPolicy) bool { return p.Drop || p.ClientAuthentication != nil }
	for _, server := range running.Servers {
		if slices.Equal(server.Listen, failed.Listen) && !slices.ContainsFunc(server.TLSConnPolicies, restricts) &&
			(len(server.TLSConnPolicies) > 0) == (len(failed.TLSConnPolicies) > 0) {
			return server
		}
	}
	return nil
}

// acceptance hears that all of a config's apps have started.
type acceptance struct{ runtime *Runtime }

func (h acceptance) Handle(_ context.Context, e caddy.Event) error {
	// A module could emit an event of the same name; Caddy's own has no origin.
	if e.Origin() == nil {
		h.runtime.accept()
	}
	return nil
}

func (r *Runtime) accept() {
	if r.ready.CompareAndSwap(false, true) {
		close(r.accepted)
	}
}

// Await returns once the config may judge requests, or else an error with status 503 that says why
// it never will.
func (r *Runtime) Await() error {
	if r.ready.Load() {
		return nil
	}
	return r.awaitStart()
}

func (r *Runtime) awaitStart() error {
	if err := r.Start(); err != nil {
		return engine.Unavailable(err, 0).AsError()
	}
	if r.accepted == nil {
		return nil
	}
	select {
	case <-r.accepted:
	case <-r.running.Done():
	case <-time.After(2 * time.Second): // another subscriber has aborted the event, or waits for this request
		r.accept()
	}
	if !r.ready.Load() {
		return errReloadFailed
	}
	return nil
}
