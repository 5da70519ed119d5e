package nginxroute

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/caddycompat"
)

func init() {
	caddy.RegisterModule(ReroutePoint{})
	caddy.RegisterModule(Reroute{})
	httpcaddyfile.RegisterHandlerDirective("reroute_point", parseReroutePoint)
	httpcaddyfile.RegisterHandlerDirective("reroute", parseReroute)
	httpcaddyfile.RegisterDirectiveOrder("reroute_point", httpcaddyfile.Before, "map")
	httpcaddyfile.RegisterDirectiveOrder("reroute", httpcaddyfile.After, "try_files")
}

const (
	// maxReroutes is nginx's bound on the internal redirects of one request.
	maxReroutes = 10

	rerouteCountVar = "reroute_count"
	reroutePointVar = "reroute_point."
	reroutedVar     = "rerouted"
)

// ReroutePoint marks the place in a route that Reroute sends a request back to, with the root that
// it had there. A site's nginx block is a point with no name. Like MatchLocation,
// it refuses ambiguous paths and offers the {location.*} placeholders.
type ReroutePoint struct {
	// Tells apart the points of a site that has several.
	Name string `json:"name,omitempty"`
}

// CaddyModule returns the Caddy module information.
func (ReroutePoint) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.reroute_point", New: func() caddy.Module { return new(ReroutePoint) }}
}

// Provision has the server's requests wait in a reload, as they do for our other modules.
func (ReroutePoint) Provision(ctx caddy.Context) error {
	_, err := app.Of(ctx)
	return err
}

// ServeHTTP remembers the handlers that follow, and runs them.
func (p ReroutePoint) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	if err := readPathAsNginx(r); err != nil {
		return err
	}
	vars := caddycompat.Vars(r)
	root, hasRoot := vars[rootVar]
	vars[reroutePointVar+p.Name] = caddyhttp.HandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		if hasRoot {
			caddycompat.Vars(r)[rootVar] = root
		}
		return next.ServeHTTP(w, r)
	})
	return next.ServeHTTP(w, r)
}

// Reroute is nginx's internal redirect: it rewrites a request and routes it again from a
// ReroutePoint that it has passed. It sets the variable "rerouted" to "yes". The eleventh
// reroute of a request fails with status 500.
type Reroute struct {
	// The new URI, as Caddy's rewrite takes it, or in a site with an nginx block as nginx_rewrite
	// does. If empty, the URI stays.
	URI string `json:"uri,omitempty"`

	// The name of the point to go back to.
	Point string `json:"point,omitempty"`

	// The status that replaces a successful one, for an error page. Placeholders are allowed.
	Status string `json:"status,omitempty"`
}

// CaddyModule returns the Caddy module information.
func (Reroute) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.reroute", New: func() caddy.Module { return new(Reroute) }}
}

// ServeHTTP routes the request again. It never calls the next handler.
func (re Reroute) ServeHTTP(w http.ResponseWriter, r *http.Request, _ caddyhttp.Handler) error {
	repl, req := caddycompat.Replacer(r), requestOf(r)
	if req != nil {
		if err := req.checkBodySize(); err != nil { // each location on the way has its say
			return err
		}
	}
	if re.Status != "" {
		status, err := strconv.Atoi(repl.ReplaceAll(re.Status, ""))
		if err != nil || status < 200 || status > 999 {
			return caddyhttp.Error(http.StatusInternalServerError, fmt.Errorf("reroute: %q is not a status", re.Status))
		}
		w = &pageWriter{ResponseWriter: w, status: status}
		r.Header.Del("Range") // the page goes out whole
	}
	return reroute(w, r, re.Point, func() {
		if req != nil {
			Rewrite{URI: re.URI}.apply(r)
		} else {
			rewrite.Rewrite{URI: re.URI}.Rewrite(r, repl)
		}
	})
}

// reroute changes a request's URI, and routes it again from the named point.
func reroute(w http.ResponseWriter, r *http.Request, name string, changeURI func()) error {
	vars, req := caddycompat.Vars(r), requestOf(r)
	point, passed := vars[reroutePointVar+name].(caddyhttp.Handler)
	if !passed && (name != "" || req == nil) {
		return caddyhttp.Error(http.StatusInternalServerError,
			fmt.Errorf("reroute: the request has not passed a line %q", strings.TrimSpace("reroute_point "+name)))
	}
	count, _ := vars[rerouteCountVar].(int)
	if count == maxReroutes {
		return caddyhttp.Error(http.StatusInternalServerError, errors.New("rewrite or internal redirection cycle"))
	}
	vars[rerouteCountVar], vars[reroutedVar] = count+1, "yes"
	changeURI()
	// The request starts afresh: it may take each handle again, and is no longer an error's.
	r = r.WithContext(context.WithValue(caddycompat.ForgetRouteGroups(r.Context()), caddyhttp.ErrorCtxKey, nil))
	if req == nil {
		return point.ServeHTTP(w, r)
	}
	if r.URL.Path == "" {
		return caddyhttp.Error(http.StatusInternalServerError, errors.New("the rewritten URI is empty"))
	}
	req.http = r
	req.use(nil)
	if passed {
		return point.ServeHTTP(w, r)
	}
	return req.respond(w, r, req.siteRoutes)
}

// pageWriter gives a successful response the status of the error that it is the page for.
type pageWriter struct {
	http.ResponseWriter
	status  int
	started bool
}

func (w *pageWriter) WriteHeader(status int) {
	w.started = status >= 200
	if status/100 == 2 {
		status = w.status
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *pageWriter) Write(body []byte) (int, error) {
	if !w.started {
		w.WriteHeader(http.StatusOK)
	}
	return w.ResponseWriter.Write(body)
}

func (w *pageWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// parseReroutePoint reads "reroute_point [NAME]".
func parseReroutePoint(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
	var point ReroutePoint
	h.Next()
	h.Args(&point.Name)
	if h.NextArg() || h.NextBlock(0) {
		return nil, h.Err("write: reroute_point [NAME]")
	}
	return point, nil
}

// parseReroute reads "reroute MATCHER [URI] [point=NAME] [status=CODE]".
func parseReroute(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
	var re Reroute
	h.Next()
	for i, arg := range h.RemainingArgs() {
		switch name, value, _ := strings.Cut(arg, "="); {
		case name == "point":
			re.Point = value
		case name == "status":
			re.Status = value
		case i == 0:
			re.URI = arg
		default:
			return nil, h.Errf("unexpected %q; write: reroute MATCHER [URI] [point=NAME] [status=CODE], with * to match every request", arg)
		}
	}
	if h.NextBlock(0) {
		return nil, h.Err("reroute takes no block")
	}
	return re, nil
}

// Interface guards
var (
	_ caddy.Provisioner           = ReroutePoint{}
	_ caddyhttp.MiddlewareHandler = ReroutePoint{}
	_ caddyhttp.MiddlewareHandler = Reroute{}
)
