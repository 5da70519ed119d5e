package store

import (
	"sync"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// renewAfter is the age at which a lease is written again. The script lets it last five seconds.
const renewAfter = 3 * clock.Second / 2

// leases is what this node holds in the store: limit_conn slots, pending costs, and the charges of
// decisions that are half made. Every call states the node's whole holding on each of its keys,
// never a difference, so no message that is lost or repeated can leak a slot.
type leases struct {
	stripes [stripes]struct {
		sync.Mutex
		all map[recordID]lease
	}
}

type lease struct {
	zone *zone.Zone
	own  algo.Cost
	// others is what the other nodes held when the store last said.
	others  algo.Cost
	written clock.Time
}

// stripes is how many locks a map by key is split under. A set of them fits in a uint64.
const stripes = 64

func stripeOf(key *table.Key) uint64 { return key.Hash() % stripes }

func (l *leases) find(id recordID) lease {
	stripe := &l.stripes[stripeOf(&id.key)]
	stripe.Lock()
	defer stripe.Unlock()
	return stripe.all[id]
}

func (l *leases) own(id recordID) algo.Cost { return l.find(id).own }

func (l *leases) update(z *zone.Zone, key *table.Key, change func(*lease)) {
	id, stripe := recordID{z.ID, *key}, &l.stripes[stripeOf(key)]
	stripe.Lock()
	defer stripe.Unlock()
	found := stripe.all[id]
	found.zone = z
	change(&found)
	if found.own <= 0 && found.others <= 0 {
		delete(stripe.all, id)
		return
	}
	if stripe.all == nil {
		stripe.all = map[recordID]lease{}
	}
	stripe.all[id] = found
}

// add changes this node's holding, which the store learns with the next call for the key.
func (l *leases) add(z *zone.Zone, key *table.Key, amount algo.Cost) {
	l.update(z, key, func(found *lease) { found.own += amount })
}

// granted adds to this node's holding what the store has just added.
func (l *leases) granted(z *zone.Zone, key *table.Key, amount algo.Cost, now clock.Time) {
	l.update(z, key, func(found *lease) { found.own, found.written = found.own+amount, now })
}

// learn notes what the other nodes hold, for a zone that decides without asking.
func (l *leases) learn(z *zone.Zone, key *table.Key, others algo.Cost, now clock.Time) {
	l.update(z, key, func(found *lease) { found.others, found.written = others, now })
}

// due returns an op for each lease that needs renewing, and whether this node holds anything.
func (l *leases) due(now clock.Time) (renewals []op, holding bool) {
	for i := range l.stripes {
		stripe := &l.stripes[i]
		stripe.Lock()
		for id, found := range stripe.all {
			holding = holding || found.own > 0
			switch {
			case now.Sub(found.written) < renewAfter:
			case found.own > 0:
				found.written = now
				stripe.all[id] = found
				renewals = append(renewals, op{verb: read, zone: found.zone, key: id.key})
			default:
				delete(stripe.all, id)
			}
		}
		if len(stripe.all) == 0 {
			stripe.all = nil // a map never shrinks
		}
		stripe.Unlock()
	}
	return renewals, holding
}
