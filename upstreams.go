package limits

import (
	"maps"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/outbound"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

const mostUpstreams = 10_000

// upstreams belongs to the process, so that a reload closes no breaker.
var upstreams = outbound.NewUpstreams(mostUpstreams)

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
func (t *Transport) upstreamStatuses() []upstreamStatus {
	now := t.app.now()
	var paused map[string]outbound.Paused
	if !t.Pause.Off {
		paused = pauses.ByAddress(now, micros(t.Pause.Max))
	}
	var addresses []string
	for _, upstream := range t.fixed {
		addresses = append(addresses, upstream.Address)
	}
	if t.proxy.DynamicUpstreams != nil || len(t.fixed) < len(t.proxy.Upstreams) {
		addresses = append(addresses, t.troubled(paused, now)...)
	}
	slices.Sort(addresses)

	var statuses []upstreamStatus
	for _, address := range slices.Compact(addresses) {
		status := upstreamStatus{Address: address, Pauses: paused[address].Tenants, LongestPause: paused[address].Longest.Std()}
		if t.Breaker != nil {
			status.Breaker = outbound.StateClosed
			if state := upstreams.Find(outbound.ID{Address: address, Breaker: t.breaker}); state != nil {
				status.Breaker = state.State(now)
			}
		}
		statuses = append(statuses, status)
	}
	return statuses
}

func (t *Transport) troubled(paused map[string]outbound.Paused, now clock.Time) []string {
	const most = 100
	addresses := slices.Collect(maps.Keys(paused))
	for id, state := range upstreams.Snapshot() {
		if id.Breaker == t.breaker && state.State(now) != outbound.StateClosed {
			addresses = append(addresses, id.Address)
		}
	}
	slices.Sort(addresses)
	return addresses[:min(len(addresses), most)]
}
