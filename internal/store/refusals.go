package store

import (
	"sync/atomic"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

const (
	// A refusal is trusted for no longer than this, so that a reset or a lifted ban reaches every node.
	refusalLife = clock.Second
	// A slot may come free at any moment. This is less than the time between a queue's tries.
	slotRefusalLife = clock.Second / 50
)

// refusals remembers recent refusals, which keeps a flood from the store. It has a fixed size and
// no lock: a refusal that is pushed out only costs another call.
type refusals struct {
	// sets is made at the first refusal, since the garbage collector must read all of it.
	sets atomic.Pointer[refusalSets]
	// latest is when the last refusal ends, so that most requests need not look for one.
	latest clock.AtomicTime
	swept  clock.Time
}

type refusalSets [1 << 14][4]atomic.Pointer[refusal]

// refusalKey is all of a claim that its verdict depends on.
type refusalKey struct {
	zone                *zone.Zone
	key                 table.Key
	rate                algo.Rate
	limit, cost, credit algo.Cost
	ban                 clock.Duration
	dryRun              bool
	// local marks a claim that this node turned away, not the store.
	local bool
}

func refusalKeyOf(c *zone.Claim) refusalKey {
	return refusalKey{c.Zone, c.Key, c.Rate, c.Limit, c.Cost, c.Credit, c.Ban, c.DryRun, false}
}

type refusal struct {
	refusalKey
	until clock.Time
	// wait counts from at.
	at    clock.Time
	wait  clock.Duration
	level algo.Level
}

func (r *refusals) set(key *table.Key) *[4]atomic.Pointer[refusal] {
	sets := r.sets.Load()
	return &sets[key.Hash()%uint64(len(sets))]
}

func (r *refusals) find(asked refusalKey, now clock.Time) *refusal {
	if now >= r.latest.Load() {
		return nil
	}
	set := r.set(&asked.key)
	for i := range set {
		if known := set[i].Load(); known != nil && now < known.until && known.refusalKey == asked {
			return known
		}
	}
	return nil
}

// recall refuses the claim if the store has just done so, and reports whether it has.
func (r *refusals) recall(c *zone.Claim, now clock.Time) bool {
	known := r.find(refusalKeyOf(c), now)
	if known == nil {
		return false
	}
	c.Verdict = zone.Verdict{Outcome: zone.Refused, At: now, Level: known.level, Wait: known.wait}
	if known.wait != clock.Never {
		c.Wait = max(1, known.wait-max(0, now.Sub(known.at)))
	}
	return true
}

// remember keeps the refusal of a claim that the store judged between asked and answered.
// The refusal ends as if it was judged at the first, and its wait as if at the second.
func (r *refusals) remember(c *zone.Claim, asked, answered clock.Time) {
	life := min(c.Wait, refusalLife)
	if c.Zone.Kind == zone.Conn {
		life = slotRefusalLife
	}
	r.keep(&refusal{refusalKey: refusalKeyOf(c), until: asked.Add(life), at: answered, wait: c.Wait, level: c.Level})
}

// firstThisSecond reports whether a claim that this node turned away is the first of its kind lately.
func (r *refusals) firstThisSecond(c *zone.Claim, now clock.Time) bool {
	asked := refusalKeyOf(c)
	asked.local = true
	if r.find(asked, now) != nil {
		return false
	}
	r.keep(&refusal{refusalKey: asked, until: now.Add(refusalLife)})
	return true
}

func (r *refusals) keep(fresh *refusal) {
	if r.sets.Load() == nil {
		r.sets.CompareAndSwap(nil, new(refusalSets))
	}
	set := r.set(&fresh.key)
	choice, soonest := 0, clock.Time(clock.Never)
	for i := range set {
		var until clock.Time
		if known := set[i].Load(); known != nil && known.refusalKey == fresh.refusalKey {
			choice = i
			break
		} else if known != nil {
			until = known.until
		}
		if until < soonest {
			choice, soonest = i, until
		}
	}
	set[choice].Store(fresh)
	r.latest.Raise(fresh.until)
}

// forget drops a key's refusals in a zone, once this node has made room for it.
func (r *refusals) forget(z *zone.Zone, key *table.Key) {
	if r.sets.Load() == nil {
		return
	}
	set := r.set(key)
	for i := range set {
		if known := set[i].Load(); known != nil && known.zone.State == z.State && known.key == *key {
			set[i].CompareAndSwap(known, nil)
		}
	}
}

// sweep drops the refusals that have ended, which would keep a removed zone in memory.
// Only one goroutine may call it.
func (r *refusals) sweep(now clock.Time) {
	if r.latest.Load() <= r.swept {
		return
	}
	r.swept = now
	sets := r.sets.Load()
	for i := range sets {
		for j := range sets[i] {
			if known := sets[i][j].Load(); known != nil && known.until <= now {
				sets[i][j].CompareAndSwap(known, nil)
			}
		}
	}
}
