package replay

import (
	"container/heap"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Ledger is a local ledger in which a request holds its limit_conn slots from the end of its
// delay to its logged end, though it is judged all at once.
type Ledger struct {
	zone.Local
	starts, ends clock.Time // of the current request
	changes      changes
}

// change is a slot that is to be taken or given back.
type change struct {
	at    clock.Time
	claim *zone.Claim
	take  bool
}

// Begin moves on to a request that arrives now and ends at the given time.
func (l *Ledger) Begin(now, ends clock.Time) {
	l.starts, l.ends = now, ends
	for len(l.changes) > 0 && l.changes[0].at <= now {
		due := heap.Pop(&l.changes).(change)
		if due.take {
			l.Local.Acquire(now, due.claim)
		} else {
			l.Local.Release(now, due.claim)
		}
	}
}

// Decide implements zone.Ledger.
func (l *Ledger) Decide(now clock.Time, claims []zone.Claim) zone.Outcome {
	outcome := l.Local.Decide(now, claims)
	for i := range claims {
		if c := &claims[i]; outcome == zone.Admitted && !c.DryRun {
			l.starts = max(l.starts, now.Add(c.Wait))
		}
	}
	return outcome
}

// Acquire implements zone.Ledger. Who will hold slots when a delay ends is not known yet, so a
// delayed request is taken to get its slot, and holds it if there is one.
func (l *Ledger) Acquire(now clock.Time, c *zone.Claim) zone.Outcome {
	if l.starts == now {
		return l.Local.Acquire(now, c)
	}
	if l.starts < l.ends {
		later := *c
		heap.Push(&l.changes, change{l.starts, &later, true})
		heap.Push(&l.changes, change{l.ends, &later, false})
	}
	return zone.Admitted
}

// Release implements zone.Ledger.
func (l *Ledger) Release(now clock.Time, c *zone.Claim) {
	if c.Zone.Kind != zone.Conn || l.ends <= now {
		l.Local.Release(now, c)
		return
	}
	later := *c
	heap.Push(&l.changes, change{l.ends, &later, false})
	c.Held = false
}

// changes is a heap with the earliest first.
type changes []change

func (c *changes) Len() int           { return len(*c) }
func (c *changes) Less(i, j int) bool { return (*c)[i].at < (*c)[j].at }
func (c *changes) Swap(i, j int)      { (*c)[i], (*c)[j] = (*c)[j], (*c)[i] }
func (c *changes) Push(item any)      { *c = append(*c, item.(change)) }
func (c *changes) Pop() any {
	last := (*c)[len(*c)-1]
	*c = (*c)[:len(*c)-1]
	return last
}
