package table

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
)

// A log of one stamp lives in its entry. A longer one has a block of the table's arena, a power
// of two long, and its entry says where. Blocks are cut from the arena's end; when that runs
// out, the live ones are copied to a new arena.

const (
	stampSize    = len(algo.Stamp{})
	longestLog   = 1 << 15
	longestArena = 1 << 27 // an entry has no more bits for its block's start
	// With fewer stamps, a steady client's requests would be pushed forward faster than they expire.
	coarsestLog = 8
)

// block is a log's place in the arena. Its stamps are arena[start+head:][:len].
type block struct{ start, cap, head, len int }

func (e *Entry) block() block {
	n := e.number()
	return block{start: int(n >> 36), cap: 1 << (n >> 32 & 15), head: int(n >> 16 & 0xffff), len: int(n & 0xffff)}
}

func (e *Entry) setBlock(b block, total algo.Cost) {
	n := int64(b.start)<<36 | int64(bits.Len(uint(b.cap))-1)<<32 | int64(b.head)<<16 | int64(b.len)
	e.value[0] = algo.NewStamp(clock.Time(n), total)
	e.Set(spilled)
}

// Log reads the entry as a log. The stamps are the table's own.
func (t *Table) Log(e *Entry) algo.Log {
	total := e.value[0].Count()
	switch {
	case e.Has(spilled):
		b := e.block()
		return algo.Log{Stamps: t.arena[b.start+b.head:][:b.len], Total: total}
	case total > 0:
		return algo.Log{Stamps: e.value[:], Total: total}
	}
	return algo.Log{}
}

// Expire forgets the stamps before cutoff and returns the rest.
func (t *Table) Expire(e *Entry, cutoff clock.Time) algo.Log {
	whole := t.Log(e)
	log := whole.Since(cutoff)
	if expired := len(whole.Stamps) - len(log.Stamps); expired > 0 {
		t.shorten(e, expired, log)
		return t.Log(e)
	}
	return log
}

// Update stores a log that was got from the entry and changed in place without growing.
func (t *Table) Update(e *Entry, log algo.Log) { t.shorten(e, 0, log) }

// shorten keeps log, which starts skip stamps into the entry's present one.
func (t *Table) shorten(e *Entry, skip int, log algo.Log) {
	if len(log.Stamps) > 1 {
		b := e.block()
		b.head, b.len = b.head+skip, len(log.Stamps)
		e.setBlock(b, log.Total)
		return
	}
	var only algo.Stamp
	if len(log.Stamps) == 1 {
		only = log.Stamps[0]
	}
	e.value[0] = only
	e.Clear(spilled)
}

// Merge adds count requests to the entry's newest stamp, if it has one.
func (t *Table) Merge(e *Entry, at clock.Time, count algo.Cost) {
	log := t.Log(e)
	if len(log.Stamps) == 0 {
		e.value[0] = algo.NewStamp(at, count)
		return
	}
	last := &log.Stamps[len(log.Stamps)-1]
	*last = algo.NewStamp(max(at, last.At()), last.Count()+count)
	log.Total += count
	t.Update(e, log)
}

// Append adds a stamp, later than the others, to the entry's log. To make room it may forget
// any log's stamps before cutoff, then coarsen the longest logs, and then forget other logs.
func (t *Table) Append(e *Entry, at clock.Time, count algo.Cost, cutoff clock.Time) {
	if e.value[0].Count() == 0 || !t.extend(e, cutoff) {
		t.Merge(e, at, count)
		return
	}
	b := e.block()
	t.arena[b.start+b.head+b.len] = algo.NewStamp(at, count)
	b.len++
	e.setBlock(b, e.value[0].Count()+count)
}

// extend tries to give the entry a block with room for one more stamp.
func (t *Table) extend(e *Entry, cutoff clock.Time) bool {
	b := block{cap: 1, len: 1}
	if e.Has(spilled) {
		b = e.block()
	}
	if b.head+b.len < b.cap {
		return true
	}
	if b.len > b.cap*7/8 {
		longer := 2 * b.cap
		if longer <= min(longestLog, t.arenaRoom()/2) {
			if longer > cap(t.arena)-len(t.arena) {
				t.compact(cutoff, longer, e)
			}
			if longer <= cap(t.arena)-len(t.arena) {
				t.move(e, t.Log(e), longer)
				return true
			}
		}
		t.Coarsened++
		if !e.Has(spilled) || e.block().cap < 4 {
			return false
		}
		b = e.block()
	}
	// Slide the stamps to the front of their block.
	log := t.Log(e)
	if b.len > b.cap*7/8 {
		log = log.Coarsen(b.cap * 3 / 4)
	}
	b.head, b.len = 0, copy(t.arena[b.start:], log.Stamps)
	e.setBlock(b, log.Total)
	return true
}

// move copies a log to a new block at the arena's end.
func (t *Table) move(e *Entry, log algo.Log, capacity int) {
	start := len(t.arena)
	t.arena = t.arena[:start+capacity]
	e.setBlock(block{start: start, cap: capacity, len: copy(t.arena[start:], log.Stamps)}, log.Total)
}

// copyLog gives the entry a copy of a log from another table, growing the arena to hold it.
func (t *Table) copyLog(e *Entry, log algo.Log) {
	capacity := 1 << bits.Len(uint(len(log.Stamps)-1))
	if len(t.arena)+capacity > longestArena {
		t.Update(e, log.Coarsen(1))
		t.Coarsened++
		return
	}
	t.arena = slices.Grow(t.arena, capacity)
	t.move(e, log, capacity)
}

// giveUpBlock frees the entry's part of the arena, by merging or forgetting its log.
func (t *Table) giveUpBlock(e *Entry) {
	if t.shape.KeepCounts {
		t.Update(e, t.Log(e).Coarsen(1))
		t.Coarsened++
	} else {
		t.Update(e, algo.Log{})
		t.Evicted++
	}
}

func (t *Table) arenaRoom() int { return max(0, t.shape.Size-len(t.entries)*entrySize) / stampSize }

func (t *Table) fitArena() {
	if cap(t.arena) > t.arenaRoom() {
		t.compact(0, 0, nil)
	}
}

// compact copies the live logs to a new arena. A quarter of the room stays free, to pay for the
// copying. If the logs do not fit in the rest, the longest are halved until they do, and past the
// coarsest useful length the least used give up their blocks, never spare.
func (t *Table) compact(cutoff clock.Time, wanted int, spare *Entry) {
	var logs []*Entry
	for e := range t.All() {
		if e.Has(spilled) && len(t.Expire(e, cutoff).Stamps) > 1 {
			logs = append(logs, e)
		}
	}
	room, longest := t.arenaRoom(), longestLog
	blockFor := func(e *Entry) int { return min(longest, 1<<bits.Len(uint(e.block().len-1))) }
	var needed int
	for ; ; longest /= 2 {
		needed = 0
		most := 0
		for _, e := range logs {
			needed, most = needed+blockFor(e), max(most, blockFor(e))
		}
		longest = max(most, coarsestLog)
		if needed <= room*3/4 || longest == coarsestLog {
			break
		}
	}
	if needed > room*3/4 {
		slices.SortFunc(logs, func(a, b *Entry) int {
			return cmp.Or(cmp.Compare(a.value[0].Count(), b.value[0].Count()), cmp.Compare(Flags(a.meta)&Refused, Flags(b.meta)&Refused))
		})
		for _, e := range logs {
			if e != spare && needed > room*3/4 {
				needed -= blockFor(e)
				t.giveUpBlock(e)
			}
		}
	}

	old := Table{arena: t.arena}
	t.arena = make([]algo.Stamp, 0, max(needed, min(room, 2*(needed+wanted)+len(t.entries)/8)))
	for _, e := range logs {
		if !e.Has(spilled) {
			continue
		}
		log := old.Log(e)
		if len(log.Stamps) > longest {
			log = log.Coarsen(longest)
			t.Coarsened++
		}
		if len(log.Stamps) > 1 {
			t.move(e, log, 1<<bits.Len(uint(len(log.Stamps)-1)))
		} else {
			t.Update(e, log)
		}
	}
}
