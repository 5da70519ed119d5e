package zone

import (
	"math"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// Import puts a record in place of what the zone has for its key, as a change like any other.
func (z *Zone) Import(now clock.Time, record Record) {
	if record.Kind == NameRecord {
		Local{}.Name(now, z, record.Key, record.Name)
		return
	}
	at := z.lock(&record.Key)
	defer at.shard.Unlock()
	z.put(at, &record, now)
}

// Restore is Import for a record that was saved: it is no change, and it gives way to an entry that
// has changed and is not yet saved. It reports false if the zone has no room for the record.
func (z *Zone) Restore(now clock.Time, record Record) bool {
	at := z.lock(&record.Key)
	defer at.shard.Unlock()
	if record.Kind == NameRecord {
		z.addName(at.shard, record.Key, record.Name, now)
		return true
	}
	kind := table.Use
	if record.Kind != TailRecord {
		kind = entryKinds[record.Kind]
	}
	if e := at.find(&record.Key, kind); e != nil && e.Has(table.Unsaved) {
		return true
	}
	fits := z.put(at, &record, now)
	if e := at.find(&record.Key, kind); e != nil {
		e.Clear(table.Unsaved)
	}
	return fits
}

func (z *Zone) put(at position, record *Record, now clock.Time) (fits bool) {
	switch {
	case record.Kind == BanRecord:
		return z.ban(at, &record.Key, now, record.Until)
	case z.Kind != Window:
		return true
	case record.Kind == UseRecord, record.Kind == TailRecord:
		return z.putStamps(at, record, now)
	}
	kind := entryKinds[record.Kind]
	if record.Amount == 0 && at.find(&record.Key, kind) == nil {
		return true
	}
	return z.setAmount(at, &record.Key, kind, record.Amount, record.Until, now)
}

func (z *Zone) putStamps(at position, record *Record, now clock.Time) (fits bool) {
	claim := Claim{Zone: z, Key: record.Key, position: at, entry: at.find(&record.Key, table.Use)}
	stamps := record.Stamps
	if claim.entry != nil {
		if record.Kind == TailRecord {
			stamps = z.cutForTail(at.shard, claim.entry, stamps)
		} else {
			at.shard.Update(claim.entry, algo.Log{})
		}
		z.touch(at.shard, claim.entry)
	}
	cutoff := z.cutoffFor(stamps, now)
	for _, stamp := range stamps {
		if stamp.At() < cutoff || stamp.Count() == 0 {
			continue
		}
		if claim.entry == nil {
			claim.entry = z.entry(at, &record.Key, table.Use, now)
		}
		if claim.entry == nil {
			return false
		}
		// A stamp from the future means that the clock was set back: it counts from now.
		claim.record(stamp.Count(), min(stamp.At(), now))
	}
	return true
}

// cutoffFor returns the time from which a record's stamps are taken in.
func (z *Zone) cutoffFor(stamps []algo.Stamp, now clock.Time) clock.Time {
	if z.Window.Mode == algo.ModeLog {
		return math.MinInt64 // a later TailRecord may count on stamps that have expired by now
	}
	// A calendar zone merges a key's stamps into one, so it takes the previous window's only if there are no others.
	if n := len(stamps); n > 0 && stamps[n-1].At() < z.Window.Cutoff(now) {
		return z.KeptSince(now)
	}
	return z.Window.Cutoff(now)
}

// cutForTail makes an entry's log the start that a TailRecord sums up, and returns the stamps to add to it.
func (z *Zone) cutForTail(sh *shard, e *table.Entry, stamps []algo.Stamp) []algo.Stamp {
	start, tail, log := stamps[0], stamps[1:], sh.Log(e)
	if z.Window.Mode != algo.ModeLog && log.Total > 0 { // the mode has changed, and the log has been merged
		return algo.Log{Stamps: tail}.Since(log.Stamps[len(log.Stamps)-1].At().Add(1)).Stamps
	}
	log = sh.Expire(e, start.At())
	for n := len(log.Stamps); n > 0 && (log.Total > start.Count() || log.Stamps[n-1].At() >= tail[0].At()); n = len(log.Stamps) {
		last := log.Stamps[n-1]
		if last.At() >= tail[0].At() {
			log = log.WithoutLast(last.Count())
		} else { // some requests were given back
			log = log.WithoutLast(min(last.Count(), log.Total-start.Count()))
		}
	}
	if log.Total == 0 {
		sh.Update(e, log)
		return stamps
	}
	// What is missing was merged into the first stamp from earlier ones.
	first := &log.Stamps[0]
	*first = algo.NewStamp(first.At(), first.Count()+start.Count()-log.Total)
	log.Total = start.Count()
	sh.Update(e, log)
	return tail
}
