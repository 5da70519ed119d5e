package zone

import (
	"cmp"
	"iter"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// Stats is a zone's counts since it was made, and its present size.
type Stats struct {
	Results [ResultCount]uint64
	// Delayed is the sum of all delays.
	Delayed clock.Duration
	// Entries counts keys and bans, with those that have drained but are not yet dropped. Capacity
	// is how many there is room for.
	Entries, Capacity, Bytes int64
	Evicted, Coarsened       uint64
	InFlight, Queued         int64
}

// Stats adds up the shards' counts.
func (s *State) Stats() Stats {
	s.resizing.RLock()
	stats := Stats{Queued: s.waiting.Load(), Capacity: int64(len(*s.shards.Load())) * int64(s.shape.Cap())}
	s.resizing.RUnlock()
	s.eachShard(func(sh *shard) {
		for result, count := range sh.results {
			stats.Results[result] += count
		}
		stats.Delayed += sh.delayed
		stats.Entries += int64(sh.LenOf(table.Use) + sh.LenOf(table.Ban) + sh.LenOf(table.Pending))
		stats.Capacity -= int64(sh.LenOf(table.Previous) + sh.LenOf(table.Grant))
		stats.Bytes += int64(sh.Bytes() + sh.names.bytes)
		stats.Evicted += sh.Evicted
		stats.Coarsened += sh.Coarsened
		stats.InFlight += int64(sh.inFlight)
	})
	return stats
}

// Usage is what a zone knows of a key.
type Usage struct {
	Key table.Key
	// Name is the text that the key is the digest of, if a named zone has it.
	Name string
	// Used is in requests. Where the rate is a variable, it assumes the slowest in use.
	Used float64
	// Previous is what the key used in the previous calendar window.
	Previous algo.Cost
	// Limit is the limit that the key last met in a tiered zone, or else 0. Granted comes on top of it.
	Limit, Granted algo.Cost
	// Reset is how long it takes until the key may make one more request; 0 if it has used nothing.
	Reset clock.Duration
	// BanLeft is how long the key's ban still lasts.
	BanLeft clock.Duration
	// Refused is set if the key has gone over its limit and not come well below it since.
	Refused bool
}

// IsEmpty reports whether the key has no count, grant or ban.
func (u *Usage) IsEmpty() bool {
	return u.Used == 0 && u.Previous == 0 && u.Granted == 0 && u.BanLeft == 0
}

func (z *Zone) usage(at position, key *table.Key, now clock.Time) Usage {
	sh := at.shard
	usage := Usage{Key: *key, Name: sh.names.byKey[*key], Granted: z.granted(at, key, now), BanLeft: max(0, z.banLeft(at, key, now))}
	if z.Tiered {
		usage.Limit = z.amount(at.find(key, table.Limit), now)
	}
	if z.Window.Calendar != nil {
		usage.Previous = z.previous(at, key, now)
	}
	e := at.find(key, table.Use)
	if e == nil {
		return usage
	}
	used := z.used(sh, e, z.slowestRate(), now)
	usage.Used, usage.Refused = used.Float(), used > 0 && e.Has(table.Refused)
	switch z.Kind {
	case Req:
		usage.Reset = bucketReset(z.slowestRate(), used, algo.MaxCapacity)
	case Window:
		limit := cmp.Or(z.Limit, usage.Limit)
		if limit > 0 {
			limit += usage.Granted
		}
		usage.Reset = windowReset(&z.Window, sh.Log(e).Since(z.Window.Cutoff(now)), limit, now)
	case Conn:
	}
	return usage
}

// listedKinds are the kinds of entry that put a key in Usages.
var listedKinds = [...]table.Kind{table.Use, table.Ban, table.Previous, table.Grant}

// isFirstListed picks one of a key's entries, so that the key is listed once.
func isFirstListed(at position, e *table.Entry) bool {
	for _, kind := range listedKinds {
		if kind == e.Kind() {
			return true
		}
		if at.find(&e.Key, kind) != nil {
			break
		}
	}
	return false
}

// Usages yields each key whose usage is not empty. It copies one part of the zone at a time, so the
// loop runs under no lock.
func (z *Zone) Usages(now clock.Time) iter.Seq[Usage] {
	return func(yield func(Usage) bool) {
		var usages []Usage
		parts := z.Parts()
		for part := range parts {
			usages = usages[:0]
			z.eachInPart(part, parts, func(sh *shard, inPart func(*table.Key) bool) {
				for e := range sh.All() {
					if at := (position{sh, e.Key.Hash()}); isFirstListed(at, e) && inPart(&e.Key) {
						usages = append(usages, z.usage(at, &e.Key, now))
					}
				}
			})
			for i := range usages {
				if !usages[i].IsEmpty() && !yield(usages[i]) {
					return
				}
			}
		}
	}
}

// Export implements Ledger.
func (Local) Export(now clock.Time, z *Zone, each func(Usage) bool) error {
	z.Usages(now)(each)
	return nil
}

// Inspect implements Ledger.
func (Local) Inspect(now clock.Time, z *Zone, key table.Key) (Usage, error) {
	at := z.lock(&key)
	defer at.shard.Unlock()
	return z.usage(at, &key, now), nil
}

// Reset implements Ledger.
func (Local) Reset(now clock.Time, z *Zone, key table.Key) error {
	at := z.lock(&key)
	defer at.shard.Unlock()
	if e := z.findUse(at, &key, now); e != nil && z.Kind != Conn {
		at.shard.Update(e, algo.Log{})
		e.Clear(table.Near | table.Refused)
		z.touch(at.shard, e)
	}
	z.ban(at, &key, now, now)
	z.noteUndone(at.shard, key)
	return nil
}
