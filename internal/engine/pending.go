package engine

import (
	"slices"
	"time"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// With count=, a request's cost is pending until its answer is known. A request that would fit
// only if pending ones turn out not to count waits its turn, for at most this long.
const longestTurn = time.Minute

// queueBehindOthers looks for a count= claim whose key other requests are queued for. It marks
// that claim undecided, so that it queues behind them, and reports whether there was one.
func queueBehindOthers(claims []zone.Claim) bool {
	for i := range claims {
		if c := &claims[i]; c.Tentative && c.Credit == 0 && c.Zone.Queued(&c.Key) {
			c.Outcome = zone.Undecided
			return true
		}
	}
	return false
}

// awaitTurn decides the claims once pending requests have left room, or have used it up.
func (s *RequestState) awaitTurn(claims []zone.Claim) (outcome zone.Outcome) {
	e := s.engine
	blocked := &claims[slices.IndexFunc(claims, func(c zone.Claim) bool { return c.Outcome == zone.Undecided })]
	decided := e.Waiter.Queue(s.HTTP.Context(), blocked, config.MaxWaiting, longestTurn, func() bool {
		outcome = e.Ledger.Decide(e.Now(), claims)
		return outcome != zone.Undecided
	})
	if decided {
		return outcome
	}
	blocked.Verdict = zone.Verdict{Outcome: zone.Refused, At: e.Now(), Wait: clock.Second}
	if s.HTTP.Context().Err() == nil {
		blocked.Count()
	}
	return zone.Refused
}

// Settle charges or drops the request's pending costs, by the answer's status. With status 0 there
// was no answer, and they count: otherwise a client could try passwords without limit by hanging up.
func (s *RequestState) Settle(status int) {
	e := s.engine
	for i := range s.claims {
		switch c := &s.claims[i]; {
		case !c.Tentative || !c.Held:
		case s.counts(c, status):
			c.Onset = 0
			e.Ledger.Confirm(e.Now(), c)
			e.Observer.Counted(Judgement{Request: s, Line: s.lines[i], Claim: c})
		default:
			e.Ledger.Release(e.Now(), c)
		}
	}
}

// counts reports whether a pending cost is to be charged. One claim holds the cost for all lines
// on its key. It is not charged if a line without count= has charged the request already.
func (s *RequestState) counts(c *zone.Claim, status int) bool {
	counted := status == 0
	for i, l := range s.lines {
		if other := &s.claims[i]; other.SameKey(c) {
			if !other.Tentative && other.Held && other.Cost >= c.Cost {
				return false
			}
			counted = counted || slices.Contains(l.CountedStatuses, status)
		}
	}
	return counted
}
