// Package table is the bounded hash table under every zone.
//
// Entries are 29 bytes without pointers, in one array with linear probing, so a lookup usually
// touches one cache line and the garbage collector has nothing to trace. The table grows as it
// fills. At its size it drops the entries that its owner values least.
package table

import (
	"encoding/binary"
	"iter"
	"math"
	"slices"
	"unsafe"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
)

// Kind tells apart the entries that one key may have.
type Kind uint8

// The kinds of entry.
const (
	free    Kind = iota
	Use          // what the key has used
	Ban          // when its ban ends
	Pending      // requests whose answer will decide whether they count

	kindMask = 3
)

// Flags are marks that the owner puts on an entry.
type Flags uint8

// The flags of an entry.
const (
	Near    Flags = 4 << iota // the key has come near its limit
	Refused                   // the key has gone over its limit
	Unsaved                   // the entry has changed since it was saved
	spilled                   // the entry's log is in the arena
)

// Entry is a key's slot. A pointer to it is good until the next Insert, Delete or Resize.
type Entry struct {
	Key   Key
	value [1]algo.Stamp
	meta  uint8
}

const entrySize = int(unsafe.Sizeof(Entry{}))

// Kind returns the entry's kind.
func (e *Entry) Kind() Kind { return Kind(e.meta & kindMask) }

// Has reports whether any of the flags is set.
func (e *Entry) Has(flags Flags) bool { return Flags(e.meta)&flags != 0 }

// Set sets flags.
func (e *Entry) Set(flags Flags) { e.meta |= uint8(flags) }

// Clear clears flags.
func (e *Entry) Clear(flags Flags) { e.meta &^= uint8(flags) }

func (e *Entry) number() uint64     { return binary.LittleEndian.Uint64(e.value[0][:]) }
func (e *Entry) setNumber(n uint64) { binary.LittleEndian.PutUint64(e.value[0][:], n) }

// Count reads the entry as a number of slots or of pending requests.
func (e *Entry) Count() algo.Cost { return algo.Cost(e.number()) }

// SetCount stores what Count returns.
func (e *Entry) SetCount(count algo.Cost) { e.setNumber(uint64(count)) }

// Until reads the entry as the end of a ban.
func (e *Entry) Until() clock.Time { return clock.Time(e.number()) }

// SetUntil stores what Until returns.
func (e *Entry) SetUntil(until clock.Time) { e.setNumber(uint64(until)) }

// Bucket reads the entry as a bucket: what was used, and how long before now. Only 48 bits of
// the time are kept, nine years' worth. A time just after now gives a negative age.
func (e *Entry) Bucket(now clock.Time) (used algo.Level, age clock.Duration) {
	const mask, ahead = 1<<48 - 1, 24 * 60 * 60 * clock.Second
	low := binary.LittleEndian.Uint64(e.value[0][:])
	high := binary.LittleEndian.Uint32(e.value[0][8:])
	return algo.Level(low>>48) | algo.Level(high)<<16, (now.Sub(clock.Time(low&mask))+ahead)&mask - ahead
}

// SetBucket stores what Bucket returns.
func (e *Entry) SetBucket(used algo.Level, at clock.Time) {
	binary.LittleEndian.PutUint64(e.value[0][:], uint64(at)&(1<<48-1)|uint64(used)<<48)
	binary.LittleEndian.PutUint32(e.value[0][8:], uint32(used>>16))
}

// Worth says how much an entry is worth keeping.
type Worth func(*Entry) int64

// The ends of the scale of Worth. Entries between them are dropped only from a full table.
const (
	Drained = 0
	Pinned  = math.MaxInt64
)

// fewestSlots is the size at which a table starts, small enough to stay in the cache.
const fewestSlots = 32

// Table is a bounded set of entries. The zero value holds nothing until Resize gives it a size.
// It is not safe for concurrent use.
type Table struct {
	entries []Entry
	len     int
	size    int // bytes, for entries and arena together
	most    int // the longest that entries may be
	arena   []algo.Stamp

	// Evicted counts the entries dropped while still worth something.
	Evicted uint64
	// Coarsened counts the times that a log was merged for want of room.
	Coarsened uint64
}

// Len returns the number of entries.
func (t *Table) Len() int { return t.len }

// Cap returns the most entries that the table can hold.
func (t *Table) Cap() int { return fullAt(t.most) }

// Bytes returns the memory in use.
func (t *Table) Bytes() int { return len(t.entries)*entrySize + cap(t.arena)*stampSize }

// fullAt leaves a twentieth of the slots free, so that a search for an absent key ends soon.
func fullAt(slots int) int { return slots * 19 / 20 }

// Resize sets the table's size in bytes. With logs, half of it is kept for their stamps.
func (t *Table) Resize(size int, logs bool, worth Worth) {
	t.size, t.most = size, size/entrySize
	if logs {
		t.most /= 2
	}
	if len(t.entries) > t.most {
		t.dropDrained(worth)
		for t.len >= t.Cap() && t.evict(worth) {
		}
		// Pinned entries stay, even where that leaves the table above its new size.
		t.rehash(max(t.most, t.len*20/19+2))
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
	if len(t.entries) < t.most {
		return t.len >= len(t.entries)*3/4
	}
	return t.len >= t.Cap()
}

// MakeRoom drops drained entries, and if that frees too few, grows the table or, at its size,
// drops those worth least. It reports false if pinned entries fill the table.
func (t *Table) MakeRoom(worth Worth) bool {
	t.dropDrained(worth)
	// Each branch frees a share of the table, which pays for the pass over it.
	if slots := len(t.entries); slots < t.most {
		if t.len >= slots/2 {
			t.rehash(min(t.most, max(fewestSlots, slots*4/3)))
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
	e := &t.entries[t.probe(hash, key, kind)]
	*e = Entry{Key: *key, meta: uint8(kind)}
	t.len++
	return e
}

// Delete removes an entry.
func (t *Table) Delete(e *Entry) {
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

// evict drops the entries worth least, about a sixteenth of all, and reports whether there were any.
func (t *Table) evict(worth Worth) bool {
	// Entries lie in random order, so the first ones are a fair sample.
	sample := make([]int64, 0, 256)
	for e := range t.All() {
		if w := worth(e); w != Pinned {
			sample = append(sample, w)
			if len(sample) == cap(sample) {
				break
			}
		}
	}
	if len(sample) == 0 {
		return false
	}
	slices.Sort(sample)
	rank := len(sample) / 16
	threshold := sample[rank]
	// Where many are worth just the threshold, only enough of them go to make up the share.
	first, _ := slices.BinarySearch(sample, threshold)
	end, _ := slices.BinarySearch(sample, threshold+1)
	wanted, equals, credit := rank+1-first, end-first, end-first
	before := t.len
	t.drop(func(e *Entry) bool {
		w := worth(e)
		if w != threshold {
			return w < threshold
		}
		// Spread them over the table, or the rest of it would stay packed.
		credit += wanted
		if credit < equals {
			return false
		}
		credit -= equals
		return true
	})
	t.Evicted += uint64(before - t.len)
	return true
}

func (t *Table) dropDrained(worth Worth) {
	t.drop(func(e *Entry) bool { return worth(e) == Drained })
}

// drop removes the unwanted entries and closes the gaps, in one pass.
func (t *Table) drop(unwanted func(*Entry) bool) {
	if t.len == 0 {
		return
	}
	// Start after a free slot, so that every run of entries is met from its beginning.
	i := slices.IndexFunc(t.entries, func(e Entry) bool { return e.meta == 0 })
	gap := false
	for range t.entries {
		i = t.next(i)
		switch e := &t.entries[i]; {
		case e.meta == 0:
			gap = false
		case unwanted(e):
			*e, gap = Entry{}, true
			t.len--
		case gap:
			moved := *e
			*e = Entry{}
			t.put(&moved)
		}
	}
}

func (t *Table) put(e *Entry) {
	i := home(e.Key.Hash(), len(t.entries))
	for t.entries[i].meta != 0 {
		i = t.next(i)
	}
	t.entries[i] = *e
}

func (t *Table) rehash(slots int) {
	old := t.entries
	t.entries = make([]Entry, slots)
	for i := range old {
		if old[i].meta != 0 {
			t.put(&old[i])
		}
	}
}
