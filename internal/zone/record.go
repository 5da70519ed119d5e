package zone

import (
	"math/rand/v2"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// Record is one thing worth saving about a key: its ban, or else its window's stamps.
// A later record of the same key and sort replaces an earlier one.
type Record struct {
	Key table.Key
	// BannedUntil is 0 in a record of stamps.
	BannedUntil clock.Time
	Stamps      []algo.Stamp
}

// Track turns the marking of changes for Export on or off. When it is turned on, all that the
// zone already knows counts as changed.
func (s *State) Track(on bool) {
	if s.tracked.Store(on); !on {
		return
	}
	for sh := range s.lockedShards {
		for e := range sh.All() {
			if e.Kind() != table.Pending {
				s.touch(sh, e)
			}
		}
	}
}

// LastBanEnd returns a time that no ban outlasts.
func (s *State) LastBanEnd() clock.Time { return s.bannedUntil.Load() }

// Parts returns how many parts the zone is exported in. A key stays in its part.
func (s *State) Parts() int { return len(s.shards) }

// Export calls save with a part's records that changed since its last export and, with all set,
// with every other that still matters. save runs under the part's lock and must copy what it keeps.
func (z *Zone) Export(now clock.Time, part int, all bool, save func(Record)) {
	sh := &z.shards[part]
	sh.Lock()
	defer sh.Unlock()
	if !all && !sh.unsaved {
		return
	}
	sh.unsaved = false
	sh.exportUndone(now, save)
	var chosen []*table.Entry
	if all {
		chosen = make([]*table.Entry, 0, sh.Len())
	}
	for e := range sh.All() {
		if all || e.Has(table.Unsaved) {
			chosen = append(chosen, e)
		}
	}
	// Imported in the table's own order, keys would pile up at one end of a table that is still growing.
	rand.Shuffle(len(chosen), func(i, j int) { chosen[i], chosen[j] = chosen[j], chosen[i] })
	var cutoff clock.Time
	if z.Kind == Window {
		cutoff = z.Window.Cutoff(now)
	}
	for _, e := range chosen {
		record := Record{Key: e.Key}
		switch {
		case e.Kind() == table.Ban:
			record.BannedUntil = e.Until()
		case e.Kind() == table.Use && z.Kind == Window:
			record.Stamps = sh.Log(e).Since(cutoff).Stamps
		}
		if e.Has(table.Unsaved) || record.BannedUntil > now || len(record.Stamps) > 0 {
			save(record)
		}
		e.Clear(table.Unsaved)
	}
}

// noteUndone remembers a reset or a lifted ban apart from the key's entries, which a full zone
// may drop before they are exported.
func (s *State) noteUndone(sh *shard, key table.Key) {
	if s.tracked.Load() {
		sh.undone, sh.unsaved = append(sh.undone, key), true
	}
}

func (sh *shard) exportUndone(now clock.Time, save func(Record)) {
	for _, key := range sh.undone {
		if sh.Find(key.Hash(), &key, table.Use) == nil {
			save(Record{Key: key})
		}
		if sh.Find(key.Hash(), &key, table.Ban) == nil {
			save(Record{Key: key, BannedUntil: now})
		}
	}
	sh.undone = nil
}

// Import puts a record in place of what the zone has for its key, as a change like any other.
func (z *Zone) Import(now clock.Time, record Record) {
	at := z.locate(&record.Key)
	at.shard.Lock()
	defer at.shard.Unlock()
	z.put(at, &record, now)
}

// Restore is Import for a record that was saved: it is no change, and it gives way to a key that
// has changed since the last export. It reports false if the zone has no room for the record.
func (z *Zone) Restore(now clock.Time, record Record) bool {
	at, kind := z.locate(&record.Key), table.Use
	if record.BannedUntil != 0 {
		kind = table.Ban
	}
	at.shard.Lock()
	defer at.shard.Unlock()
	if e := at.shard.Find(at.hash, &record.Key, kind); e != nil && e.Has(table.Unsaved) {
		return true
	}
	fits := z.put(at, &record, now)
	if e := at.shard.Find(at.hash, &record.Key, kind); e != nil {
		e.Clear(table.Unsaved)
	}
	return fits
}

func (z *Zone) put(at position, record *Record, now clock.Time) (fits bool) {
	if record.BannedUntil != 0 {
		return z.ban(at, &record.Key, now, record.BannedUntil)
	}
	if z.Kind != Window {
		return true
	}
	cutoff := z.Window.Cutoff(now)
	claim := Claim{Zone: z, Key: record.Key, position: at, entry: at.shard.Find(at.hash, &record.Key, table.Use)}
	if claim.entry != nil {
		at.shard.Update(claim.entry, algo.Log{})
		z.touch(at.shard, claim.entry)
	}
	for _, stamp := range record.Stamps {
		if claim.Charge = stamp.Count(); stamp.At() < cutoff || claim.Charge == 0 {
			continue
		}
		if claim.entry == nil {
			if !z.hasRoom(at.shard, now) {
				return false
			}
			claim.entry = at.shard.Insert(at.hash, &record.Key, table.Use)
		}
		// A stamp from the future means that the clock was set back: it counts from now.
		claim.record(min(stamp.At(), now))
	}
	return true
}
