package engine

import (
	"net/netip"
	"slices"
	"sync"

	"github.com/caddylimits/caddy-limits/internal/config"
)

// Exemptions are the addresses that no block shuts out. Since a block holds for every site, so does
// what any site says of an address. Add to them only while the config is provisioned.
type Exemptions struct {
	named    AccessLines
	included []*AccessLines
	lists    []*LiveList
	proxies  []func(netip.Addr) bool

	mu sync.RWMutex
	// undeclared are the peers that have been seen to act as proxies. Their health checks have no header to show it.
	undeclared map[netip.Addr]struct{}
}

// ExemptClients notes the clients of an allow line.
func (c *Compiler) ExemptClients(clients []config.Clients) {
	for _, some := range clients {
		if !c.inMatcher && !namesEveryone(some) {
			c.Engine.Exempt.named.add(some, AccessRule{Allow: true})
		}
	}
}

func namesEveryone(clients config.Clients) bool { return clients.All || clients.Range.Bits() == 0 }

// ExemptList notes the list of an allow line.
func (c *Compiler) ExemptList(list *LiveList) {
	if x := &c.Engine.Exempt; !c.inMatcher && !slices.Contains(x.lists, list) {
		x.lists = append(x.lists, list)
	}
}

// ExemptIncluded notes the allow lines of an included file.
func (c *Compiler) ExemptIncluded(lines *AccessLines) {
	if x := &c.Engine.Exempt; !c.inMatcher && lines != nil && !slices.Contains(x.included, lines) {
		x.included = append(x.included, lines)
	}
}

// AddProxies notes a test for addresses that the config trusts as proxies.
func (x *Exemptions) AddProxies(contains func(netip.Addr) bool) {
	x.proxies = append(x.proxies, contains)
}

func (x *Exemptions) noteUndeclared(peer netip.Addr) {
	const most = 1024
	x.mu.RLock()
	_, known := x.undeclared[peer]
	full := len(x.undeclared) >= most
	x.mu.RUnlock()
	if known || full {
		return
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.undeclared == nil {
		x.undeclared = map[netip.Addr]struct{}{}
	}
	x.undeclared[peer] = struct{}{}
}

// Why says why an address is never blocked, or returns "" if it may be.
func (x *Exemptions) Why(address netip.Addr) string {
	if slices.ContainsFunc(x.proxies, func(contains func(netip.Addr) bool) bool { return contains(address) }) {
		return "it is a trusted proxy"
	}
	if x.named.allowsByName(address) ||
		slices.ContainsFunc(x.included, func(lines *AccessLines) bool { return lines.allowsByName(address) }) ||
		slices.ContainsFunc(x.lists, func(list *LiveList) bool { return list.Current().Contains(address) }) {
		return "an allow line names it"
	}
	x.mu.RLock()
	defer x.mu.RUnlock()
	if _, seen := x.undeclared[address]; seen {
		return "it seems to be a proxy that is missing from trusted_proxies"
	}
	return ""
}

// allowsByName reports whether the first line that matches is an allow, and not one for everyone.
func (l *AccessLines) allowsByName(address netip.Addr) bool {
	id, _ := l.ranges.Match(address)
	return id != 0 && l.rules[id-1].allow && !l.rules[id-1].everyone
}
