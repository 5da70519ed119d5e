package caddycompat

import (
	"errors"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// RoutePosition is where a handler stands among Caddy's routes. There a site is a terminal route
// with a subroute or, if it is alone on its server and has no host, the server's own routes.
type RoutePosition struct {
	// InSite is set for a handler that stands directly in a site, in no nested block.
	InSite bool
	// AfterContent is set in a handle_response.
	AfterContent bool
	// Unreachable is set if handlers before it answer every request.
	Unreachable bool
	// HandlesErrors is set if an error from it would reach a handle_errors block.
	HandlesErrors bool

	server *caddyhttp.Server
	// site is the one route of its site, or nil if the server's routes are not split into sites.
	site caddyhttp.RouteList
	// way has, for the server and each block, its routes up to the one that holds the handler.
	way []caddyhttp.RouteList
	// blocks are the subroutes around the handler, outermost first.
	blocks []*caddyhttp.Subroute
}

// PositionOf finds the position of the limits handler that is being provisioned.
func PositionOf(ctx caddy.Context) (p RoutePosition, _ error) {
	modules := ctx.Modules()
	for _, module := range modules {
		if block, ok := module.(*caddyhttp.Subroute); ok {
			p.blocks, p.HandlesErrors = append(p.blocks, block), p.HandlesErrors || block.Errors != nil
		} else if name := caddy.GetModuleName(module); name == "reverse_proxy" || name == "intercept" {
			p.AfterContent = true
		}
	}
	var siblings caddyhttp.RouteList
	siteDepth := 0
	if server := ServerOf(ctx); server != nil {
		p.server = server
		p.HandlesErrors = p.HandlesErrors || (server.Errors != nil && len(server.Errors.Routes) > 0)
		current := routeInProvision(server.Routes)
		outermost := modules[slices.IndexFunc(modules, isHandler)]
		if !isLoading(server, current, caddy.GetModuleName(outermost)) {
			return p, unsupported(errors.New("a handler cannot find its place among the routes"))
		}
		siblings = server.Routes[:current+1]
		if current < 0 { // in a named route or handle_errors, and so in no site
			siteDepth = -1
		} else if siblings[current].Terminal {
			siteDepth, p.site = 1, siblings[current:]
		}
		p.way = append(p.way, siblings)
	}
	p.InSite = !p.AfterContent && len(p.blocks) <= siteDepth
	for _, block := range p.blocks {
		siblings = block.Routes[:routeInProvision(block.Routes)+1]
		p.way = append(p.way, siblings)
	}
	p.Unreachable = answeredBeforeLimits(siblings)
	return p, nil
}

func isHandler(module caddy.Module) bool {
	return module.CaddyModule().ID.Namespace() == "http.handlers"
}

// routeInProvision returns the index of the route that is being provisioned, or -1. Caddy loads
// routes in order, so it is the first whose handlers are written and not loaded.
func routeInProvision(routes caddyhttp.RouteList) int {
	return slices.IndexFunc(routes, func(r caddyhttp.Route) bool { return len(r.HandlersRaw) > 0 && len(r.Handlers) == 0 })
}

// isLoading proves routeInProvision's answer for a server: that route must hold the named handler.
// If it found none, an error route or a named route must.
func isLoading(server *caddyhttp.Server, current int, name string) bool {
	holds := func(route caddyhttp.Route) bool {
		return len(route.Handlers) == 0 && slices.ContainsFunc(handlersOf(route), func(h outline) bool { return h.Name == name })
	}
	if current >= 0 {
		return holds(server.Routes[current])
	}
	for _, route := range server.NamedRoutes {
		if holds(*route) {
			return true
		}
	}
	return server.Errors != nil && slices.ContainsFunc(server.Errors.Routes, holds)
}

// answeredBeforeLimits reports whether every request is answered before the last route's limits handler.
func answeredBeforeLimits(routes caddyhttp.RouteList) bool {
	if len(routes) == 0 {
		return false
	}
	last := handlersOf(routes[len(routes)-1])
	before := last[:max(0, slices.IndexFunc(last, func(h outline) bool { return h.Name == "limits" }))]
	return slices.ContainsFunc(routes[:len(routes)-1], answersEverything) || slices.ContainsFunc(before, outline.answersAll)
}

// Encloses reports whether inner is in p's block. A block that merely ran earlier is not.
func (p *RoutePosition) Encloses(inner *RoutePosition) bool {
	return p.InSite || (len(p.blocks) > 0 && slices.Contains(inner.blocks, p.blocks[len(p.blocks)-1]))
}
