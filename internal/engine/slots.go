package engine

import (
	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// takeSlots takes a slot for the request under each limit_conn line.
func (s *RequestState) takeSlots(lines []*Line, settings *Settings) *Refusal {
	from := len(s.claims)
	for _, l := range lines {
		c, refused := s.addClaim(l, settings, len(s.claims))
		if refused != nil {
			return refused
		}
		if c == nil {
			continue
		}
		if s.takeSlot(l, c) {
			s.report(l, c, settings)
			continue
		}
		// As in nginx, a request that a dry run would refuse holds none of the block's slots either.
		s.releaseSlots(from)
		if l.QueueLength > 0 && s.HTTP.Context().Err() != nil {
			return ClientLeft
		}
		c.Outcome, c.At = zone.Refused, max(c.At, s.now) // a full queue refuses without asking the ledger
		c.Count()
		s.report(l, c, settings)
		kind := &settings.Kinds[zone.Conn]
		return kind.unlessDryRun(&Refusal{Status: kind.Status, Zone: l.Zone})
	}
	return nil
}

// takeSlot reports whether the claim got a slot. It waits for one if the line has a queue.
func (s *RequestState) takeSlot(l *Line, c *zone.Claim) bool {
	most := c.Limit
	if c.Covered && l.Adapts() { // an outer block's slot serves only if it is within this line's cap
		c.Covered = c.Level <= s.capOf(l, c, most).Level()
	}
	if c.Covered {
		return true
	}
	if l.QueueLength == 0 || c.DryRun || most == 0 {
		return s.acquire(l, c, most)
	}
	if !c.Zone.Queued(&c.Key) && s.acquire(l, c, most) {
		return true
	}
	s.releaseOuterSlots(c)
	return s.engine.Waiter.Queue(s.HTTP.Context(), c, l.QueueLength, l.QueueTimeout, func() bool {
		s.now = s.engine.Now()
		return s.acquire(l, c, most)
	})
}

func (s *RequestState) acquire(l *Line, c *zone.Claim, most algo.Cost) bool {
	c.Limit = s.capOf(l, c, most)
	return s.engine.Ledger.Acquire(s.now, c) == zone.Admitted
}

// releaseOuterSlots gives back what outer blocks took on the key of a claim that is about to
// queue. Requests that kept those slots would wait for each other.
func (s *RequestState) releaseOuterSlots(c *zone.Claim) {
	for i := range s.claims {
		if outer := &s.claims[i]; outer.Held && outer.SameKey(c) {
			s.engine.Ledger.Release(s.engine.Now(), outer)
		}
	}
	c.Credit, c.Charge = 0, c.Cost
}

// releaseSlots gives back the slots of the claims from the given index on.
func (s *RequestState) releaseSlots(from int) { s.release(from, zone.Conn) }
