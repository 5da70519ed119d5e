package probe

import (
	"encoding/base64"
	"net/netip"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

var stranger = netip.MustParseAddr("198.51.100.77")

// mostEntries bounds the lines of one access list or table for which requests are made.
const mostEntries = 20_000

// span reads an address, a CIDR range, or a geo's first-last range.
func span(text string) (first, last netip.Addr, ok bool) {
	if from, to, isSpan := strings.Cut(text, "-"); isSpan {
		first, _ = netip.ParseAddr(from)
		last, _ = netip.ParseAddr(to)
		return first, last, first.IsValid() && last.IsValid()
	}
	prefix, ok := nginxconf.ParseRange(text)
	if !ok {
		return first, last, false
	}
	bytes := prefix.Addr().AsSlice()
	for bit := prefix.Bits(); bit < len(bytes)*8; bit++ {
		bytes[bit/8] |= 0x80 >> (bit % 8)
	}
	last, _ = netip.AddrFromSlice(bytes)
	return prefix.Addr(), last, true
}

// edges returns a range's first and last address, and with outside set also their neighbours.
func edges(text string, outside bool) []netip.Addr {
	first, last, ok := span(text)
	if !ok {
		return nil
	}
	list := slices.Compact([]netip.Addr{first, last})
	if outside {
		list = append(list, first.Prev(), last.Next())
	}
	// No connection comes from the others.
	return slices.DeleteFunc(list, func(a netip.Addr) bool { return !a.IsValid() || a.IsUnspecified() || a.Is4In6() })
}

func contains(line *nginxconf.Node, addr netip.Addr) bool {
	prefix, _ := nginxconf.ParseRange(line.Arg(0))
	return line.Arg(0) == "all" || prefix.Contains(addr)
}

// admitted gives a request an address and a password that its place accepts, if there are any.
func (p *Plan) admitted(r Request) Request {
	rules := r.Place.Inherited("allow", "deny")
	candidates := []netip.Addr{stranger}
	for _, rule := range rules {
		if rule.Name == "allow" && len(candidates) < 50 {
			candidates = append(candidates, edges(rule.Arg(0), false)...)
		}
	}
	r.Client = candidates[max(0, slices.IndexFunc(candidates, func(addr netip.Addr) bool {
		i := slices.IndexFunc(rules, func(rule *nginxconf.Node) bool { return contains(rule, addr) })
		return i < 0 || rules[i].Name == "allow"
	}))]
	if users := p.users(r.Place); users != nil {
		r = r.withUser(users[0], sandbox.Password)
	}
	if r.Socket.ProxyProtocol && realIPHeader(r.Place) == "proxy_protocol" {
		r.Balancer = trustedProxy(r.Place)
	}
	return r
}

func (r Request) withUser(user, password string) Request {
	return r.WithHeader("Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user+":"+password)))
}

func (p *Plan) users(place *nginxconf.Node) []string {
	file := place.Inherited("auth_basic_user_file")
	if file == nil || place.Value("auth_basic", "off") == "off" {
		return nil
	}
	users, _ := sandbox.Users(p.config.Resolve(file[0].Arg(0))) // with no file, nginx admits nobody
	return users
}

func (p *Plan) passwords(usual Request) {
	users := p.users(usual.Place)
	for _, user := range thin(users, 20) {
		p.add(usual.withUser(user, sandbox.Password))
	}
	if users != nil {
		p.add(usual.withUser(users[0], "wrong"))
	}
	for _, r := range []Request{usual, usual.WithClient(stranger)} {
		p.add(r, r.WithHeader("Authorization", ""))
	}
}

// accessLists tries both sides of both edges of each range, at every place where a short list
// applies and at the first for a long one.
func (p *Plan) accessLists(server *nginxconf.Node) {
	tried := map[*nginxconf.Node]bool{}
	try := func(usual Request, rules []*nginxconf.Node) {
		if rules == nil {
			return
		}
		if len(rules) > 20 && tried[rules[0]] {
			rules = thin(rules, 5)
		}
		tried[rules[0]] = true
		for _, rule := range thin(rules, mostEntries) {
			r := usual
			r.For, r.FixedClient = rule.At, true
			clients := edges(rule.Arg(0), true)
			if rule.Arg(0) == "all" {
				clients = []netip.Addr{stranger, netip.MustParseAddr("2001:db8:ffff::77")}
			}
			for _, client := range clients {
				p.add(r.WithClient(client))
				if r.Place.Value("satisfy", "all") == "any" {
					p.add(r.WithClient(client).WithHeader("Authorization", ""))
				}
				if forwarded, ok := throughProxy(r.WithClient(client)); ok && len(rules) <= 20 {
					p.add(forwarded)
				}
			}
		}
	}
	for _, place := range slices.Backward(places(server)) { // the server's own request may land in any location
		if usual, ok := p.usual[place]; ok {
			try(usual, place.Inherited("allow", "deny"))
			for _, except := range place.Own("limit_except") {
				try(usual.withMethod(methodOutside(except)), except.Own("allow", "deny"))
			}
		}
	}
}

func methodOutside(except *nginxconf.Node) string {
	for _, method := range []string{"POST", "DELETE", "GET"} {
		if !slices.Contains(except.Args, method) {
			return method
		}
	}
	return "MKCOL"
}

func realIPHeader(place *nginxconf.Node) string { return place.Value("real_ip_header", "X-Real-IP") }

func trustedProxy(place *nginxconf.Node) netip.Addr {
	for _, line := range place.Inherited("set_real_ip_from") {
		if inside := edges(line.Arg(0), false); len(inside) > 0 {
			return inside[0]
		}
	}
	return netip.Addr{}
}

func isTrusted(place *nginxconf.Node, addr netip.Addr) bool {
	return slices.ContainsFunc(place.Inherited("set_real_ip_from"), func(line *nginxconf.Node) bool { return contains(line, addr) })
}

// throughProxy returns the request as a trusted proxy would forward it.
func throughProxy(r Request) (_ Request, ok bool) {
	proxy, header := trustedProxy(r.Place), realIPHeader(r.Place)
	if !proxy.IsValid() || header == "proxy_protocol" {
		return r, false
	}
	r = r.WithHeader(header, r.Client.String())
	r.Client, r.Forwarded = proxy, true
	return r, true
}

// trustedProxies has the addresses at the edges of each trusted range name a client. It does so at
// a few places where the address can show.
func (p *Plan) trustedProxies(server *nginxconf.Node) {
	telling := slices.DeleteFunc(places(server), func(place *nginxconf.Node) bool {
		_, ok := p.usual[place]
		return !ok || place != server && place.Own("allow", "deny", "proxy_pass", "fastcgi_pass", "set_real_ip_from", "real_ip_header") == nil
	})
	for _, place := range thin(telling, 6) {
		usual, ok := throughProxy(p.usual[place])
		if !ok {
			continue
		}
		header := realIPHeader(place)
		p.add(usual.WithHeader(header, "203.0.113.9, "+usual.Get(header)))
		for _, line := range thin(place.Inherited("set_real_ip_from"), 50) {
			for _, peer := range edges(line.Arg(0), true) {
				r := usual
				r.Client, r.For = peer, line.At
				p.add(r)
			}
		}
	}
}
