package app

import (
	"errors"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/forwarded"
	"github.com/caddylimits/caddy-limits/internal/gate"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Blocks is a process's blocks, with the gate that enforces them. A QUIC socket and open
// connections outlive a reload, so the gate belongs to no one config.
type Blocks struct {
	List blocklist.List
	Gate *gate.Gate

	archive *blocklist.Archive

	mu sync.Mutex
	// started are the engines of the configs that have started. The last says who is never blocked.
	started []*engine.Engine
	current atomic.Pointer[engine.Engine]
}

func newBlocks() *Blocks {
	b := &Blocks{archive: blocklist.NewArchive(clock.Now())}
	b.Gate = gate.New(b.blockedFor)
	b.List.Changed = func(now clock.Time, block blocklist.Block) {
		b.archive.Record(now, block)
		if block.Until > now {
			b.Gate.Evict()
		}
	}
	return b
}

func (b *Blocks) blockedFor(address netip.Addr) time.Duration {
	if e := b.current.Load(); e != nil {
		if block, blocked := e.BlockOf(address); blocked {
			return max(0, block.Until.Sub(clock.Now()).Std())
		}
	}
	return 0
}

func (b *Blocks) start(e *engine.Engine) {
	b.archive.Restore(clock.Now(), &b.List)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.started = append(b.started, e)
	b.current.Store(e)
}

// stop undoes start. After a reload that failed, the earlier config is the last again.
func (b *Blocks) stop(e *engine.Engine) {
	b.mu.Lock()
	defer b.mu.Unlock()
	var last *engine.Engine
	if b.started = slices.DeleteFunc(b.started, func(other *engine.Engine) bool { return other == e }); len(b.started) > 0 {
		last = b.started[len(b.started)-1]
	}
	b.current.Store(last)
}

// startBlocks must come after the saved file has been loaded.
func (r *Runtime) startBlocks() {
	blocks := r.Process.Blocks
	blocks.start(r.Engine)
	if r.Store != nil {
		go r.Store.ShareBlocks(r.running, &blocks.List)
	}
}

// blocksToSave returns the zone in which blocks are saved, and whether the config needs the file for
// them. It does not if a store has them too, nor just for an operator's blocks if it has no zone.
func (r *Runtime) blocksToSave() (_ *zone.Zone, needsFile bool) {
	needsFile = r.Store == nil && r.Engine.LongestBlock >= zone.ShortestQuota
	return r.Process.Blocks.archive.Zone(r.Store != nil || !needsFile && len(r.Engine.Zones()) == 0), needsFile
}

// reachBareServers puts the gate before the servers of a config in which only the global block
// mentions limits. While a module of ours has the HTTP app load this one, Of does that.
func (r *Runtime) reachBareServers(ctx caddy.Context) error {
	if caddycompat.HTTPAppOf(ctx) != nil {
		return nil
	}
	app, err := ctx.AppIfConfigured("http")
	if err == nil {
		r.keepBlockedOut(ctx, app.(*caddyhttp.App))
	} else if !errors.Is(err, caddy.ErrNotConfigured) {
		return err
	}
	return nil
}

// keepBlockedOut puts the gate before each of the app's servers that does not have it yet, whether
// or not the server has limits. Caddy adds a server for redirects while it loads the app.
func (r *Runtime) keepBlockedOut(ctx caddy.Context, app *caddyhttp.App) {
	if app == nil || len(app.Servers) == len(r.behindGate) {
		return
	}
	g, blocks := r.Process.Blocks.Gate, r.Engine.Blocks
	for _, server := range app.Servers {
		if slices.Contains(r.behindGate, server) {
			continue
		}
		r.behindGate = append(r.behindGate, server)
		r.Engine.NeverBlocked.AddProxies(caddycompat.ProxiesOf(server))
		caddycompat.WrapPackets(server, g.WrapPackets)
		r.Engine.Servers.HookUnguarded(ctx, app, server, caddycompat.Hooks{
			Listener: func(inner net.Listener) net.Listener {
				return g.Wrap(inner, gate.Socket{Listener: caddycompat.BareTCPListener(inner), KeepAlive: caddycompat.KeepAliveOf(server)})
			},
			QUIC: g.AdmitQUIC,
			Request: func(w http.ResponseWriter, request *http.Request) bool {
				return !blocks.Idle() && r.refuseBlocked(w, request)
			},
		})
	}
}

// refuseBlocked stops the requests of blocked clients that the gate cannot: those that come through
// a proxy, and those on a connection that is about to be ended. It reports whether it has answered
// the request. It panics to give no answer.
func (r *Runtime) refuseBlocked(w http.ResponseWriter, request *http.Request) bool {
	vars := caddycompat.Vars(request)
	caddycompat.CorrectClientIP(request, vars)
	client := (&variables.Request{HTTP: request, Vars: vars}).Client()
	g := r.Process.Blocks.Gate
	block, blocked := r.Engine.BlockOf(client)
	if !blocked || g.AdmitsChallenge(request) {
		return false
	}
	r.Observer.RefusedForBlock(block)
	if client != forwarded.Peer(request).Addr() || forwarded.Socket(request) != nil {
		w.WriteHeader(http.StatusForbidden)
		return true
	}
	// Until its connection ends, the request waits. Over HTTP/2 an answer would only bring the next.
	g.Evict()
	select {
	case <-request.Context().Done():
	case <-time.After(time.Second):
	}
	panic(http.ErrAbortHandler)
}
