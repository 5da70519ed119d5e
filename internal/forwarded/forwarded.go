// Package forwarded reads what proxies say of a request's origin: headers such as X-Forwarded-For,
// and the PROXY protocol. It reads addresses as nginx's realip module does.
package forwarded

import (
	"iter"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
)

// Hops yields the entries in the lines of a header such as X-Forwarded-For, from right to left.
// An entry without a port has port 0, and one that is not an address is not valid.
func Hops(lines []string) iter.Seq[netip.AddrPort] {
	return func(yield func(netip.AddrPort) bool) {
		for _, line := range slices.Backward(lines) {
			for more := true; more; more = strings.TrimRight(line, ", ") != "" {
				line = strings.TrimRight(line, ", ")
				start := max(strings.LastIndexByte(line, ','), strings.LastIndexByte(line, ' ')) + 1
				if !yield(parseHop(line[start:])) {
					return
				}
				line = line[:start]
			}
		}
	}
}

// parseHop reads 192.0.2.1, 192.0.2.1:80, 2001:db8::1, [2001:db8::1] or [2001:db8::1]:80.
func parseHop(text string) netip.AddrPort {
	host, port, hasPort := text, "", false
	if rest, bracketed := strings.CutPrefix(text, "["); bracketed {
		var closed bool
		if host, rest, closed = strings.Cut(rest, "]"); !closed || !strings.Contains(host, ":") {
			return netip.AddrPort{}
		}
		if port, hasPort = strings.CutPrefix(rest, ":"); !hasPort && rest != "" {
			return netip.AddrPort{}
		}
	} else if strings.Count(text, ":") == 1 {
		host, port, hasPort = strings.Cut(text, ":")
	}
	address, ok := addrlist.ParseAddr(host)
	var number uint64
	if ok && hasPort {
		var err error
		number, err = strconv.ParseUint(port, 10, 16)
		ok = err == nil && number > 0
	}
	if !ok {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(address, uint16(number))
}

// Client returns the rightmost address in the lines that is not a trusted proxy's. An entry that
// is no address ends the search, since all to its left may be the client's own text. The result is
// then the last address passed, or not valid if there was none. allTrusted reports that the lines
// ran out, in which case the result is the leftmost address.
func Client(lines []string, trusted func(netip.Addr) bool) (client netip.Addr, allTrusted bool) {
	for hop := range Hops(lines) {
		if !hop.IsValid() {
			return client, false
		}
		client = hop.Addr()
		if !trusted(client) {
			return client, false
		}
	}
	return client, true
}

// sharedAddressSpace is RFC 6598's range, which cloud load balancers and overlay networks use.
var sharedAddressSpace = netip.MustParsePrefix("100.64.0.0/10")

// FromUndeclaredProxy reports whether the request seems to have come through a proxy that is not in
// trusted_proxies: it has a proxy's header, and comes from a private address or a Unix socket. The
// client address is then the proxy's. vars is Caddy's table of the request's variables.
func FromUndeclaredProxy(r *http.Request, vars map[string]any) bool {
	if vars[caddyhttp.TrustedProxyVarKey] == true {
		return false
	}
	if r.Header["X-Forwarded-For"] == nil && r.Header["X-Real-Ip"] == nil && r.Header["Forwarded"] == nil {
		return false
	}
	text, _ := vars[caddyhttp.ClientIPVarKey].(string)
	client, _ := addrlist.ParseAddr(text)
	peer := Peer(r).Addr()
	if client != peer { // a handler may have read the header
		return false
	}
	return !peer.IsValid() || peer.IsPrivate() || peer.IsLoopback() || peer.IsLinkLocalUnicast() || sharedAddressSpace.Contains(peer)
}

// Peer returns the address that the request comes from, before any header is read. Behind the PROXY
// protocol that is the client's. It is not valid on a Unix socket.
func Peer(r *http.Request) netip.AddrPort {
	if !strings.Contains(r.RemoteAddr, ":") { // parsing would allocate an error
		return netip.AddrPort{}
	}
	peer, _ := netip.ParseAddrPort(r.RemoteAddr)
	return netip.AddrPortFrom(peer.Addr().Unmap().WithZone(""), peer.Port())
}
