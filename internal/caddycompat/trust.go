package caddycompat

import (
	"bytes"
	"encoding/json"
	"reflect"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// trustedProxiesField is the only place where a server keeps its trusted proxies once they are loaded.
const trustedProxiesField = "trustedProxies"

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
	for _, module := range ctx.Modules() {
		if app, ok := module.(*caddyhttp.App); ok {
			for _, server := range app.Servers {
				if slices.ContainsFunc(server.Routes, holds) {
					servers = append(servers, server)
				}
			}
		}
	}
	return servers
}

func whyForgeable(server *caddyhttp.Server) string {
	loaded := reflect.ValueOf(server).Elem().FieldByName(trustedProxiesField)
	trusts := server.TrustedProxiesRaw != nil || server.TrustedProxiesUnix || !loaded.IsZero()
	if trusts && server.TrustedProxiesStrict == 0 {
		return "with trusted_proxies alone, Caddy believes the leftmost X-Forwarded-For value. " +
			"Add the line trusted_proxies_strict beside trusted_proxies in the servers options"
	}
	everyone := bytes.Contains(server.TrustedProxiesRaw, []byte(`/0"`))
	if !loaded.IsZero() && loaded.Elem().Type() == reflect.TypeFor[*caddyhttp.StaticIPRange]() {
		for _, network := range loaded.Elem().Elem().FieldByName("Ranges").Seq2() {
			everyone = everyone || strings.HasSuffix(network.String(), "/0")
		}
	}
	if everyone {
		return "trusted_proxies has a /0 range, which makes every client a proxy. List only your proxies' networks there"
	}
	return ""
}
