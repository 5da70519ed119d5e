package store

import (
	"sync"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// opFor returns the op that judges a claim.
func opFor(c *zone.Claim, v verb) op {
	o := op{verb: v, zone: c.Zone, key: c.Key, rate: c.Rate, limit: c.Limit, cost: min(c.Cost, c.Limit+1), credit: c.Credit, charge: c.Charge}
	if v == charge && leased(c) {
		o.verb = hold
	}
	if !c.DryRun {
		o.ban = c.Ban
	}
	if c.Zone.Kind == zone.Req {
		c.Zone.SlowestRate(c.Rate)
	}
	return o
}

// leased reports whether a claim holds something for as long as its request lasts.
func leased(c *zone.Claim) bool { return c.Tentative || c.Zone.Kind == zone.Conn }

// fillVerdict gives a claim the outcome that the store chose at storeNow, and works out its waits.
func (l *Link) fillVerdict(c *zone.Claim, a *answer, now, storeNow clock.Time) {
	c.Verdict = zone.Verdict{At: now}
	held := a.own + a.others
	switch c.Zone.Kind {
	case zone.Req:
		used := max(0, a.level(c.Zone)-c.Credit.Level())
		if a.outcome != zone.Refused {
			used += held.Level()
		}
		c.JudgeBucket(min(used, algo.MaxCapacity*algo.Request))
	case zone.Window:
		cost := min(c.Cost, c.Limit+1)
		c.Level = max(cost, algo.Cost(a.used)+held+cost-c.Credit).Level()
		if a.outcome == zone.Refused || c.WantsReset {
			l.timeWindow(c, a, storeNow)
		}
	case zone.Conn:
		if c.Level = (held + 1 - c.Credit).Level(); a.outcome == zone.Refused {
			c.Wait = clock.Never
		}
	}
	if c.Outcome = a.outcome; a.outcome == zone.Undecided {
		c.Wait = clock.Second
	}
	if a.banLeft > 0 {
		c.Overrule(a.banLeft)
	}
	if a.banned {
		c.Onset |= zone.Banned
	}
}

// timeWindow finds a refused claim's Wait or an admitted one's Reset. The answer's two groups of
// requests make a log that has the same waits as the store's.
func (l *Link) timeWindow(c *zone.Claim, a *answer, now clock.Time) {
	window := c.Zone.Window
	if window.Calendar != nil {
		window.Calendar = l.calendars.plain(window.Calendar)
	}
	stamps := [...]algo.Stamp{algo.NewStamp(a.olderAt, a.older), algo.NewStamp(now, a.total-a.older)}
	log := algo.Log{Stamps: stamps[:], Total: a.total}
	switch {
	case c.Cost > c.Limit:
		c.Wait = clock.Never
	case a.outcome == zone.Refused:
		c.Wait = window.Wait(log, now, c.Limit-c.Cost+c.Credit)
	case c.Charge > 0:
		added := c.Charge
		if c.Tentative {
			added = max(0, 1-a.total) // an empty window is timed as if this request counted
		}
		log.Total += added
		stamps[1] = algo.NewStamp(now, log.Total-a.older)
		if added > 0 && a.older == a.total && window.Merges(a.olderAt, now) {
			stamps[0] = algo.NewStamp(now, a.older)
		}
		c.Reset = window.Wait(log, now, max(0, window.Used(log, now)-1))
	}
}

// calendars finds calendar windows on the store's clock, where this node's skew has no place.
type calendars struct {
	known sync.Map // calendarName to *algo.Calendar
}

type calendarName struct {
	unit     algo.Unit
	location string
	// turn tells apart calendars that are asked about different times, since each remembers one window.
	turn int
}

func (c *calendars) find(like *algo.Calendar, turn int) *algo.Calendar {
	name := calendarName{like.Unit, like.Location.String(), turn}
	found, ok := c.known.Load(name)
	if !ok {
		found, _ = c.known.LoadOrStore(name, &algo.Calendar{Unit: like.Unit, Location: like.Location})
	}
	return found.(*algo.Calendar)
}

func (c *calendars) plain(like *algo.Calendar) *algo.Calendar { return c.find(like, 0) }

// around returns the boundaries of the window that holds a time, and of the one after it.
func (c *calendars) around(like *algo.Calendar, at clock.Time) (first, second, third clock.Time) {
	first, second = c.find(like, 1).Bounds(at)
	_, third = c.find(like, 2).Bounds(second)
	return first, second, third
}
