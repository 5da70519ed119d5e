package variables

import (
	"net"
	"net/netip"
	"strconv"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/forwarded"
)

// A request has up to three addresses. The socket's peer may send a PROXY header that gives
// Request.Peer, and if that is a trusted proxy, its X-Forwarded-For gives Request.Client.

func address(needs Needs, binary bool, get func(*Request) netip.Addr) part {
	return part{Uses: Uses{Needs: needs | NamesClient}, append: func(dst []byte, r *Request) []byte {
		return r.appendAddress(dst, get(r), r.key.grouping, binary)
	}}
}

// port is a variable for a port. It is empty where the port is 0, which means unknown.
func port(get func(*Request) uint16) part {
	return part{append: func(dst []byte, r *Request) []byte {
		if number := get(r); number != 0 {
			return strconv.AppendUint(dst, uint64(number), 10)
		}
		return dst
	}}
}

var peer = address(NeedsPeer, false, (*Request).Peer)

// remotePort is the port that goes with the client address. A proxy's header seldom has one.
func remotePort(r *Request) uint16 {
	client := r.Client()
	if peer := forwarded.Peer(r.HTTP); peer.Addr() == client {
		return peer.Port()
	}
	if server, ok := r.HTTP.Context().Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server); ok {
		for _, name := range server.ClientIPHeaders {
			for hop := range forwarded.Hops(r.HTTP.Header.Values(name)) {
				if hop.Addr() == client {
					return hop.Port()
				}
			}
		}
	}
	return 0
}

// ipAndPort returns the address of a TCP or UDP socket. For any other it is not valid.
func ipAndPort(socket net.Addr) netip.AddrPort {
	var found netip.AddrPort
	if ip, ok := socket.(interface{ AddrPort() netip.AddrPort }); ok {
		found = ip.AddrPort()
	}
	return netip.AddrPortFrom(canonical(found.Addr()), found.Port())
}

func socketPeer(r *Request) netip.AddrPort {
	if socket := forwarded.Socket(r.HTTP); socket != nil {
		return ipAndPort(socket.RemoteAddr())
	}
	return forwarded.Peer(r.HTTP)
}

func socketPeerAddress(r *Request) netip.Addr { return socketPeer(r).Addr() }

func socketPeerPort(r *Request) uint16 { return socketPeer(r).Port() }

// proxyProtocolAddress is empty without a PROXY header, as in nginx. In a key it is then the peer's
// address, so that a client cannot lift the limit by going around the proxy.
var proxyProtocolAddress = part{Uses: peer.Uses, append: func(dst []byte, r *Request) []byte {
	if !r.key.building && forwarded.Socket(r.HTTP) == nil {
		return dst
	}
	return peer.append(dst, r)
}}

func proxyProtocolPort(r *Request) uint16 {
	if forwarded.Socket(r.HTTP) == nil {
		return 0
	}
	return forwarded.Peer(r.HTTP).Port()
}

// socketLocal returns the address that we listen on, not the one in a PROXY header.
func socketLocal(r *Request) net.Addr {
	if socket := forwarded.Socket(r.HTTP); socket != nil {
		return socket.LocalAddr()
	}
	return LocalAddr(r.HTTP)
}

func appendServerAddress(dst []byte, r *Request) []byte {
	local := socketLocal(r)
	if _, ok := local.(*net.UnixAddr); ok {
		return append(dst, unixClient...)
	}
	return ipAndPort(local).Addr().AppendTo(dst)
}

func serverPort(r *Request) uint16 { return ipAndPort(socketLocal(r)).Port() }

var proxyAddForwardedFor = part{
	Uses: reads(NeedsClient|NeedsSecrecy|NamesClient, HeaderInput, "X-Forwarded-For"),
	append: func(dst []byte, r *Request) []byte {
		for _, line := range r.HTTP.Header["X-Forwarded-For"] {
			dst = append(r.appendSecret(dst, line), ", "...)
		}
		return r.appendAddress(dst, r.Client(), r.key.grouping, false)
	},
}
