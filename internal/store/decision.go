package store

import (
	"math/bits"
	"slices"
	"sync"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/storeconfig"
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

func (r route) isLocal() bool { return r == local || r == reconciled || r == alone }

// part is a claim's progress through a decision.
type part struct {
	route    route
	pipeline int
	// judged is set once the store has answered for the claim, at storeNow.
	judged, superseded bool
	used               algo.Level
	banLeft            clock.Duration
	storeNow           clock.Time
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
	// pipelines is the set of pipelines that have remote claims.
	pipelines uint32
	anyLocal  bool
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

// decide decides the claims, by on_error if the store fails them.
func (d *decision) decide(l *Ledger, now clock.Time, claims []zone.Claim) zone.Outcome {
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
	d.pipelines, d.anyLocal, d.stripes = 0, false, 0
	fallsBack := false
	for i := range d.claims {
		c, p := &d.claims[i], &d.parts[i]
		*p = part{route: local}
		switch {
		case c.Covered:
			p.route = covered
		case c.Zone.Shared:
			p.pipeline = d.link.pipelineNumber(&c.Key)
			up := d.link.pipelines[p.pipeline].up.Load() && (!failed || c.Zone.SyncEvery > 0)
			p.route, fallsBack = d.routeOf(c.Zone, up), fallsBack || !up
		}
		switch d.anyLocal = d.anyLocal || p.route.isLocal(); p.route {
		case remote:
			d.pipelines |= 1 << p.pipeline
		case reconciled:
			d.stripes.add(&c.Key)
		}
	}
	if fallsBack {
		d.link.counters.fallbacks.Add(1)
	}
}

func (l *Ledger) routeOf(z *zone.Zone, up bool) route {
	switch {
	case !up && l.onError == storeconfig.AllowAll:
		return allowed
	case !up && l.onError == storeconfig.DenyAll:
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
	ask := d.pipelines != 0 && outcome == zone.Admitted
	if d.anyLocal {
		outcome = max(outcome, d.judgeLocally(d.now, d.pipelines == 0 && outcome == zone.Admitted))
	}
	// Retry-After must cover the shared zones too, but a flood that this node refuses must not reach them.
	if ask && (outcome == zone.Admitted || d.firstRefusal()) {
		before := outcome
		if outcome, ok = d.askStore(outcome); !ok && outcome == zone.Admitted {
			d.settleHolds(zone.Refused)
			return outcome, false
		}
		if d.anyLocal && before == zone.Admitted && outcome == zone.Admitted {
			outcome = d.judgeLocally(max(d.now, d.link.now()), true)
		}
		d.settleHolds(outcome)
	}
	d.record(outcome)
	return outcome, true
}

func (d *decision) firstRefusal() bool {
	for i := range d.claims {
		if c := &d.claims[i]; d.parts[i].route.isLocal() && c.Outcome != zone.Admitted {
			return d.link.refusals.firstThisSecond(c, d.now)
		}
	}
	return false
}

// judgeLocally fills in the verdicts that this node gives. With charging set it also charges them,
// if all are admitted.
func (d *decision) judgeLocally(now clock.Time, charging bool) (outcome zone.Outcome) {
	for i := range d.claims {
		d.claims[i].Covered = !d.parts[i].route.isLocal()
	}
	d.link.tallies.lock(d.stripes)
	defer d.link.tallies.unlock(d.stripes)
	switch first := &d.claims[0]; {
	case first.Zone.Kind == zone.Conn:
		d.acquireLocally(now, first, d.parts[0])
	case charging:
		zone.Local{}.Decide(now, d.claims)
	default:
		zone.Local{}.Deny(now, d.claims)
	}
	for i := range d.claims {
		c, route := &d.claims[i], d.parts[i].route
		if c.Covered = route == covered; route.isLocal() {
			outcome = max(outcome, c.Outcome)
			d.noteLocal(now, c, route)
		}
	}
	return outcome
}

// acquireLocally takes a slot on this node, leaving room for those that others are known to hold.
func (d *decision) acquireLocally(now clock.Time, c *zone.Claim, p part) {
	var others algo.Cost
	if p.route == reconciled && d.link.pipelines[p.pipeline].up.Load() {
		others = d.link.leases.find(recordID{c.Zone.ID, c.Key}).others
	}
	c.Limit -= others
	zone.Local{}.Acquire(now, c)
	c.Limit, c.Level = c.Limit+others, c.Level+others.Level()
}

func (d *decision) noteLocal(now clock.Time, c *zone.Claim, r route) {
	if r == local {
		return
	}
	t := heldLocally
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

// askStore takes the remote claims through their pipelines. It reports false if a pipeline fails.
func (d *decision) askStore(outcome zone.Outcome) (zone.Outcome, bool) {
	deadline := time.Now().Add(d.timeout)
	for pipelines := d.pipelines; pipelines != 0; {
		number := bits.TrailingZeros32(pipelines)
		pipelines &= pipelines - 1
		v := charge
		if outcome != zone.Admitted {
			v = check
		} else if pipelines != 0 || d.anyLocal {
			v = hold
		}
		j := awaitedJob()
		for i := range d.claims {
			if p := &d.parts[i]; p.route == remote && p.pipeline == number {
				j.ops = append(j.ops, opFor(&d.claims[i], v))
			}
		}
		if !d.retryWhileHeld(&d.link.pipelines[number], j, deadline) {
			return outcome, false
		}
		outcome = max(outcome, j.outcome())
		d.readVerdicts(number, j)
		j.recycle()
	}
	return outcome, true
}

// retryWhileHeld runs a job, and runs it again for a moment while other decisions' holds leave it undecided.
// The pending costs of count= last as long as their requests, and the caller queues for those.
func (d *decision) retryWhileHeld(pipe *pipeline, j *job, deadline time.Time) bool {
	const shortest, longest = time.Millisecond / 4, 4 * time.Millisecond
	waits := j.ops[0].verb != check
	for i := range d.claims {
		waits = waits && !d.claims[i].Tentative
	}
	for pause := shortest; pipe.await(j, deadline) == nil; pause *= 2 {
		if !waits || j.outcome() != zone.Undecided || pause > longest || time.Until(deadline)-pause < d.timeout*3/4 {
			return true
		}
		time.Sleep(pause)
	}
	return false
}

func (d *decision) readVerdicts(pipeline int, j *job) {
	admitted, ops := j.outcome() == zone.Admitted, j.ops
	for i := range d.claims {
		c, p := &d.claims[i], &d.parts[i]
		if p.route != remote || p.pipeline != pipeline {
			continue
		}
		o := &ops[0]
		ops = ops[1:]
		d.link.fillVerdict(c, &o.answer, d.now, j.storeNow)
		p.judged, p.used, p.banLeft, p.storeNow = true, o.answer.level(c.Zone), o.answer.banLeft, j.storeNow
		if p.superseded = o.superseded; !leased(c) { // other decisions' holds are about to be charges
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
		o := op{verb: read, zone: c.Zone, key: c.Key, rate: c.Rate, release: c.Charge}
		if p.took = check; outcome == zone.Admitted {
			p.took, o.verb, o.charge, o.at = charge, add, c.Charge, p.storeNow
		}
		d.link.pipelines[p.pipeline].enqueue(o)
	}
}

// record counts the claims that this node did not judge, and keeps its picture of their keys.
func (d *decision) record(outcome zone.Outcome) {
	for i := range d.claims {
		c, p := &d.claims[i], &d.parts[i]
		if p.route == covered || p.route.isLocal() {
			continue
		}
		if p.judged {
			stale := func() bool { return p.superseded || d.link.pipelines[p.pipeline].answered.Load() != p.storeNow }
			c.Mirror(d.now, zone.StoreUsage{Used: p.used, BanLeft: p.banLeft, Stale: stale}, d.claims[:i], outcome)
		}
		if p.took != check {
			t := ticket(p.storeNow)
			if c.Held {
				t |= heldLocally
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
