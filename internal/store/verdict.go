package store

import (
	"cmp"
	"sync"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// opFor returns the op that judges a claim.
func opFor(c *zone.Claim, v verb) op {
	o := op{verb: v, zone: c.Zone, key: c.Key, rate: c.Rate, limit: c.Limit, cost: min(c.Cost, algo.MaxCount+1), credit: c.Credit, charge: c.Charge}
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
	c.Verdict = zone.Verdict{At: now, Granted: a.granted}
	held := a.own + a.others
	switch c.Zone.Kind {
	case zone.Req:
		used := max(0, a.level(c.Zone)-c.Credit.Level())
		if a.outcome != zone.Refused {
			used += held.Level()
		}
		c.JudgeBucket(min(used, algo.MaxCapacity*algo.Request))
	case zone.Window:
		cost := min(c.Cost, c.Allowance()+1)
		c.Level = max(cost, algo.Cost(a.used)+held+cost-c.Credit).Level()
		if a.outcome == zone.Refused || c.WantsReset {
			l.fillWindowWaits(c, a, storeNow)
		}
	case zone.Conn:
		c.Level = (held + 1 - c.Credit).Level()
		if a.outcome == zone.Refused {
			c.Wait = clock.Never
		}
	}
	c.Outcome = a.outcome
	if a.outcome == zone.Undecided {
		c.Wait = clock.Second
	}
	if a.banLeft > 0 {
		c.Overrule(a.banLeft)
	}
	if a.beganBan {
		c.Onset |= zone.Banned
	}
}

// fillWindowWaits finds a refused claim's Wait or an admitted one's Reset.
func (l *Link) fillWindowWaits(c *zone.Claim, a *answer, now clock.Time) {
	window, stamps := l.storeWindow(c.Zone), a.summary(now)
	log := algo.Log{Stamps: stamps[:], Total: a.total}
	switch {
	case c.Cost > c.Allowance():
		c.Wait = clock.Never
	case a.outcome == zone.Refused:
		c.Wait = window.Wait(log, now, c.Allowance()-c.Cost+c.Credit)
	default:
		added := c.Charge
		if c.Tentative || added == 0 {
			added = max(0, 1-a.total) // an empty window is timed as if this request counted
		}
		log.Total += added
		stamps[1] = algo.NewStamp(now, log.Total-a.older)
		if added > 0 && a.older == a.total && window.Merges(a.olderAt, now) {
			stamps[0] = algo.NewStamp(now, a.older)
		}
		c.Reset = window.Wait(log, now, max(0, min(window.Used(log, now), c.Allowance())-1))
	}
}

// summary returns the stamps of a log that has the same waits as the store's.
func (a *answer) summary(now clock.Time) [2]algo.Stamp {
	return [...]algo.Stamp{algo.NewStamp(a.olderAt, a.older), algo.NewStamp(now, a.total-a.older)}
}

// storeWindow returns a zone's window for times on the store's clock.
func (l *Link) storeWindow(z *zone.Zone) algo.Window {
	window := z.Window
	if window.Calendar != nil {
		window.Calendar = l.calendars.find(window.Calendar, 0)
	}
	return window
}

// usage returns what a describe op has found.
func (l *Link) usage(j *job, o *op) zone.Usage {
	z, a := o.zone, &o.answer
	usage := zone.Usage{
		Key: o.key, Name: a.name, Used: a.level(z).Float(), Previous: a.previous, Granted: a.granted, BanLeft: a.banLeft,
	}
	if z.Tiered {
		usage.Limit = a.limit
	}
	switch {
	case z.Kind == zone.Conn:
		usage.Used = float64(a.own + a.others)
	case a.used <= 0:
	case z.Kind == zone.Req:
		usage.Reset = z.SlowestRate(0).Wait((a.level(z)-1)%algo.Request + 1)
	default:
		window, stamps := l.storeWindow(z), a.summary(j.storeNow)
		room := algo.Cost(a.used)
		if limit := cmp.Or(z.Limit, usage.Limit); limit > 0 {
			room = min(room, limit+a.granted)
		}
		usage.Reset = window.Wait(algo.Log{Stamps: stamps[:], Total: a.total}, j.storeNow, room-1)
	}
	return usage
}

// keyState returns what an export op has found, on this node's clock.
func (a *answer) keyState(z *zone.Zone, j *job) zone.KeyState {
	return zone.KeyState{
		Level: a.level(z), Stamps: shifted(a.stamps, j.sent.Sub(j.storeNow)), BannedUntil: j.sent.Add(a.banLeft),
		Previous: a.previous, Limit: a.limit, Name: a.name, Granted: a.granted, GrantEnds: j.sent.Add(a.grantLeft),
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

// around returns the boundaries of four windows in a row, the second of which holds a time.
func (c *calendars) around(like *algo.Calendar, at clock.Time) (boundaries [5]clock.Time) {
	present := c.find(like, 1)
	boundaries[0], _ = present.Previous(at)
	boundaries[1], boundaries[2] = present.Bounds(at)
	_, boundaries[3] = c.find(like, 2).Bounds(boundaries[2])
	_, boundaries[4] = c.find(like, 3).Bounds(boundaries[3])
	return boundaries
}
