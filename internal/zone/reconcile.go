package zone

import (
	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// A shared zone's state is this node's picture of what the store knows. The node limits by it
// between reconciliations and while the store is away, and shows it to those who ask who is limited.

// SlowestRate returns the lowest rate that the zone's requests have brought, rate among them
// unless it is 0.
func (z *Zone) SlowestRate(rate algo.Rate) algo.Rate {
	if z.Rate == 0 && rate != 0 {
		z.noteRate(rate)
	}
	return z.slowestRate()
}

// CountIn is Count for a claim in a decision with this outcome. earlier are the claims before it.
func (c *Claim) CountIn(earlier []Claim, outcome Outcome) {
	if (outcome == Admitted || c.Outcome == Refused) && !repeats(c, earlier, outcome) {
		c.Count()
	}
}

// StoreUsage is what a store had for a key when it judged a claim.
type StoreUsage struct {
	Used    algo.Level
	BanLeft clock.Duration
	// Stale reports whether the store has answered again since. Such a answer may be older than
	// what the zone knows, so it takes nothing from it.
	Stale func() bool
}

// Mirror records a claim that a store judged, in a decision with this outcome. It sets the
// claim's onsets, and Held if Local must hear of the claim's end.
func (c *Claim) Mirror(now clock.Time, seen StoreUsage, earlier []Claim, outcome Outcome) {
	z := c.Zone
	c.position = z.lock(&c.Key)
	sh := c.position.shard
	defer sh.Unlock()

	stale := seen.Stale() // under the lock, or a later answer could slip in first
	if seen.BanLeft > 0 || (!stale && z.banLeft(c.position, &c.Key, now) > 0) {
		z.ban(c.position, &c.Key, now, now.Add(seen.BanLeft))
	}
	if e := sh.Find(c.position.hash, &c.Key, table.Use); e != nil && stale {
		known := z.used(sh, e, c.Rate, now)
		if outcome == Admitted && !c.Tentative { // a later answer included this charge
			known -= c.Charge.Level()
		}
		seen.Used = max(seen.Used, known)
	}
	first := true
	for i := range earlier {
		first = first && (earlier[i].Covered || !c.SameKey(&earlier[i]))
	}
	if first && z.Kind != Conn {
		z.setUse(c.position, &c.Key, seen.Used, now)
	}
	roomy := outcome == Admitted && z.hasRoom(sh, now)
	c.entry = sh.Find(c.position.hash, &c.Key, table.Use)
	switch ban, reset := c.Ban, c.Reset; {
	case roomy:
		c.admit(now)
		c.Reset = reset
	case c.Outcome == Refused:
		c.Ban = 0 // the store has seen to it
		c.refuse(now)
		c.Ban = ban
	}
}

// SetLevel replaces what a key of a limit_req zone has used.
func (z *Zone) SetLevel(now clock.Time, key table.Key, used algo.Level) {
	at := z.lock(&key)
	defer at.shard.Unlock()
	z.setUse(at, &key, used, now)
}

// setUse brings a key's use to what a store has. Requests that a window did not know of count
// from now, so they expire late, never early.
func (z *Zone) setUse(at position, key *table.Key, used algo.Level, now clock.Time) {
	sh := at.shard
	e := sh.Find(at.hash, key, table.Use)
	if e == nil && used > 0 {
		e = z.entry(at, key, table.Use, now)
	}
	if e == nil {
		return
	}
	if z.Kind == Req {
		e.SetBucket(min(max(used, 0), algo.MaxCapacity*algo.Request), now)
		return
	}
	log := sh.Expire(e, z.Window.Cutoff(now))
	missing := used.Requests() - z.Window.Used(log, now)
	if missing > 0 {
		others := Claim{Zone: z, Key: *key, position: at, entry: e}
		others.record(missing, now)
	}
	for missing < 0 && log.Total > 0 {
		oldest := log.Stamps[0]
		if missing += oldest.Count(); missing > 0 {
			sh.Update(e, log.Without(oldest.At(), oldest.Count()-missing))
		} else {
			log = sh.Expire(e, oldest.At().Add(1))
		}
	}
}
