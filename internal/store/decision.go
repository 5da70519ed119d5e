package store

import (
	"math/bits"
	"slices"
	"sync"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// route is who judges a claim.
type route uint8

const (
	covered    route = iota // nobody: it is answered already
	local                   // this node, in a zone of its own
	reconciled              // this node, which tells the store later
	alone                   // this node, for want of the store
	remote                  // the store
	allowed                 // on_error allow
	denied                  // on_error deny
)

func (r route) here() bool { return r == local || r == reconciled || r == alone }

// part is a claim's progress through a decision.
type part struct {
	route route
	lane  int
	// judged is set once the store has answered for the claim, at storeNow.
	judged, overtaken bool
	used              algo.Level
	banLeft           clock.Duration
	storeNow          clock.Time
	// took is hold or charge once the store has done that.
	took verb
}

// decision judges claims that may lie on this node and in several of the store's slots, none of
// which can change together with another.
//
// They are visited in a fixed order, this node last. Each but the last only holds the charge, and
// turns it into a real one once all have admitted. A request that would fit but for such a hold is
// not refused: it waits the moment that it takes to learn the hold's fate. So a refusal charges
// nothing even briefly, and the fixed order keeps two requests from waiting for each other.
type decision struct {
	*Ledger
	now    clock.Time
	claims []zone.Claim
	parts  []part
	// lanes is the set of lanes that have remote claims.
	lanes   uint32
	anyHere bool
	// stripes are those of the reconciled claims.
	stripes stripeSet
	// only has room for a limit_conn claim, which comes alone.
	only [1]zone.Claim
}

var decisions = sync.Pool{New: func() any { return new(decision) }}

func (d *decision) recycle() {
	*d = decision{parts: d.parts[:0]}
	decisions.Put(d)
}

// reach decides the claims, by on_error if the store fails them.
func (d *decision) reach(l *Ledger, now clock.Time, claims []zone.Claim) zone.Outcome {
	l.link.awaitFirstTry()
	d.Ledger, d.now, d.claims, d.parts = l, now, claims, slices.Grow(d.parts, len(claims))[:len(claims)]
	d.plan(false)
	outcome, ok := d.run()
	if !ok {
		d.now = max(now, l.link.now())
		d.plan(true)
		outcome, _ = d.run()
	}
	return outcome
}

// plan chooses each claim's route. With failed set, none is remote.
func (d *decision) plan(failed bool) {
	d.lanes, d.anyHere, d.stripes = 0, false, 0
	fallsBack := false
	for i := range d.claims {
		c, p := &d.claims[i], &d.parts[i]
		*p = part{route: local}
		switch {
		case c.Covered:
			p.route = covered
		case c.Zone.Shared:
			p.lane = d.link.laneNumber(&c.Key)
			up := d.link.lanes[p.lane].up.Load() && (!failed || c.Zone.SyncEvery > 0)
			p.route, fallsBack = d.routeOf(c.Zone, up), fallsBack || !up
		}
		switch d.anyHere = d.anyHere || p.route.here(); p.route {
		case remote:
			d.lanes |= 1 << p.lane
		case reconciled:
			d.stripes.add(&c.Key)
		}
	}
	if fallsBack {
		d.link.meter.fallbacks.Add(1)
	}
}

func (l *Ledger) routeOf(z *zone.Zone, up bool) route {
	switch {
	case !up && l.onError == allowAll:
		return allowed
	case !up && l.onError == denyAll:
		return denied
	case z.SyncEvery > 0:
		return reconciled
	case !up:
		return alone
	}
	return remote
}

// run makes the decision. It reports false, having charged nothing, if the store fails it.
func (d *decision) run() (outcome zone.Outcome, ok bool) {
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
	ask := d.lanes != 0 && outcome == zone.Admitted
	if d.anyHere {
		outcome = max(outcome, d.judgeHere(d.now, d.lanes == 0 && outcome == zone.Admitted))
	}
	// Retry-After must cover the shared zones too, but a flood that this node refuses must not reach them.
	if ask && (outcome == zone.Admitted || d.isNews()) {
		before := outcome
		if outcome, ok = d.askStore(outcome); !ok && outcome == zone.Admitted {
			d.settleHolds(zone.Refused)
			return outcome, false
		}
		if d.anyHere && before == zone.Admitted && outcome == zone.Admitted {
			outcome = d.judgeHere(max(d.now, d.link.now()), true)
		}
		d.settleHolds(outcome)
	}
	d.record(outcome)
	return outcome, true
}

func (d *decision) isNews() bool {
	for i := range d.claims {
		if c := &d.claims[i]; d.parts[i].route.here() && c.Outcome != zone.Admitted {
			return d.link.refusals.firstInASecond(c, d.now)
		}
	}
	return false
}

// judgeHere fills in the verdicts that this node gives. With charging set it also charges them,
// if all are admitted.
func (d *decision) judgeHere(now clock.Time, charging bool) (outcome zone.Outcome) {
	for i := range d.claims {
		d.claims[i].Covered = !d.parts[i].route.here()
	}
	d.link.tallies.lock(d.stripes)
	defer d.link.tallies.unlock(d.stripes)
	switch first := &d.claims[0]; {
	case first.Zone.Kind == zone.Conn:
		d.acquireHere(now, first, d.parts[0])
	case charging:
		zone.Local{}.Decide(now, d.claims)
	default:
		zone.Local{}.Deny(now, d.claims)
	}
	for i := range d.claims {
		c, route := &d.claims[i], d.parts[i].route
		if c.Covered = route == covered; route.here() {
			outcome = max(outcome, c.Outcome)
			d.noteHere(now, c, route)
		}
	}
	return outcome
}

// acquireHere takes a slot on this node, leaving room for those that others are known to hold.
func (d *decision) acquireHere(now clock.Time, c *zone.Claim, p part) {
	var others algo.Cost
	if p.route == reconciled && d.link.lanes[p.lane].up.Load() {
		others = d.link.leases.find(recordID{c.Zone.ID, c.Key}).others
	}
	c.Limit -= others
	zone.Local{}.Acquire(now, c)
	c.Limit, c.Level = c.Limit+others, c.Level+others.Level()
}

func (d *decision) noteHere(now clock.Time, c *zone.Claim, r route) {
	if r == local {
		return
	}
	t := heldHere
	if r == reconciled {
		t |= tallied
		d.link.tallies.note(c, now)
	}
	// Slots taken in an outage are leased too, so the store counts them once it is back.
	if c.Held && leased(c) && (r == alone || !c.Tentative) {
		t |= underLease
		d.link.leases.add(c.Zone, &c.Key, c.Charge)
	}
	c.Ticket = uint64(t)
}

// askStore takes the remote claims through their lanes. It reports false if a lane fails.
func (d *decision) askStore(outcome zone.Outcome) (zone.Outcome, bool) {
	deadline := time.Now().Add(d.timeout)
	for lanes := d.lanes; lanes != 0; {
		number := bits.TrailingZeros32(lanes)
		lanes &= lanes - 1
		v := charge
		if outcome != zone.Admitted {
			v = check
		} else if lanes != 0 || d.anyHere {
			v = hold
		}
		j := awaitedJob()
		for i := range d.claims {
			if p := &d.parts[i]; p.route == remote && p.lane == number {
				j.ops = append(j.ops, opFor(&d.claims[i], v))
			}
		}
		if !d.insist(&d.link.lanes[number], j, deadline) {
			return outcome, false
		}
		outcome = max(outcome, j.outcome())
		d.readVerdicts(number, j)
		j.recycle()
	}
	return outcome, true
}

// insist runs a job, and runs it again for a moment while other decisions' holds leave it undecided.
// The pending costs of count= last as long as their requests, and the caller queues for those.
func (d *decision) insist(ln *lane, j *job, deadline time.Time) bool {
	const shortest, longest = time.Millisecond / 4, 4 * time.Millisecond
	waits := j.ops[0].verb != check
	for i := range d.claims {
		waits = waits && !d.claims[i].Tentative
	}
	for pause := shortest; ln.await(j, deadline) == nil; pause *= 2 {
		if !waits || j.outcome() != zone.Undecided || pause > longest || time.Until(deadline)-pause < d.timeout*3/4 {
			return true
		}
		time.Sleep(pause)
	}
	return false
}

func (d *decision) readVerdicts(lane int, j *job) {
	admitted, ops := j.outcome() == zone.Admitted, j.ops
	for i := range d.claims {
		c, p := &d.claims[i], &d.parts[i]
		if p.route != remote || p.lane != lane {
			continue
		}
		o := &ops[0]
		ops = ops[1:]
		d.link.fillVerdict(c, &o.answer, d.now, j.storeNow)
		p.judged, p.used, p.banLeft, p.storeNow = true, o.answer.level(c.Zone), o.answer.banLeft, j.storeNow
		if p.overtaken = o.overtaken; !leased(c) { // other decisions' holds are about to be charges
			p.used += (o.answer.own + o.answer.others).Level()
		}
		if admitted && c.Charge > 0 {
			p.took = o.verb
		}
		if c.Outcome == zone.Refused {
			d.link.refusals.remember(c, j.sent, d.link.now())
		}
	}
}

// settleHolds gives up the decision's holds, and if it admits the request charges them instead.
func (d *decision) settleHolds(outcome zone.Outcome) {
	for i := range d.claims {
		c, p := &d.claims[i], &d.parts[i]
		if p.took != hold || (outcome == zone.Admitted && leased(c)) {
			continue
		}
		o := op{verb: read, zone: c.Zone, key: c.Key, rate: c.Rate, lets: c.Charge}
		if p.took = check; outcome == zone.Admitted {
			p.took, o.verb, o.charge, o.at = charge, add, c.Charge, p.storeNow
		}
		d.link.lanes[p.lane].tell(o)
	}
}

// record counts the claims that this node did not judge, and keeps its picture of their keys.
func (d *decision) record(outcome zone.Outcome) {
	for i := range d.claims {
		c, p := &d.claims[i], &d.parts[i]
		if p.route == covered || p.route.here() {
			continue
		}
		if p.judged {
			stale := func() bool { return p.overtaken || d.link.lanes[p.lane].answered.Load() != p.storeNow }
			c.Witness(d.now, zone.Sighting{Used: p.used, BanLeft: p.banLeft, Stale: stale}, d.claims[:i], outcome)
		}
		if p.took != check {
			t := ticket(p.storeNow)
			if c.Held {
				t |= heldHere
			}
			if p.took == hold {
				t |= underLease
			}
			c.Held, c.Ticket = true, uint64(t)
		}
		if c.Zone.Kind != zone.Conn || outcome == zone.Admitted {
			c.CountIn(d.claims[:i], outcome)
		}
	}
}
