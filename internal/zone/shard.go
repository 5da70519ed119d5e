package zone

import (
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// shard is a share of a zone's keys under its own lock. It is made when its first key comes, so an
// idle zone takes almost no memory, whatever its size.
type shard struct {
	shardData
	_ [(128 - unsafe.Sizeof(shardData{})%128) % 128]byte // aligns shards to cache lines
}

type shardData struct {
	// All that an ordinary request writes is in the first cache line. The rest stays in every core's cache.
	sync.Mutex
	results  [ResultCount]uint64
	delayed  clock.Duration
	inFlight algo.Cost // limit_conn slots taken, or limit_window requests pending

	order   uint64 // shards are locked in this order
	retired bool   // a resize has moved its keys elsewhere
	unsaved bool
	table.Table
	names     names
	bans      int         // no fewer than the bans in force
	recounted clock.Time  // the second in which bans was last made exact
	undone    []table.Key // reset or freed from a ban since the changes were last saved
	queues    map[table.Key]*queue
}

// shardList has a length that is a power of two. The low bits of a key's hash choose its shard.
type shardList []atomic.Pointer[shard]

func newShardList(length int) *shardList {
	list := make(shardList, length)
	return &list
}

func (l shardList) slot(hash uint64) *atomic.Pointer[shard] { return &l[hash&uint64(len(l)-1)] }

// obtain returns the shard for a hash, which it makes if there is none.
func (l shardList) obtain(hash uint64, shape shardShape) *shard {
	slot := l.slot(hash)
	if slot.Load() == nil {
		sh := new(shard)
		sh.order, sh.names.share = shardsMade.Add(1), shape.share
		sh.Resize(shape.Shape, nil)
		slot.CompareAndSwap(nil, sh)
	}
	return slot.Load()
}

var shardsMade atomic.Uint64

// position is where a key's entries are.
type position struct {
	shard *shard
	hash  uint64
}

func (at position) find(key *table.Key, kind table.Kind) *table.Entry {
	return at.shard.Find(at.hash, key, kind)
}

// locate finds the key's shard, which may be retired by the time it is locked. The caller must
// hold no shard's lock.
func (s *State) locate(key *table.Key) position {
	hash := key.Hash()
	if list := s.shards.Load(); list != nil {
		if sh := list.slot(hash).Load(); sh != nil {
			return position{sh, hash}
		}
	}
	s.resizing.RLock()
	defer s.resizing.RUnlock()
	return position{s.shards.Load().obtain(hash, s.shape), hash}
}

// lock locks the key's shard.
func (s *State) lock(key *table.Key) position {
	for {
		at := s.locate(key)
		at.shard.Lock()
		if !at.shard.retired {
			return at
		}
		at.shard.Unlock()
	}
}

// lockAll locks the shard of each claim that is not covered, in an order that all requests share.
// It appends them to locked, each once.
func lockAll(claims []Claim, locked []*shard) []*shard {
	for {
		for i := range claims {
			if c := &claims[i]; !c.Covered {
				c.position = c.Zone.locate(&c.Key)
				locked = insertInOrder(locked, c.position.shard)
			}
		}
		retired := false
		for _, sh := range locked {
			sh.Lock()
			retired = retired || sh.retired
		}
		if !retired {
			return locked
		}
		unlockAll(locked)
		locked = locked[:0]
	}
}

func insertInOrder(shards []*shard, sh *shard) []*shard {
	for i, other := range shards {
		if other == sh {
			return shards
		}
		if other.order > sh.order {
			return slices.Insert(shards, i, sh)
		}
	}
	return append(shards, sh)
}

func unlockAll(locked []*shard) {
	for _, sh := range locked {
		sh.Unlock()
	}
}

// eachShard calls visit with each shard, locked. visit must not locate a key.
func (s *State) eachShard(visit func(*shard)) {
	s.eachInPart(0, 1, func(sh *shard, _ func(*table.Key) bool) { visit(sh) })
}

// Parts returns a number of parts in which to go through the zone, each small enough to hold up no request for long.
func (s *State) Parts() int {
	s.resizing.RLock()
	defer s.resizing.RUnlock()
	return len(*s.shards.Load())
}

// eachInPart is eachShard for the shards that hold keys of one part, which inPart tells from their
// other keys. A key stays in its part even if the zone has been resized since Parts was called.
func (s *State) eachInPart(part, parts int, visit func(sh *shard, inPart func(*table.Key) bool)) {
	s.resizing.RLock()
	defer s.resizing.RUnlock()
	list := *s.shards.Load()
	inPart := func(key *table.Key) bool { return parts <= len(list) || key.Hash()%uint64(parts) == uint64(part) }
	for i := part % len(list); i < len(list); i += parts {
		if sh := list[i].Load(); sh != nil {
			sh.Lock()
			visit(sh, inPart)
			sh.Unlock()
		}
	}
}
