package engine

import (
	"context"
	"slices"
	"time"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// With count=, a request's cost is pending until its answer is known. Where guessing is the danger,
// the request holds its place in the limit meanwhile, and its claim is tentative. A request that
// would fit only if those turn out not to count waits its turn, for at most this long.
const longestTurn = time.Minute

// queueBehindOthers looks for a tentative claim whose key other requests are queued for. It marks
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
	decided := e.Waiter.Queue(s.waitingRequest(0), blocked, zone.QueueOptions{Length: config.MaxWaiting}, longestTurn, func() bool {
		outcome = e.Ledger.Decide(e.Now(), claims)
		return outcome != zone.Undecided
	})
	if decided {
		return outcome
	}
	blocked.Verdict = zone.Verdict{Outcome: zone.Refused, At: e.Now(), Wait: clock.Second}
	if !s.clientLeft() {
		blocked.Count()
	}
	return zone.Refused
}

// notePending notes which of the admitted claims, from the given index on, await the answer.
func (s *RequestState) notePending(from int) {
	for i := from; i < len(s.claims); i++ {
		if s.lines[i].CountedStatuses != nil {
			s.pending = append(s.pending, i)
		}
	}
}

// AwaitAnswer returns the context in which the admitted request must go on, or nil if its own will do.
func (s *RequestState) AwaitAnswer() (ctx context.Context) {
	if len(s.pending) == 0 {
		return nil
	}
	if s.linger == nil {
		s.linger = &lingerContext{Context: s.HTTP.Context(), waiter: s.engine.Waiter, client: s.waitingRequest(0).Client}
		ctx = s.linger
	}
	if slices.ContainsFunc(s.pending, s.holdsUntilAuthenticated) {
		s.linger.unauthenticated.Store(s)
	}
	return ctx
}

// lingerInPlace changes the request itself, since Caddy's placeholders would not see a copy.
func (s *RequestState) lingerInPlace() {
	if ctx := s.AwaitAnswer(); ctx != nil {
		*s.HTTP = *s.HTTP.WithContext(ctx)
	}
}

func (s *RequestState) holdsUntilAuthenticated(i int) bool {
	return s.claims[i].Tentative && s.lines[i].HoldsUntilAuthenticated
}

// freePlaces gives back the places of a request that has turned out to be no guess. Its answer may
// still make it count.
func (s *RequestState) freePlaces() {
	for _, i := range s.pending {
		if c := &s.claims[i]; s.holdsUntilAuthenticated(i) {
			s.engine.Ledger.Release(s.engine.Now(), c)
			c.Tentative, c.Charge = false, 0
		}
	}
}

// Settle charges or drops the request's pending costs, by the answer's status. Status 0 is no answer.
func (s *RequestState) Settle(status int) {
	// A backend that hangs is not the client's doing. If the request was cut short for any other
	// reason, a guess counts: otherwise a client could try passwords without limit by hanging up.
	cutShort := status == 0
	if s.linger != nil {
		s.linger.answer()
		cutShort = cutShort && !s.linger.timedOut.Load()
	}
	e := s.engine
	for _, i := range s.pending {
		c := &s.claims[i]
		if !s.counts(c, status, cutShort) {
			e.Ledger.Release(e.Now(), c)
			continue
		}
		c.Onset = 0
		if c.Tentative {
			e.Ledger.Confirm(e.Now(), c)
		} else {
			s.chargeRest(c)
		}
		s.giveName(s.lines[i], c)
		e.Observer.Counted(Judgement{Request: s, Line: s.lines[i], Claim: c})
	}
	s.pending, s.linger = s.pending[:0], nil
}

// counts reports whether a pending cost is to be charged. The lines on one key decide that together.
// It is not charged if a line without count= has charged the request already.
func (s *RequestState) counts(c *zone.Claim, status int, cutShort bool) (counted bool) {
	for i, l := range s.lines {
		if other := &s.claims[i]; other.SameKey(c) {
			if l.CountedStatuses == nil && other.Held && other.Cost >= c.Cost {
				return false
			}
			counted = counted || slices.Contains(l.CountedStatuses, status) || (cutShort && other.Tentative)
		}
	}
	return counted
}

// chargeRest charges a claim that holds no place, less what the request's other claims put on its key.
func (s *RequestState) chargeRest(c *zone.Claim) {
	rest := c.Cost
	for i := range s.claims {
		if other := &s.claims[i]; other.SameKey(c) {
			rest -= other.Charge
		}
	}
	if rest > 0 {
		c.Held = true
		s.engine.Ledger.Adjust(s.engine.Now(), c, rest)
		c.Charge = rest
	}
}
