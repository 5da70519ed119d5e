package store

import (
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

const (
	// So many keys are sent without waiting for their interval to end.
	mostDue = 1 << 14
	// Only an outage piles up so many keys. Further ones are sent from the zones' mirrors afterwards.
	mostTallies = 1 << 16
)

// tallies has the charges that this node has made by itself in shared zones and has yet to report:
// always with sync=INTERVAL, and otherwise while the store is down. An interval later the store gets
// a key's charges, and its answer replaces the node's mirror of the key.
type tallies struct {
	link *Link
	// A key's stripe is locked while its mirror changes, so the mirror is always the store's last
	// answer plus the tally.
	stripes [stripes]tallyStripe

	mu        sync.Mutex
	scheduled map[clock.Duration][]*tally // by interval
}

// tallyStripe is a hash table of chains. With many clients each request adds a tally, and a map
// would cost it several cache misses.
type tallyStripe struct {
	sync.Mutex
	count  int
	chains [64]*tally
	// queuedCharges counts the charges that are in the mirror and travel in jobs of their own.
	queuedCharges atomic.Int32
}

// spareTallies are empty ones. With many clients, each request needs one.
var spareTallies = sync.Pool{New: func() any { return new(tally) }}

func (t *tallies) stripe(key *table.Key) *tallyStripe { return &t.stripes[stripeOf(key)] }

// find returns what points to a key's tally, or else the nil at the end of its chain.
func (s *tallyStripe) find(z *zone.Zone, key *table.Key) **tally {
	slot := &s.chains[key.Hash()/stripes%uint64(len(s.chains))]
	for *slot != nil && ((*slot).key != *key || (*slot).zone.State != z.State) {
		slot = &(*slot).next
	}
	return slot
}

// isAhead reports whether the key's mirror may have charges that the store has not been told.
func (s *tallyStripe) isAhead(z *zone.Zone, key *table.Key) bool {
	found := *s.find(z, key)
	return s.queuedCharges.Load() > 0 || (found != nil && (found.touched || found.sending))
}

// stripeSet is a set of stripes, which are locked in order.
type stripeSet uint64

const allStripes = ^stripeSet(0)

func (s *stripeSet) add(key *table.Key) { *s |= 1 << stripeOf(key) }

func (t *tallies) lock(set stripeSet) {
	for ; set != 0; set &= set - 1 {
		t.stripes[bits.TrailingZeros64(uint64(set))].Lock()
	}
}

func (t *tallies) unlock(set stripeSet) {
	for ; set != 0; set &= set - 1 {
		t.stripes[bits.TrailingZeros64(uint64(set))].Unlock()
	}
}

// touch returns the tally of a key, whose stripe must be locked, and sees that it is sent.
func (t *tallies) touch(z *zone.Zone, key *table.Key, now clock.Time) *tally {
	stripe := t.stripe(key)
	slot := stripe.find(z, key)
	if *slot == nil {
		if stripe.count >= mostTallies/stripes {
			t.link.pipeline(key).overflowed.Store(true)
			return &tally{zone: z}
		}
		*slot = spareTallies.Get().(*tally)
		(*slot).key, (*slot).since, (*slot).rate, (*slot).limit = *key, now, 0, 0
		stripe.count++
	}
	found := *slot
	found.zone, found.touched = z, true
	t.scheduleOrDrop(found)
	return found
}

// scheduleOrDrop schedules a tally that has changed since it was sent, and drops one that is idle.
func (t *tallies) scheduleOrDrop(found *tally) {
	switch {
	case found.scheduled || found.sending:
	case found.touched:
		t.schedule(found)
	default:
		stripe := t.stripe(&found.key)
		*stripe.find(found.zone, &found.key) = found.next
		stripe.count--
		clear(found.job.ops)
		found.zone, found.next = nil, nil
		spareTallies.Put(found)
	}
}

func (t *tallies) touchClaim(c *zone.Claim, now clock.Time) *tally {
	found := t.touch(c.Zone, &c.Key, now)
	found.rate, found.limit = c.Rate, c.Limit
	return found
}

// note records a claim that this node has just judged.
func (t *tallies) note(c *zone.Claim, now clock.Time) {
	if c.Held && !leased(c) {
		t.charge(c, now, c.Charge)
		return
	}
	found := t.touchClaim(c, now) // even with no charge, so that the mirror is refreshed
	found.refused = found.refused || c.Outcome == zone.Refused
	if c.Onset&zone.Banned != 0 {
		found.bannedUntil = now.Add(c.Ban)
	}
}

// charge records that a claim's key has used an amount now.
func (t *tallies) charge(c *zone.Claim, now clock.Time, amount algo.Cost) {
	found := t.touchClaim(c, now)
	if c.Zone.Kind == zone.Window {
		found.charges = found.stamp(found.charges, now, amount)
		return
	}
	found.sum = min(found.sum+amount.Level(), 1<<52)
	found.delayed = found.delayed || !t.link.pipeline(&c.Key).up.Load()
}

// refund records that an amount of a claim's charge is given back.
func (t *tallies) refund(c *zone.Claim, now clock.Time, amount algo.Cost) {
	found := t.touchClaim(c, now)
	if c.Zone.Kind == zone.Req { // what has drained since is not given back a second time
		found.sum -= min(amount.Level(), c.Rate.Drain(c.Level, now.Sub(c.At)))
	} else if !found.unstamp(c.At, amount) {
		found.refunds = found.stamp(found.refunds, c.At, amount)
	}
}

func (t *tallies) schedule(found *tally) {
	interval := found.interval()
	found.scheduled = true
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.scheduled == nil {
		t.scheduled = map[clock.Duration][]*tally{}
	}
	t.scheduled[interval] = append(t.scheduled[interval], found)
	switch len(t.scheduled[interval]) {
	case 1:
		time.AfterFunc(interval.Std(), func() { t.flush(interval) })
	case mostDue:
		go t.flush(interval)
	}
}

func (t *tallies) flushAll() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, list := range t.scheduled {
		t.handOver(list)
	}
	t.scheduled = nil
}

func (t *tallies) flush(interval clock.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.handOver(t.scheduled[interval])
	delete(t.scheduled, interval)
}

// handOver gives tallies that are due to their pipelines. They go on collecting until those take them.
func (t *tallies) handOver(list []*tally) {
	var due [partitions][]*tally
	for _, found := range list {
		number := t.link.pipeline(&found.key).number
		due[number] = append(due[number], found)
	}
	for number, list := range due {
		if p := &t.link.pipelines[number]; len(list) > 0 {
			p.update(func() { p.dueTallies = append(p.dueTallies, list...) })
		}
	}
}

// takeDue appends the jobs of a pipeline's due tallies.
func (t *tallies) takeDue(p *pipeline, due []*tally, jobs []*job) []*job {
	for _, found := range due {
		stripe := t.stripe(&found.key)
		stripe.Lock()
		found.scheduled = false
		if found.touched && !found.sending && t.link.pipeline(&found.key) == p {
			jobs = append(jobs, found.flush(p))
		}
		t.scheduleOrDrop(found)
		stripe.Unlock()
	}
	return jobs
}

// takeEarly appends the job of the tally for an op's key, if it has one, without waiting for it to fall due.
func (t *tallies) takeEarly(p *pipeline, o *op, jobs []*job) []*job {
	stripe := t.stripe(&o.key)
	stripe.Lock()
	defer stripe.Unlock()
	if found := *stripe.find(o.zone, &o.key); found != nil && found.touched && !found.sending {
		return append(jobs, found.flush(p))
	}
	return jobs
}

// finish ends a tally's job, which the store has run. If the answer was lost, it asks again.
func (t *tallies) finish(sent *tally, answered bool) {
	stripe := t.stripe(&sent.key)
	stripe.Lock()
	defer stripe.Unlock()
	if answered && t.link.zones.isShared(sent.zone) {
		sent.adopt(t.link.now(), stripe.queuedCharges.Load() == 0)
		t.link.sendName(sent.zone, sent.key, &sent.job.ops[len(sent.job.ops)-1].answer)
	}
	sent.sending, sent.touched = false, sent.touched || !answered
	t.scheduleOrDrop(sent)
}
