package engine

import (
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Line is a compiled limit_req, limit_window or limit_conn line.
type Line struct {
	Zone  *Zone
	Match caddyhttp.MatcherSet
	At    nginx.Position
	// Written is the line as the config has it, for operators.
	Written *config.Rule
	// Block is nil without block=.
	Block *Penalty
	// Claim is what the line asks of its zone, as far as that is the same for every request.
	Claim zone.Claim
	// Tier gives the rate or the limit, and Cost the cost, where they are variables.
	Tier, Cost *variables.Template
	// Burst, if set, gives a number to add to the claim's limit.
	Burst *variables.Template
	// Settle and Refunded are settle= and the statuses of refund=.
	Settle   *variables.Template
	Refunded map[int]bool

	// CountedStatuses is limit_window's count=.
	CountedStatuses []int
	// HoldsUntilAuthenticated is set if Claim is tentative only until Caddy authenticates the request.
	HoldsUntilAuthenticated bool
	// Queue and AdaptiveLeast are limit_conn's queue= and adaptive=.
	Queue         QueueRules
	AdaptiveLeast algo.Cost

	needs variables.Needs
}

// Adapts reports whether the line has adaptive=.
func (l *Line) Adapts() bool { return l.AdaptiveLeast > 0 }

// addClaim adds the line's claim for the request, and returns it. It returns no claim if the line
// does not apply or has a fault. A fault refuses the request, unless the line is in dry run.
// The claims from the index decision on are judged together with this one.
func (s *RequestState) addClaim(l *Line, settings *Settings, decision int) (*zone.Claim, *Refusal) {
	kind := &settings.Kinds[l.Zone.Kind]
	if l.Match != nil {
		if matches, err := l.Match.MatchWithError(s.HTTP); err != nil {
			return nil, &Refusal{Status: StatusOf(err), Cause: err}
		} else if !matches {
			return nil, nil
		}
	}
	if refused := CheckEarlyData(s.HTTP, l.needs); refused != nil {
		return nil, kind.unlessDryRun(refused)
	}
	index := len(s.claims)
	s.claims = slices.Grow(s.claims, 1)[:index+1] // append would copy the claim twice
	c := &s.claims[index]
	*c = l.Claim
	hasKey := true
	if l.Zone.Key == s.lastKey {
		c.Key = s.claims[index-1].Key
	} else {
		hasKey = l.Zone.Key.Of(&s.Request, &c.Key)
	}
	if hasKey && (l.Tier != nil || l.Cost != nil || l.Burst != nil) {
		s.evaluate(l, c)
	}
	if s.Err != nil {
		s.claims = s.claims[:index]
		refused := s.Fault(l.At, s.Err, kind.Status)
		refused.Zone = l.Zone
		return nil, kind.unlessDryRun(refused)
	}
	if !hasKey {
		s.claims = s.claims[:index]
		return nil, nil
	}
	s.lines, s.lastKey = append(s.lines, l), l.Zone.Key
	c.DryRun, c.WantsReset = kind.DryRun(), settings.headers > headersOff || s.engine.offersPlaceholders
	if l.HoldsUntilAuthenticated && isAuthenticated(s.HTTP.Context()) {
		c.Tentative = false
	}
	c.Follow(s.claims[:decision], s.claims[decision:index], s.now)
	if l.CountedStatuses != nil && !c.Tentative {
		c.Charge = 0 // until the answer is known
	}
	return c, nil
}
