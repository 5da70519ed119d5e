package caddycompat

import (
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// HookUnguarded is Hook for a server that may have no limits of its own, and whose requests are
// therefore left as Caddy takes them. Any module may call it, a listener wrapper included.
func (s *Servers) HookUnguarded(ctx caddy.Context, app *caddyhttp.App, server *caddyhttp.Server, hooks Hooks) {
	s.attach(app, server)
	s.hooks[server] = append(s.hooks[server], hooks)
	if server == ServerOf(ctx) && isLoadingWrapper(ctx) {
		// Caddy is reading the written list, so that must not change. Our wrappers see to it that it names tls.
		insertWrapper(server, hooks.Listener)
	} else {
		wrapListenersFirst(server, hooks.Listener)
	}
}

func isLoadingWrapper(ctx caddy.Context) bool {
	return slices.ContainsFunc(ctx.Modules(), func(module caddy.Module) bool {
		return strings.HasPrefix(string(module.CaddyModule().ID), "caddy.listeners.")
	})
}

type packetWrapperFunc func(net.PacketConn) net.PacketConn

func (f packetWrapperFunc) WrapPacketConn(socket net.PacketConn) net.PacketConn { return f(socket) }

// WrapPackets wraps the server's HTTP/3 sockets, unless the config does so itself. Caddy keeps a
// socket through reloads, with the wrapper of the config that opened it.
func WrapPackets(server *caddyhttp.Server, wrap func(net.PacketConn) net.PacketConn) {
	if loaded := packetWrappers.of(server); len(*loaded) == 0 && len(server.PacketConnWrappersRaw) == 0 {
		*loaded = append(*loaded, packetWrapperFunc(wrap))
	}
}

// ProxiesOf returns a test for the addresses in a server's trusted_proxies, and those from which it
// takes the PROXY protocol. The test may be used once the config has been provisioned.
func ProxiesOf(server *caddyhttp.Server) func(netip.Addr) bool {
	var networks []netip.Prefix
	for _, wrapper := range proxyProtocols(server) {
		for _, text := range wrapper.Allow {
			if network, err := netip.ParsePrefix(text); err == nil { // Caddy reports a fault
				networks = append(networks, network)
			}
		}
	}
	noRequest := &http.Request{Header: http.Header{}}
	return func(address netip.Addr) bool {
		return IsTrustedProxy(server, noRequest, address) ||
			slices.ContainsFunc(networks, func(network netip.Prefix) bool { return network.Contains(address) })
	}
}
