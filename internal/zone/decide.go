package zone

import (
	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// Decide implements Ledger. It holds the locks of all the claims' keys at once, so no other
// request sees half a decision.
func (Local) Decide(now clock.Time, claims []Claim) Outcome { return decide(now, claims, Admitted) }

// Deny is Decide for a request that something else refuses: it fills in the verdicts, and bans
// keys that are over their limits, but charges nothing.
func (Local) Deny(now clock.Time, claims []Claim) { decide(now, claims, Refused) }

func decide(now clock.Time, claims []Claim, outcome Outcome) Outcome {
	var few [8]*shard
	locked := lockAll(claims, few[:0])
	for i := range claims {
		if c := &claims[i]; !c.Covered {
			c.judge(now)
			outcome = max(outcome, c.Outcome)
		}
	}
	for i := range claims {
		c := &claims[i]
		if c.Covered {
			continue
		}
		if len(locked) < len(claims) { // another claim on the shard may have moved the entry
			c.entry = c.position.find(&c.Key, table.Use)
		}
		switch {
		case outcome == Admitted:
			c.admit(now)
		case c.Outcome == Refused:
			c.refuse(now)
		default:
			c.findReset(now)
			continue
		}
		if !repeats(c, claims[:i], outcome) {
			c.count()
		}
	}
	unlockAll(locked)
	return outcome
}

// Acquire implements Ledger. It leaves the counting of refusals to the caller, who may queue.
func (Local) Acquire(now clock.Time, c *Claim) Outcome {
	c.position = c.Zone.lock(&c.Key)
	c.judge(now)
	if c.Outcome == Admitted {
		c.admit(now)
		if c.Credit == 0 {
			c.count()
		}
	} else {
		c.refuse(now)
	}
	c.position.shard.Unlock()
	return c.Outcome
}

// repeats reports whether the request has been counted in the claim's zone with this outcome.
func repeats(c *Claim, earlier []Claim, outcome Outcome) bool {
	for i := range earlier {
		if earlier[i].Zone == c.Zone && earlier[i].Outcome == outcome {
			return true
		}
	}
	return c.Credit > 0 && outcome == Admitted
}

func (c *Claim) count() {
	result := c.Result()
	c.position.shard.results[result]++
	if result == Delayed {
		c.position.shard.delayed += c.Wait
	}
}

// Count adds a claim that a store judged to its zone's statistics.
func (c *Claim) Count() {
	c.position = c.Zone.lock(&c.Key)
	c.count()
	c.position.shard.Unlock()
}

// admit charges the claim.
func (c *Claim) admit(now clock.Time) {
	z, sh := c.Zone, c.position.shard
	if c.Charge == 0 {
		c.findReset(now)
		return
	}
	c.Held = true
	if c.Tentative {
		e := c.position.find(&c.Key, table.Pending)
		if e == nil {
			e = sh.Insert(c.position.hash, &c.Key, table.Pending)
		}
		e.SetCount(e.Count() + c.Charge)
		sh.inFlight += c.Charge
		c.findReset(now)
		return
	}
	if c.entry == nil {
		c.entry = sh.Insert(c.position.hash, &c.Key, table.Use)
	}
	switch z.Kind {
	case Req:
		c.fill(c.Charge, now)
	case Window:
		c.record(c.Charge, now)
		c.findReset(now)
	case Conn:
		c.entry.SetCount(c.entry.Count() + 1)
		sh.inFlight++
	}
	c.noteUse(now)
}

// fill adds to the key's bucket.
func (c *Claim) fill(amount algo.Cost, now clock.Time) {
	used, age := c.entry.Bucket(now)
	// A request that read the clock later may have got the lock first. The bucket then keeps its time.
	if used > 0 && age < 0 {
		now = now.Add(-age)
	}
	c.entry.SetBucket(min(c.Rate.Drain(used, age)+amount.Level(), algo.MaxCapacity*algo.Request), now)
	if c.Zone.Rate == 0 {
		c.Zone.noteRate(c.Rate)
	}
}

// record adds to the key's log.
func (c *Claim) record(amount algo.Cost, now clock.Time) {
	z, sh := c.Zone, c.position.shard
	log := sh.Log(c.entry)
	amount = min(amount, algo.MaxCount-log.Total)
	if amount <= 0 {
		return
	}
	if len(log.Stamps) == 0 || z.Window.Merges(log.Stamps[len(log.Stamps)-1].At(), now) {
		sh.Merge(c.entry, now, amount)
	} else {
		coarsened, evicted := sh.Coarsened, sh.Evicted
		sh.Append(c.entry, now, amount, z.Window.Cutoff(now))
		if sh.Coarsened > coarsened+1 || sh.Evicted > evicted {
			c.Onset |= Full // it took more than merging this key's own log
		}
		z.fitNames(sh, now)
	}
	z.touch(sh, c.entry)
}

// noteUse keeps what operators are told about a key that has been charged. c.entry is not valid afterwards.
func (c *Claim) noteUse(now clock.Time) {
	z, e, limit := c.Zone, c.entry, c.Allowance().Level()
	first := c.Level == c.Cost.Level()
	switch {
	case first || c.Level <= limit/4: // only well below the limit, so that a key which hovers there is reported once
		e.Clear(table.Near | table.Refused)
	case z.NearPercent > 0 && c.Level*100 >= limit*algo.Level(z.NearPercent) && !e.Has(table.Near):
		e.Set(table.Near)
		c.Onset |= NearLimit
	}
	if z.Named && c.Key.IsDigest() && (first || !e.Has(table.Named)) {
		e.Set(table.Named)
		c.WantsName = true
	}
	if z.Tiered {
		c.noteLimit(now)
	}
}

// refuse marks the key of a claim that is over its limit, and bans it if the line says so.
func (c *Claim) refuse(now clock.Time) {
	z := c.Zone
	if c.entry != nil && !c.entry.Has(table.Refused) {
		c.entry.Set(table.Refused)
		c.Onset |= OverLimit
	}
	if c.entry != nil && z.Tiered {
		c.noteLimit(now)
	}
	if c.Ban == 0 || c.DryRun || c.Ban <= z.banLeft(c.position, &c.Key, now) { // another line may have banned it for longer
		return
	}
	if z.ban(c.position, &c.Key, now, now.Add(c.Ban)) {
		c.Onset |= Banned
		c.Wait = max(c.Wait, c.Ban)
	}
}
