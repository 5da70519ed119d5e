// Package transport limits what reverse_proxy sends: the limited transport, and the load balancing
// policy that steers by it.
package transport

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/observe"
	"github.com/caddylimits/caddy-limits/internal/outbound"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func init() { caddy.RegisterModule(new(Transport)) }

// Transport limits the requests that reverse_proxy sends, obeys upstreams that ask it to wait,
// retries, and stops calling upstreams that keep failing. It wraps another transport. Its own
// refusals are responses, with status 503 by default, since Caddy would count an error against
// the upstream.
type Transport struct {
	// limit_req, limit_window and limit_conn lines, and their settings. A zone declared here has
	// the upstream's address as its default key.
	Rules []config.Rule `json:"rules,omitempty"`
	// How upstreams that ask for a wait are obeyed.
	Pause Pause `json:"pause,omitzero"`
	// Repeat requests that fail. Default: never.
	Retry *Retry `json:"retry,omitempty"`
	// Refuse requests for an upstream that keeps failing. Default: never.
	Breaker *Breaker `json:"breaker,omitempty"`
	// The transport that sends the requests. Default: http.
	TransportRaw json.RawMessage `json:"transport,omitempty" caddy:"namespace=http.reverse_proxy.transport inline_key=protocol"`

	wrapped http.RoundTripper
	runtime *app.Runtime
	engine  *engine.Engine
	proxy   *reverseproxy.Handler
	fixed   map[*reverseproxy.Upstream]variables.Upstream // those without placeholders
	scope   *engine.Scope
	breaker outbound.Breaker
	tenancy tenancy
	log     *observe.Log
	// adapts is set if a line has adaptive=, and readsRequest if one depends on more than the upstream.
	adapts, readsRequest bool
}

// CaddyModule returns the Caddy module information.
func (*Transport) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.reverse_proxy.transport.limited", New: func() caddy.Module { return new(Transport) }}
}

// Provision compiles the rules and loads the wrapped transport.
func (t *Transport) Provision(ctx caddy.Context) (err error) {
	if t.runtime, err = app.Of(ctx); err != nil {
		return err
	}
	t.engine, t.proxy = t.runtime.Engine, proxyOf(ctx)
	if t.proxy == nil {
		return errors.New("the limited transport works only in reverse_proxy")
	}
	if err := t.complete(); err != nil {
		return err
	}
	if err := t.compile(ctx); err != nil {
		return err
	}
	if t.TransportRaw == nil {
		t.TransportRaw = json.RawMessage(`{"protocol":"http"}`)
	}
	loaded, err := ctx.LoadModule(t, "TransportRaw")
	if err != nil {
		return fmt.Errorf("loading the wrapped transport: %w", err)
	}
	t.wrapped, t.log = loaded.(http.RoundTripper), observe.NewLog(ctx.Logger())
	t.fixed = fixedUpstreams(t.proxy.Upstreams)
	t.warnOfPassiveChecks(ctx.Logger())
	t.runtime.AddUpstreams(t.upstreamStatuses)
	return nil
}

// proxyOf returns the reverse_proxy that a module in provision belongs to, or nil.
func proxyOf(ctx caddy.Context) *reverseproxy.Handler {
	for _, module := range slices.Backward(ctx.Modules()) {
		if proxy, ok := module.(*reverseproxy.Handler); ok {
			return proxy
		}
	}
	return nil
}

func (t *Transport) compile(ctx caddy.Context) (err error) {
	c := t.engine.Compiler(ctx)
	if t.scope, err = c.OutboundScope(t.Rules); err != nil {
		return err
	}
	lines := t.scope.Lines()
	if t.tenancy, err = compileTenancy(c, lines, &t.Pause); err != nil {
		return t.Pause.At.Errorf("pause: credential: %w", err)
	}
	t.adapts = slices.ContainsFunc(lines, (*engine.Line).Adapts)
	t.readsRequest = slices.ContainsFunc(lines, readsRequest)
	return c.CheckClientAddress()
}

// readsRequest reports whether an outbound line depends on more than the upstream.
func readsRequest(l *engine.Line) bool {
	return l.Zone.Declared.Key != engine.UpstreamKey || l.Tier != nil || l.Cost != nil
}

// Unwrap returns the transport that sends the requests.
func (t *Transport) Unwrap() http.RoundTripper { return t.wrapped }

// warnOfPassiveChecks points out health checks that cannot tell our refusals and waits from the upstream's.
func (t *Transport) warnOfPassiveChecks(logger *zap.Logger) {
	if t.proxy.HealthChecks == nil || t.proxy.HealthChecks.Passive == nil {
		return
	}
	passive := t.proxy.HealthChecks.Passive
	counted := func(status int) bool {
		return slices.ContainsFunc(passive.UnhealthyStatus, func(bad int) bool { return caddyhttp.StatusCodeMatches(status, bad) })
	}
	if passive.UnhealthyLatency > 0 || counted(http.StatusServiceUnavailable) || counted(t.scope.Settings.Kinds[zone.Req].Status) ||
		counted(t.scope.Settings.Kinds[zone.Window].Status) || counted(t.scope.Settings.Kinds[zone.Conn].Status) {
		logger.Warn("unhealthy_status and unhealthy_latency also count this transport's own refusals and waits " +
			"against the upstream; use breaker instead")
	}
}

// The rest of this file passes on each question that reverse_proxy may ask of a transport.

// TLSEnabled implements reverseproxy.TLSTransport.
func (t *Transport) TLSEnabled() bool {
	wrapped, ok := t.wrapped.(reverseproxy.TLSTransport)
	return ok && wrapped.TLSEnabled()
}

// EnableTLS implements reverseproxy.TLSTransport.
func (t *Transport) EnableTLS(base *reverseproxy.TLSConfig) error {
	wrapped, ok := t.wrapped.(reverseproxy.TLSTransport)
	if !ok {
		return fmt.Errorf("the upstreams are https://, but the transport %s has no TLS", caddy.GetModuleName(t.wrapped))
	}
	defer t.encodeWrapped()
	return wrapped.EnableTLS(base)
}

// EnableH2C implements reverseproxy.H2CTransport.
func (t *Transport) EnableH2C() error {
	wrapped, ok := t.wrapped.(reverseproxy.H2CTransport)
	if !ok {
		return nil // as Caddy does with such a transport
	}
	defer t.encodeWrapped()
	return wrapped.EnableH2C()
}

// ProxyProtocolEnabled implements reverseproxy.ProxyProtocolTransport.
func (t *Transport) ProxyProtocolEnabled() bool {
	wrapped, ok := t.wrapped.(reverseproxy.ProxyProtocolTransport)
	return ok && wrapped.ProxyProtocolEnabled()
}

// OverrideHealthCheckScheme implements reverseproxy.HealthCheckSchemeOverriderTransport.
func (t *Transport) OverrideHealthCheckScheme(base *url.URL, port string) {
	if wrapped, ok := t.wrapped.(reverseproxy.HealthCheckSchemeOverriderTransport); ok {
		wrapped.OverrideHealthCheckScheme(base, port)
	}
}

// RequiresContentLength implements reverseproxy.ContentLengthRequiredTransport.
func (t *Transport) RequiresContentLength() bool {
	wrapped, ok := t.wrapped.(reverseproxy.ContentLengthRequiredTransport)
	return ok && wrapped.RequiresContentLength()
}

// DefaultBufferSizes implements reverseproxy.BufferedTransport.
func (t *Transport) DefaultBufferSizes() (request, response int64) {
	if wrapped, ok := t.wrapped.(reverseproxy.BufferedTransport); ok {
		return wrapped.DefaultBufferSizes()
	}
	return 0, 0
}

// RequestHeaderOps implements reverseproxy.RequestHeaderOpsTransport.
func (t *Transport) RequestHeaderOps() *headers.HeaderOps {
	if wrapped, ok := t.wrapped.(reverseproxy.RequestHeaderOpsTransport); ok {
		return wrapped.RequestHeaderOps()
	}
	return nil
}

// Interface guards
var (
	_ caddy.Provisioner                                = (*Transport)(nil)
	_ caddyfile.Unmarshaler                            = (*Transport)(nil)
	_ http.RoundTripper                                = (*Transport)(nil)
	_ reverseproxy.TLSTransport                        = (*Transport)(nil)
	_ reverseproxy.H2CTransport                        = (*Transport)(nil)
	_ reverseproxy.ProxyProtocolTransport              = (*Transport)(nil)
	_ reverseproxy.HealthCheckSchemeOverriderTransport = (*Transport)(nil)
	_ reverseproxy.ContentLengthRequiredTransport      = (*Transport)(nil)
	_ reverseproxy.BufferedTransport                   = (*Transport)(nil)
	_ reverseproxy.RequestHeaderOpsTransport           = (*Transport)(nil)
)
