package zone

import (
	"slices"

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
	var few [8]*Claim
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
		if len(claims) > 1 && len(locked) < len(claims) { // another claim may have moved the entry
			c.entry = c.position.shard.Find(c.position.hash, &c.Key, table.Use)
		}
		switch {
		case outcome == Admitted:
			c.admit(now)
		case c.Outcome == Refused:
			c.refuse(now)
		}
		if (outcome == Admitted || c.Outcome == Refused) && !repeats(c, claims[:i], outcome) {
			c.count()
		}
	}
	for _, c := range locked {
		c.position.shard.Unlock()
	}
	return outcome
}

// lockAll locks each claim's shard once, in an order that all requests share, and returns
// a claim for each lock.
func lockAll(claims []Claim, locked []*Claim) []*Claim {
	for i := range claims {
		if c := &claims[i]; !c.Covered {
			c.position = c.Zone.locate(&c.Key)
			at := len(locked)
			for at > 0 && c.locksBefore(locked[at-1]) {
				at--
			}
			if at == len(locked) && (at == 0 || locked[at-1].position.shard != c.position.shard) {
				locked = append(locked, c)
			} else if at == 0 || locked[at-1].position.shard != c.position.shard {
				locked = slices.Insert(locked, at, c)
			}
		}
	}
	for _, c := range locked {
		c.position.shard.Lock()
	}
	return locked
}

func (c *Claim) locksBefore(other *Claim) bool {
	if c.Zone.State != other.Zone.State {
		return c.Zone.order < other.Zone.order
	}
	mask := uint64(len(c.Zone.shards) - 1)
	return c.position.hash&mask < other.position.hash&mask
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
	c.position = c.Zone.locate(&c.Key)
	c.position.shard.Lock()
	c.count()
	c.position.shard.Unlock()
}

// judge fills in the verdict and changes nothing that a later request would notice.
func (c *Claim) judge(now clock.Time) {
	z, sh := c.Zone, c.position.shard
	c.Verdict = Verdict{At: now}
	c.entry = sh.Find(c.position.hash, &c.Key, table.Use)
	roomy := true
	if c.entry == nil || c.Tentative {
		if sh.Crowded() {
			evicted := sh.Evicted
			if roomy = z.hasRoom(sh, now); !roomy || sh.Evicted != evicted {
				c.Onset |= Full
			}
			c.entry = sh.Find(c.position.hash, &c.Key, table.Use)
		}
	}
	switch z.Kind {
	case Req:
		c.judgeBucket(now)
	case Window:
		c.judgeWindow(now)
	case Conn:
		c.judgeSlots()
	}
	if left := z.banLeft(c.position, &c.Key, now); left > 0 {
		c.Overrule(left)
		c.Ban = 0 // refusals do not extend a ban
	} else if !roomy && c.Outcome != Refused {
		c.Overrule(clock.Second)
		c.Ban = 0
	}
}

// Overrule refuses the claim for at least so long, whatever its limit says.
func (c *Claim) Overrule(wait clock.Duration) {
	if c.Outcome == Refused {
		wait = max(wait, c.Wait)
	}
	c.Outcome, c.Wait = Refused, wait
}

func (c *Claim) judgeBucket(now clock.Time) {
	var used algo.Level
	if c.entry != nil {
		used = max(0, c.Rate.Drain(c.entry.Bucket(now))-c.Credit.Level())
	}
	c.JudgeBucket(used)
}

// JudgeBucket fills in the verdict for a key that has used so many millionths of a request.
func (c *Claim) JudgeBucket(used algo.Level) {
	c.Level = used + min(c.Cost, c.Limit+1).Level()
	switch over := c.Level - c.Limit.Level(); {
	case c.Cost > c.Limit:
		c.Outcome, c.Wait = Refused, clock.Never
	case over > 0:
		c.Outcome, c.Wait = Refused, c.Rate.Wait(over)
	default:
		c.Wait = c.delay(c.Level)
		if c.WantsReset {
			c.Reset = c.Rate.Wait((c.Level-1)%algo.Request + 1)
		}
	}
}

func (c *Claim) judgeWindow(now clock.Time) {
	sh, window := c.position.shard, &c.Zone.Window
	var log algo.Log
	if c.entry != nil {
		log = sh.Expire(c.entry, window.Cutoff(now))
	}
	var pending algo.Cost
	if sh.inFlight > 0 {
		if e := sh.Find(c.position.hash, &c.Key, table.Pending); e != nil {
			pending = e.Count()
		}
	}
	cost := min(c.Cost, c.Limit+1)
	used := window.Used(log, now)
	c.Level = max(cost, used+pending+cost-c.Credit).Level()
	switch {
	case cost > c.Limit:
		c.Outcome, c.Wait = Refused, clock.Never
	case used+cost-c.Credit > c.Limit:
		c.Outcome, c.Wait = Refused, window.Wait(log, now, c.Limit-cost+c.Credit)
	case c.Level > c.Limit.Level():
		c.Outcome, c.Wait = Undecided, clock.Second
	}
}

func (c *Claim) judgeSlots() {
	taken := 1 - c.Credit
	if c.entry != nil {
		taken += c.entry.Count()
	}
	if c.Level = taken.Level(); taken > c.Limit {
		c.Outcome, c.Wait = Refused, clock.Never
	}
}

// admit charges the claim.
func (c *Claim) admit(now clock.Time) {
	z, sh := c.Zone, c.position.shard
	if c.Charge == 0 {
		return
	}
	c.Held = true
	if c.Tentative {
		e := sh.Find(c.position.hash, &c.Key, table.Pending)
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
		used, age := drained(c.entry, c.Rate, now)
		c.entry.SetBucket(used+c.Charge.Level(), now.Add(-age))
		if z.Rate == 0 {
			z.noteRate(c.Rate)
		}
	case Window:
		c.record(now)
		c.findReset(now)
	case Conn:
		c.entry.SetCount(c.entry.Count() + 1)
		sh.inFlight++
	}
	c.noteNearness()
}

// drained returns what is left in a bucket, and that figure's age: 0, or less where a request
// that read the clock later got the lock first.
func drained(e *table.Entry, rate algo.Rate, now clock.Time) (used algo.Level, age clock.Duration) {
	if used, age = e.Bucket(now); used == 0 {
		return 0, 0
	}
	return rate.Drain(used, age), min(age, 0)
}

func (s *State) noteRate(rate algo.Rate) {
	for old := s.slowest.Load(); int64(rate) < old && !s.slowest.CompareAndSwap(old, int64(rate)); {
		old = s.slowest.Load()
	}
}

// record adds the charge to the key's log.
func (c *Claim) record(now clock.Time) {
	sh, window := c.position.shard, &c.Zone.Window
	stamps := sh.Log(c.entry).Stamps
	if len(stamps) == 0 || window.Merges(stamps[len(stamps)-1].At(), now) {
		sh.Merge(c.entry, now, c.Charge)
	} else {
		coarsened, evicted := sh.Coarsened, sh.Evicted
		if sh.Append(c.entry, now, c.Charge, window.Cutoff(now)); sh.Coarsened > coarsened+1 || sh.Evicted > evicted {
			c.Onset |= Full // it took more than merging this key's own log
		}
	}
	c.Zone.touch(sh, c.entry)
}

func (c *Claim) findReset(now clock.Time) {
	if !c.WantsReset {
		return
	}
	window := &c.Zone.Window
	log := algo.Log{Stamps: []algo.Stamp{algo.NewStamp(now, 1)}, Total: 1}
	if c.entry != nil && c.position.shard.Log(c.entry).Total > 0 {
		log = c.position.shard.Log(c.entry)
	}
	c.Reset = window.Wait(log, now, max(0, window.Used(log, now)-1))
}

// noteNearness starts and ends the key's episodes.
func (c *Claim) noteNearness() {
	if isCalm(c.Level-c.Cost.Level(), c.Level, c.Limit) {
		c.entry.Clear(table.Near | table.Refused)
	} else if c.Zone.comesNear(c.entry, c.Level, c.Limit) {
		c.entry.Set(table.Near)
		c.Onset |= NearLimit
	}
}

// isCalm reports whether a key's episodes are over. That is only well below the limit, so that
// a key which hovers there is reported once.
func isCalm(before, level algo.Level, limit algo.Cost) bool {
	return before == 0 || level <= limit.Level()/4
}

func (z *Zone) comesNear(e *table.Entry, level algo.Level, limit algo.Cost) bool {
	return z.NearPercent > 0 && level*100 >= limit.Level()*algo.Level(z.NearPercent) && !e.Has(table.Near)
}

// refuse marks the key of a claim that is over its limit, and bans it if the line says so.
func (c *Claim) refuse(now clock.Time) {
	if c.entry != nil && !c.entry.Has(table.Refused) {
		c.entry.Set(table.Refused)
		c.Onset |= OverLimit
	}
	if c.Ban > 0 && !c.DryRun && c.Ban > c.Zone.banLeft(c.position, &c.Key, now) && // another line may have banned it for longer
		c.Zone.ban(c.position, &c.Key, now, now.Add(c.Ban)) {
		c.Onset |= Banned
		c.Wait = max(c.Wait, c.Ban)
	}
}

// Acquire implements Ledger. It leaves the counting of refusals to the caller, who may queue.
func (Local) Acquire(now clock.Time, c *Claim) Outcome {
	c.position = c.Zone.locate(&c.Key)
	c.position.shard.Lock()
	if c.judge(now); c.Outcome == Admitted {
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

// Release implements Ledger.
func (Local) Release(now clock.Time, c *Claim) { c.settle(now, false) }

// Confirm implements Ledger.
func (Local) Confirm(now clock.Time, c *Claim) { c.settle(now, true) }

func (c *Claim) settle(now clock.Time, confirmed bool) {
	if !c.Held {
		return
	}
	z, sh := c.Zone, c.position.shard
	sh.Lock()
	defer sh.Unlock()
	c.Held = false
	kind := table.Use
	if c.Tentative {
		kind = table.Pending
	}
	switch e := sh.Find(c.position.hash, &c.Key, kind); {
	case e == nil: // dropped since, so there is nothing to give back
	case c.Tentative || z.Kind == Conn:
		sh.inFlight -= c.Charge
		if e.SetCount(e.Count() - c.Charge); e.Count() == 0 {
			sh.Delete(e)
		}
		sh.wake(&c.Key)
	case z.Kind == Req:
		used, age := e.Bucket(now)
		// A request that waited in an outer block has seen part of its charge drain. Giving that
		// part back too would come out of later requests' charges.
		refund := min(c.Charge.Level(), c.Rate.Drain(c.Level, now.Add(-age).Sub(c.At)))
		e.SetBucket(max(0, used-refund), now.Add(-age))
	case c.At >= z.Window.Cutoff(now):
		sh.Update(e, sh.Log(e).Without(c.At, c.Charge))
		z.touch(sh, e)
	}
	if confirmed {
		if c.entry = z.entry(c.position, &c.Key, table.Use, now); c.entry != nil {
			sh.Expire(c.entry, z.Window.Cutoff(now))
			c.record(now)
			c.noteNearness()
		}
	}
}
