package limits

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

	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/outbound"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func init() { caddy.RegisterModule(new(Transport)) }

// upstreamKey is the default key of a transport's zones.
const upstreamKey = "$upstream_addr"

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

	wrapped  http.RoundTripper
	app      *App
	proxy    *reverseproxy.Handler
	fixed    map[*reverseproxy.Upstream]variables.Upstream // those without placeholders
	scope    *scope
	breaker  outbound.Breaker
	tenancy  tenancy
	reporter *reporter
	// adapts is set if a line has adaptive=, and readsRequest if one depends on more than the upstream.
	adapts, readsRequest bool
}

// CaddyModule returns the Caddy module information.
func (*Transport) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.reverse_proxy.transport.limited", New: func() caddy.Module { return new(Transport) }}
}

// Provision compiles the rules and loads the wrapped transport.
func (t *Transport) Provision(ctx caddy.Context) (err error) {
	if t.app, err = appOf(ctx); err != nil {
		return err
	}
	if t.proxy = proxyOf(ctx); t.proxy == nil {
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
	t.wrapped, t.reporter = loaded.(http.RoundTripper), newReporter(ctx.Logger())
	t.fixed = fixedUpstreams(t.proxy.Upstreams)
	t.warnOfPassiveChecks()
	t.app.upstreams = append(t.app.upstreams, t.upstreamStatuses)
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
	// The global block's statuses and dry runs are about clients. Only its log levels carry over.
	outer := &scope{settings: defaultSettings}
	for kind := range outer.settings.kinds {
		outer.settings.kinds[kind].status = http.StatusServiceUnavailable
		outer.settings.kinds[kind].logLevel = t.app.inherited.settings.kinds[kind].logLevel
	}
	c := compiler{app: t.app, ctx: ctx, defaultKey: upstreamKey, outbound: true}
	if t.scope, _, err = c.block(t.Rules, config.Outbound, outer); err != nil {
		return err
	}
	lines := slices.Concat(t.scope.rates, t.scope.conns)
	if t.tenancy, err = c.tenancy(lines, &t.Pause); err != nil {
		return t.Pause.At.Errorf("pause: credential: %w", err)
	}
	t.adapts = slices.ContainsFunc(lines, (*line).adapts)
	t.readsRequest = slices.ContainsFunc(lines, (*line).readsRequest)
	return checkAddressIsSound(ctx, c.clientAt)
}

// warnOfPassiveChecks points out health checks that cannot tell our refusals and waits from the upstream's.
func (t *Transport) warnOfPassiveChecks() {
	if t.proxy.HealthChecks == nil || t.proxy.HealthChecks.Passive == nil {
		return
	}
	passive := t.proxy.HealthChecks.Passive
	counted := func(status int) bool {
		return slices.ContainsFunc(passive.UnhealthyStatus, func(bad int) bool { return caddyhttp.StatusCodeMatches(status, bad) })
	}
	if passive.UnhealthyLatency > 0 || counted(http.StatusServiceUnavailable) || counted(t.scope.settings.kinds[zone.Req].status) ||
		counted(t.scope.settings.kinds[zone.Window].status) || counted(t.scope.settings.kinds[zone.Conn].status) {
		t.reporter.logger.Warn("unhealthy_status and unhealthy_latency also count this transport's own refusals and waits " +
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

// readsRequest reports whether an outbound line depends on more than the upstream.
func (l *line) readsRequest() bool {
	return l.zone.declared.Key != upstreamKey || l.tier != nil || l.cost != nil
}
