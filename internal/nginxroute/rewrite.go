package nginxroute

import (
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
)

func init() {
	caddy.RegisterModule(Rewrite{})
	httpcaddyfile.RegisterHandlerDirective("nginx_rewrite", func(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
		var re Rewrite
		h.Next()
		if !h.AllArgs(&re.URI) {
			return nil, h.Err("write: nginx_rewrite MATCHER URI, with * to match every request")
		}
		return re, nil
	})
	httpcaddyfile.RegisterDirectiveOrder("nginx_rewrite", httpcaddyfile.After, "rewrite")
}

// Rewrite is Caddy's rewrite, but puts values into the query as they are, as nginx does.
type Rewrite struct {
	// The new path, the new query after a "?", or both.
	URI string `json:"uri"`
}

// CaddyModule returns the Caddy module information.
func (Rewrite) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.nginx_rewrite", New: func() caddy.Module { return new(Rewrite) }}
}

// ServeHTTP implements caddyhttp.MiddlewareHandler.
func (re Rewrite) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	re.apply(r)
	return next.ServeHTTP(w, r)
}

func (re Rewrite) apply(r *http.Request) {
	repl := caddycompat.Replacer(r)
	path, query, _ := strings.Cut(re.URI, "?")
	if query == "" { // a query that a value brings with it, as $request_uri does, must stay
		rewrite.Rewrite{URI: re.URI}.Rewrite(r, repl)
		return
	}
	query = escapeBytes(repl.ReplaceAll(query, ""), "#")
	rewrite.Rewrite{URI: path}.Rewrite(r, repl)
	r.URL.RawQuery = query
}

var _ caddyhttp.MiddlewareHandler = Rewrite{}
