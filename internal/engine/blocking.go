package engine

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"time"

	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/forwarded"
	"github.com/caddylimits/caddy-limits/internal/gate"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Penalty is a line's block=: how long a client is blocked the first time, the second, and so on.
type Penalty struct {
	Durations []clock.Duration
	// rule is the line's position.
	rule string
}

// Penalty compiles a block=. It returns nil if there are no durations.
func (c *Compiler) Penalty(durations config.Durations, at nginx.Position) *Penalty {
	if len(durations) == 0 {
		return nil
	}
	p := &Penalty{rule: at.String()}
	for _, written := range durations {
		duration := clock.FromStd(time.Duration(written))
		p.Durations, c.Engine.LongestBlock = append(p.Durations, duration), max(c.Engine.LongestBlock, duration)
	}
	return p
}

// addPenalty gives a limit line its rule's block=, if that has one.
func (c *Compiler) addPenalty(l *Line, rule *config.Rule) error {
	switch {
	case len(rule.Block) == 0:
		return nil
	case c.outbound:
		return errors.New("block= shuts out a client, so it cannot stand on an outbound limit")
	case !l.Zone.isPerClient():
		return fmt.Errorf("block= would shut out one client for what others did, since clients share the key %s of zone %q; "+
			"use a zone keyed by address, API key, cookie or user, or drop block=", l.Zone.Declared.Key, l.Zone.Name)
	}
	l.Block, l.needs = c.Penalty(rule.Block, rule.At), l.needs|variables.NeedsClient
	return nil
}

func (z *Zone) isPerClient() bool { return z.Key.Needs&variables.NamesClient != 0 }

// BlockOf returns the block that shuts out an address, if any does.
func (e *Engine) BlockOf(address netip.Addr) (_ blocklist.Block, blocked bool) {
	if e.Blocks.Idle() {
		return blocklist.Block{}, false
	}
	b, blocked := e.Blocks.Find(e.Now(), address)
	return b, blocked && e.NeverBlocked.Why(address) == ""
}

var blockedClient = &Refusal{Status: http.StatusForbidden, Cause: errors.New("the client is blocked")}

// isBlocked finds a blocked client that the server has let in, as it does where a handler and
// not Caddy reads the client's address from a proxy's header.
func (s *RequestState) isBlocked() bool {
	b, blocked := s.engine.BlockOf(s.Client())
	// The request that began the block may be on its way to an error page.
	if !blocked || inErrorRoute(s.HTTP) || gate.IsChallenge(s.HTTP) {
		return false
	}
	s.engine.Observer.RefusedForBlock(b)
	return true
}

// blockIfDue blocks the client of a refused request, if the line that refused it or limit_flood says so.
func (s *RequestState) blockIfDue(refused *Refusal, flood *Flood) {
	// A page can make its visitors' browsers ask for anything, a trap included.
	site := s.HTTP.Header["Sec-Fetch-Site"]
	fromOtherSite := len(site) > 0 && (site[0] == "cross-site" || site[0] == "same-site")

	var penalty *Penalty
	var clientsFault bool
	if refused == forbidden {
		penalty, clientsFault, s.denial = s.denial, !fromOtherSite, nil
	} else if refused.Cause == nil { // any other is a fault, or a client that left
		penalty, clientsFault = s.penaltyOfLines()
	}
	if fromOtherSite {
		penalty = nil
	}
	if penalty == nil && (!clientsFault || !flood.IsOn()) || !s.mayBeBlocked() {
		return
	}
	if penalty == nil {
		if !flood.count(s) {
			return
		}
		penalty = flood.Block
	}
	if s.engine.NeverBlocked.Why(s.Client()) != "" {
		return
	}
	if b, begun := s.engine.Blocks.Punish(s.engine.Now(), s.Client(), penalty.Durations, penalty.rule); begun {
		s.engine.Spare(s.HTTP.Context(), forwarded.Peer(s.HTTP))
		s.engine.Observer.BlockBegan(s, b)
	}
}

// penaltyOfLines reports whether a limit refused the request for what this client did, and returns
// the first block= among those that did.
func (s *RequestState) penaltyOfLines() (_ *Penalty, clientsFault bool) {
	for i := range s.claims {
		c, l := &s.claims[i], s.lines[i]
		// A full zone and a store that is down refuse a key within its limit, and ask for one second.
		overruled := c.Wait == clock.Second && c.Level <= c.Allowance().Level()
		if c.Outcome != zone.Refused || c.DryRun || overruled || !l.Zone.isPerClient() {
			continue
		}
		clientsFault = true
		if l.Block != nil {
			return l.Block, true
		}
	}
	return nil, clientsFault
}

// mayBeBlocked reports whether the request's client address is surely that of whoever sent it.
func (s *RequestState) mayBeBlocked() bool {
	return s.Client().IsValid() && CheckEarlyData(s.HTTP, variables.NeedsClient) == nil && !forwarded.FromUndeclaredProxy(s.HTTP, s.Vars)
}
