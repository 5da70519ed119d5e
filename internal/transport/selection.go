package transport

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/outbound"
	"github.com/caddylimits/caddy-limits/internal/variables"
)

func init() { caddy.RegisterModule(new(Selection)) }

// Selection is a load balancing policy that passes over the upstreams for which the proxy's
// limited transport would refuse or hold back the request. If that is all of them, it picks the
// one that is ready soonest.
type Selection struct {
	// The policy that chooses among the upstreams that are left. Default: random.
	AmongRaw json.RawMessage `json:"among,omitempty" caddy:"namespace=http.reverse_proxy.selection_policies inline_key=policy"`

	among     reverseproxy.Selector
	transport *Transport
	// headerOps are what reverse_proxy does to the request once it has an upstream.
	headerOps []*headers.HeaderOps
}

// CaddyModule returns the Caddy module information.
func (*Selection) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.reverse_proxy.selection_policies.limited", New: func() caddy.Module { return new(Selection) }}
}

// UnmarshalCaddyfile reads:
//
//	lb_policy limited [POLICY [its arguments]]
func (s *Selection) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	if !d.NextArg() {
		if d.NextBlock(0) {
			return d.Err("lb_policy limited: takes no block; name another policy on its line, such as: lb_policy limited round_robin")
		}
		return nil
	}
	name := d.Val()
	policy, err := caddyfile.UnmarshalModule(d, "http.reverse_proxy.selection_policies."+name)
	if err == nil {
		s.AmongRaw = caddyconfig.JSONModuleObject(policy, "policy", name, nil)
	}
	return err
}

// Provision finds the transport, which reverse_proxy has loaded by now.
func (s *Selection) Provision(ctx caddy.Context) error {
	proxy := proxyOf(ctx)
	if proxy != nil {
		s.transport, _ = proxy.Transport.(*Transport)
	}
	if s.transport == nil {
		return errors.New(`lb_policy limited steers by the limits of its own reverse_proxy; add a "transport limited" block there`)
	}
	if ops := s.transport.RequestHeaderOps(); ops != nil {
		if err := ops.Provision(ctx); err != nil {
			return err
		}
		s.headerOps = append(s.headerOps, ops)
	}
	if proxy.Headers != nil && proxy.Headers.Request != nil {
		s.headerOps = append(s.headerOps, proxy.Headers.Request)
	}
	s.among = new(reverseproxy.RandomSelection)
	if s.AmongRaw != nil {
		policy, err := ctx.LoadModule(s, "AmongRaw")
		if err != nil {
			return fmt.Errorf("loading the policy to choose by: %w", err)
		}
		s.among = policy.(reverseproxy.Selector)
	}
	return nil
}

// Select implements reverseproxy.Selector.
func (s *Selection) Select(pool reverseproxy.UpstreamPool, r *http.Request, w http.ResponseWriter) *reverseproxy.Upstream {
	if len(pool) < 2 || s.transport.runtime.Await() != nil {
		return s.among.Select(pool, r, w)
	}
	now := s.transport.engine.Now()
	// A first guess mostly saves looking at the whole pool. It would upset a policy that keeps count.
	if _, random := s.among.(*reverseproxy.RandomSelection); random {
		if guess := s.among.Select(pool, r, w); guess == nil || s.forecastAt(guess, r, now) == (engine.Forecast{}) {
			return guess
		}
	}
	weighted, _ := s.among.(*reverseproxy.WeightedRoundRobinSelection)
	candidates, best := make(reverseproxy.UpstreamPool, 0, len(pool)), engine.Forecast{}
	for i, upstream := range pool {
		if !upstream.Available() || (weighted != nil && (i >= len(weighted.Weights) || weighted.Weights[i] == 0)) {
			continue
		}
		switch p := s.forecastAt(upstream, r, now); {
		case len(candidates) == 0 || p.Compare(best) < 0:
			candidates, best = append(candidates[:0], upstream), p
		case p == best:
			candidates = append(candidates, upstream)
		}
	}
	if weighted != nil && len(candidates) > 0 {
		return selectByWeight(weighted, pool, candidates)
	}
	return s.among.Select(candidates, r, w)
}

// selectByWeight turns the rotation on until it meets a candidate. Weights go by place in the
// pool, so this policy cannot be given a part of it.
func selectByWeight(policy *reverseproxy.WeightedRoundRobinSelection, pool, candidates reverseproxy.UpstreamPool) *reverseproxy.Upstream {
	const mostTurns = 1000
	for range mostTurns {
		if chosen := policy.Select(pool, nil, nil); slices.Contains(candidates, chosen) {
			return chosen
		}
	}
	return candidates[0]
}

func (s *Selection) forecastAt(upstream *reverseproxy.Upstream, r *http.Request, now clock.Time) engine.Forecast {
	t := s.transport
	chosen, fixed := t.fixed[upstream]
	if !fixed || t.readsRequest || t.runtime.Process.Pauses.Any(now) {
		var usable bool
		if r, chosen, usable = s.direct(r, upstream); !usable {
			return engine.Forecast{Refused: true, Wait: clock.Never}
		}
	}
	state := t.engine.NewState(r, caddycompat.Vars(r))
	defer state.Close()
	state.Upstream = chosen

	refused, pause := t.peekUpstream(state, t.runtime.Process.Upstreams.Find(outbound.ID{Address: chosen.Address, Breaker: t.breaker}), micros(t.Pause.Wait))
	if refused != nil {
		return engine.Forecast{Refused: true, Wait: refused.Wait}
	}
	forecast := state.Forecast(t.scope, now)
	if paused := (engine.Forecast{Wait: pause}); paused.Compare(forecast) > 0 {
		return paused
	}
	return forecast
}

// direct returns the request as the transport would get it for an upstream, and that upstream's
// address. Keys and credentials may come from header_up, which differs by upstream.
func (s *Selection) direct(r *http.Request, upstream *reverseproxy.Upstream) (_ *http.Request, _ variables.Upstream, usable bool) {
	replacer := caddycompat.Replacer(r)
	parsed, err := caddy.ParseNetworkAddress(replacer.ReplaceAll(upstream.Dial, ""))
	if err != nil {
		return nil, variables.Upstream{}, false
	}
	// reverse_proxy sets these again for the upstream that is chosen.
	hostport, port := parsed.JoinHostPort(0), strconv.Itoa(int(parsed.StartPort))
	replacer.Set("http.reverse_proxy.upstream.address", caddy.JoinNetworkAddress(parsed.Network, parsed.Host, port))
	replacer.Set("http.reverse_proxy.upstream.hostport", hostport)
	replacer.Set("http.reverse_proxy.upstream.host", parsed.Host)
	replacer.Set("http.reverse_proxy.upstream.port", port)
	if len(s.headerOps) > 0 {
		changed := *r
		r, changed.Header = &changed, r.Header.Clone()
		for _, ops := range s.headerOps {
			ops.ApplyToRequest(r)
		}
	}
	return r, upstreamAt(parsed.Network, hostport), true
}

// Interface guards
var (
	_ caddy.Provisioner     = (*Selection)(nil)
	_ caddyfile.Unmarshaler = (*Selection)(nil)
	_ reverseproxy.Selector = (*Selection)(nil)
)
