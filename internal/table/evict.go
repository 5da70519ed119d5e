package table

import (
	"math"
	"slices"
)

// Worth says how much an entry is worth keeping.
type Worth func(*Entry) int64

// The ends of the scale of Worth. Entries between them are dropped only from a full table.
const (
	Drained = 0
	Pinned  = math.MaxInt64
)

// evict drops the entries worth least, about a sixteenth of all, and reports whether there were any.
// It drops nothing if it sees one that has drained, since those must go first.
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
	slices.Sort(sample)
	if len(sample) == 0 || sample[0] == Drained {
		return false
	}
	rank := len(sample) / 16
	threshold := sample[rank]
	// Where many are worth just the threshold, only enough of them go to make up the share.
	first, _ := slices.BinarySearch(sample, threshold)
	end, _ := slices.BinarySearch(sample, threshold+1)
	wanted, equals, credit := rank+1-first, end-first, end-first
	before, drained := t.len-t.byKind[Limit], 0
	t.drop(func(e *Entry) bool {
		w := worth(e)
		if w == Drained && e.Kind() != Limit {
			drained++
		}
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
	t.Evicted += uint64(before - drained - (t.len - t.byKind[Limit]))
	t.flooded = drained == 0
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
			t.byKind[e.Kind()]--
			*e, gap = Entry{}, true
			t.len--
		case gap:
			moved := *e
			*e = Entry{}
			t.put(&moved)
		}
	}
}
