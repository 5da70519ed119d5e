package caddycompat

import (
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/fileserver"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/intercept"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy/fastcgi"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"

	"github.com/caddylimits/caddy-limits/internal/location"
)

// Caddy picks a request's file after our handler has run: in try_files, which php_fastcgi also
// uses, in file_server, and in the FastCGI transport. Those handlers are wrapped where they stand,
// once loaded. No route is added, moved or matched differently.

// File is a file that Caddy has picked for a request.
type File struct {
	// Path is as the handler has it: it lacks any stripped prefix, and perhaps its first slash.
	Path string
	// Index, if set, is the file's name in the folder Path.
	Index string
	// AfterContent is set in a handle_response, where the backend has chosen what is served.
	AfterContent bool
}

// FileGuard stands between a request and the file that is picked for it.
type FileGuard interface {
	// Stripped is told of a prefix that has been taken off the request's path.
	Stripped(r *http.Request, prefix string)
	// Guards reports whether the file has rules that the request has not met. It reads no disk.
	Guards(r *http.Request, file File) bool
	// ServeFile takes the request through those rules, and then through handler if they admit it.
	ServeFile(w http.ResponseWriter, r *http.Request, file File, handler caddyhttp.MiddlewareHandler, next caddyhttp.Handler) error
}

// StandIn is a handler that takes the place of another in a simulation.
type StandIn interface {
	// StandsFor returns as much of the other handler as says which file it picks, or nil.
	StandsFor() caddyhttp.MiddlewareHandler
}

// GuardFiles puts guard before every file that is picked in the position's site, and reports
// whether any can be. A site that picks none is left as it is. Call it from WhenLoaded.
func (s *Servers) GuardFiles(p *RoutePosition, guard FileGuard, fileSystems caddy.FileSystems) bool {
	if p.server == nil {
		return false
	}
	site := siteID{server: p.server}
	if p.site != nil {
		site.route = &p.site[0]
	}
	if _, done := s.picksFiles[site]; !done {
		s.picksFiles[site] = hookFilePickers(p, guard, fileSystems)
	}
	return s.picksFiles[site]
}

// siteID has no route if it stands for the whole server.
type siteID struct {
	server *caddyhttp.Server
	route  *caddyhttp.Route
}

func hookFilePickers(p *RoutePosition, guard FileGuard, fileSystems caddy.FileSystems) (picks bool) {
	lists := []caddyhttp.RouteList{p.server.Routes}
	if p.site != nil {
		lists[0] = p.site
	} else if p.server.Errors != nil {
		lists = append(lists, p.server.Errors.Routes)
	}
	for _, route := range p.server.NamedRoutes {
		lists = append(lists, caddyhttp.RouteList{*route}) // the copy shares the route's handlers
	}
	var wraps []func()
	for _, routes := range lists {
		eachHandler(routes, false, func(route caddyhttp.Route, i int, afterContent bool) {
			hook := hookFor(route, hooked{route.Handlers[i], guard, afterContent}, fileSystems)
			if _, strips := hook.(*stripHook); hook != nil {
				picks = picks || !strips
				wraps = append(wraps, func() { replaceHandler(route, i, hook) })
			}
		})
	}
	if picks {
		for _, wrap := range wraps {
			wrap()
		}
	}
	return picks
}

func eachHandler(routes caddyhttp.RouteList, afterContent bool, visit func(route caddyhttp.Route, i int, afterContent bool)) {
	for _, route := range routes {
		for i, handler := range route.Handlers {
			visit(route, i, afterContent)
			for _, inner := range responseHandlersOf(handler) {
				eachHandler(inner.Routes, true, visit)
			}
			if block, ok := handler.(*caddyhttp.Subroute); ok {
				eachHandler(block.Routes, afterContent, visit)
				if block.Errors != nil {
					eachHandler(block.Errors.Routes, afterContent, visit)
				}
			}
		}
	}
}

func responseHandlersOf(handler caddyhttp.MiddlewareHandler) []caddyhttp.ResponseHandler {
	switch handler := handler.(type) {
	case *scriptHook:
		return responseHandlersOf(handler.handler)
	case *reverseproxy.Handler:
		return handler.HandleResponse
	case *intercept.Intercept:
		return handler.HandleResponse
	}
	return nil
}

// hookFor returns the handler with its hook, or nil if it needs none.
func hookFor(route caddyhttp.Route, h hooked, fileSystems caddy.FileSystems) caddyhttp.MiddlewareHandler {
	original := h.handler
	if standIn, ok := original.(StandIn); ok {
		original = standIn.StandsFor()
	}
	switch handler := original.(type) {
	case *stripHook, *rewriteHook, *fileServerHook, *scriptHook:
		return handler // it is in a route that another site shares
	case *fileserver.FileServer:
		return &fileServerHook{h, handler, fileSystems}
	case *reverseproxy.Handler:
		if transport, ok := innermost(handler.Transport).(*fastcgi.Transport); ok && len(transport.SplitPath) > 0 {
			return &scriptHook{h, transport.SplitPath}
		}
	case *rewrite.Rewrite:
		if handler.StripPathPrefix != "" {
			return &stripHook{h}
		}
		if strings.Contains(handler.URI, "{http.matchers.file.") || handler.URI != "" && looksAtFiles(route.MatcherSets) {
			return &rewriteHook{h}
		}
	}
	return nil
}

// innermost returns the transport that really sends a proxy's requests.
func innermost(transport http.RoundTripper) http.RoundTripper {
	if wrapper, ok := transport.(interface{ Unwrap() http.RoundTripper }); ok {
		return innermost(wrapper.Unwrap())
	}
	return transport
}

func looksAtFiles(sets []caddyhttp.MatcherSet) bool {
	return slices.ContainsFunc(slices.Concat(sets...), func(matcher any) bool {
		if not, ok := matcher.(*caddyhttp.MatchNot); ok {
			return looksAtFiles(not.MatcherSets)
		}
		_, isFile := matcher.(*fileserver.MatchFile)
		return isFile
	})
}

// replaceHandler changes a loaded route's handler. Caddy's compiled copies share the route's slices.
func replaceHandler(route caddyhttp.Route, i int, handler caddyhttp.MiddlewareHandler) {
	route.Handlers[i] = handler
	(*routeMiddleware.of(&route))[i] = func(next caddyhttp.Handler) caddyhttp.Handler {
		return caddyhttp.HandlerFunc(func(w http.ResponseWriter, r *http.Request) error { return handler.ServeHTTP(w, r, next) })
	}
}

// checkReplacingHandlers looks that a route which is already compiled runs a replaced handler.
func checkReplacingHandlers() error {
	route := caddyhttp.Route{Handlers: []caddyhttp.MiddlewareHandler{passOn{}}}
	if err := route.ProvisionHandlers(caddy.Context{}, nil); err != nil {
		return err
	}
	compiled := route.Compile(nothing)
	if len(*routeMiddleware.of(&route)) == 1 {
		replaceHandler(route, 0, failing{})
	}
	if !errors.Is(compiled.ServeHTTP(nil, new(http.Request)), errReplaced) {
		return errors.New("the handlers that pick files cannot be wrapped")
	}
	return nil
}

var errReplaced = errors.New("replaced")

type failing struct{}

func (failing) ServeHTTP(http.ResponseWriter, *http.Request, caddyhttp.Handler) error {
	return errReplaced
}

var nothing = caddyhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error { return nil })

type passOn struct{}

func (passOn) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	return next.ServeHTTP(w, r)
}

// hooked is what every hook has.
type hooked struct {
	handler      caddyhttp.MiddlewareHandler
	guard        FileGuard
	afterContent bool
}

// stripHook wraps handle_path and uri strip_prefix, so that a file can be named by its whole path.
type stripHook struct{ hooked }

func (h *stripHook) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	before := location.CaddyReading(r.URL.Path)
	if err := h.handler.ServeHTTP(w, r, nothing); err != nil {
		return err
	}
	if prefix, ok := strings.CutSuffix(before, strings.TrimPrefix(r.URL.Path, "/")); ok {
		h.guard.Stripped(r, strings.TrimSuffix(prefix, "/"))
	}
	return next.ServeHTTP(w, r)
}

// rewriteHook wraps try_files, and any other rewrite that depends on which files exist.
type rewriteHook struct{ hooked }

func (h *rewriteHook) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	if err := h.handler.ServeHTTP(w, r, nothing); err != nil {
		return err
	}
	return h.guard.ServeFile(w, r, File{Path: r.URL.Path, AfterContent: h.afterContent}, passOn{}, next)
}

// scriptHook wraps a FastCGI proxy, which runs /a.php for the path /a.php/more.
type scriptHook struct {
	hooked
	extensions []string
}

func (h *scriptHook) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	script := scriptOf(location.CaddyReading(r.URL.Path), h.extensions)
	return h.guard.ServeFile(w, r, File{Path: script, AfterContent: h.afterContent}, h.handler, next)
}

// scriptOf cuts a path after the first extension that it holds, in any letter case.
func scriptOf(path string, extensions []string) string {
	for _, extension := range extensions {
		for end := len(extension); end > 0 && end <= len(path); end++ {
			if strings.EqualFold(path[end-len(extension):end], extension) {
				return path[:end]
			}
		}
	}
	return path
}
