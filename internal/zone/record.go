package zone

import (
	"maps"
	"math"
	"slices"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// Record is one thing worth saving about a key. A later record of the same key and kind replaces
// an earlier one.
type Record struct {
	Kind   RecordKind
	Key    table.Key
	Stamps []algo.Stamp
	Until  clock.Time
	Amount algo.Cost
	Name   string
}

// RecordKind says which fields of a record are in use.
type RecordKind uint8

// The kinds of record.
const (
	UseRecord      RecordKind = iota // a window's Stamps
	BanRecord                        // the ban ends at Until
	PreviousRecord                   // Amount was used in the calendar window that ended at Until
	GrantRecord                      // Amount is added to the limit until Until
	LimitRecord                      // Amount is the limit that the key last met, and is kept until Until
	NameRecord                       // the key is the digest of Name
)

// entryKinds gives the kind of entry for each kind of record but a name.
var entryKinds = [...]table.Kind{table.Use, table.Ban, table.Previous, table.Grant, table.Limit}

// Origin says how the counts in this process relate to a store's. It is saved with them.
type Origin uint32

// The origins.
const (
	Own      Origin = iota // counted here, and unknown to any store
	Mirrored               // this node's picture of what a store has
	Copied                 // taken over from a store that the zone no longer uses
)

// Origin returns where the zone's counts come from.
func (s *State) Origin() Origin { return Origin(s.origin.Load()) }

// SetOrigin changes what Origin returns.
func (s *State) SetOrigin(origin Origin) {
	s.origin.Store(uint32(origin))
	s.changed.Store(true)
}

// LastBanEnd returns a time that no ban outlasts.
func (s *State) LastBanEnd() clock.Time { return s.bannedUntil.Load() }

// Track turns the marking of changes on or off. When it is turned on, all that the zone already
// knows counts as changed.
func (s *State) Track(on bool) {
	s.tracked.Store(on)
	if !on {
		return
	}
	s.eachShard(func(sh *shard) {
		for e := range sh.All() {
			if e.Kind() != table.Pending {
				s.touch(sh, e)
			}
		}
		sh.names.added = slices.Collect(maps.Keys(sh.names.byKey))
	})
}

// touch marks an entry for saving.
func (s *State) touch(sh *shard, e *table.Entry) {
	if s.tracked.Load() && (s.Kind == Window || e.Kind() == table.Ban) {
		e.Set(table.Unsaved)
		s.markChanged(sh)
	}
}

func (s *State) markChanged(sh *shard) {
	if !sh.unsaved {
		sh.unsaved = true
		s.changed.Store(true)
	}
}

// noteUndone remembers a reset or a lifted ban apart from the key's entries, which a full zone
// may drop before they are saved.
func (s *State) noteUndone(sh *shard, key table.Key) {
	if s.tracked.Load() {
		sh.undone = append(sh.undone, key)
		s.markChanged(sh)
	}
}

// Changes calls save with the records that have changed since it or Snapshot last gave them, and
// reports whether anything about the zone had. save runs under a lock and must copy what it keeps.
func (z *Zone) Changes(now clock.Time, save func(Record)) (changed bool) {
	if !z.changed.Swap(false) {
		return false
	}
	z.eachShard(func(sh *shard) {
		if !sh.unsaved {
			return
		}
		for _, key := range sh.undone {
			if sh.Find(key.Hash(), &key, table.Use) == nil {
				save(Record{Key: key})
			}
			if sh.Find(key.Hash(), &key, table.Ban) == nil {
				save(Record{Kind: BanRecord, Key: key, Until: now})
			}
		}
		z.saveEntries(sh, now, save, func(e *table.Entry) bool { return e.Has(table.Unsaved) })
		for _, key := range sh.names.added {
			if name := sh.names.byKey[key]; name != "" {
				save(Record{Kind: NameRecord, Key: key, Name: name})
			}
		}
		sh.unsaved, sh.undone, sh.names.added = false, nil, nil
	})
	return true
}

// Snapshot calls save, as Changes does, with every record that still matters in one of the zone's parts.
// It also forgets the names of keys that are gone.
func (z *Zone) Snapshot(now clock.Time, part, parts int, save func(Record)) {
	z.eachInPart(part, parts, func(sh *shard, inPart func(*table.Key) bool) {
		z.saveEntries(sh, now, save, func(e *table.Entry) bool { return inPart(&e.Key) })
		z.keepNames(sh, math.MaxInt, now)
		for key, name := range sh.names.byKey {
			if inPart(&key) {
				save(Record{Kind: NameRecord, Key: key, Name: name})
			}
		}
	})
}

func (z *Zone) saveEntries(sh *shard, now clock.Time, save func(Record), wanted func(*table.Entry) bool) {
	var chosen []*table.Entry
	for e := range sh.All() {
		if e.Kind() != table.Pending && wanted(e) {
			chosen = append(chosen, e)
		}
	}
	for _, e := range shuffled(chosen) {
		if record, matters := z.recordOf(sh, e, now); matters || e.Has(table.Unsaved) {
			save(record)
		}
		e.Clear(table.Unsaved)
	}
}

func (z *Zone) recordOf(sh *shard, e *table.Entry, now clock.Time) (record Record, matters bool) {
	record = Record{Kind: RecordKind(slices.Index(entryKinds[:], e.Kind())), Key: e.Key}
	switch {
	case record.Kind == BanRecord:
		record.Until = e.Until()
		return record, record.Until > now
	case record.Kind != UseRecord:
		record.Amount, record.Until = e.Amount()
		return record, z.amount(e, now) > 0
	case z.Kind == Window:
		record.Stamps = sh.Log(e).Since(z.KeptSince(now)).Stamps
	}
	return record, len(record.Stamps) > 0
}

// KeptSince returns the time of the oldest requests that a window zone remembers.
func (z *Zone) KeptSince(now clock.Time) clock.Time {
	if z.Window.Calendar != nil {
		start, _ := z.Window.Calendar.Previous(now)
		return start
	}
	return z.Window.Cutoff(now)
}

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
	kind := entryKinds[record.Kind]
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
	case record.Kind == UseRecord:
		return z.putStamps(at, record, now)
	}
	kind := entryKinds[record.Kind]
	if record.Amount == 0 && at.find(&record.Key, kind) == nil {
		return true
	}
	return z.setAmount(at, &record.Key, kind, record.Amount, record.Until, now)
}

func (z *Zone) putStamps(at position, record *Record, now clock.Time) (fits bool) {
	// A calendar zone merges a key's stamps into one, so it takes the previous window's only if there are no others.
	cutoff := z.Window.Cutoff(now)
	if n := len(record.Stamps); n > 0 && record.Stamps[n-1].At() < cutoff {
		cutoff = z.KeptSince(now)
	}
	claim := Claim{Zone: z, Key: record.Key, position: at, entry: at.find(&record.Key, table.Use)}
	if claim.entry != nil {
		at.shard.Update(claim.entry, algo.Log{})
		z.touch(at.shard, claim.entry)
	}
	for _, stamp := range record.Stamps {
		if stamp.At() < cutoff || stamp.Count() == 0 {
			continue
		}
		if claim.entry == nil {
			if claim.entry = z.entry(at, &record.Key, table.Use, now); claim.entry == nil {
				return false
			}
		}
		// A stamp from the future means that the clock was set back: it counts from now.
		claim.record(stamp.Count(), min(stamp.At(), now))
	}
	return true
}
