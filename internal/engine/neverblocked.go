package engine

import (
	"net/netip"
	"slices"
	"sync"

	"github.com/caddylimits/caddy-limits/internal/config"
)

// NeverBlocked has the addresses that no block shuts out. Since a block holds for every site, so does
// what any site says of an address. Add to them only while the config is provisioned.
type NeverBlocked struct {
	named    AccessLines
	included []*AccessLines
	lists    []*LiveList
	proxies  []func(netip.Addr) bool

	mu sync.RWMutex
	// undeclared are the peers that have been seen to act as proxies. Their health checks have no header to show it.
	undeclared map[netip.Addr]struct{}
}

// NeverBlockClients notes the clients of an allow line.
func (c *Compiler) NeverBlockClients(clients []config.Clients) {
	for _, some := range clients {
		if !c.inMatcher && !namesEveryone(some) {
			c.Engine.NeverBlocked.named.add(some, AccessRule{Allow: true})
		}
	}
}

func namesEveryone(clients config.Clients) bool { return clients.All || clients.Range.Bits() == 0 }

// NeverBlockList notes the list of an allow line.
func (c *Compiler) NeverBlockList(list *LiveList) {
	if n := &c.Engine.NeverBlocked; !c.inMatcher && !slices.Contains(n.lists, list) {
		n.lists = append(n.lists, list)
	}
}

// NeverBlockIncluded notes the allow lines of an included file.
func (c *Compiler) NeverBlockIncluded(lines *AccessLines) {
	if n := &c.Engine.NeverBlocked; !c.inMatcher && lines != nil && !slices.Contains(n.included, lines) {
		n.included = append(n.included, lines)
	}
}

// AddProxies notes a test for addresses that the config trusts as proxies.
func (n *NeverBlocked) AddProxies(contains func(netip.Addr) bool) {
	n.proxies = append(n.proxies, contains)
}

func (n *NeverBlocked) noteUndeclared(peer netip.Addr) {
	const most = 1024
	n.mu.RLock()
	_, known := n.undeclared[peer]
	full := len(n.undeclared) >= most
	n.mu.RUnlock()
	if known || full {
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.undeclared == nil {
		n.undeclared = map[netip.Addr]struct{}{}
	}
	n.undeclared[peer] = struct{}{}
}

// Why says why an address is never blocked, or returns "" if it may be.
func (n *NeverBlocked) Why(address netip.Addr) string {
	if slices.ContainsFunc(n.proxies, func(contains func(netip.Addr) bool) bool { return contains(address) }) {
		return "it is a trusted proxy"
	}
	if n.named.allowsByName(address) ||
		slices.ContainsFunc(n.included, func(lines *AccessLines) bool { return lines.allowsByName(address) }) ||
		slices.ContainsFunc(n.lists, func(list *LiveList) bool { return list.Current().Contains(address) }) {
		return "an allow line names it"
	}
	n.mu.RLock()
	defer n.mu.RUnlock()
	if _, seen := n.undeclared[address]; seen {
		return "it seems to be a proxy that is missing from trusted_proxies"
	}
	return ""
}

// allowsByName reports whether the first line that matches is an allow, and not one for everyone.
func (l *AccessLines) allowsByName(address netip.Addr) bool {
	id, _ := l.ranges.Match(address)
	return id != 0 && l.rules[id-1].allow && !l.rules[id-1].everyone
}
