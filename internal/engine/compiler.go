package engine

import (
	"cmp"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/location"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Families says how each family of directives becomes a rule. The root package has a file for each.
type Families struct {
	Req    func(*Compiler, *config.Req, nginx.Position) (*Line, error)
	Window func(*Compiler, *config.Window, nginx.Position) (*Line, error)
	Conn   func(*Compiler, *config.Conn, nginx.Position) (*Line, error)
	Access func(*Compiler, *AccessList, *config.Rule, caddyhttp.MatcherSet) error
	Except func(*Compiler, *config.Except) (*MethodException, error)
	Flood  func(*Compiler, *config.Flood, nginx.Position) *Flood
}

// UpstreamKey is the default key of the zones that a transport declares.
const UpstreamKey = "$upstream_addr"

// Compiler compiles the rules of one Caddy module.
type Compiler struct {
	Engine *Engine
	ctx    caddy.Context
	// outbound is set in a transport, which alone has an upstream.
	outbound bool
	// inMatcher is set in access_list, where allow means only "match".
	inMatcher bool
	// clientAddressUse is a line that uses the client address, if any does.
	clientAddressUse *nginx.Position
	scopes           []*Scope // all that it has compiled
}

// Compiler returns a compiler for the module that is being provisioned. Its last step is
// CheckClientAddress.
func (e *Engine) Compiler(ctx caddy.Context) *Compiler { return &Compiler{Engine: e, ctx: ctx} }

// CheckClientAddress fails if what was compiled uses the client address, on a server that lets
// clients choose theirs.
func (c *Compiler) CheckClientAddress() error {
	if c.clientAddressUse == nil {
		return nil
	}
	if why := caddycompat.WhyAddressIsForgeable(c.ctx); why != "" {
		return c.clientAddressUse.Errorf("this line uses the client address, which any client can forge: %s", why)
	}
	return nil
}

// Scope compiles rules that have no locations.
func (c *Compiler) Scope(rules []config.Rule, context config.Context, outer *Scope) (*Scope, error) {
	s, _, err := c.scopeAndLocations(rules, context, outer)
	return s, err
}

// OutboundScope compiles a transport's rules. The global block's statuses and dry runs are about
// clients, so only its log levels carry over.
func (c *Compiler) OutboundScope(rules []config.Rule) (*Scope, error) {
	c.outbound = true
	outer := &Scope{Settings: defaultSettings}
	for kind, global := range c.Engine.Global.Settings.Kinds {
		outer.Settings.Kinds[kind] = KindSettings{Status: http.StatusServiceUnavailable, dryRun: off, LogLevel: global.LogLevel}
	}
	s, err := c.Scope(rules, config.Outbound, outer)
	if err != nil {
		return nil, err
	}
	c.Engine.outboundScopes = append(c.Engine.outboundScopes, s)
	return s, c.checkInputs()
}

type locationSpec = location.Spec[*Scope]

// scopeAndLocations compiles the rules of one block, and then its locations, which inherit from it.
func (c *Compiler) scopeAndLocations(rules []config.Rule, context config.Context, outer *Scope) (*Scope, []locationSpec, error) {
	s, written := &Scope{}, writtenOnce{}
	for i := range rules {
		if err := rules[i].Check(context); err != nil {
			return nil, nil, err
		}
		if err := c.add(s, &rules[i], written); err != nil {
			return nil, nil, err
		}
	}
	s.inherit(outer)
	c.scopes = append(c.scopes, s)
	c.clientAddressUse = cmp.Or(c.clientAddressUse, s.clientAddressUse())

	var specs []locationSpec
	for _, rule := range rules {
		if l := rule.Location; l != nil {
			inner, nested, err := c.scopeAndLocations(l.Rules, config.InLocation, s)
			if err != nil {
				return nil, nil, err
			}
			inner.Location, inner.At = strings.TrimSpace(l.Modifier+" "+l.Pattern), rule.At
			specs = append(specs, locationSpec{Modifier: l.Modifier, Pattern: l.Pattern, Value: inner, Nested: nested})
		}
	}
	return s, specs, nil
}

// writtenOnce has the positions of a block's directives that may be given only once.
type writtenOnce map[string]nginx.Position

func (w writtenOnce) add(name string, at nginx.Position) error {
	if earlier, given := w[name]; given {
		return at.Errorf("%s: is already given in this block, at %s", name, earlier)
	}
	w[name] = at
	return nil
}

// add compiles one rule into the scope.
func (c *Compiler) add(s *Scope, rule *config.Rule, written writtenOnce) error {
	match, err := c.matcher(rule)
	if err != nil {
		return rule.Errorf("%w", err)
	}
	var l *Line
	switch families := &c.Engine.families; {
	case rule.Location != nil:
	case rule.Req != nil:
		l, err = families.Req(c, rule.Req, rule.At)
	case rule.Window != nil:
		l, err = families.Window(c, rule.Window, rule.At)
	case rule.Conn != nil:
		l, err = families.Conn(c, rule.Conn, rule.At)
	case rule.Except != nil:
		if err := written.add("limit_except", rule.At); err != nil {
			return err
		}
		s.Except, err = families.Except(c, rule.Except)
		return err
	case len(rule.ValidReferers) > 0:
		err = c.addReferers(&s.Settings, rule.ValidReferers)
	case rule.Flood != nil:
		if err := written.add("limit_flood", rule.At); err != nil {
			return err
		}
		s.Settings.Flood = families.Flood(c, rule.Flood, rule.At)
	case len(rule.Settings) > 0:
		for name, value := range rule.Settings {
			if err := written.add(name, rule.At); err != nil {
				return err
			}
			err = errors.Join(err, c.set(&s.Settings, name, value, rule.At))
		}
	default:
		if c.inMatcher && len(rule.Block) > 0 {
			return rule.Errorf("a matcher refuses nobody, so it takes no block=; write it on a line such as: deny @NAME all block=1h")
		}
		if s.Access == nil {
			s.Access = &AccessList{at: rule.At}
		}
		return families.Access(c, s.Access, rule, match)
	}
	if l != nil && err == nil {
		l.Match = match
		err = c.addLine(s, l, rule)
	}
	if err != nil {
		return rule.Errorf("%w", err)
	}
	return nil
}

func (c *Compiler) addLine(s *Scope, l *Line, rule *config.Rule) error {
	if l.Claim.Limit > 0 && l.Burst == nil && l.Claim.Cost > l.Claim.Limit {
		c.Warn(rule.Errorf("a cost of %d never fits in %d, so every request is refused", l.Claim.Cost, l.Claim.Limit))
	}
	if l.Zone.Kind == zone.Conn {
		s.Conns = append(s.Conns, l)
	} else {
		s.Rates = append(s.Rates, l)
	}
	l.Written, l.Zone.lines = new(*rule), append(l.Zone.lines, l)
	if err := c.addPenalty(l, rule); err != nil {
		return err
	}
	return c.Require(l.needs, l.At)
}

// NewLine compiles what all limit lines have in common: the zone, the cost and the ban.
func (c *Compiler) NewLine(use config.Use, kind zone.Kind, charge config.Charge, at nginx.Position) (*Line, error) {
	z, err := c.zoneFor(use, kind, at)
	if err != nil {
		return nil, err
	}
	l := &Line{Zone: z, At: at, needs: z.Key.Needs, Tier: z.tier}
	if z.tier != nil {
		l.needs |= z.tier.Needs
	}
	l.Claim = zone.Claim{Zone: &z.Zone, Rate: z.Rate, Limit: z.Limit, Ban: clock.FromStd(time.Duration(charge.Ban))}
	z.LongestBan = max(z.LongestBan, l.Claim.Ban)
	return l, c.compileCharge(l, charge)
}

func (c *Compiler) matcher(rule *config.Rule) (caddyhttp.MatcherSet, error) {
	if len(rule.Match) == 0 {
		return nil, nil
	}
	if caddycompat.UsesClientAddress(rule.Match) {
		c.clientAddressUse = cmp.Or(c.clientAddressUse, &rule.At)
	}
	loaded, err := c.ctx.LoadModule(rule, "Match")
	if err != nil {
		return nil, err
	}
	var sets caddyhttp.MatcherSets
	if err := sets.FromInterface([]map[string]any{loaded.(map[string]any)}); err != nil {
		return nil, err
	}
	return sets[0], nil
}

// Require notes what a line needs of a request, and checks that it can be had here.
func (c *Compiler) Require(needs variables.Needs, at nginx.Position) error {
	if needs&variables.NeedsClient != 0 {
		c.clientAddressUse = cmp.Or(c.clientAddressUse, &at)
	}
	if needs&variables.NeedsUpstream != 0 && !c.outbound {
		return errors.New("the upstream is known only inside \"transport limited\"")
	}
	return nil
}
