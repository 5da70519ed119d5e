package caddycompat

import (
	"errors"
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/caddyauth"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// Shortcut describes a copy of a server's routes in which a request is routed as ever, but only the
// goal can serve it. A handler that is not known to be harmless is a dead end there.
type Shortcut struct {
	Server *caddyhttp.Server
	// Goal is the goal's module name, and Ways lead to it.
	Goal string
	Ways []Way
	// Authenticator returns what stands in the copy for a handler that authenticates.
	Authenticator func(caddyhttp.MiddlewareHandler) caddyhttp.MiddlewareHandler
}

var (
	// harmless handlers only prepare a request or its response, or refuse it.
	harmless = []string{"limits", "vars", "map", "headers", "rewrite", "encode", "nginx", "reroute_point"}
	// needless handlers have no say in where a request goes or whether it may.
	needless = []string{"tracing", "log_append", "request_body", "timeouts", "push", "templates"}

	errDeadEnd = errors.New("the request is for another handler")
)

type deadEnd struct{}

func (deadEnd) ServeHTTP(http.ResponseWriter, *http.Request, caddyhttp.Handler) error {
	return errDeadEnd
}

// Compile returns the copy. All routes must be loaded.
func (s Shortcut) Compile() caddyhttp.Handler {
	routes := slices.Clone(s.Server.Routes)
	for i := range routes {
		hasGoal := slices.ContainsFunc(s.Ways, func(w Way) bool { return w.steps[0].index == i })
		if routes[i].Terminal && !hasGoal { // another site
			routes[i].Handlers = nil
		}
	}
	return s.copyOf(routes, nil).Compile(caddyhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error { return errDeadEnd }))
}

func (s Shortcut) copyOf(routes caddyhttp.RouteList, invoked []string) caddyhttp.RouteList {
	copies := make(caddyhttp.RouteList, len(routes))
	for i, route := range routes {
		copies[i] = caddyhttp.Route{Group: route.Group, Terminal: route.Terminal, MatcherSets: route.MatcherSets}
		for _, handler := range route.Handlers {
			if !slices.Contains(needless, caddy.GetModuleName(handler)) {
				copies[i].Handlers = append(copies[i].Handlers, s.standIn(handler, invoked))
			}
		}
		_ = copies[i].ProvisionHandlers(caddy.Context{}, nil) // with nothing to load, it only chains them
	}
	return copies
}

func (s Shortcut) standIn(handler caddyhttp.MiddlewareHandler, invoked []string) caddyhttp.MiddlewareHandler {
	switch handler := handler.(type) {
	case *caddyhttp.Subroute:
		return &caddyhttp.Subroute{Routes: s.copyOf(handler.Routes, invoked)}
	case *caddyhttp.Invoke:
		if named := s.Server.NamedRoutes[handler.Name]; named != nil && !slices.Contains(invoked, handler.Name) {
			return &caddyhttp.Subroute{Routes: s.copyOf(caddyhttp.RouteList{*named}, append(slices.Clip(invoked), handler.Name))}
		}
	}
	switch name := caddy.GetModuleName(unhooked(handler)); {
	case name == s.Goal || slices.Contains(harmless, name):
		return handler
	case name == "authentication" || name == "nginx_auth" || isForwardAuth(handler):
		return s.Authenticator(handler)
	}
	return deadEnd{}
}

// isForwardAuth knows the proxy that forward_auth stands for: it asks with a GET, and then does no
// more than set headers or give a fixed answer.
func isForwardAuth(handler caddyhttp.MiddlewareHandler) bool {
	proxy, ok := handler.(*reverseproxy.Handler)
	if !ok || proxy.Rewrite == nil || proxy.Rewrite.Method != http.MethodGet || len(proxy.HandleResponse) == 0 {
		return false
	}
	onlyAsks := true
	for _, response := range proxy.HandleResponse {
		eachHandler(response.Routes, true, func(route caddyhttp.Route, i int, _ bool) {
			name := caddy.GetModuleName(route.Handlers[i])
			onlyAsks = onlyAsks && slices.Contains([]string{"vars", "headers", "subroute", "static_response", "error"}, name)
		})
	}
	return onlyAsks
}

// unhooked returns the handler that a hook of ours stands around, or else the handler itself.
func unhooked(handler caddyhttp.MiddlewareHandler) caddyhttp.MiddlewareHandler {
	switch hook := handler.(type) {
	case *stripHook:
		return hook.handler
	case *rewriteHook:
		return hook.handler
	}
	return handler
}

// IsBasicAuth reports whether the handler knows no credential but the Authorization header.
func IsBasicAuth(handler caddyhttp.MiddlewareHandler) bool {
	auth, ok := handler.(*caddyauth.Authentication)
	return ok && len(auth.Providers) == 1 && auth.Providers["http_basic"] != nil
}

// Afresh returns a copy of a request as it was before any route, with variables of its own. Only the
// body is shared.
func Afresh(w http.ResponseWriter, r *http.Request) *http.Request {
	fresh := r.Clone(r.Context())
	if original, ok := r.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request); ok {
		fresh.Method, fresh.RequestURI, *fresh.URL = original.Method, original.RequestURI, *original.URL
	}
	fresh = caddyhttp.PrepareRequest(fresh, caddy.NewReplacer(), w, ServerOf(r.Context()))
	// A handler may have changed the headers from which the address was worked out.
	for _, name := range []string{caddyhttp.ClientIPVarKey, caddyhttp.TrustedProxyVarKey} {
		Vars(fresh)[name] = Vars(r)[name]
	}
	return fresh
}
