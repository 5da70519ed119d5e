package store

import (
	"math/bits"
	"slices"
	"sync"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

const (
	// So many keys are sent without waiting for their interval to end.
	mostDue = 1 << 14
	// Beyond so many keys, which only an outage piles up, new ones are limited on this node alone.
	mostTallies = 1 << 16
	// A tally's charges are merged into no more stamps than this.
	mostStamps = 16
)

// tallies reconciles the zones with sync=INTERVAL. Their requests are judged on this node and
// noted here. An interval later the store gets a key's charges, and its answer replaces what the
// node knew of the key.
type tallies struct {
	link *Link
	// A key's stripe is locked while it is judged, so that no charge falls between the node's state
	// and its tally when the one is rebuilt from the other.
	stripes [stripes]tallyStripe

	mu  sync.Mutex
	due map[clock.Duration][]*tally // by interval
	// parked ones fell due while their pipeline was down. They go on collecting until it is back.
	parked []*tally
}

// tallyStripe is a hash table of chains. With many clients each request adds a tally, and a map
// would cost it several cache misses.
type tallyStripe struct {
	sync.Mutex
	count  int
	chains [64]*tally
}

// place returns what points to a key's tally, or else the nil at the end of its chain.
func (s *tallyStripe) place(z *zone.Zone, key *table.Key) **tally {
	place := &s.chains[key.Hash()/stripes%uint64(len(s.chains))]
	for *place != nil && ((*place).key != *key || (*place).zone.State != z.State) {
		place = &(*place).next
	}
	return place
}

// tally is what has happened to a key that the store has not been told. It exists while it is due
// or being sent.
type tally struct {
	key   table.Key
	next  *tally // in its chain
	zone  *zone.Zone
	rate  algo.Rate
	since clock.Time
	// touched is set if a request has come since the tally was last sent.
	touched bool
	// A bucket has a sum, which refunds may make negative. A window has stamps.
	sum              algo.Cost
	charges, refunds []algo.Stamp
	bannedUntil      clock.Time

	job job
}

// spareTallies are empty ones. With many clients, each request needs one.
var spareTallies = sync.Pool{New: func() any { return new(tally) }}

// stripeSet is a set of stripes, which are locked in order.
type stripeSet uint64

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

// lockKey locks one key's stripe, and returns it for unlock.
func (t *tallies) lockKey(key *table.Key) (set stripeSet) {
	set.add(key)
	t.lock(set)
	return set
}

// touch returns the tally of a key, whose stripe must be locked, and sees that it is sent.
func (t *tallies) touch(z *zone.Zone, key *table.Key, rate algo.Rate, now clock.Time) *tally {
	stripe := &t.stripes[stripeOf(key)]
	place := stripe.place(z, key)
	found := *place
	if found == nil {
		found = spareTallies.Get().(*tally)
		found.key, found.zone, found.since = *key, z, now
		if stripe.count >= mostTallies/stripes {
			t.link.counters.fallbacks.Add(1)
			return found
		}
		*place = found
		stripe.count++
		t.schedule(found)
	}
	found.zone, found.rate, found.touched = z, rate, true
	return found
}

// note records a claim that this node has just judged.
func (t *tallies) note(c *zone.Claim, now clock.Time) {
	switch {
	case c.Held && !leased(c):
		t.charge(c, now, c.Charge)
	case c.Onset&zone.Banned != 0:
		t.touch(c.Zone, &c.Key, c.Rate, now).bannedUntil = now.Add(c.Ban)
	case c.Held || c.Outcome == zone.Refused: // the store may know better
		t.touch(c.Zone, &c.Key, c.Rate, now)
	}
}

// charge records that a claim's key has used an amount at a time, or with a negative one has not.
func (t *tallies) charge(c *zone.Claim, at clock.Time, amount algo.Cost) {
	switch found := t.touch(c.Zone, &c.Key, c.Rate, at); {
	case c.Zone.Kind == zone.Req:
		// What all nodes admit in an outage would arrive as one debt, and shut the key out.
		if t.link.pipeline(&c.Key).up.Load() {
			found.sum += amount
		}
	case amount > 0:
		found.stamp(at, amount)
	case len(found.refunds) < mostStamps && !found.unstamp(at, -amount):
		found.refunds = append(found.refunds, algo.NewStamp(at, -amount))
	}
}

// stamp merges charges as far as the window allows. A log's take their latest time. Others take
// their first, or the error in the store's time could carry them all over a boundary.
func (t *tally) stamp(at clock.Time, count algo.Cost) {
	if len(t.charges) == mostStamps { // as in an outage, after which expired ones must not count again
		cutoff := t.zone.Window.Cutoff(at)
		t.charges = slices.DeleteFunc(t.charges, func(stamp algo.Stamp) bool { return stamp.At() < cutoff })
	}
	if n := len(t.charges); n > 0 {
		last, window := &t.charges[n-1], &t.zone.Window
		start, merged := at.Truncate(max(1, t.zone.SyncEvery/4)), max(at, last.At())
		if window.Mode != algo.ModeLog {
			start, _ = window.Bounds(at)
		}
		if window.Mode != algo.ModeLog && last.At() >= start {
			merged = last.At()
		}
		if last.At() >= start || n == mostStamps {
			*last = algo.NewStamp(merged, min(last.Count()+count, algo.MaxLimit))
			return
		}
	}
	t.charges = append(t.charges, algo.NewStamp(at, count))
}

// unstamp takes back a charge made at a time, and reports whether it was still here.
func (t *tally) unstamp(at clock.Time, count algo.Cost) bool {
	n := len(t.charges)
	if n == 0 || at < t.since || t.charges[n-1].Count() < count {
		return false
	}
	t.charges[n-1] = algo.NewStamp(t.charges[n-1].At(), t.charges[n-1].Count()-count)
	return true
}

// forget drops what the store has not been told of a key: its ban, and with uses set its charges.
// The key's stripe must be locked.
func (t *tallies) forget(z *zone.Zone, key *table.Key, uses bool) {
	if found := *t.stripes[stripeOf(key)].place(z, key); found != nil {
		if found.bannedUntil = 0; uses {
			found.sum, found.charges, found.refunds = 0, nil, nil
		}
	}
}

func (t *tallies) schedule(due *tally) {
	interval := due.zone.SyncEvery
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.due == nil {
		t.due = map[clock.Duration][]*tally{}
	}
	switch t.due[interval] = append(t.due[interval], due); len(t.due[interval]) {
	case 1:
		time.AfterFunc(interval.Std(), func() { t.flush(interval) })
	case mostDue:
		go t.flush(interval)
	}
}

func (t *tallies) flushAll() {
	t.resume()
	t.mu.Lock()
	due := t.due
	t.due = nil
	t.mu.Unlock()
	for _, list := range due {
		t.send(list)
	}
}

func (t *tallies) flush(interval clock.Duration) {
	t.mu.Lock()
	list := t.due[interval]
	delete(t.due, interval)
	t.mu.Unlock()
	t.send(list)
}

// resume sends the parked tallies whose pipelines are back.
func (t *tallies) resume() {
	if !t.link.anyUp() {
		return
	}
	t.mu.Lock()
	list := t.parked
	t.parked = nil
	t.mu.Unlock()
	t.send(list)
}

func (t *tallies) send(list []*tally) {
	var ready [partitions][]*job
	parked, now := list[:0], t.link.now()
	for _, due := range list {
		number := t.link.pipelineNumber(&due.key)
		pipe := &t.link.pipelines[number]
		if !pipe.up.Load() {
			parked = append(parked, due)
			continue
		}
		stripe := t.lockKey(&due.key)
		due.empty(now, clock.Duration(pipe.offset.Load()))
		t.unlock(stripe)
		ready[number] = append(ready[number], &due.job)
	}
	for number, jobs := range ready {
		if len(jobs) > 0 {
			t.link.pipelines[number].post(&t.link.pipelines[number].bulk, jobs...)
		}
	}
	t.mu.Lock()
	t.parked = append(t.parked, parked...)
	t.mu.Unlock()
}

// empty turns the tally into its job's ops. The last one's answer is all that the store knows of the key.
func (t *tally) empty(now clock.Time, offset clock.Duration) {
	ops := t.job.ops[:0]
	base := op{verb: read, zone: t.zone, key: t.key, rate: t.rate, span: max(t.zone.SyncEvery, now.Sub(t.since))}
	push := func(v verb, at clock.Time, amount algo.Cost, ban clock.Duration) {
		o := base
		o.verb, o.at, o.charge, o.ban = v, at, amount, ban
		ops = append(ops, o)
	}
	if t.bannedUntil > now {
		push(banOnce, 0, 0, t.bannedUntil.Sub(now))
	}
	for _, stamp := range t.refunds {
		push(refund, stamp.At().Add(offset).Add(-t.zone.SyncEvery), stamp.Count(), 0)
	}
	for _, stamp := range t.charges {
		if stamp.Count() > 0 {
			push(add, stamp.At().Add(offset), stamp.Count(), 0)
		}
	}
	switch {
	case t.zone.Kind == zone.Window:
		push(export, 0, 0, 0)
	case t.sum != 0:
		push(add, 0, t.sum, 0)
	default:
		push(read, 0, 0, 0)
	}
	t.job.ops, t.job.tally, t.since, t.touched = ops, t, now, false
	t.sum, t.charges, t.refunds, t.bannedUntil = 0, t.charges[:0], nil, 0
}

// adopt makes the node's state of a key the store's, with the charges made since it was asked.
func (t *tallies) adopt(sent *tally) {
	defer t.unlock(t.lockKey(&sent.key))
	z, key, j, now := sent.zone, sent.key, &sent.job, t.link.now()
	if a := &j.ops[len(j.ops)-1].answer; j.err == nil {
		switch z.Kind {
		case zone.Req:
			z.SetLevel(now, key, a.level(z)+sent.sum.Level())
		case zone.Window:
			for i, stamp := range a.stamps {
				a.stamps[i] = algo.NewStamp(j.sent.Add(stamp.At().Sub(j.storeNow)), stamp.Count())
			}
			z.Import(now, zone.Record{Key: key, Stamps: append(a.stamps, sent.charges...)})
		case zone.Conn: // the pipeline has noted the other nodes' slots
		}
		if sent.bannedUntil == 0 && (a.banLeft > 0 || now < z.LastBanEnd()) {
			_ = zone.Local{}.Ban(now, z, key, a.banLeft) // without room, the key is refused by its use alone
		}
	}
	if sent.touched {
		t.schedule(sent)
		return
	}
	stripe := &t.stripes[stripeOf(&key)]
	*stripe.place(z, &key) = sent.next
	stripe.count--
	clear(j.ops)
	sent.zone, sent.next = nil, nil
	spareTallies.Put(sent)
}
