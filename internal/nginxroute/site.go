// Package nginxroute has the Caddy modules that migrated sites need where Caddy's own differ from
// nginx.
//
// The nginx handler (site.go) keeps the settings in force for a request, and edits its response
// (response.go). The others read those settings: files.go finds files, upstream.go wraps
// reverse_proxy, and auth.go checks passwords and asks an authentication service.
// matchlocation.go and reroute.go choose a location and choose again.
package nginxroute

import (
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/nginx"
)

func init() {
	caddy.RegisterModule(new(Block))
	httpcaddyfile.RegisterHandlerDirective("nginx", parseBlock)
	httpcaddyfile.RegisterDirectiveOrder("nginx", httpcaddyfile.After, "tracing")
}

// Block holds nginx's own lines for what Caddy has no exact equal of, such as add_header.
//
// The first block that a request meets is its site's. It refuses the requests that nginx would, and
// is where reroute goes back to. A later block is a location's: each of its directives replaces the
// site's lines of that name, until the request meets another block or is rerouted.
type Block struct {
	// The lines, as written.
	Lines []Line `json:"lines,omitempty"`

	settings settings
	engine   *engine.Engine
}

// CaddyModule returns the Caddy module information.
func (*Block) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.nginx", New: func() caddy.Module { return new(Block) }}
}

// Provision compiles the lines.
func (b *Block) Provision(ctx caddy.Context) error {
	runtime, err := app.Of(ctx)
	if err != nil {
		return err
	}
	b.engine = runtime.Engine
	if b.settings, err = compilerFor(b.engine).block(b.Lines); err != nil {
		return err
	}
	own := &request{site: b.settings}
	// A proxy must never be blocked, but a range of all addresses would exempt every client.
	trusted := proxies{ranges: slices.DeleteFunc(slices.Clone(realIPFrom.of(own).ranges), func(p netip.Prefix) bool { return p.Bits() == 0 })}
	if len(trusted.ranges) > 0 {
		b.engine.NeverBlocked.AddProxies(trusted.contain)
	}
	if server := caddycompat.ServerOf(ctx); server != nil && underscoresInHeaders.of(own) {
		return caddycompat.KeepUnderscoreHeaders(server)
	}
	return nil
}

func compilerFor(e *engine.Engine) *compiler {
	return &compiler{knows: func(name string) bool { return e.Variables.Named(name) != nil }}
}

// compileWith runs compile with the variables of the config that is being loaded.
func compileWith(ctx caddy.Context, compile func(*compiler)) error {
	runtime, err := app.Of(ctx)
	if err != nil {
		return err
	}
	c := compilerFor(runtime.Engine)
	compile(c)
	return c.err
}

// ServeHTTP puts the block's settings in force.
func (b *Block) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	if req := requestOf(r); req != nil {
		req.resumeAfterError()
		req.use(b.settings)
		if err := req.checkBodySize(); err != nil {
			return err
		}
		return req.respond(w, r, next)
	}
	return b.serveSite(w, r, next)
}

// serveSite serves a request for which b is the first block.
func (b *Block) serveSite(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	vars := caddycompat.Vars(r)
	if sent, chosenAgain := vars[sentHostVar].(string); chosenAgain {
		r = r.WithContext(r.Context()) // handle_errors must still find the site
		r.Host = sent
	} else if bare := withoutFinalDot(r.Host); bare != r.Host && caddycompat.ServerOf(r.Context()) != nil {
		// Caddy takes "example.com." for another name, and would skip that site's rules.
		vars[sentHostVar], r.Host = r.Host, bare
		return caddycompat.ServerOf(r.Context()).Routes.Compile(next).ServeHTTP(w, r.WithContext(caddycompat.ForgetRouteGroups(r.Context())))
	}
	req := new(request).begin(r, b.engine, b.settings)
	req.siteRoutes = next
	delete(vars, reroutePointVar) // this block takes the place of an earlier point with no name
	if status := req.checkHead(); status != 0 {
		// No error page gets such a request, since that could pass it to a backend.
		next = caddyhttp.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) error {
			w.WriteHeader(status)
			return nil
		})
	} else if endsInDotSegment(r.URL.Path) { // it names a folder, which not all of Caddy's handlers would see
		req.setPath(req.uri())
	}
	req.firstPath = r.URL.Path
	return req.respond(w, r, next)
}

const sentHostVar = "nginx.sent_host"

func withoutFinalDot(host string) string {
	return strings.Replace(strings.TrimSuffix(host, "."), ".:", ":", 1)
}

// parseBlock reads:
//
//	nginx {
//		DIRECTIVE ARGUMENT...
//	}
func parseBlock(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
	b := new(Block)
	h.Next()
	if h.NextArg() {
		return nil, h.Err("nginx takes only a block, with one of nginx's directives on each line")
	}
	for h.NextBlock(0) {
		line, err := readLine(h.Dispenser)
		if err != nil {
			return nil, err
		}
		b.Lines = append(b.Lines, line)
	}
	return b, CheckLines(b.Lines...)
}

// readLine reads the line that starts at the current token. It may end in nginx's semicolon.
func readLine(d *caddyfile.Dispenser) (Line, error) {
	line := Line{Name: d.Val(), At: nginx.Position{File: d.File(), Line: d.Line()}}
	tokens := d.RemainingArgsAsTokens()
	for i, token := range tokens {
		word, ends := strings.CutSuffix(token.Text, ";")
		switch {
		case token.Quoted():
			line.Args = append(line.Args, token.Text)
		case strings.HasPrefix(word, "'"):
			return line, line.At.Errorf("%s: a Caddyfile has no single quotes; write double quotes or backticks", line.Name)
		case ends && i < len(tokens)-1:
			return line, line.At.Errorf("%s: has more after its semicolon; write one directive on each line", line.Name)
		case word != "":
			line.Args = append(line.Args, word)
		}
	}
	return line, nil
}

// Interface guards
var (
	_ caddy.Provisioner           = (*Block)(nil)
	_ caddyhttp.MiddlewareHandler = (*Block)(nil)
)
