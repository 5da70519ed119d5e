package nginxroute

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"
	"golang.org/x/net/http/httpguts"

	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/gateway"
)

func init() {
	caddy.RegisterModule(new(Upstream))
	for name := range protocols {
		httpcaddyfile.RegisterHandlerDirective("nginx_"+name, parseUpstream)
		httpcaddyfile.RegisterDirectiveOrder("nginx_"+name, httpcaddyfile.Before, "reverse_proxy")
	}
}

// A protocol holds the settings of one of nginx's upstream modules, such as proxy_hide_header.
type protocol struct {
	// gateway is nil for those that speak HTTP. Their fields are headers, and the others' parameters.
	gateway gateway.Protocol
	fields  setting[[]field]

	passHeaders, passBody, buffersBody       setting[bool]
	hidden, passed, ignored                  setting[words]
	connectTimeout, sendTimeout, readTimeout setting[time.Duration]
	limitRate                                setting[text]
}

var protocols = map[string]*protocol{
	"proxy":   defineProtocol("proxy", nil),
	"grpc":    defineProtocol("grpc", nil),
	"fastcgi": defineProtocol("fastcgi", gateway.FastCGI),
	"uwsgi":   defineProtocol("uwsgi", gateway.UWSGI),
	"scgi":    defineProtocol("scgi", gateway.SCGI),
}

func defineProtocol(name string, speaks gateway.Protocol) *protocol {
	p := &protocol{
		gateway:     speaks,
		passHeaders: defineFlag(name+"_pass_request_headers", true),
		passBody:    defineFlag(name+"_pass_request_body", true),
		buffersBody: defineFlag(name+"_request_buffering", name != "grpc"),
		hidden:      defineWords(name + "_hide_header"),
		passed:      defineWords(name + "_pass_header"),
		ignored:     defineWords(name + "_ignore_headers"),
		readTimeout: defineValue(name+"_read_timeout", time.Minute, (*compiler).duration),
		limitRate:   defineValue(name+"_limit_rate", nil, (*compiler).text),
	}
	if speaks == nil { // reverse_proxy's transport has the other time-outs
		p.fields = defineList(name+"_set_header", 2, 2, (*compiler).header)
		return p
	}
	p.fields = defineParams(name)
	p.connectTimeout = defineValue(name+"_connect_timeout", time.Minute, (*compiler).duration)
	p.sendTimeout = defineValue(name+"_send_timeout", time.Minute, (*compiler).duration)
	return p
}

var (
	proxyMethod = defineValue("proxy_method", nil, (*compiler).text)
	proxyBody   = defineValue("proxy_set_body", nil, (*compiler).text)
)

// Upstream makes the reverse_proxy that follows it act as nginx's proxy_pass, or one of its like.
// It builds the backend's request from the settings in force, and edits the backend's response.
type Upstream struct {
	// proxy, grpc, fastcgi, uwsgi or scgi. The last three need the transport nginx_cgi.
	Protocol string `json:"protocol"`
	// $proxy_host, if it is not the address that reverse_proxy dials.
	Host string `json:"host,omitempty"`
	// The backend's whole URI, or with strip what takes the place of that prefix.
	URI   string `json:"uri,omitempty"`
	Strip string `json:"strip,omitempty"`

	protocol  *protocol
	host, uri text
	logger    *zap.Logger
}

// CaddyModule returns the Caddy module information.
func (*Upstream) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.nginx_upstream", New: func() caddy.Module { return new(Upstream) }}
}

// Provision compiles the texts.
func (u *Upstream) Provision(ctx caddy.Context) error {
	if u.protocol = protocols[u.Protocol]; u.protocol == nil {
		return fmt.Errorf("unknown protocol %q; use proxy, grpc, fastcgi, uwsgi or scgi", u.Protocol)
	}
	u.logger = ctx.Logger()
	return compileWith(ctx, func(c *compiler) { u.host, u.uri = c.text(u.Host), c.text(u.URI) })
}

// complain logs what a FastCGI program wrote to its standard error, as nginx's error log does.
func (u *Upstream) complain(message string) {
	u.logger.Warn("the backend reported a fault", zap.String("message", message))
}

// upstreamCall is one request's call to a backend.
type upstreamCall struct {
	*Upstream
	host   string
	params []gateway.Param
	// keepsLocation is set if the client gets the backend's own Location header.
	keepsLocation bool
}

func (c *upstreamCall) port() string {
	_, port, _ := net.SplitHostPort(c.host)
	return cmp.Or(port, "80")
}

var hostAndPort = regexp.MustCompile(`^(?:[\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?$`)

// address returns $proxy_host for reverse_proxy to dial. It is empty if a variable has put anything
// else there, which Caddy could take for a socket's path.
func (c *upstreamCall) address(usualPort string) string {
	switch parts := hostAndPort.FindStringSubmatch(c.host); {
	case parts == nil:
		return ""
	case parts[1] == "":
		return c.host + ":" + usualPort
	}
	return c.host
}

// ServeHTTP passes a copy of the request on, so that variables keep the client's values.
func (u *Upstream) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	req, err := needRequest(r)
	if err != nil {
		return err
	}
	req.upstream = &upstreamCall{Upstream: u, host: u.host.value(req)}
	ctx, cancel := context.WithCancelCause(r.Context())
	defer cancel(nil)
	writer := newUpstreamWriter(w, req, cancel)
	defer writer.timeout.stop()
	out := r.WithContext(writer.watch(ctx))
	if err := u.build(out, req); err != nil {
		return err
	}
	// reverse_proxy leaves the X-Forwarded headers be only for a trusted peer on a Unix socket.
	out.RemoteAddr, req.vars[caddyhttp.TrustedProxyVarKey] = "@", true
	err = writer.proxy(out, next)
	switch {
	case writer.accelRedirect != "":
		return req.followAccelRedirect(writer.ResponseWriter, writer.accelRedirect)
	case errors.As(err, new(*http.MaxBytesError)):
		return req.refuseBody()
	case engine.StatusOf(err) == http.StatusServiceUnavailable && strings.HasSuffix(err.Error(), "no upstreams available"):
		return caddyhttp.Error(http.StatusBadGateway, errors.New("no upstreams available"))
	}
	return err
}

// build makes out the request that nginx would send.
func (u *Upstream) build(out *http.Request, req *request) (err error) {
	p, isProxy := u.protocol, u.Protocol == "proxy"
	if isWebSocketOverConnect(out) { // its body is the connection
		out.Header, out.URL = u.headers(out, req), u.target(req)
		out.Header[":protocol"] = req.http.Header[":protocol"]
		return nil
	}
	if req.isAuthCheck && p.gateway == nil {
		out.Method = http.MethodGet
	}
	if method := proxyMethod.of(req); isProxy && method != nil {
		out.Method = method.value(req)
	}
	// A gateway must be told the body's length first.
	if out.Body, out.ContentLength, err = req.bodyForBackend(p.buffersBody.of(req) || p.gateway != nil && out.ContentLength < 0); err != nil {
		return err
	}
	if body := proxyBody.of(req); isProxy && body != nil {
		out.Body, out.ContentLength = bodyOf(body.value(req))
	} else if !p.passBody.of(req) {
		out.Body, out.ContentLength = http.NoBody, 0
	}
	if out.ContentLength >= 0 {
		out.TransferEncoding, out.Trailer = nil, nil
	}
	if p.gateway != nil && req.fileName() == "" { // the script would be outside its alias
		return fileError(fs.ErrNotExist)
	}
	if p.gateway != nil {
		req.upstream.params, out.Header = req.params(p, out.ContentLength), http.Header{}
		return nil
	}
	out.Header, out.URL = u.headers(out, req), u.target(req)
	return nil
}

// headers returns the backend's headers, and sets out's Host.
func (u *Upstream) headers(out *http.Request, req *request) http.Header {
	header, fields := http.Header{}, u.protocol.fields.of(req)
	if u.protocol.passHeaders.of(req) {
		header = req.http.Header.Clone()
	}
	for _, name := range []string{"Connection", "Upgrade", "Expect", "Keep-Alive", "Content-Length"} {
		delete(header, name)
	}
	for _, set := range fields {
		delete(header, set.name)
	}
	for _, set := range fields {
		// A decoded variable such as $uri may hold a line break.
		if value := strings.Map(escapeControl, set.value.value(req)); value != "" {
			header[set.name] = append(header[set.name], value)
		}
	}
	out.Host = cmp.Or(header.Get("Host"), req.upstream.host, out.Host)
	// reverse_proxy removes any header that Connection names, and a client may have chosen its value.
	upgrades := httpguts.HeaderValuesContainsToken(header["Connection"], "upgrade")
	for _, name := range []string{"Host", "Connection", "Content-Length"} {
		delete(header, name)
	}
	if upgrades {
		header["Connection"] = []string{"Upgrade"}
	}
	if out.ContentLength > 0 {
		header["Content-Length"] = []string{strconv.FormatInt(out.ContentLength, 10)}
	}
	for _, name := range []string{"X-Forwarded-For", "X-Forwarded-Proto", "X-Forwarded-Host"} {
		if header.Get(name) == "" {
			header[name] = nil // or reverse_proxy would add its own
		}
	}
	return header
}

func escapeControl(r rune) rune {
	if r < ' ' && r != '\t' || r == 0x7f {
		return ' '
	}
	return r
}

// target returns the backend's URI.
func (u *Upstream) target(req *request) *url.URL {
	own := req.http.URL
	uri := u.uri.value(req)
	sent, _ := req.variable("request_uri")
	switch {
	case u.Strip != "":
		uri += escapeBytes(strings.TrimPrefix(req.uri(), u.Strip), unsafeInPath)
	case uri != "":
		return parseTarget(uri)
	case own.Path == req.firstPath:
		uri, _, _ = strings.Cut(sent, "?")
	default:
		uri = escapeBytes(req.uriForBackend(), unsafeInPath)
	}
	if own.RawQuery != "" || own.ForceQuery && strings.HasSuffix(sent, "?") && u.Strip == "" {
		uri += "?" + own.RawQuery
	}
	return parseTarget(uri)
}

// parseTarget returns a URL that Go sends as uri, with only what cannot be in a request line escaped.
func parseTarget(uri string) *url.URL {
	raw, query, hasQuery := strings.Cut(escapeBytes(uri, ""), "?")
	if !strings.HasPrefix(raw, "/") {
		raw = "/" + raw
	}
	target := &url.URL{Path: raw, RawPath: raw, RawQuery: query, ForceQuery: hasQuery && query == ""}
	if decoded, err := url.PathUnescape(raw); err == nil {
		target.Path = decoded
	}
	if target.EscapedPath() != raw { // Go would escape it all anew, and lose a %2F
		target.RawPath = escapeBytes(raw, strings.Replace(unsafeInPath, "%", "", 1))
	}
	return target
}

// parseUpstream reads "nginx_proxy [host=NAME] [strip=PREFIX] [uri=URI]", and its like.
func parseUpstream(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
	h.Next()
	name := h.Val()
	u := &Upstream{Protocol: strings.TrimPrefix(name, "nginx_")}
	fields := map[string]*string{"host": &u.Host, "uri": &u.URI, "strip": &u.Strip}
	for _, arg := range h.RemainingArgs() {
		key, value, _ := strings.Cut(arg, "=")
		if fields[key] == nil || value == "" {
			return nil, h.Errf("unexpected %q; write: %s [host=NAME] [strip=PREFIX] [uri=URI]", arg, name)
		}
		*fields[key] = value
	}
	if h.NextBlock(0) {
		return nil, h.Errf("%s takes no block; its settings go in an nginx block", name)
	}
	return u, nil
}

// Interface guards
var (
	_ caddy.Provisioner           = (*Upstream)(nil)
	_ caddyhttp.MiddlewareHandler = (*Upstream)(nil)
)
