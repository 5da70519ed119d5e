package app

import (
	"net"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
)

// redirectLimit is the limit_connections line that also caps Caddy's own server for redirects.
type redirectLimit struct {
	from *caddyhttp.Server
	wrap func(net.Listener) net.Listener
}

// LimitRedirects has a server's connection limit also cap Caddy's own server that redirects to it.
// Of several such limits, that of the first server by name holds.
func (r *Runtime) LimitRedirects(app *caddyhttp.App, from *caddyhttp.Server, wrap func(net.Listener) net.Listener) {
	limit := &r.redirectLimit
	servers := caddycompat.RedirectServersFor(app, from)
	if len(servers) == 0 {
		return
	}
	for _, server := range servers {
		if limit.from == nil && !caddycompat.HasWrapper(server, "limit_connections") {
			r.Engine.Servers.Hook(app, server, caddycompat.Hooks{Listener: func(l net.Listener) net.Listener { return limit.wrap(l) }})
		}
	}
	if limit.from == nil || from.Name() < limit.from.Name() {
		*limit = redirectLimit{from, wrap}
	}
}
