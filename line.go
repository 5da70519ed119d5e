package limits

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// line is a compiled limit_req, limit_window or limit_conn line.
type line struct {
	zone  *liveZone
	match caddyhttp.MatcherSet
	at    nginx.Position
	needs variables.Needs
	// claim is what the line asks of its zone, as far as that is the same for every request.
	claim zone.Claim
	// tier gives the rate or the limit, and cost the cost, where they are variables.
	tier, cost *variables.Template

	counted []int     // limit_window's count=
	conn    connRules // limit_conn's own parameters
}

func (c *compiler) newLine(use config.Use, kind zone.Kind, charge config.Charge, at nginx.Position) (*line, error) {
	z, err := c.zoneFor(use, kind, at)
	if err != nil {
		return nil, err
	}
	l := &line{zone: z, at: at, needs: z.key.Needs, tier: z.tier}
	if z.tier != nil {
		l.needs |= z.tier.Needs
	}
	l.claim = zone.Claim{Zone: &z.Zone, Rate: z.Rate, Limit: z.Limit, Ban: clock.FromStd(time.Duration(charge.Ban))}
	c.app.saved.noteBan(&z.Zone, l.claim.Ban)
	l.claim.Cost, l.cost, err = c.number(l, cmp.Or(charge.Cost, "1"))
	return l, err
}

// number compiles a line's parameter that is a number or else a variable.
func (c *compiler) number(l *line, value config.Value) (algo.Cost, *variables.Template, error) {
	if n, fixed := config.Whole(value); fixed {
		return algo.Cost(n), nil, nil
	}
	template, err := c.app.variables.Compile(string(value))
	if err == nil {
		l.needs |= template.Needs
	}
	return 0, template, err
}

// claim adds the line's claim for the request, and returns it. It returns nil if the line does
// not apply, or has a fault, in which case the request is refused unless this is a dry run.
// The claims from beside on belong to the same decision.
func (v *visit) claim(l *line, settings *settings, beside int, now clock.Time) (*zone.Claim, *refusal) {
	kind := &settings.kinds[l.zone.Kind]
	if l.match != nil {
		if matches, err := l.match.MatchWithError(v.HTTP); err != nil {
			return nil, &refusal{status: statusOf(err), cause: err}
		} else if !matches {
			return nil, nil
		}
	}
	if l.needs&(variables.NeedsClient|variables.NeedsPeer) != 0 && unverified(v.HTTP) {
		if kind.dryRun == on {
			return nil, nil
		}
		return nil, tooEarly
	}
	last := len(v.claims)
	v.claims = slices.Grow(v.claims, 1)[:last+1] // append would copy the claim twice
	c := &v.claims[last]
	*c = l.claim
	keyed := l.zone.key.Of(&v.Request, &c.Key)
	if keyed && (l.tier != nil || l.cost != nil) {
		v.evaluate(l, c)
	}
	if !keyed || v.Err != nil {
		v.claims = v.claims[:last]
		if v.Err == nil {
			return nil, nil
		}
		refused := v.fault(l.at, v.Err, kind.status)
		if refused.zone = l.zone; kind.dryRun == on {
			refused = nil
		}
		return nil, refused
	}
	v.lines = append(v.lines, l)
	c.DryRun, c.WantsReset = kind.dryRun == on, settings.headers > headersOff
	if c.Charge = c.Cost; last > 0 {
		c.Follow(v.claims[:beside], v.claims[beside:last], now)
	}
	return c, nil
}

// evaluate fills in the parts of a claim that are variables.
func (v *visit) evaluate(l *line, c *zone.Claim) {
	if l.cost != nil {
		cost, _ := config.Whole(l.cost.Value(&v.Request))
		c.Cost = min(max(algo.Cost(cost), 1), algo.MaxLimit+1)
	}
	if l.tier == nil {
		return
	}
	// The value is not in the message, since it may come from a header.
	value := l.tier.Value(&v.Request)
	var usable bool
	if l.zone.Kind == zone.Req {
		c.Rate, usable = config.Rate(value)
	} else {
		limit, ok := config.Whole(value)
		c.Limit, usable = min(algo.Cost(limit), algo.MaxLimit), ok
	}
	if !usable && v.Err == nil {
		v.Err = fmt.Errorf("the variable that gives zone %q its limit holds no usable value; give its map a default", l.zone.Name)
	}
}
