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
	// TailRecord is the end of a long log, whose start was saved earlier. Stamps[0] sums up that start:
	// the time of its first request, and how many there are. The other stamps are as in a UseRecord.
	TailRecord
)

// entryKinds gives the kind of entry for the kinds of record that a zone saves, apart from names.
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
