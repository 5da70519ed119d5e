package transport

import (
	"maps"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/outbound"
	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

// upstreamAt works out $upstream_addr. With a placeholder in the upstream, clients choose its
// spelling and length.
func upstreamAt(network, address string) variables.Upstream {
	const longest = 300 // no host name or socket path is as long
	switch {
	case len(address) > longest:
		address = table.TextKey([]byte(address), true).String()
	case caddy.IsUnixNetwork(network):
		address = "unix:" + address
	default:
		address = strings.ToLower(address)
	}
	return variables.NewUpstream(address)
}

// fixedUpstreams works out $upstream_addr for those that have no placeholders.
func fixedUpstreams(pool reverseproxy.UpstreamPool) map[*reverseproxy.Upstream]variables.Upstream {
	fixed := map[*reverseproxy.Upstream]variables.Upstream{}
	for _, upstream := range pool {
		if parsed, err := caddy.ParseNetworkAddress(upstream.Dial); err == nil && !strings.Contains(upstream.Dial, "{") {
			fixed[upstream] = upstreamAt(parsed.Network, parsed.JoinHostPort(0))
		}
	}
	return fixed
}

// upstreamStatuses lists the proxy's fixed upstreams. If it has others, which may be countless,
// it adds some of those that are open or paused.
func (t *Transport) upstreamStatuses() []status.Upstream {
	now := t.engine.Now()
	var paused map[string]outbound.Paused
	if !t.Pause.Off {
		paused = t.runtime.Process.Pauses.ByAddress(now, micros(t.Pause.Max))
	}
	var addresses []string
	for _, upstream := range t.fixed {
		addresses = append(addresses, upstream.Address)
	}
	if t.proxy.DynamicUpstreams != nil || len(t.fixed) < len(t.proxy.Upstreams) {
		addresses = append(addresses, t.troubled(paused, now)...)
	}
	slices.Sort(addresses)

	var statuses []status.Upstream
	for _, address := range slices.Compact(addresses) {
		seen := status.Upstream{Address: address, Pauses: paused[address].Count, LongestPauseSeconds: paused[address].Longest.Seconds()}
		if t.Breaker != nil {
			seen.Breaker = outbound.StateClosed
			if state := t.runtime.Process.Upstreams.Find(outbound.ID{Address: address, Breaker: t.breaker}); state != nil {
				seen.Breaker = state.State(now)
			}
		}
		statuses = append(statuses, seen)
	}
	return statuses
}

func (t *Transport) troubled(paused map[string]outbound.Paused, now clock.Time) []string {
	const most = 100
	addresses := slices.Collect(maps.Keys(paused))
	for id, state := range t.runtime.Process.Upstreams.Snapshot() {
		if id.Breaker == t.breaker && state.State(now) != outbound.StateClosed {
			addresses = append(addresses, id.Address)
		}
	}
	slices.Sort(addresses)
	return addresses[:min(len(addresses), most)]
}
