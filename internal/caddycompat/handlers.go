package caddycompat

import (
	"encoding/json"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/fileserver"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"
)

// answering lists the handlers that answer a request themselves: Caddy's, ours, and those of
// well-known plugins. The value is false for one that passes some requests on.
var answering = map[string]bool{
	"static_response": true, "error": true, "reverse_proxy": true, "file_server": true, "metrics": true, "copy_response": true,
	"acme_server": false, "invoke": false, "subroute": false,
	"limits_dashboard": true, "reroute": true,
	"php": true, "webdav": true, "cgi": false,
}

// MayAnswer reports whether the handler with this module name may answer a request itself.
func MayAnswer(name string) bool {
	_, listed := answering[name]
	return listed
}

// outline is as much of a handler as tells where requests go from it.
type outline struct {
	Name           string                      `json:"handler"`
	Routes         caddyhttp.RouteList         `json:"routes"`
	StatusCode     caddyhttp.WeakString        `json:"status_code"`
	PassThru       bool                        `json:"pass_thru"`
	HandleResponse []caddyhttp.ResponseHandler `json:"handle_response"`
	// URI and StripPathPrefix are a rewrite's.
	URI             string `json:"uri"`
	StripPathPrefix string `json:"strip_path_prefix"`
	// automatic marks Caddy's own redirect to HTTPS.
	automatic bool
}

// answersAll reports whether the handler passes no request on.
func (o outline) answersAll() bool {
	if answering[o.Name] {
		return o.StatusCode != "103" && len(o.HandleResponse) == 0 && !o.PassThru
	}
	return slices.ContainsFunc(o.Routes, answersEverything)
}

func answersEverything(route caddyhttp.Route) bool {
	return takesEverything(route) && slices.ContainsFunc(handlersOf(route), outline.answersAll)
}

func takesEverything(route caddyhttp.Route) bool {
	return route.Group == "" &&
		!slices.ContainsFunc(route.MatcherSetsRaw, func(set caddy.ModuleMap) bool { return len(set) > 0 }) &&
		!slices.ContainsFunc(route.MatcherSets, func(set caddyhttp.MatcherSet) bool { return len(set) > 0 })
}

// handlersOf outlines a route's handlers, whether or not Caddy has loaded them yet.
func handlersOf(route caddyhttp.Route) (handlers []outline) {
	for _, loaded := range route.Handlers {
		handler := outline{Name: caddy.GetModuleName(loaded)}
		switch loaded := loaded.(type) {
		case *caddyhttp.Subroute:
			handler.Routes = loaded.Routes
		case caddyhttp.StaticResponse: // a configured one is a pointer
			handler.automatic = true
		case *caddyhttp.StaticResponse:
			handler.StatusCode = loaded.StatusCode
		case *reverseproxy.Handler:
			handler.HandleResponse = loaded.HandleResponse
		case *rewrite.Rewrite:
			handler.URI, handler.StripPathPrefix = loaded.URI, loaded.StripPathPrefix
		case *fileserver.FileServer:
			handler.PassThru = loaded.PassThru
		}
		handlers = append(handlers, handler)
	}
	if len(handlers) > 0 {
		return handlers
	}
	for _, raw := range route.HandlersRaw {
		var handler outline
		_ = json.Unmarshal(raw, &handler) // Caddy reports a fault when it loads the handler
		handlers = append(handlers, handler)
	}
	return handlers
}
