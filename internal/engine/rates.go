package engine

import (
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Limit takes the request through a scope's rates, any delay, and its limit_conn lines.
func (s *RequestState) Limit(scope *Scope, settings *Settings) (refused *Refusal) {
	s.now, s.lastKey = s.engine.Now(), nil
	if len(scope.Rates) > 0 {
		refused = s.limitRates(scope.Rates, settings)
	}
	if refused == nil && len(scope.Conns) > 0 {
		refused = s.takeSlots(scope.Conns, settings)
	}
	return refused
}

// limitRates judges all limit_req and limit_window lines as one decision, and those in dry run
// as another.
func (s *RequestState) limitRates(lines []*Line, settings *Settings) *Refusal {
	from := len(s.claims)
	if refused := s.decide(lines, settings, false); refused != nil {
		s.refund()
		return refused
	}
	var longest clock.Duration
	var delayedBy *Line
	for i := from; i < len(s.claims); i++ {
		if wait := s.claims[i].Wait; wait > longest {
			longest, delayedBy = wait, s.lines[i]
		}
	}
	if settings.Kinds[zone.Req].DryRun() || settings.Kinds[zone.Window].DryRun() {
		s.decide(lines, settings, true)
	}
	if delayedBy == nil {
		return nil
	}
	return s.delay(longest, delayedBy, settings)
}

// decide judges the lines that are in dry run, or those that are not.
func (s *RequestState) decide(lines []*Line, settings *Settings, dryRun bool) *Refusal {
	from := len(s.claims)
	for _, l := range lines {
		if settings.Kinds[l.Zone.Kind].DryRun() != dryRun {
			continue
		}
		if _, refused := s.addClaim(l, settings, from); refused != nil && !dryRun {
			s.claims, s.lines, s.lastKey = s.claims[:from], s.lines[:from], nil
			return refused
		}
	}
	claims := s.claims[from:]
	if len(claims) == 0 {
		return nil
	}

	outcome := zone.Undecided
	if dryRun || !queueBehindOthers(claims) {
		outcome = s.engine.Ledger.Decide(s.now, claims)
	}
	if outcome == zone.Undecided {
		if dryRun {
			return nil
		}
		outcome = s.awaitTurn(claims)
		s.now = s.engine.Now()
		if outcome != zone.Admitted && s.clientLeft() {
			return ClientLeft
		}
	}
	if outcome == zone.Admitted {
		s.notePending(from)
	}
	return s.conclude(claims, s.lines[from:], outcome, settings)
}

// conclude reports a decision, and returns the refusal of the first line that refuses.
func (s *RequestState) conclude(claims []zone.Claim, lines []*Line, outcome zone.Outcome, settings *Settings) (refused *Refusal) {
	for i := range claims {
		c, l := &claims[i], lines[i]
		if outcome != zone.Admitted && c.Outcome != zone.Refused {
			c.Wait = 0 // another line refuses the request, so this one does not delay it
			s.engine.Observer.Judged(Judgement{Request: s, Line: l, Claim: c, Uncharged: true})
			continue
		}
		s.report(l, c, settings)
		if c.Outcome == zone.Refused {
			if refused == nil {
				refused = &Refusal{Status: settings.Kinds[l.Zone.Kind].Status, Zone: l.Zone}
			}
			refused.Wait = max(refused.Wait, c.Wait)
		}
	}
	return refused
}

// delay holds back an admitted request. A client that leaves meanwhile gets no refund.
func (s *RequestState) delay(wait clock.Duration, by *Line, settings *Settings) *Refusal {
	refused := s.Sleep(wait, int(by.Claim.Limit))
	if refused != nil && refused != ClientLeft {
		s.refund()
		s.setResult(zone.Req, zone.Rejected)
		refused = s.Fault(by.At, refused.Cause, settings.Kinds[zone.Req].Status)
		refused.Zone, refused.Wait = by.Zone, wait
	}
	return refused
}

// refund gives back all that the request's rate lines have charged.
func (s *RequestState) refund() {
	s.release(s.finalClaims, zone.Req)
	s.release(s.finalClaims, zone.Window)
	s.pending = s.pending[:0]
	for i := s.finalClaims; i < len(s.claims); i++ {
		if c := &s.claims[i]; c.Zone.Kind != zone.Conn {
			restate(c, 0)
		}
	}
}
