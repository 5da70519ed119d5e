// Package topkeys finds the keys that are limited most, in fixed memory.
//
// It is the Space-Saving algorithm, split by hash into groups with a lock each. A new key takes
// the place of its group's lowest-ranked key and starts from that rank, so a key with more than a
// sixteenth of its group's requests is always kept. Only requests since a key took its place are
// reported: a count is never too high, and it is exact until a group overflows.
package topkeys

import (
	"cmp"
	"slices"
	"sync"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

const (
	groups, ways = 16, 16

	// LongestText is how many bytes of a key's text are kept.
	LongestText = 120
)

// Counts are requests by what became of them.
type Counts [zone.ResultCount]uint64

// Add adds other to the counts.
func (c *Counts) Add(other Counts) {
	for result, count := range other {
		c[result] += count
	}
}

// Rejected returns the requests that were refused, or would have been but for a dry run.
func (c Counts) Rejected() uint64 { return c[zone.Rejected] + c[zone.RejectedDryRun] }

// Delayed returns the requests that were delayed, or would have been but for a dry run.
func (c Counts) Delayed() uint64 { return c[zone.Delayed] + c[zone.DelayedDryRun] }

// Entry is what is known of one key.
type Entry struct {
	Key    table.Key
	Counts Counts
	// Limit is the limit that the key last met.
	Limit algo.Cost
	// Text is the start of what a digest stands for, and Cut is set if that is not all of it.
	Text string
	Cut  bool
}

// Sketch counts keys. The zero value is empty. It is safe for concurrent use.
type Sketch struct{ groups [groups]group }

type group struct {
	sync.Mutex
	used  int
	keys  [ways]table.Key
	ranks [ways]uint64
	slots [ways]slot
}

type slot struct {
	counts Counts
	limit  algo.Cost
	length int // of the whole text
	text   [LongestText]byte
}

func (s *Sketch) lock(key table.Key) (g *group, index int) {
	g = &s.groups[key.Hash()%groups]
	g.Lock()
	return g, slices.Index(g.keys[:g.used], key)
}

// Add counts a request, and reports whether its key is new to the sketch. It never allocates.
func (s *Sketch) Add(key table.Key, result zone.Result, limit algo.Cost) (isNew bool) {
	g, i := s.lock(key)
	isNew = i < 0
	if isNew {
		if g.used < ways {
			i = g.used
			g.used, g.ranks[i] = i+1, 0
		} else {
			i = slices.Index(g.ranks[:], slices.Min(g.ranks[:]))
		}
		g.keys[i], g.slots[i].counts, g.slots[i].length = key, Counts{}, 0
	}
	g.ranks[i]++
	g.slots[i].counts[result]++
	g.slots[i].limit = limit
	g.Unlock()
	return isNew
}

// Name notes the text that a key stands for. It never allocates.
func (s *Sketch) Name(key table.Key, text []byte) {
	g, i := s.lock(key)
	if i >= 0 {
		copy(g.slots[i].text[:], text)
		g.slots[i].length = len(text)
	}
	g.Unlock()
}

// Drain empties the sketch and returns what it held.
func (s *Sketch) Drain() (entries []Entry) {
	for n := range s.groups {
		g := &s.groups[n]
		g.Lock()
		for i := range g.used {
			slot := &g.slots[i]
			text := string(slot.text[:min(slot.length, LongestText)])
			entries = append(entries, Entry{g.keys[i], slot.counts, slot.limit, text, slot.length > LongestText})
		}
		g.used = 0
		g.Unlock()
	}
	return entries
}

// Merge adds up lists, given oldest first, and returns at most so many keys, the most limited first.
func Merge(most int, lists ...[]Entry) []Entry {
	var merged []Entry
	places := map[table.Key]int{}
	for _, entry := range slices.Concat(lists...) {
		i, seen := places[entry.Key]
		if !seen {
			places[entry.Key], merged = len(merged), append(merged, entry)
			continue
		}
		entry.Counts.Add(merged[i].Counts)
		if entry.Text == "" {
			entry.Text, entry.Cut = merged[i].Text, merged[i].Cut
		}
		merged[i] = entry
	}
	slices.SortFunc(merged, func(a, b Entry) int {
		return cmp.Or(cmp.Compare(b.Counts.Rejected(), a.Counts.Rejected()),
			cmp.Compare(b.Counts.Delayed(), a.Counts.Delayed()), slices.Compare(a.Key[:], b.Key[:]))
	})
	return slices.Clone(merged[:min(most, len(merged))]) // lets the rest be collected
}
