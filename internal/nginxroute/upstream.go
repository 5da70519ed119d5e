package nginxroute

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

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

// logStderr logs what a FastCGI program wrote to its standard error, as nginx's error log does.
func (u *Upstream) logStderr(message string) {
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
