package zone

import (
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
	// Entries includes those that have drained but are not yet dropped.
	Entries, Capacity, Bytes int64
	Evicted, Coarsened       uint64
	InFlight, Queued         int64
}

// Stats adds up the shards' counts.
func (s *State) Stats() Stats {
	stats := Stats{Queued: s.waiting.Load()}
	for sh := range s.lockedShards {
		for result, count := range sh.results {
			stats.Results[result] += count
		}
		stats.Delayed += sh.delayed
		stats.Entries += int64(sh.Len())
		stats.Capacity += int64(sh.Cap())
		stats.Bytes += int64(sh.Bytes())
		stats.Evicted += sh.Evicted
		stats.Coarsened += sh.Coarsened
		stats.InFlight += int64(sh.inFlight)
	}
	return stats
}

// Usage is what a zone knows of a key.
type Usage struct {
	Key table.Key
	// Used is in requests. Where the rate is a variable, it assumes the slowest in use.
	Used float64
	// BanLeft is how long the key's ban still lasts.
	BanLeft clock.Duration
	// Refused is set if the key has gone over its limit and not come well below it since.
	Refused bool
}

func (z *Zone) usage(at position, key *table.Key, now clock.Time) Usage {
	usage := Usage{Key: *key, BanLeft: max(0, z.banLeft(at, key, now))}
	if e := at.shard.Find(at.hash, key, table.Use); e != nil {
		usage.Used = z.used(at.shard, e, z.slowestRate(), now).Float()
		usage.Refused = usage.Used > 0 && e.Has(table.Refused)
	}
	return usage
}

// Usages yields each key that has used something or is banned. The loop runs under a shard's
// lock, so it must be quick and must not call the zone.
func (z *Zone) Usages(now clock.Time) iter.Seq[Usage] {
	return func(yield func(Usage) bool) {
		for sh := range z.lockedShards {
			for e := range sh.All() {
				at := z.locate(&e.Key)
				if e.Kind() == table.Pending || (e.Kind() == table.Ban && sh.Find(at.hash, &e.Key, table.Use) != nil) {
					continue
				}
				if usage := z.usage(at, &e.Key, now); (usage.Used > 0 || usage.BanLeft > 0) && !yield(usage) {
					return
				}
			}
		}
	}
}

// Inspect implements Ledger.
func (Local) Inspect(now clock.Time, z *Zone, key table.Key) (Usage, error) {
	at := z.locate(&key)
	at.shard.Lock()
	defer at.shard.Unlock()
	return z.usage(at, &key, now), nil
}

// Reset implements Ledger.
func (Local) Reset(now clock.Time, z *Zone, key table.Key) error {
	at := z.locate(&key)
	at.shard.Lock()
	defer at.shard.Unlock()
	if e := at.shard.Find(at.hash, &key, table.Use); e != nil && z.Kind != Conn {
		at.shard.Update(e, algo.Log{})
		e.Clear(table.Near | table.Refused)
		z.touch(at.shard, e)
	}
	z.ban(at, &key, now, now)
	z.noteUndone(at.shard, key)
	return nil
}
