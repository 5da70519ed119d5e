package zone

import (
	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// Release implements Ledger.
func (Local) Release(now clock.Time, c *Claim) {
	if !c.Held {
		return
	}
	c.position = c.Zone.lock(&c.Key)
	defer c.position.shard.Unlock()
	c.Held = false
	switch {
	case c.Tentative:
		c.endInFlight(table.Pending)
	case c.Zone.Kind == Conn:
		c.endInFlight(table.Use)
	default:
		c.refund(c.Charge, now)
	}
}

// Confirm implements Ledger.
func (Local) Confirm(now clock.Time, c *Claim) {
	if !c.Held {
		return
	}
	c.position = c.Zone.lock(&c.Key)
	defer c.position.shard.Unlock()
	c.Held = false
	c.endInFlight(table.Pending)
	if c.add(c.Charge, now) {
		c.noteUse(now)
	}
}

// Adjust implements Ledger.
func (Local) Adjust(now clock.Time, c *Claim, charge algo.Cost) {
	if !c.Held {
		return
	}
	c.position = c.Zone.lock(&c.Key)
	defer c.position.shard.Unlock()
	c.Held = false
	if more := charge - c.Charge; more < 0 {
		c.refund(-more, now)
	} else if more > 0 && c.add(more, now) && c.Charge == 0 { // its first charge, for an answer that counts
		c.noteUse(now)
	}
}

// endInFlight gives back the claim's slot or pending cost.
func (c *Claim) endInFlight(kind table.Kind) {
	sh, e := c.position.shard, c.position.find(&c.Key, kind)
	if e == nil {
		return
	}
	sh.inFlight -= c.Charge
	e.SetCount(e.Count() - c.Charge)
	if e.Count() == 0 {
		sh.Delete(e)
	}
	if c.Zone.waiting.Load() > 0 { // which spares a look at the shard's queues, far from its lock
		sh.wake(&c.Key)
	}
}

// add charges the claim's key without judging it, and reports whether the zone had room for the key.
func (c *Claim) add(amount algo.Cost, now clock.Time) bool {
	z := c.Zone
	c.entry = z.findUse(c.position, &c.Key, now)
	if c.entry == nil {
		c.entry = z.entry(c.position, &c.Key, table.Use, now)
	}
	switch {
	case c.entry == nil:
		return false
	case z.Kind == Req:
		c.fill(amount, now)
	default:
		c.record(amount, now)
	}
	return true
}

// refund gives back some or all of a rate claim's charge.
func (c *Claim) refund(amount algo.Cost, now clock.Time) {
	z, sh := c.Zone, c.position.shard
	e := z.findUse(c.position, &c.Key, now)
	switch {
	case z.Kind == Window && c.At < z.Window.Cutoff(now):
		c.refundPrevious(amount, now)
	case e == nil: // it has been dropped since
	case z.Kind == Window:
		sh.Update(e, sh.Log(e).Without(c.At, amount))
		z.touch(sh, e)
	default:
		// Part of the charge may have drained by now. Giving that part back too would take it out
		// of later requests' charges.
		used, age := e.Bucket(now)
		written := now.Add(-age)
		left := c.Rate.Drain(c.Level, written.Sub(c.At))
		e.SetBucket(max(0, used-min(amount.Level(), left)), written)
	}
}

// refundPrevious is refund for a request whose window has ended since it was charged.
func (c *Claim) refundPrevious(amount algo.Cost, now clock.Time) {
	z := c.Zone
	if count := z.previous(c.position, &c.Key, now); count > 0 {
		if start, _ := z.Window.Calendar.Previous(now); c.At >= start {
			z.setPrevious(c.position, &c.Key, count-amount, now)
		}
	}
}
