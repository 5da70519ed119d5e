// Package table is the bounded hash table under every zone.
//
// Entries are 29 bytes without pointers, in one array with linear probing, so a lookup usually
// touches one cache line and the garbage collector has nothing to trace. The table grows as it
// fills. At its size it drops the entries that its owner values least.
package table

import (
	"iter"

	"github.com/caddylimits/caddy-limits/internal/algo"
)

// fewestSlots is the size at which a table starts, small enough to stay in the cache.
const fewestSlots = 32

// Shape says how large a table may grow, and what it holds.
type Shape struct {
	// Size is in bytes, for entries and logs together.
	Size int
	// Logs keeps half of the size for the stamps of logs.
	Logs bool
	// KeepCounts merges a log that finds no room into one stamp, where it would otherwise be forgotten.
	KeepCounts bool
}

func (s Shape) slots() int {
	if s.Logs {
		return s.Size / entrySize / 2
	}
	return s.Size / entrySize
}

// Cap returns the most entries that a table of this shape can hold.
func (s Shape) Cap() int { return fullAt(s.slots()) }

// Table is a bounded set of entries. The zero value holds nothing until Resize gives it a size.
// It is not safe for concurrent use.
type Table struct {
	// flooded is set if nothing had drained when room was last made.
	flooded  bool
	entries  []Entry
	len      int
	maxSlots int // the longest that entries may be
	shape    Shape
	byKind   [kindMask + 1]int
	arena    []algo.Stamp

	// Evicted counts the entries dropped while still worth something, apart from those of kind Limit.
	Evicted uint64
	// Coarsened counts the times that a log was merged for want of room.
	Coarsened uint64
}

// Len returns the number of entries.
func (t *Table) Len() int { return t.len }

// LenOf returns the number of entries of one kind.
func (t *Table) LenOf(kind Kind) int { return t.byKind[kind] }

// Cap returns the most entries that the table can hold.
func (t *Table) Cap() int { return fullAt(t.maxSlots) }

// Bytes returns the memory in use.
func (t *Table) Bytes() int { return len(t.entries)*entrySize + cap(t.arena)*stampSize }

// fullAt leaves a twentieth of the slots free, so that a search for an absent key ends soon.
func fullAt(slots int) int { return slots * 19 / 20 }

// Resize gives the table a shape. If it has too many entries for that, those worth least are dropped.
func (t *Table) Resize(shape Shape, worth Worth) {
	t.shape, t.maxSlots = shape, shape.slots()
	if len(t.entries) > t.maxSlots {
		t.dropDrained(worth)
		for t.len >= t.Cap() && t.evict(worth) {
			if t.len < len(t.entries)/3 { // so that the next passes are shorter
				t.rehash(max(fewestSlots, t.len*4/3))
			}
		}
		// Pinned entries stay, even where that leaves the table above its new size.
		t.rehash(max(t.maxSlots, t.len*20/19+2))
	}
	t.fitArena()
}

func home(hash uint64, slots int) int { return int(hash >> 32 * uint64(slots) >> 32) }

func (t *Table) next(i int) int {
	i++
	if i == len(t.entries) {
		return 0
	}
	return i
}

// probe returns the index of the key's entry, or of the free slot where it would go.
func (t *Table) probe(hash uint64, key *Key, kind Kind) int {
	i := home(hash, len(t.entries))
	for e := &t.entries[i]; e.meta != 0 && (e.Key != *key || e.Kind() != kind); e = &t.entries[i] {
		i = t.next(i)
	}
	return i
}

// Find returns the key's entry of that kind, or nil.
func (t *Table) Find(hash uint64, key *Key, kind Kind) *Entry {
	if t.len > 0 {
		if e := &t.entries[t.probe(hash, key, kind)]; e.meta != 0 {
			return e
		}
	}
	return nil
}

// Crowded reports whether MakeRoom must come before the next Insert.
func (t *Table) Crowded() bool {
	if len(t.entries) < t.maxSlots {
		return t.len >= len(t.entries)*3/4
	}
	return t.len >= t.Cap()
}

// MakeRoom drops drained entries, and if that frees too few, grows the table or, at its size,
// drops those worth least. It reports false if pinned entries fill the table.
func (t *Table) MakeRoom(worth Worth) bool {
	// In a flood of new keys nothing drains, and one pass over the table will do.
	if t.flooded && len(t.entries) >= t.maxSlots && t.len >= t.Cap() && t.evict(worth) {
		return !t.Crowded()
	}
	before := t.len
	t.dropDrained(worth)
	t.flooded = t.len == before
	// Each branch frees a share of the table, which pays for the pass over it.
	if slots := len(t.entries); slots < t.maxSlots {
		if t.len >= slots/2 {
			t.rehash(min(t.maxSlots, max(fewestSlots, slots*4/3)))
			t.fitArena()
		}
	} else if t.len >= t.Cap()-t.Cap()/64 {
		t.evict(worth)
	}
	return !t.Crowded()
}

// Insert adds a zero entry for a key that has none of that kind. The table must not be Crowded
// by more than a few entries.
func (t *Table) Insert(hash uint64, key *Key, kind Kind) *Entry {
	e := t.freeSlot(hash)
	*e = Entry{Key: *key, meta: uint8(kind)}
	t.len++
	t.byKind[kind]++
	return e
}

// Copy adds an entry of another table, with its log. The table must not be Crowded.
func (t *Table) Copy(from *Table, e *Entry) {
	copied := t.Insert(e.Key.Hash(), &e.Key, e.Kind())
	*copied = *e
	if e.Has(spilled) {
		t.copyLog(copied, from.Log(e))
	}
}

// Delete removes an entry.
func (t *Table) Delete(e *Entry) {
	t.byKind[e.Kind()]--
	hole := t.probe(e.Key.Hash(), &e.Key, e.Kind())
	// Move up the entries that the hole would cut off from their home slots.
	for i := t.next(hole); t.entries[i].meta != 0; i = t.next(i) {
		wanted := home(t.entries[i].Key.Hash(), len(t.entries))
		if reachable := (hole < wanted && wanted <= i) || (i < hole && (wanted <= i || hole < wanted)); !reachable {
			t.entries[hole], hole = t.entries[i], i
		}
	}
	t.entries[hole] = Entry{}
	t.len--
}

// All yields every entry. The loop must not add or delete any.
func (t *Table) All() iter.Seq[*Entry] {
	return func(yield func(*Entry) bool) {
		for i := range t.entries {
			if e := &t.entries[i]; e.meta != 0 && !yield(e) {
				return
			}
		}
	}
}

// freeSlot returns the first free slot from a hash's home on.
func (t *Table) freeSlot(hash uint64) *Entry {
	i := home(hash, len(t.entries))
	for t.entries[i].meta != 0 {
		i = t.next(i)
	}
	return &t.entries[i]
}

func (t *Table) put(e *Entry) { *t.freeSlot(e.Key.Hash()) = *e }

func (t *Table) rehash(slots int) {
	old := t.entries
	t.entries = make([]Entry, slots)
	for i := range old {
		if old[i].meta != 0 {
			t.put(&old[i])
		}
	}
}
