package store

import (
	"math/bits"
	"time"

	"github.com/caddylimits/caddy-limits/internal/zone"
)

// This file has the steps of a decision that concern the claims which the store judges.

// askStore takes the remote claims through their pipelines. It reports false if one of those fails.
func (d *decision) askStore(outcome zone.Outcome) (zone.Outcome, bool) {
	b := newBudget(d.timeout)
	for rest := d.pipelines; rest != 0; {
		pipe := &d.link.pipelines[bits.TrailingZeros32(rest)]
		rest &= rest - 1
		v := charge
		if outcome != zone.Admitted {
			v = check
		} else if rest != 0 || d.anyLocal {
			v = hold
		}
		j := awaitedJob()
		for i := range d.claims {
			if p := &d.parts[i]; p.route == remote && p.pipeline == pipe {
				j.ops = append(j.ops, opFor(&d.claims[i], v))
			}
		}
		if !d.retryWhileHeld(pipe, j, &b) {
			return outcome, false
		}
		outcome = max(outcome, j.outcome())
		d.readVerdicts(pipe, j)
		j.recycle()
	}
	return outcome, true
}

// retryWhileHeld runs a job, and runs it again for a moment while other decisions' holds leave it
// undecided. The pending costs of count= last as long as their requests, and the caller queues for those.
func (d *decision) retryWhileHeld(pipe *pipeline, j *job, b *budget) bool {
	const shortest, longest = time.Millisecond / 4, 4 * time.Millisecond
	retries := j.ops[0].verb != check
	for i := range d.claims {
		retries = retries && !d.claims[i].Tentative
	}
	for pause := shortest; pipe.await(j, b) == nil; pause *= 2 {
		if !retries || j.outcome() != zone.Undecided || pause > min(longest, b.tick) || b.left < timeoutTicks {
			return true
		}
		time.Sleep(pause)
	}
	return false
}

func (d *decision) readVerdicts(pipe *pipeline, j *job) {
	admitted, ops := j.outcome() == zone.Admitted, j.ops
	for i := range d.claims {
		c, p := &d.claims[i], &d.parts[i]
		if p.route != remote || p.pipeline != pipe {
			continue
		}
		o := &ops[0]
		ops = ops[1:]
		d.link.fillVerdict(c, &o.answer, d.now, j.storeNow)
		p.judged, p.answer, p.superseded, p.sent, p.storeNow = true, o.answer, o.superseded, j.sent, j.storeNow
		if admitted && c.Charge > 0 {
			p.took = o.verb
		}
		if c.Outcome == zone.Refused {
			d.link.refusals.remember(c, j.sent, d.link.now())
		}
	}
}

// undo takes back all that the store has done for the decision.
func (d *decision) undo() {
	for i := range d.claims {
		if p := &d.parts[i]; p.took != check {
			done := opFor(&d.claims[i], p.took)
			done.answer = p.answer
			undo, _ := done.undo(p.storeNow)
			p.pipeline.enqueue(undo)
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
		p.took = check
		if outcome == zone.Admitted {
			p.took, o.verb, o.charge, o.at, o.limit = charge, add, c.Charge, p.storeNow, c.Limit
			d.link.tallies.stripe(&c.Key).queuedCharges.Add(1)
		}
		p.pipeline.enqueue(o)
	}
}

// record gives tickets to the claims that this node did not judge, and counts them.
func (d *decision) record(outcome zone.Outcome) {
	for i := range d.claims {
		c, p := &d.claims[i], &d.parts[i]
		if p.route == covered || p.route.isLocal() {
			continue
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
		// on_error allow lifts the limit, but a window still counts what was used.
		if p.route == allowed && outcome == zone.Admitted && c.Zone.Kind == zone.Window && c.ChargeUnjudged(d.now) {
			c.Ticket = uint64(heldLocally)
			if d.link.zones.isShared(c.Zone) {
				d.link.tallies.note(c, d.now)
			}
		}
		if c.Zone.Kind != zone.Conn || outcome == zone.Admitted {
			c.CountIn(d.claims[:i], outcome)
		}
	}
}

// mirrorAnswers brings the node's mirror up to date with the store's answers.
func (d *decision) mirrorAnswers(outcome zone.Outcome) {
	for i := range d.parts {
		if d.parts[i].judged {
			d.mirror(i, outcome)
		}
	}
}

func (d *decision) mirror(i int, outcome zone.Outcome) {
	c, p := &d.claims[i], &d.parts[i]
	a, stripe := &p.answer, d.link.tallies.stripe(&c.Key)
	seen := zone.StoreUsage{
		Used: a.level(c.Zone), Latest: p.sent.Add(a.latest.Sub(p.storeNow)), BanLeft: a.banLeft,
		Granted: a.granted, GrantEnds: p.sent.Add(a.grantLeft),
		Stale: p.superseded || p.pipeline.answered.Load() != p.storeNow || p.pipeline.failures.Load() != p.failures ||
			stripe.isAhead(c.Zone, &c.Key),
	}
	if !leased(c) { // other decisions' holds are about to be charges
		seen.Used += (a.own + a.others).Level()
	}
	c.Mirror(d.now, seen, d.claims[:i], outcome)
	d.link.sendName(c.Zone, c.Key, a)
	if entry := d.link.zones.find(c.Zone); entry != nil && entry.full.Load() && entry.full.Swap(false) {
		c.Onset |= zone.Full
	}
}
