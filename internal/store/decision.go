package store

import (
	"slices"
	"sync"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// route is who judges a claim.
type route uint8

const (
	covered  route = iota // nobody: it is answered already
	local                 // this node, in a zone of its own
	unshared              // this node, in a zone whose counts have yet to move to the store
	periodic              // this node, which reports to the store at the zone's interval
	fallback              // the same, because the store is down
	remote                // the store
	allowed               // on_error allow
	denied                // on_error deny
)

func (r route) isLocal() bool { return r >= local && r <= fallback }

// part is a claim's progress through a decision.
type part struct {
	route    route
	pipeline *pipeline
	// failures is the pipeline's count of them when the route was chosen.
	failures uint64
	// judged is set once the store has answered for the claim, at storeNow.
	judged, superseded bool
	answer             answer
	sent, storeNow     clock.Time
	// took is hold or charge once the store has done that.
	took verb
}

// decision judges claims that may lie on this node and in several of the store's slots, none of
// which can change together with another.
//
// They are asked in a fixed order, this node last. Each but the last only holds the charge, and
// turns it into a real one once all have admitted. A request that would fit but for such a hold is
// not refused: it waits the moment that it takes to learn the hold's fate. So a refusal charges
// nothing even briefly, and the fixed order keeps two requests from waiting for each other.
type decision struct {
	*Ledger
	now    clock.Time
	claims []zone.Claim
	parts  []part
	// pipelines is the set of pipelines that have remote claims.
	pipelines uint32
	anyLocal  bool
	// stripes are those of the claims on shared zones.
	stripes stripeSet
	// only has room for a limit_conn claim, which comes alone.
	only [1]zone.Claim
}

var decisions = sync.Pool{New: func() any { return new(decision) }}

func (d *decision) recycle() {
	*d = decision{parts: d.parts[:0]}
	decisions.Put(d)
}

// decide decides the claims, by on_error if the store fails them.
func (d *decision) decide(l *Ledger, now clock.Time, claims []zone.Claim) zone.Outcome {
	l.link.awaitFirstTry()
	d.Ledger, d.now, d.claims, d.parts = l, now, claims, slices.Grow(d.parts, len(claims))[:len(claims)]
	for {
		d.plan()
		if outcome, ok := d.run(); ok {
			return outcome
		}
		d.now = max(now, l.link.now())
	}
}

// plan chooses each claim's route.
func (d *decision) plan() {
	d.pipelines, d.anyLocal, d.stripes = 0, false, 0
	fallsBack := false
	for i := range d.claims {
		c, p := &d.claims[i], &d.parts[i]
		*p = part{route: local}
		switch {
		case c.Covered:
			p.route = covered
		case c.Zone.Shared:
			p.pipeline = d.link.pipeline(&c.Key)
			p.failures = p.pipeline.failures.Load()
			up := p.pipeline.up.Load()
			p.route, fallsBack = d.routeOf(c.Zone, up), fallsBack || !up
			d.stripes.add(&c.Key)
		}
		d.anyLocal = d.anyLocal || p.route.isLocal()
		if p.route == remote {
			d.pipelines |= 1 << p.pipeline.number
		}
	}
	if fallsBack {
		d.link.counters.fallbacks.Add(1)
	}
}

func (l *Ledger) routeOf(z *zone.Zone, up bool) route {
	shared := l.link.share(z)
	switch {
	case !up && l.onError == storeconfig.AllowAll:
		return allowed
	case !up && l.onError == storeconfig.DenyAll:
		return denied
	case !shared:
		return unshared
	case z.SyncEvery > 0:
		return periodic
	case !up:
		return fallback
	}
	return remote
}

// run makes the decision. It reports false, having charged nothing, if it must be planned again.
func (d *decision) run() (outcome zone.Outcome, ok bool) {
	outcome = d.answerWithoutAsking()
	localPending := d.anyLocal
	if d.pipelines != 0 && outcome == zone.Admitted {
		if d.anyLocal {
			d.link.tallies.lock(d.stripes)
			outcome = d.judgeLocally(d.now, false)
			d.link.tallies.unlock(d.stripes)
		}
		// Retry-After must cover the shared zones too, but a flood that this node refuses must not reach them.
		if outcome == zone.Admitted || d.firstRefusal() {
			outcome, ok = d.askStore(outcome)
			if !ok && outcome == zone.Admitted {
				d.undo()
				return outcome, false
			}
		}
		localPending = d.anyLocal && outcome == zone.Admitted
	}

	d.link.tallies.lock(d.stripes)
	defer d.link.tallies.unlock(d.stripes)
	if outcome == zone.Admitted && d.isOutdated() {
		d.undo()
		return outcome, false
	}
	if localPending {
		now := d.now
		if d.pipelines != 0 {
			now = max(now, d.link.now())
		}
		outcome = max(outcome, d.judgeLocally(now, outcome == zone.Admitted))
	}
	d.mirrorAnswers(outcome)
	d.settleHolds(outcome)
	d.record(outcome)
	return outcome, true
}

// answerWithoutAsking gives the verdicts of on_error, and repeats the store's recent refusals.
func (d *decision) answerWithoutAsking() (outcome zone.Outcome) {
	for i := range d.claims {
		switch c, route := &d.claims[i], d.parts[i].route; {
		case route == denied:
			c.Verdict, outcome = zone.Verdict{Outcome: zone.Refused, At: d.now, Wait: clock.Second}, zone.Refused
		case route == remote && d.link.refusals.recall(c, d.now):
			outcome = zone.Refused
		case route == remote, route == allowed:
			c.Verdict = zone.Verdict{At: d.now}
		}
	}
	return outcome
}

// isOutdated reports whether some key has changed hands between this node and the store since the
// plan was made. Each could then admit a request that the other does not know of.
func (d *decision) isOutdated() bool {
	for i := range d.claims {
		switch p := &d.parts[i]; {
		case p.route == remote && p.pipeline.failures.Load() != p.failures,
			p.route == fallback && p.pipeline.up.Load(),
			p.route == unshared && d.link.zones.isShared(d.claims[i].Zone):
			return true
		}
	}
	return false
}

// firstRefusal reports whether this node has not refused the same claim in the last second.
func (d *decision) firstRefusal() bool {
	for i := range d.claims {
		if c := &d.claims[i]; d.parts[i].route.isLocal() && c.Outcome != zone.Admitted {
			return d.link.refusals.firstThisSecond(c, d.now)
		}
	}
	return false
}

// judgeLocally fills in the verdicts that this node gives. With charging set it also charges them,
// if all are admitted. The stripes must be locked.
func (d *decision) judgeLocally(now clock.Time, charging bool) (outcome zone.Outcome) {
	for i := range d.claims {
		d.claims[i].Covered = !d.parts[i].route.isLocal()
	}
	switch first := &d.claims[0]; {
	case first.Zone.Kind == zone.Conn:
		d.acquireLocally(now, first, &d.parts[0])
	case charging:
		zone.Local{}.Decide(now, d.claims)
	default:
		zone.Local{}.Deny(now, d.claims)
	}
	for i := range d.claims {
		c, route := &d.claims[i], d.parts[i].route
		c.Covered = route == covered
		if route.isLocal() {
			outcome = max(outcome, c.Outcome)
			d.noteLocal(now, c, route)
		}
	}
	return outcome
}

// acquireLocally takes a slot on this node, leaving room for those that others are known to hold.
func (d *decision) acquireLocally(now clock.Time, c *zone.Claim, p *part) {
	var others algo.Cost
	if p.route == periodic && p.pipeline.up.Load() {
		others = d.link.leases.find(recordID{c.Zone.ID, c.Key}).others
	}
	c.Limit -= others
	zone.Local{}.Acquire(now, c)
	c.Limit, c.Level = c.Limit+others, c.Level+others.Level()
}

func (d *decision) noteLocal(now clock.Time, c *zone.Claim, r route) {
	t := heldLocally
	if r == periodic || r == fallback {
		d.link.tallies.note(c, now)
		// Slots taken in an outage are leased too, so the store counts them once it is back.
		if c.Held && leased(c) && (r == fallback || !c.Tentative) {
			t |= underLease
			d.link.leases.add(c.Zone, &c.Key, c.Charge)
		}
	}
	c.Ticket = uint64(t)
}
