package zone

import (
	"cmp"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// judge fills in the verdict and changes nothing that a later request would notice.
func (c *Claim) judge(now clock.Time) {
	z, sh := c.Zone, c.position.shard
	c.Verdict = Verdict{At: now}
	c.entry = z.findUse(c.position, &c.Key, now)
	fits := true
	if (c.entry == nil || c.Tentative) && c.Cost > 0 && sh.Crowded() {
		evicted := sh.Evicted
		fits = z.hasRoom(sh, now)
		if !fits || sh.Evicted != evicted {
			c.Onset |= Full
		}
		c.entry = c.position.find(&c.Key, table.Use)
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
	} else if !fits && c.Outcome != Refused {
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

// JudgeBucket fills in the verdict for a key whose bucket is at the given level.
func (c *Claim) JudgeBucket(used algo.Level) {
	c.Level = used + min(c.Cost, c.Limit+1).Level()
	switch over := c.Level - c.Limit.Level(); {
	case c.Cost > c.Limit:
		c.Outcome, c.Wait = Refused, clock.Never
	case over > 0 && c.Cost > 0:
		c.Outcome, c.Wait = Refused, c.Rate.Wait(over)
	default:
		c.Wait = c.delay(c.Level)
		if c.WantsReset {
			c.Reset = bucketReset(c.Rate, c.Level, c.Limit)
		}
	}
}

// bucketReset returns how long it takes until one more whole request fits.
func bucketReset(rate algo.Rate, level algo.Level, limit algo.Cost) clock.Duration {
	return rate.Wait(max((level-1)%algo.Request+1, level-max(limit-1, 0).Level()))
}

func (c *Claim) judgeWindow(now clock.Time) {
	z, sh := c.Zone, c.position.shard
	var log algo.Log
	if c.entry != nil {
		log = sh.Log(c.entry)
	}
	var pending algo.Cost
	if sh.inFlight > 0 {
		if e := c.position.find(&c.Key, table.Pending); e != nil {
			pending = e.Count()
		}
	}
	c.Granted = z.granted(c.position, &c.Key, now)
	limit := c.Allowance()
	cost := min(c.Cost, limit+1)
	used := z.Window.Used(log, now)
	c.Level = max(cost, used+pending+cost-c.Credit).Level()
	switch {
	case cost == 0:
	case cost > limit:
		c.Outcome, c.Wait = Refused, clock.Never
	case used+cost-c.Credit > limit:
		c.Outcome, c.Wait = Refused, z.Window.Wait(log, now, limit-cost+c.Credit)
	case c.Level > limit.Level():
		c.Outcome, c.Wait = Undecided, clock.Second
	}
}

// findReset fills in Reset for an admitted window claim that wants it. An empty window is timed as
// if the request had counted.
func (c *Claim) findReset(now clock.Time) {
	if !c.WantsReset || c.Zone.Kind != Window {
		return
	}
	log := algo.Log{Stamps: []algo.Stamp{algo.NewStamp(now, 1)}, Total: 1}
	if c.entry != nil && c.position.shard.Log(c.entry).Total > 0 {
		log = c.position.shard.Log(c.entry)
	}
	c.Reset = windowReset(&c.Zone.Window, log, c.Allowance(), now)
}

// windowReset returns how long it takes until one more request fits. A limit of 0 is unknown.
func windowReset(window *algo.Window, log algo.Log, limit algo.Cost, now clock.Time) clock.Duration {
	used := window.Used(log, now)
	return window.Wait(log, now, max(0, min(used, cmp.Or(limit, used))-1))
}

func (c *Claim) judgeSlots() {
	taken := 1 - c.Credit
	if c.entry != nil {
		taken += c.entry.Count()
	}
	c.Level = taken.Level()
	if taken > c.Limit {
		c.Outcome, c.Wait = Refused, clock.Never
	}
}
