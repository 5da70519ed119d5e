package limits

import (
	"encoding/json"
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/quic-go/quic-go"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/connlimit"
	"github.com/caddylimits/caddy-limits/internal/observe"
)

func init() { caddy.RegisterModule(ConnectionLimit{}) }

// ConnectionLimit is a listener wrapper that caps the connections open on each
// listening socket, and closes further ones before any request. It stands before
// the tls wrapper, and after proxy_protocol. It also caps the server's HTTP/3
// sockets, and Caddy's own server that redirects HTTP to it.
type ConnectionLimit struct {
	// The most connections in all. 0 sets no cap.
	Total int64 `json:"total,omitempty"`

	// The most connections from one IPv4 address or IPv6 /64. 0 sets no cap.
	PerAddress int64 `json:"per_address,omitempty"`

	counts *connlimit.Counts
	log    *observe.Log
}

// CaddyModule returns the Caddy module information.
func (ConnectionLimit) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "caddy.listeners.limit_connections",
		New: func() caddy.Module { return new(ConnectionLimit) },
	}
}

// UnmarshalCaddyfile reads
//
//	limit_connections [total=N] [per_address=N]
func (c *ConnectionLimit) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	statements, err := caddycompat.StatementsOf(d.NextSegment())
	if err != nil {
		return err
	}
	line := statements[0]
	if len(statements) > 1 || len(line.Block) > 0 {
		return line.Errorf("takes only total=N and per_address=N, on a line of its own")
	}
	params := config.Params{"total=": config.PositiveParam(&c.Total), "per_address=": config.PositiveParam(&c.PerAddress)}
	if err = params.Read(line.Args); err == nil {
		err = c.check()
	}
	if err != nil {
		return line.Errorf("%w", err)
	}
	return nil
}

func (c *ConnectionLimit) check() error {
	switch {
	case c.Total < 0 || c.PerAddress < 0:
		return errors.New("total and per_address cannot be negative")
	case c.Total == 0 && c.PerAddress == 0:
		return errors.New("sets no limit; give total=N, per_address=N or both")
	}
	return nil
}

// Provision checks the limits and the wrapper's place among the server's others.
func (c *ConnectionLimit) Provision(ctx caddy.Context) error {
	if err := c.check(); err != nil {
		return err
	}
	runtime, err := app.Of(ctx)
	if err != nil {
		return err
	}
	c.counts, c.log = &runtime.Process.Connections, observe.NewLog(ctx.Logger())
	httpApp, server := caddycompat.HTTPAppOf(ctx), caddycompat.ServerOf(ctx)
	if httpApp == nil || server == nil {
		return nil
	}
	runtime.Engine.Servers.Hook(httpApp, server, caddycompat.Hooks{QUIC: func(conn *quic.Conn) {
		socket := udpSocket(server, conn.LocalAddr())
		c.limits(socket).AdmitQUIC(conn, socket, c.counts)
	}})
	// The server for redirects reads no PROXY header, so there a load balancer is the peer.
	proxies := proxyProtocolPeers(server)
	runtime.LimitRedirects(httpApp, server, func(listener net.Listener) net.Listener {
		limits := c.limits(listener.Addr().String())
		limits.Proxies = proxies
		return limits.Wrap(listener, c.counts)
	})
	return c.checkOrder(server, ctx.Logger())
}

// udpSocket names the socket that a connection came to. One that listens on all of the machine's
// addresses gives each connection the address that the client used.
func udpSocket(server *caddyhttp.Server, local net.Addr) string {
	if slices.Contains(server.Listen, local.String()) {
		return local.String()
	}
	_, port, _ := net.SplitHostPort(local.String())
	return ":" + port
}

// proxyProtocolPeers returns the networks that the server's proxy_protocol wrapper allows.
func proxyProtocolPeers(server *caddyhttp.Server) []netip.Prefix {
	var wrapper struct{ Allow []netip.Prefix }
	if i := slices.Index(caddycompat.WrapperNames(server), "proxy_protocol"); i >= 0 {
		_ = json.Unmarshal(server.ListenerWrappersRaw[i], &wrapper) // Caddy reports a fault when it loads the wrapper
	}
	return wrapper.Allow
}

func (c *ConnectionLimit) checkOrder(server *caddyhttp.Server, logger *zap.Logger) error {
	wrappers := caddycompat.WrapperNames(server)
	name := c.CaddyModule().ID.Name()
	later := wrappers[slices.Index(wrappers, name)+1:]
	switch {
	case slices.Contains(later, name):
		return errors.New("it stands twice in listener_wrappers; put total=N and per_address=N on one line")
	case len(server.TLSConnPolicies) > 0 && !slices.Contains(later, "tls"):
		// With no tls line, Caddy puts every wrapper after TLS.
		return errors.New(`it must come before TLS; in listener_wrappers, write the line "tls" after it`)
	case c.PerAddress > 0 && slices.Contains(later, "proxy_protocol"):
		logger.Warn("limit_connections stands before proxy_protocol, so per_address counts the proxy and not its clients; swap the two lines")
	}
	return nil
}

// WrapListener applies the limits to a listener.
func (c *ConnectionLimit) WrapListener(listener net.Listener) net.Listener {
	return c.limits(listener.Addr().String()).Wrap(listener, c.counts)
}

func (c *ConnectionLimit) limits(socket string) connlimit.Limits {
	refused := func(limit string, peer net.Addr) {
		entry := c.log.Line(zap.ErrorLevel, "limiting connections", clock.Now())
		if entry == nil {
			return
		}
		client := zap.Skip()
		if address := connlimit.AddressOf(peer); address.IsValid() {
			client = zap.Stringer("client_ip", address)
		}
		entry.Write(zap.String("limit", limit), zap.String("listener", socket), client)
	}
	return connlimit.Limits{Total: c.Total, PerAddress: c.PerAddress, Refused: refused}
}

var (
	_ caddy.ListenerWrapper = (*ConnectionLimit)(nil)
	_ caddy.Provisioner     = (*ConnectionLimit)(nil)
	_ caddyfile.Unmarshaler = (*ConnectionLimit)(nil)
)
