package caddycompat

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/proxyprotocol"
)

// TrustsProxies reports whether the server of the module that is being provisioned has trusted proxies.
func TrustsProxies(ctx caddy.Context) bool {
	return slices.ContainsFunc(serversInProvision(ctx), trustsProxies)
}

func trustsProxies(server *caddyhttp.Server) bool {
	return server.TrustedProxiesRaw != nil || server.TrustedProxiesUnix || trustedProxies(server) != nil
}

// WhyAddressIsForgeable says how clients can choose their address on the server of the module that
// is being provisioned, or returns "" if they cannot.
func WhyAddressIsForgeable(ctx caddy.Context) string {
	for _, server := range serversInProvision(ctx) {
		if why := whyForgeable(server); why != "" {
			return why
		}
	}
	return ""
}

// serversInProvision returns the server that a module belongs to. The matchers of top-level
// routes are provisioned before Caddy says which that is, so there it returns each that it may be.
func serversInProvision(ctx caddy.Context) (servers []*caddyhttp.Server) {
	if server := ServerOf(ctx); server != nil {
		return append(servers, server)
	}
	own := ctx.Module().CaddyModule().ID.Name()
	holds := func(route caddyhttp.Route) bool {
		return slices.ContainsFunc(route.MatcherSetsRaw, func(set caddy.ModuleMap) bool {
			return anyMatcher(set, func(name string, _ json.RawMessage) bool { return name == own })
		})
	}
	return slices.DeleteFunc(allServers(ctx), func(server *caddyhttp.Server) bool { return !slices.ContainsFunc(server.Routes, holds) })
}

// allServers returns the servers of the HTTP app that is being provisioned.
func allServers(ctx caddy.Context) []*caddyhttp.Server {
	for _, module := range ctx.Modules() {
		if app, ok := module.(*caddyhttp.App); ok {
			return slices.Collect(maps.Values(app.Servers))
		}
	}
	return nil
}

func whyForgeable(server *caddyhttp.Server) string {
	if trustsProxies(server) && server.TrustedProxiesStrict == 0 {
		return "with trusted_proxies alone, Caddy believes the leftmost X-Forwarded-For value. " +
			"Add the line trusted_proxies_strict beside trusted_proxies in the servers options"
	}
	static, loaded := trustedProxies(server).(*caddyhttp.StaticIPRange)
	if !loaded {
		static = new(caddyhttp.StaticIPRange)
		_ = json.Unmarshal(server.TrustedProxiesRaw, static) // it fails if there are none
	}
	if wide, found := tooWide(static.Ranges); found {
		return fmt.Sprintf("trusted_proxies has a /%d range, which makes every client in it a proxy. List only your proxies' networks there", wide.Bits())
	}
	for _, wrapper := range proxyProtocols(server) {
		if wide, found := tooWide(wrapper.Allow); found {
			return fmt.Sprintf("proxy_protocol allows %s, so clients can send a PROXY header of their own. Allow only your proxies' networks there", wide)
		}
		if policy := wrapper.FallbackPolicy; policy == proxyprotocol.PolicyUSE || policy == proxyprotocol.PolicyREQUIRE {
			return "with fallback_policy use or require, proxy_protocol believes the PROXY header of any client. " +
				"List your proxies' networks in its allow line, and write fallback_policy reject"
		}
	}
	return ""
}

var (
	// Some clusters use the reserved IPv4 block as private addresses.
	reservedIPv4 = netip.MustParsePrefix("240.0.0.0/4")
	publicIPv6   = netip.MustParsePrefix("2000::/3")
)

// tooWide finds a range of public addresses that is wider than any one network's: a /0, or a part
// of one such as 0.0.0.0/1 or 2000::/3.
func tooWide(ranges []string) (netip.Prefix, bool) {
	for _, text := range ranges {
		network, err := netip.ParsePrefix(text)
		if err != nil {
			continue // a single address, or a fault that Caddy reports
		}
		wideIPv4 := network.Addr().Is4() && network.Bits() < 8 && !reservedIPv4.Contains(network.Masked().Addr())
		if wideIPv4 || network.Bits() < 12 && network.Overlaps(publicIPv6) {
			return network, true
		}
	}
	return netip.Prefix{}, false
}
