package caddycompat

import (
	"context"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
)

// Hooks reach all of a server's connections and requests, with no line in its config. Any may be nil.
type Hooks struct {
	// Listener wraps each TCP or Unix listener, before the server's own wrappers and TLS.
	Listener func(net.Listener) net.Listener
	// QUIC meets each HTTP/3 connection before its requests, in the connection's own goroutine. It
	// may wait, or close it. Until HandshakeComplete the peer's address may be forged.
	QUIC func(*quic.Conn)
	// Request meets each request before the server's routes, and reports whether it has answered it.
	// Requests come with client_ip set. Caddy answers certificate challenges before it.
	Request func(http.ResponseWriter, *http.Request) bool
}

// Servers holds the hooks of one config's servers. The zero value is ready for use.
//
// Caddy tells nobody when its routes are complete, and starts apps in no fixed order. So hooks are
// collected while modules are provisioned, and installed by the config's start or its first
// connection, whichever comes first. Either way that is before any request.
type Servers struct {
	hooks      map[*caddyhttp.Server][]Hooks
	guarded    map[*caddyhttp.Server]bool
	whenLoaded []func()
	picksFiles map[siteID]bool
	install    sync.Once
}

// Guard has the request line and Host of every request checked, on the server of the module that
// is being provisioned.
func (s *Servers) Guard(ctx caddy.Context) {
	if app := HTTPAppOf(ctx); app != nil {
		for _, server := range serversInProvision(ctx) {
			s.attach(app, server)
			s.guarded[server] = true
		}
	}
}

// Hook adds hooks to any server of the app, and guards it too. Caddy has made its own server for
// redirects by the time that it provisions a handler or a listener wrapper. A listener wrapper
// cannot give its own server a Listener hook.
func (s *Servers) Hook(app *caddyhttp.App, server *caddyhttp.Server, hooks Hooks) {
	s.attach(app, server)
	s.guarded[server] = true
	s.hooks[server] = append(s.hooks[server], hooks)
	if hooks.Listener != nil {
		wrapListenersFirst(server, hooks.Listener)
	}
}

// WhenLoaded has f run once all routes are loaded, before any request.
func (s *Servers) WhenLoaded(f func()) { s.whenLoaded = append(s.whenLoaded, f) }

func (s *Servers) attach(app *caddyhttp.App, server *caddyhttp.Server) {
	if _, attached := s.hooks[server]; attached {
		return
	}
	if s.hooks == nil {
		s.hooks, s.guarded = map[*caddyhttp.Server][]Hooks{}, map[*caddyhttp.Server]bool{}
	}
	s.hooks[server] = nil
	server.RegisterConnContext(func(ctx context.Context, _ net.Conn) context.Context {
		s.Install()
		return ctx
	})
	if !mayServeHTTP3(app, server) {
		return
	}
	// Caddy makes an HTTP/3 server only if there is none yet.
	*http3Server.of(server) = &http3.Server{Handler: server, ConnContext: func(ctx context.Context, conn *quic.Conn) context.Context {
		s.Install()
		for _, hooks := range s.hooks[server] {
			if hooks.QUIC != nil {
				hooks.QUIC(conn)
			}
		}
		return ctx
	}}
}

// Install puts the hooks in force, once. All modules must have been provisioned.
func (s *Servers) Install() { s.install.Do(s.installAll) }

func (s *Servers) installAll() {
	s.picksFiles = map[siteID]bool{}
	for _, f := range s.whenLoaded {
		f()
	}
	for server, all := range s.hooks {
		routes := primaryChain.of(server)
		front := &entrance{routes: *routes, guarded: s.guarded[server]}
		for _, hooks := range all {
			if hooks.Request != nil {
				front.hooks = append(front.hooks, hooks.Request)
			}
		}
		*routes = front
		// Caddy sends a request that it refuses itself straight to handle_errors, which may proxy it.
		if errorRoutes := errorChain.of(server); *errorRoutes != nil && s.guarded[server] {
			*errorRoutes = guardedErrors{*errorRoutes}
		}
		if h3 := *http3Server.of(server); h3 != nil && h3.ConnContext != nil {
			h3.MaxHeaderBytes, h3.IdleTimeout = server.MaxHeaderBytes, time.Duration(server.IdleTimeout)
		}
	}
}

// Guarded returns routes behind the checks that the server makes, for running requests without it.
func Guarded(server *caddyhttp.Server, routes caddyhttp.Handler) caddyhttp.Handler {
	if front, ok := (*primaryChain.of(server)).(*entrance); ok && front.guarded {
		return &entrance{routes: routes, guarded: true}
	}
	return routes
}

// HTTPAppOf returns the HTTP app that the module being provisioned is in, or nil.
func HTTPAppOf(ctx caddy.Context) *caddyhttp.App {
	for _, module := range ctx.Modules() {
		if app, ok := module.(*caddyhttp.App); ok {
			return app
		}
	}
	return nil
}
