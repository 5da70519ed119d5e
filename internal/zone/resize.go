package zone

import (
	"math"
	"math/bits"
	"math/rand/v2"
	"slices"
	"unsafe"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// Open must come before the zone's first claim. While several zones have a state open, as
// during a reload, it has the largest of their sizes, so a reload that fails loses nothing.
func (z *Zone) Open(now clock.Time) {
	z.resizing.Lock()
	defer z.resizing.Unlock()
	z.users[z] = struct{}{}
	z.resize(now)
}

// Close undoes Open. The zone stays usable, for requests that are still in flight.
func (z *Zone) Close(now clock.Time) {
	z.resizing.Lock()
	defer z.resizing.Unlock()
	delete(z.users, z)
	z.resize(now)
}

// shardCount returns how many shards suit a size. Smaller shards would fill unevenly and leave a
// long log too little room, and so many would not stay in the processor's cache. Larger ones would
// hold their locks too long when they drop keys.
func shardCount(size int64) int {
	count := min(max(size/(512<<10), 4), 64)
	count = min(max(count, size>>20), 1024)
	return 1 << (bits.Len64(uint64(count)) - 1)
}

// shardShape is how each shard uses its share of the zone's size, in bytes.
type shardShape struct {
	table.Shape
	share int
}

// resize makes the state what a fresh one of the largest open zone would be, with the keys that fit.
func (s *State) resize(now clock.Time) {
	var largest *Zone
	shape := shardShape{Shape: table.Shape{Logs: true}}
	for z := range s.users {
		if largest == nil || z.Size > largest.Size {
			largest = z
		}
		shape.Logs = shape.Logs && s.Kind == Window && z.Window.Mode != algo.ModeFixed
		shape.KeepCounts = shape.KeepCounts || z.IsQuota()
	}
	if largest == nil {
		return
	}
	count := shardCount(largest.Size)
	shape.share = max(int(largest.Size/int64(count))-int(unsafe.Sizeof(shard{})), 2<<10)
	shape.Size = shape.share
	if largest.Named {
		shape.Size -= shape.share / namesShare
	}
	s.shape = shape

	list := s.shards.Load()
	if len(*list) != count {
		s.shards.Store(nil) // requests now wait in locate
		list = s.moveKeys(*list, count, now)
	}
	for i := range *list {
		if sh := (*list)[i].Load(); sh != nil {
			sh.Lock()
			sh.Resize(shape.Shape, largest.worth(sh, now))
			sh.names.share = shape.share
			largest.fitNames(sh, now)
			sh.Unlock()
		}
	}
	s.shards.Store(list)
	s.changed.Store(true)
}

// moveKeys retires the old shards, and returns count new ones of unbounded size with all that they held.
func (s *State) moveKeys(old shardList, count int, now clock.Time) *shardList {
	list := newShardList(count)
	shardOf := func(key *table.Key) *shard {
		return list.obtain(key.Hash(), shardShape{Shape: table.Shape{Size: math.MaxInt}})
	}
	for i := range old {
		if sh := old[i].Swap(nil); sh != nil {
			sh.Lock()
			sh.retired = true
			sh.moveTo(shardOf, s.Kind, now)
			sh.Unlock()
		}
	}
	for i := range *list {
		if sh := (*list)[i].Load(); sh != nil {
			sh.unsaved = true // it may have been given changes
		}
	}
	return list
}

func (sh *shard) moveTo(shardOf func(*table.Key) *shard, kind Kind, now clock.Time) {
	for _, e := range shuffled(slices.Collect(sh.All())) {
		to := shardOf(&e.Key)
		if to.Crowded() {
			to.MakeRoom(func(*table.Entry) int64 { return table.Pinned })
		}
		to.Copy(&sh.Table, e)
		switch {
		case e.Kind() == table.Ban && e.Until() > now:
			to.bans++
		case e.Kind() == table.Pending, e.Kind() == table.Use && kind == Conn:
			to.inFlight += e.Count()
		}
	}
	for key, name := range sh.names.byKey {
		shardOf(&key).names.put(key, name)
	}
	for _, key := range sh.names.added {
		to := shardOf(&key)
		to.names.added = append(to.names.added, key)
	}
	for _, key := range sh.undone {
		to := shardOf(&key)
		to.undone = append(to.undone, key)
	}
	for key, q := range sh.queues {
		shardOf(&key).addQueue(key, q)
	}

	to := shardOf(&table.Key{}) // statistics are only ever added up, so any shard will do
	for result, count := range sh.results {
		to.results[result] += count
	}
	to.delayed += sh.delayed
	to.Evicted += sh.Evicted
	to.Coarsened += sh.Coarsened
	sh.Table, sh.names = table.Table{}, names{} // requests in flight still point to the shard
}

// shuffled prepares entries for another table. In their own table's order they would pile up at
// one end of a table that is still growing.
func shuffled(entries []*table.Entry) []*table.Entry {
	rand.Shuffle(len(entries), func(i, j int) { entries[i], entries[j] = entries[j], entries[i] })
	return entries
}
