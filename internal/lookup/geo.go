// Package lookup holds the tables behind nginx's geo, map and valid_referers. The
// first two's values are indexes, which the caller turns into results; the caller also
// keeps the default.
package lookup

import (
	"fmt"
	"net/netip"

	"github.com/gaissmai/bart"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
)

// Geo maps addresses to values. After Seal it is safe for concurrent use.
type Geo struct {
	ranges *rangeTable // nil unless the block says "ranges"

	// Single IPv4 addresses are the bulk of block lists. Kept apart, they give
	// the garbage collector nothing to trace.
	singles  map[uint32]int
	networks bart.Table[int]
}

// NewGeo returns an empty table of CIDR ranges, in which the longest match
// wins, or with ranges a table of IPv4 ranges written FIRST-LAST.
func NewGeo(ranges bool) *Geo {
	if ranges {
		return &Geo{ranges: new(rangeTable)}
	}
	return &Geo{singles: map[uint32]int{}}
}

// Add gives a network a value. A repeated network takes the later one, with a warning.
func (g *Geo) Add(network string, value int) (warning string, err error) {
	if g.ranges != nil {
		return g.ranges.add(network, value)
	}
	prefix, warning, err := parseNetwork(network)
	if err != nil {
		return "", err
	}
	before := g.size()
	if isSingleIPv4(prefix) {
		g.singles[addrlist.IPv4Number(prefix.Addr())] = value
	} else {
		g.networks.Insert(prefix, value)
	}
	if g.size() == before {
		warning = fmt.Sprintf("duplicate network %q; the later value is used", network)
	}
	return warning, nil
}

// Delete removes a network. It warns if exactly that network was never added.
func (g *Geo) Delete(network string) (warning string, err error) {
	if g.ranges != nil {
		return g.ranges.delete(network)
	}
	prefix, warning, err := parseNetwork(network)
	if err != nil {
		return "", err
	}
	before := g.size()
	if isSingleIPv4(prefix) {
		delete(g.singles, addrlist.IPv4Number(prefix.Addr()))
	} else {
		g.networks.Delete(prefix)
	}
	if g.size() == before {
		warning = fmt.Sprintf("no network %q to delete", network)
	}
	return warning, nil
}

// Seal builds the index. Call it after the last change and before Find.
func (g *Geo) Seal() {
	if g.ranges != nil {
		g.ranges.seal()
	}
}

// Find returns the value for a. As in nginx, an invalid address is looked up
// as 255.255.255.255.
func (g *Geo) Find(a netip.Addr) (value int, ok bool) {
	if a = a.Unmap(); !a.IsValid() {
		a = netip.AddrFrom4([4]byte{255, 255, 255, 255})
	}
	if !a.Is4() {
		return g.networks.Lookup(a.WithZone(""))
	}
	if g.ranges != nil {
		return g.ranges.find(addrlist.IPv4Number(a))
	}
	if value, ok = g.singles[addrlist.IPv4Number(a)]; ok {
		return value, true
	}
	return g.networks.Lookup(a)
}

func (g *Geo) size() int { return len(g.singles) + g.networks.Size() }

func isSingleIPv4(p netip.Prefix) bool { return p.Addr().Is4() && p.IsSingleIP() }

func parseNetwork(network string) (prefix netip.Prefix, warning string, err error) {
	prefix, hostBits, err := addrlist.ParseRange(network)
	if err != nil {
		if _, _, rangeErr := parseRange(network); rangeErr == nil {
			err = fmt.Errorf(`%w; for FIRST-LAST, start the block with "ranges"`, err)
		}
		return prefix, "", err
	}
	if hostBits {
		warning = addrlist.HostBitsWarning(network, prefix)
	}
	return prefix, warning, nil
}
