package engine

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/http"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// A line's cost= is reserved before the request goes on. settle= and refund= correct it afterwards.

// compileCharge compiles a line's cost=, settle= and refund=.
func (c *Compiler) compileCharge(l *Line, charge config.Charge) (err error) {
	if l.Claim.Cost, l.Cost, err = c.Number(l, cmp.Or(charge.Cost, "1")); err != nil {
		return err
	}
	if l.Refunded, err = charge.RefundedStatuses(); err != nil || charge.Settle == "" {
		return err
	}
	if l.Settle, err = c.Engine.Variables.Compile(string(charge.Settle)); err != nil {
		return fmt.Errorf("settle: %w", err)
	}
	return nil
}

// corrects reports whether the line has settle= or refund=.
func (l *Line) corrects() bool { return l.Settle != nil || len(l.Refunded) > 0 }

// Answered corrects the request's charges by the response's status and header. The status is 0 if
// the client has left. It reports whether a settle= line still waits for a trailer.
func (s *RequestState) Answered(status int, header http.Header) (awaitsTrailer bool) {
	s.status = status
	for i, l := range s.lines {
		switch c := &s.claims[i]; {
		case !l.corrects() || !s.holdsCharge(c):
		case l.Refunded[status]:
			s.recharge(c, 0)
		case l.Settle != nil:
			// A trailer may correct an estimate in the header.
			settled := header["Trailer"] == nil && s.settleLine(l, c, header)
			awaitsTrailer = awaitsTrailer || !settled
		}
	}
	return awaitsTrailer
}

// SettleByTrailer is called at the end of the response. A line that still has no value keeps its cost.
func (s *RequestState) SettleByTrailer(trailer http.Header) {
	for i, l := range s.lines {
		if c := &s.claims[i]; l.Settle != nil && s.holdsCharge(c) {
			s.settleLine(l, c, trailer)
		}
	}
}

var errUnusableSettle = errors.New("the value of settle= is not a number of 0 or more, so the request keeps its cost")

// settleLine reports whether the line's settle= has a value.
func (s *RequestState) settleLine(l *Line, c *zone.Claim, header http.Header) bool {
	s.Response = variables.Response{Status: s.status, Header: header}
	value := l.Settle.Value(&s.Request)
	s.Response = variables.Response{}
	if len(value) == 0 && s.Err == nil {
		return false
	}
	cost, usable := parseCost(value)
	if !usable || s.Err != nil {
		s.Fault(l.At, cmp.Or(s.Err, errUnusableSettle), 0)
		cost = c.Cost
	}
	s.recharge(c, cost)
	return true
}

// parseCost reads a number, and rounds a fraction up.
func parseCost(text []byte) (algo.Cost, bool) {
	digits, decimals, hasPoint := bytes.Cut(text, []byte("."))
	whole, ok := config.Whole(digits)
	cost := algo.Cost(min(whole, algo.MaxLimit))
	if hasPoint {
		fraction, isNumber := config.Whole(decimals)
		cost, ok = cost+algo.Cost(min(fraction, 1)), ok && isNumber
	}
	return cost, ok
}

// holdsCharge reports whether a charge on the claim's key can still be corrected. Another line on
// the same zone may have made it.
func (s *RequestState) holdsCharge(c *zone.Claim) bool {
	for i := range s.claims {
		if other := &s.claims[i]; other.Held && !other.Tentative && other.SameKey(c) {
			return c.Cost > 0
		}
	}
	return false
}

// recharge makes cost all that the request has put on the claim's key.
func (s *RequestState) recharge(c *zone.Claim, cost algo.Cost) {
	now, left := s.engine.Now(), cost
	for i := range s.claims {
		other := &s.claims[i]
		if other.Tentative || !other.SameKey(c) {
			continue
		}
		if other.Held {
			s.engine.Ledger.Adjust(now, other, left)
			left = 0
		}
		restate(other, cost)
	}
}

// restate makes a judged claim show its key as if the request had cost so much.
func restate(c *zone.Claim, cost algo.Cost) {
	if isJudged(c) {
		c.Level = max(0, c.Level+(cost-min(c.Cost, c.Allowance()+1)).Level())
		c.Cost = cost
	}
}

// isJudged is false for a claim that a store was not asked about, and whose level is unknown.
func isJudged(c *zone.Claim) bool { return c.Level > 0 || c.Cost == 0 }

// giveName tells the zone the text behind the claim's key, if it has asked for that.
func (s *RequestState) giveName(l *Line, c *zone.Claim) {
	if !c.WantsName {
		return
	}
	c.WantsName = false
	if text := l.Zone.Key.Reveal(&s.Request, c.Key); text != nil {
		s.engine.Ledger.Name(s.engine.Now(), c.Zone, c.Key, string(text))
	}
}
