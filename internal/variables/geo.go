package variables

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/lookup"
)

func (s *Set) compileGeo(geo *config.Geo) (part, error) {
	table, values, numbers := lookup.NewGeo(geo.Ranges), []string{}, map[string]int{}
	for _, entry := range geo.Entries {
		number, seen := numbers[entry[1]]
		if !seen {
			number, numbers[entry[1]] = len(values), len(values)
			values = append(values, entry[1])
		}
		if _, err := config.ApplyGeoEntry(table, entry, number); err != nil {
			return part{}, err
		}
	}
	table.Seal()
	addressOf, needs, err := s.geoAddress(geo)
	fallback := geo.Default
	return part{needs: needs, append: func(dst []byte, r *Request) []byte {
		if number, found := table.Find(addressOf(dst, r)); found {
			return append(dst, values[number]...)
		}
		return append(dst, fallback...)
	}}, err
}

// geoAddress compiles the function that returns the address for a geo to look up. That function
// may write to the unused capacity of scratch.
func (s *Set) geoAddress(geo *config.Geo) (func(scratch []byte, r *Request) netip.Addr, Needs, error) {
	direct, needs := func(_ []byte, r *Request) netip.Addr { return r.Client() }, NeedsClient
	if geo.Address != "" && geo.Address != "$remote_addr" {
		if !config.Value(geo.Address).Varies() || geo.Address == "$binary_remote_addr" {
			return nil, 0, fmt.Errorf("%q gives no address as text; write $remote_addr or leave it out", geo.Address)
		}
		source, err := s.Compile(geo.Address)
		if err != nil {
			return nil, 0, err
		}
		direct, needs = func(scratch []byte, r *Request) netip.Addr {
			text, _ := r.appendSource(scratch, source)
			address, _ := addrlist.ParseAddr(View(text[len(scratch):]))
			return canonical(address)
		}, source.Needs&^NeedsSecrecy
	}
	if len(geo.Proxies) == 0 {
		return direct, needs, nil
	}
	var proxies addrlist.Ordered
	for _, proxy := range geo.Proxies {
		prefix, _, err := addrlist.ParseRange(proxy)
		if err != nil {
			return nil, 0, err
		}
		proxies.Add(prefix, 0)
	}
	recursive := geo.ProxyRecursive
	return func(scratch []byte, r *Request) netip.Addr {
		return forwardedFor(direct(scratch, r), r.HTTP.Header["X-Forwarded-For"], &proxies, recursive)
	}, needs, nil
}

// forwardedFor walks X-Forwarded-For from the right, for as long as the address is a proxy's.
func forwardedFor(address netip.Addr, headers []string, proxies *addrlist.Ordered, recursive bool) netip.Addr {
	for _, line := range slices.Backward(headers) {
		for line = strings.TrimRight(line, ", "); line != ""; line = strings.TrimRight(line, ", ") {
			if _, trusted := proxies.Match(address); !trusted {
				return address
			}
			start := strings.LastIndexAny(line, ", ") + 1
			next, ok := addrlist.ParseAddr(line[start:])
			if !ok {
				withPort, err := netip.ParseAddrPort(line[start:])
				if next = withPort.Addr(); err != nil {
					return address
				}
			}
			if address, line = canonical(next), line[:start]; !recursive {
				return address
			}
		}
	}
	return address
}
