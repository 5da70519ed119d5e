package variables

import (
	"cmp"
	"fmt"
	"net/netip"

	"github.com/caddylimits/caddy-limits/internal/addrlist"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/forwarded"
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
	addressOf, uses, err := s.geoAddress(geo)
	fallback := geo.Default
	return part{Uses: uses, append: func(dst []byte, r *Request) []byte {
		number, found := table.Find(addressOf(dst, r))
		r.mapped = true
		if found {
			return append(dst, values[number]...)
		}
		return append(dst, fallback...)
	}}, err
}

// geoAddress compiles the function that returns the address for a geo to look up. That function
// may write to the unused capacity of scratch.
func (s *Set) geoAddress(geo *config.Geo) (func(scratch []byte, r *Request) netip.Addr, Uses, error) {
	direct, uses := func(_ []byte, r *Request) netip.Addr { return r.Client() }, Uses{Needs: NeedsClient}
	if geo.Address != "" && geo.Address != "$remote_addr" {
		if !config.Value(geo.Address).Varies() || geo.Address == "$binary_remote_addr" {
			return nil, Uses{}, fmt.Errorf("%q gives no address as text; write $remote_addr or leave it out", geo.Address)
		}
		source, err := s.CompileCondition(geo.Address)
		if err != nil {
			return nil, Uses{}, err
		}
		direct, uses = func(scratch []byte, r *Request) netip.Addr {
			text, _ := r.appendSource(scratch, source)
			address, _ := addrlist.ParseAddr(View(text[len(scratch):]))
			return canonical(address)
		}, source.lookedUp()
	}
	if len(geo.Proxies) == 0 {
		return direct, uses, nil
	}
	var proxies addrlist.Ordered
	for _, proxy := range geo.Proxies {
		prefix, _, err := addrlist.ParseRange(proxy)
		if err != nil {
			return nil, Uses{}, err
		}
		proxies.Add(prefix, 0)
	}
	isProxy := func(address netip.Addr) bool {
		_, found := proxies.Match(address)
		return found
	}
	skips := func(netip.Addr) bool { return false }
	if geo.ProxyRecursive {
		skips = isProxy
	}
	return func(scratch []byte, r *Request) netip.Addr {
		address := direct(scratch, r)
		if !isProxy(address) {
			return address
		}
		client, _ := forwarded.Client(r.HTTP.Header["X-Forwarded-For"], skips)
		return cmp.Or(client, address)
	}, uses, nil
}
