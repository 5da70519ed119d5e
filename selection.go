package limits

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/outbound"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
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
	if d.Next(); !d.NextArg() {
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
	if s.among = new(reverseproxy.RandomSelection); s.AmongRaw != nil {
		policy, err := ctx.LoadModule(s, "AmongRaw")
		if err != nil {
			return fmt.Errorf("loading the policy to choose by: %w", err)
		}
		s.among = policy.(reverseproxy.Selector)
	}
	return nil
}

// prospect is what a request can expect from an upstream. The zero value is to go at once.
type prospect struct {
	refused bool
	wait    clock.Duration
}

func (p prospect) compare(other prospect) int {
	switch {
	case p.refused == other.refused:
		return cmp.Compare(p.wait, other.wait)
	case p.refused:
		return 1
	}
	return -1
}

// Select implements reverseproxy.Selector.
func (s *Selection) Select(pool reverseproxy.UpstreamPool, r *http.Request, w http.ResponseWriter) *reverseproxy.Upstream {
	app := s.transport.app
	if len(pool) < 2 || app.await() != nil {
		return s.among.Select(pool, r, w)
	}
	now := app.now()
	// A first guess mostly saves looking at the whole pool. It would upset a policy that keeps count.
	if _, random := s.among.(*reverseproxy.RandomSelection); random {
		if guess := s.among.Select(pool, r, w); guess == nil || s.prospectAt(guess, r, now) == (prospect{}) {
			return guess
		}
	}
	weighted, _ := s.among.(*reverseproxy.WeightedRoundRobinSelection)
	candidates, best := make(reverseproxy.UpstreamPool, 0, len(pool)), prospect{}
	for i, upstream := range pool {
		if !upstream.Available() || (weighted != nil && (i >= len(weighted.Weights) || weighted.Weights[i] == 0)) {
			continue
		}
		switch p := s.prospectAt(upstream, r, now); {
		case len(candidates) == 0 || p.compare(best) < 0:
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

func (s *Selection) prospectAt(upstream *reverseproxy.Upstream, r *http.Request, now clock.Time) prospect {
	t := s.transport
	chosen, fixed := t.fixed[upstream]
	if !fixed || t.readsRequest || pauses.Any(now) {
		var usable bool
		if r, chosen, usable = s.direct(r, upstream); !usable {
			return prospect{refused: true, wait: clock.Never}
		}
	}
	vars, _ := r.Context().Value(caddyhttp.VarsCtxKey).(map[string]any)
	v := t.app.newVisit(r, vars)
	defer v.recycle()
	v.Upstream = chosen

	refused, pause := t.peekUpstream(v, upstreams.Find(outbound.ID{Address: chosen.Address, Breaker: t.breaker}), micros(t.Pause.Wait))
	if refused != nil {
		return prospect{refused: true, wait: refused.wait}
	}
	worst := prospect{wait: pause}
	for _, lines := range [...][]*line{t.scope.rates, t.scope.conns} {
		for _, l := range lines {
			if p := v.peek(l, &t.scope.settings, now); p.compare(worst) > 0 {
				worst = p
			}
		}
	}
	return worst
}

// direct returns the request as the transport would get it for an upstream, and that upstream's
// address. Keys and credentials may come from header_up, which differs by upstream.
func (s *Selection) direct(r *http.Request, upstream *reverseproxy.Upstream) (_ *http.Request, _ variables.Upstream, usable bool) {
	replacer := replacerOf(r)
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

// peek returns what a line would do to the request, and charges nothing.
func (v *visit) peek(l *line, settings *settings, now clock.Time) prospect {
	if settings.kinds[l.zone.Kind].dryRun == on {
		return prospect{}
	}
	c, refused := v.claim(l, settings, len(v.claims), now)
	if refused != nil {
		return prospect{refused: true, wait: clock.Never}
	} else if c == nil {
		return prospect{}
	}
	c.Limit = v.slotsFor(l, c, c.Limit, now)
	c.Peek(v.app.ledger, now)
	if l.zone.Kind != zone.Conn || (c.Outcome == zone.Admitted && !c.Zone.Queued(&c.Key)) {
		return prospect{refused: c.Outcome == zone.Refused, wait: c.Wait}
	}
	// Nobody knows when a slot comes free, so each place in the queue counts as a short wait.
	const turn = clock.Second / 10
	ahead := c.Zone.QueueLength(&c.Key)
	return prospect{refused: ahead >= l.conn.queue || c.Limit == 0, wait: clock.Duration(ahead+1) * turn}
}

// Interface guards
var (
	_ caddy.Provisioner     = (*Selection)(nil)
	_ caddyfile.Unmarshaler = (*Selection)(nil)
	_ reverseproxy.Selector = (*Selection)(nil)
)
