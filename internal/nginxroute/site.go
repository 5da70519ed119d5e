// Package nginxroute has the Caddy modules that migrated sites need where Caddy's own differ from
// nginx.
//
// The nginx handler (site.go) keeps the settings in force for a request, and edits its response
// (response.go). The others read those settings: files.go finds files, upstream.go prepares a
// request for reverse_proxy, and auth.go checks passwords and asks an authentication service.
// matchlocation.go and reroute.go choose a location and choose again.
package nginxroute

import (
	"net/http"
	"net/netip"
	"net/url"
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
		b.engine.Exempt.AddProxies(trusted.contain)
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

// headerBuffers bounds a request's line and headers: each must fit one buffer, and all must fit all.
type headerBuffers struct{ count, size int64 }

var (
	largeHeaderBuffers = define("large_client_header_buffers", 2, 2, headerBuffers{4, 8 << 10}, func(c *compiler, _ headerBuffers, args []string) headerBuffers {
		return headerBuffers{min(c.size(args[0]), 1<<20), min(c.size(args[1]), 1<<40)}
	})
	// underscoresInHeaders holds for all sites on the port, since Caddy drops those headers before any route.
	underscoresInHeaders = defineFlag("underscores_in_headers", false)
	firstHeaderBuffer    = defineValue("client_header_buffer_size", 1<<10, (*compiler).size)
)

// checkHead returns the status with which nginx would refuse the request's line or headers, or 0.
func (req *request) checkHead() int {
	r := req.http
	buffers, first := largeHeaderBuffers.of(req), firstHeaderBuffer.of(req)
	line, longest, total := headSize(r)
	switch {
	case r.URL.Path == "*" || climbsAboveRoot(r.URL.Path) || strings.Contains(r.URL.Path, "\x00"): // app.Of has the rest checked
		return http.StatusBadRequest
	case r.Method == http.MethodTrace || r.Method == http.MethodConnect && !isWebSocketOverConnect(r):
		return http.StatusMethodNotAllowed
	case line > max(buffers.size, first):
		return http.StatusRequestURITooLong
	case longest > max(buffers.size, first) || total > first+buffers.count*buffers.size:
		return http.StatusBadRequest
	}
	return 0
}

// headSize measures a request as HTTP/1 writes it: its first line, its longest header, and all.
func headSize(r *http.Request) (line, longest, total int64) {
	const lineEnd = len("\r\n")
	line = int64(len(r.Method) + len(r.RequestURI) + len(r.Proto) + len("  ") + lineEnd)
	total = line + int64(len("Host: ")+len(r.Host)+2*lineEnd)
	for name, values := range r.Header {
		for _, value := range values {
			size := int64(len(name) + len(": ") + len(value) + lineEnd)
			total += size
			if name != "Cookie" || r.ProtoMajor == 1 { // Go has joined the cookies of later protocols
				longest = max(longest, size)
			}
		}
	}
	return line, longest, total
}

func isWebSocketOverConnect(r *http.Request) bool {
	return r.Method == http.MethodConnect && (r.Header.Get(":protocol") == "websocket" || r.Proto == "websocket")
}

// failure is what a request had when it ended in an error, for its error page.
type failure struct {
	header  http.Header
	url     url.URL
	resumed bool
}

// resumeAfterError gives handle_errors the URI that failed, where Caddy gives it the one first sent.
func (req *request) resumeAfterError() {
	if req.failed != nil && !req.failed.resumed {
		*req.http.URL, req.failed.resumed = req.failed.url, true
	}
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
