package store

import (
	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// ticket is what Claim.Ticket holds: where the claim is held, and the store's time if the store judged it.
type ticket uint64

const (
	heldLocally ticket = 1 << (63 - iota)
	underLease
)

func (t ticket) storeTime() clock.Time { return clock.Time(t & (underLease - 1)) }

// Release implements zone.Ledger.
func (l *Ledger) Release(now clock.Time, c *zone.Claim) {
	change := -c.Charge
	if leased(c) {
		change = 0
	}
	l.settle(now, c, change, func() { zone.Local{}.Release(now, c) })
}

// Confirm implements zone.Ledger.
func (l *Ledger) Confirm(now clock.Time, c *zone.Claim) {
	l.settle(now, c, c.Charge, func() { zone.Local{}.Confirm(now, c) })
}

// Adjust implements zone.Ledger.
func (l *Ledger) Adjust(now clock.Time, c *zone.Claim, charge algo.Cost) {
	l.settle(now, c, min(charge, algo.MaxCount)-c.Charge, func() { zone.Local{}.Adjust(now, c, charge) })
}

// settle ends a claim, and changes its key's count. locally does the same to the node's mirror.
func (l *Ledger) settle(now clock.Time, c *zone.Claim, change algo.Cost, locally func()) {
	if !c.Held || !c.Zone.Shared {
		locally()
		return
	}
	stripe := l.link.tallies.stripe(&c.Key)
	if change <= 0 {
		l.link.refusals.forget(c.Zone, &c.Key)
	}
	// The op is queued before any waiting request is woken, whose own must come after it.
	var j *job
	stripe.Lock()
	shared := l.link.zones.isShared(c.Zone)
	inStore := ticket(c.Ticket).storeTime() != 0
	if c.Charge == 0 { // the claim held nothing, so this is its first charge
		c.Ticket, inStore = uint64(heldLocally), shared && c.Zone.SyncEvery == 0 && l.link.pipeline(&c.Key).up.Load()
	}
	if inStore {
		j = l.link.settleInStore(c, change)
	} else if shared {
		l.link.settleInTally(now, c, change)
	}
	if ticket(c.Ticket)&heldLocally != 0 {
		locally()
	} else {
		c.Held = false
		c.Zone.Wake(&c.Key)
	}
	stripe.Unlock()

	// Waiting for the store lets the client's next request find the new count on any node.
	b := newBudget(l.timeout)
	if j != nil && l.link.pipeline(&c.Key).wait(j, &b) == nil {
		j.recycle()
		l.link.refusals.forget(c.Zone, &c.Key)
	}
}

// settleInStore queues the op that settles a claim, and returns its job if that should be waited for.
func (l *Link) settleInStore(c *zone.Claim, change algo.Cost) *job {
	t, p := ticket(c.Ticket), l.pipeline(&c.Key)
	o := op{verb: read, zone: c.Zone, key: c.Key, rate: c.Rate, limit: c.Limit}
	if t&underLease != 0 {
		o.release = c.Charge
	}
	switch {
	case change > 0:
		o.verb, o.charge = add, change
		l.tallies.stripe(&c.Key).queuedCharges.Add(1)
	case change < 0:
		o.verb, o.charge, o.at, o.level = refund, -change, t.storeTime(), c.Level
	case o.release == 0:
		return nil
	}
	if c.Tentative { // a pending cost makes others wait but refuses none, so its end is not urgent
		p.enqueue(o)
		return nil
	}
	j := awaitedJob(o)
	p.submit(&p.urgent, j)
	return j
}

// settleInTally settles a claim that this node judged.
func (l *Link) settleInTally(now clock.Time, c *zone.Claim, change algo.Cost) {
	if change > 0 {
		l.tallies.charge(c, now, change)
	} else if change < 0 {
		l.tallies.refund(c, now, -change)
	}
	if ticket(c.Ticket)&underLease == 0 {
		return
	}
	if p := l.pipeline(&c.Key); c.Zone.SyncEvery == 0 && p.up.Load() {
		p.enqueue(op{verb: read, zone: c.Zone, key: c.Key, release: c.Charge})
		return
	}
	l.leases.add(c.Zone, &c.Key, -c.Charge)
	l.tallies.touchClaim(c, now)
}
