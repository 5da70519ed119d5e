package probe

import (
	"encoding/base64"
	"net/netip"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/verify/nginxconf"
	"github.com/caddylimits/caddy-limits/internal/verify/sandbox"
)

// unlistedClient is a client that no access list is likely to name.
var unlistedClient = netip.MustParseAddr("198.51.100.77")

// maxEntries bounds the lines of one access list or table for which requests are made.
const maxEntries = 20_000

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

// admitted gives a request an address and a password that its scope accepts, if there are any.
func (p *Plan) admitted(r Request) Request {
	rules := r.Scope.Inherited("allow", "deny")
	candidates := []netip.Addr{unlistedClient}
	for _, rule := range rules {
		if rule.Name == "allow" && len(candidates) < 50 {
			candidates = append(candidates, edges(rule.Arg(0), false)...)
		}
	}
	r.Client = candidates[max(0, slices.IndexFunc(candidates, func(addr netip.Addr) bool {
		i := slices.IndexFunc(rules, func(rule *nginxconf.Node) bool { return contains(rule, addr) })
		return i < 0 || rules[i].Name == "allow"
	}))]
	if users := p.users(r.Scope); users != nil {
		r = r.withUser(users[0], sandbox.Password)
	}
	if r.Socket.ProxyProtocol && realIPHeader(r.Scope) == "proxy_protocol" {
		r.Balancer = trustedProxy(r.Scope)
	}
	return r
}

func (r Request) withUser(user, password string) Request {
	return r.WithHeader("Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user+":"+password)))
}

func (p *Plan) users(scope *nginxconf.Node) []string {
	file := scope.Inherited("auth_basic_user_file")
	if file == nil || scope.Value("auth_basic", "off") == "off" {
		return nil
	}
	users, _ := sandbox.Users(p.config.Resolve(file[0].Arg(0))) // with no file, nginx admits nobody
	return users
}

func (p *Plan) passwords(base Request) {
	users := p.users(base.Scope)
	for _, user := range pickEvenly(users, 20) {
		p.add(base.withUser(user, sandbox.Password))
	}
	if users != nil {
		p.add(base.withUser(users[0], "wrong"))
	}
	for _, r := range []Request{base, base.WithClient(unlistedClient)} {
		p.add(r, r.WithHeader("Authorization", ""))
	}
}

// accessLists tries both sides of both edges of each range, at every scope where a short list
// applies and at the first for a long one.
func (p *Plan) accessLists(server *nginxconf.Node) {
	tried := map[*nginxconf.Node]bool{}
	try := func(base Request, rules []*nginxconf.Node) {
		if rules == nil {
			return
		}
		if len(rules) > 20 && tried[rules[0]] {
			rules = pickEvenly(rules, 5)
		}
		tried[rules[0]] = true
		for _, rule := range pickEvenly(rules, maxEntries) {
			r := base
			r.For, r.FixedClient = rule.At, true
			clients := edges(rule.Arg(0), true)
			if rule.Arg(0) == "all" {
				clients = []netip.Addr{unlistedClient, netip.MustParseAddr("2001:db8:ffff::77")}
			}
			for _, client := range clients {
				p.add(r.WithClient(client))
				if r.Scope.Value("satisfy", "all") == "any" {
					p.add(r.WithClient(client).WithHeader("Authorization", ""))
				}
				if forwarded, ok := throughProxy(r.WithClient(client)); ok && len(rules) <= 20 {
					p.add(forwarded)
				}
			}
		}
	}
	for _, scope := range slices.Backward(scopes(server)) { // the server's own request may land in any location
		if base, ok := p.base[scope]; ok {
			try(base, scope.Inherited("allow", "deny"))
			for _, except := range scope.Own("limit_except") {
				try(base.withMethod(methodOutside(except)), except.Own("allow", "deny"))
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

func realIPHeader(scope *nginxconf.Node) string { return scope.Value("real_ip_header", "X-Real-IP") }

func trustedProxy(scope *nginxconf.Node) netip.Addr {
	for _, line := range scope.Inherited("set_real_ip_from") {
		if inside := edges(line.Arg(0), false); len(inside) > 0 {
			return inside[0]
		}
	}
	return netip.Addr{}
}

func isTrusted(scope *nginxconf.Node, addr netip.Addr) bool {
	return slices.ContainsFunc(scope.Inherited("set_real_ip_from"), func(line *nginxconf.Node) bool { return contains(line, addr) })
}

// throughProxy returns the request as a trusted proxy would forward it.
func throughProxy(r Request) (_ Request, ok bool) {
	proxy, header := trustedProxy(r.Scope), realIPHeader(r.Scope)
	if !proxy.IsValid() || header == "proxy_protocol" {
		return r, false
	}
	r = r.WithHeader(header, r.Client.String())
	r.Client, r.Forwarded = proxy, true
	return r, true
}

// trustedProxies sends a forwarded address from the edges of each trusted range. It does so at
// a few scopes where the client's address affects the answer.
func (p *Plan) trustedProxies(server *nginxconf.Node) {
	relevant := slices.DeleteFunc(scopes(server), func(scope *nginxconf.Node) bool {
		_, ok := p.base[scope]
		return !ok || scope != server && scope.Own("allow", "deny", "proxy_pass", "fastcgi_pass", "set_real_ip_from", "real_ip_header") == nil
	})
	for _, scope := range pickEvenly(relevant, 6) {
		base, ok := throughProxy(p.base[scope])
		if !ok {
			continue
		}
		header := realIPHeader(scope)
		p.add(base.WithHeader(header, "203.0.113.9, "+base.Get(header)))
		for _, line := range pickEvenly(scope.Inherited("set_real_ip_from"), 50) {
			for _, peer := range edges(line.Arg(0), true) {
				r := base
				r.Client, r.For = peer, line.At
				p.add(r)
			}
		}
	}
}
