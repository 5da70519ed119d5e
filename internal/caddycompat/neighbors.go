package caddycompat

import (
	"bytes"
	"encoding/json"
	"net/http"
	"reflect"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
)

// Effects is what some handlers may give a request, for later handlers to read.
type Effects struct {
	// IdentityHeaders are the request headers that are set from an authentication, by canonical
	// name. Each has the directive that authenticates.
	IdentityHeaders map[string]string
	// User is set by basic_auth and the like.
	User bool
	// ProxyResponse is set by a reverse_proxy or forward_auth that passes the request on.
	ProxyResponse bool
	// Intercepted is set inside an intercept block.
	Intercepted bool

	vars    map[string]bool
	anyVar  bool // a handler may set variables whose names we cannot know
	invoked map[*caddyhttp.Route]bool
}

func newEffects() *Effects {
	return &Effects{IdentityHeaders: map[string]string{}, vars: map[string]bool{}, invoked: map[*caddyhttp.Route]bool{}}
}

// Names reports whether a vars handler names the variable.
func (e *Effects) Names(variable string) bool { return e.vars[variable] }

// MaySet reports whether the Caddy variable may have a value after these handlers.
func (e *Effects) MaySet(variable string) bool {
	setByCaddy := []string{caddyhttp.ClientIPVarKey, caddyhttp.TrustedProxyVarKey, "start_time", "uuid", "trace_id", "span_id"}
	return e.vars[variable] || e.anyVar || slices.Contains(setByCaddy, variable) || strings.HasPrefix(variable, "limit_")
}

// EffectsAnywhere returns the effects of all handlers of the HTTP app that is being provisioned.
func EffectsAnywhere(ctx caddy.Context) *Effects {
	e := newEffects()
	for _, server := range allServers(ctx) {
		e.addRoutes(server, server.Routes)
		for _, route := range server.NamedRoutes {
			e.addRoute(server, *route)
		}
		if server.Errors != nil {
			e.addRoutes(server, server.Errors.Routes)
		}
	}
	return e
}

// level is a list of routes around the module that is being provisioned.
type level struct {
	routes  caddyhttp.RouteList
	current int
	// holder is the handler of the current route that holds the module. Caddy loads a route's
	// handlers all at once, so of two that might, it is the later. That never refuses a sound config.
	holder int
}

// levelsOf returns the levels around the module that is being provisioned, innermost first.
func levelsOf(ctx caddy.Context) (levels []level) {
	server := ServerOf(ctx)
	if server == nil {
		return nil
	}
	routes := server.Routes
	for _, module := range ctx.Modules() {
		if !isHandler(module) {
			continue
		}
		if l := (level{routes: routes, current: routeInProvision(routes)}); l.current >= 0 {
			route := routes[l.current]
			for i, handler := range handlersOf(route) {
				raw := route.HandlersRaw[i]
				if handler.Name == caddy.GetModuleName(module) && (bytes.Contains(raw, []byte(`"limits"`)) || bytes.Contains(raw, []byte(`"limited"`))) {
					l.holder = i
				}
			}
			levels = slices.Insert(levels, 0, l)
		}
		routes = nil
		if block, ok := module.(*caddyhttp.Subroute); ok {
			routes = block.Routes
		}
	}
	return levels
}

// excludes reports whether no request takes both the current route and another.
func (l *level) excludes(other caddyhttp.Route) bool {
	return other.Group != "" && other.Group == l.routes[l.current].Group
}

// EffectsBefore returns the effects of the handlers that a request may meet before the module that
// is being provisioned.
func EffectsBefore(ctx caddy.Context) *Effects {
	e, server := newEffects(), ServerOf(ctx)
	if server == nil || routeInProvision(server.Routes) < 0 { // anything may run before a named route or handle_errors
		e.anyVar, e.ProxyResponse, e.Intercepted = true, true, true
	}
	for _, l := range levelsOf(ctx) {
		for _, route := range l.routes[:l.current] {
			if !route.Terminal && !l.excludes(route) {
				e.addRoute(server, route)
			}
		}
		e.addHandlers(server, l.routes[l.current], 0, l.holder)
	}
	modules := ctx.Modules()
	for i, module := range modules[:len(modules)-1] {
		if name := caddy.GetModuleName(module); name == "intercept" {
			e.Intercepted = true
		} else if name == "reverse_proxy" && isHandler(modules[i+1]) { // in its handle_response, not its transport
			e.ProxyResponse = true
		}
	}
	return e
}

// EffectsAfter returns the effects of the handlers that a request may meet after the module that
// is being provisioned.
func EffectsAfter(ctx caddy.Context) *Effects {
	e, server := newEffects(), ServerOf(ctx)
	for _, l := range levelsOf(ctx) {
		current := l.routes[l.current]
		e.addHandlers(server, current, l.holder+1, len(current.HandlersRaw))
		if current.Terminal || slices.ContainsFunc(handlersOf(current)[l.holder:], outline.answersAll) {
			return e
		}
		for _, route := range l.routes[l.current+1:] {
			if l.excludes(route) {
				continue
			}
			e.addRoute(server, route)
			if answersEverything(route) {
				return e
			}
		}
	}
	return e
}

func (e *Effects) addRoutes(server *caddyhttp.Server, routes caddyhttp.RouteList) {
	for _, route := range routes {
		e.addRoute(server, route)
	}
}

func (e *Effects) addRoute(server *caddyhttp.Server, route caddyhttp.Route) {
	e.addHandlers(server, route, 0, max(len(route.Handlers), len(route.HandlersRaw)))
}

// addHandlers adds the effects of a route's handlers from the index start up to end.
func (e *Effects) addHandlers(server *caddyhttp.Server, route caddyhttp.Route, start, end int) {
	for i, handler := range handlersOf(route) {
		if i < start || i >= end {
			continue
		}
		switch handler.Name {
		case "authentication":
			e.User = true
		case "headers":
			e.addHeaders(configOf[headers.Handler](route, i).Request)
		case "vars":
			for name := range configOf[caddyhttp.VarsMiddleware](route, i) {
				e.vars[name], e.anyVar = true, e.anyVar || strings.Contains(name, "{")
			}
		case "invoke":
			if named := server.NamedRoutes[configOf[caddyhttp.Invoke](route, i).Name]; named != nil && !e.invoked[named] {
				e.invoked[named] = true
				e.addRoute(server, *named)
			}
		case "limits", "limits_dashboard":
		default:
			e.anyVar = e.anyVar || !isCaddysOwn(handler.Name)
		}
		e.addRoutes(server, handler.Routes)
		for _, response := range handler.HandleResponse {
			e.ProxyResponse = e.ProxyResponse || handler.Name == "reverse_proxy"
			e.addRoutes(server, response.Routes)
		}
	}
}

func (e *Effects) addHeaders(ops *headers.HeaderOps) {
	if ops == nil {
		return
	}
	for _, fields := range []http.Header{ops.Set, ops.Add} {
		for name, values := range fields {
			if value := strings.Join(values, ""); strings.Contains(value, "{http.reverse_proxy.header.") {
				e.IdentityHeaders[http.CanonicalHeaderKey(name)] = "forward_auth"
			} else if strings.Contains(value, "{http.auth.user.") {
				e.IdentityHeaders[http.CanonicalHeaderKey(name)] = "request_header"
			}
		}
	}
}

// configOf returns the configuration of one of a route's handlers, loaded or not.
func configOf[Config any](route caddyhttp.Route, i int) (config Config) {
	if len(route.Handlers) == 0 {
		_ = json.Unmarshal(route.HandlersRaw[i], &config) // Caddy reports a fault when it loads the handler
	} else if loaded, ok := any(route.Handlers[i]).(*Config); ok {
		config = *loaded
	}
	return config
}

func isCaddysOwn(handler string) bool {
	info, err := caddy.GetModule("http.handlers." + handler)
	if err != nil {
		return false
	}
	path := reflect.Indirect(reflect.ValueOf(info.New())).Type().PkgPath()
	return strings.HasPrefix(path, reflect.TypeFor[caddy.Config]().PkgPath()+"/")
}

// SiteHosts returns the host names of the site that is being provisioned.
func SiteHosts(ctx caddy.Context) []string {
	levels := levelsOf(ctx)
	if len(levels) == 0 {
		return nil
	}
	site := levels[len(levels)-1]
	return HostsOf(site.routes[site.current])
}
