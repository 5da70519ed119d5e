// Package zone decides what a key may do. It joins the algorithms to the table, and owns the locking.
//
// A Zone is one configuration's view of a State, which outlives reloads. A request makes a Claim
// on each zone that limits it, and a Ledger judges the claims. Times are microseconds on one
// steady clock, and always a parameter.
package zone

import (
	"math"
	"math/bits"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// Kind is the directive family that a zone serves.
type Kind uint8

// The kinds of zone.
const (
	Req Kind = iota
	Window
	Conn
)

// String returns the word in the middle of the kind's directive names.
func (k Kind) String() string { return [...]string{"req", "window", "conn"}[k] }

// Zone is a zone as one configuration declares it.
type Zone struct {
	*State
	Name string
	// ID names the zone's state in memory, in the saved file and in a store. It is printable, holds
	// no secret, and changes only with the zone's name, kind or key.
	ID   string
	Size int64
	// Rate is a limit_req zone's rate, or 0 if each request brings its own.
	Rate   algo.Rate
	Window algo.Window
	// Limit is a limit_window zone's limit, or 0 if each request brings its own.
	Limit algo.Cost
	// NearPercent is how much of its limit a key must use to be near it; 0 is never.
	NearPercent int64
	// Shared zones are judged by a store. SyncEvery is 0 where it judges every request.
	Shared    bool
	SyncEvery clock.Duration
}

// State is what a zone remembers. It is safe for concurrent use.
type State struct {
	Kind   Kind
	shards []shard
	order  uint64 // states are locked in this order

	bannedUntil clock.AtomicTime // no ban lasts longer, so most requests need not look for one
	slowest     atomic.Int64     // the lowest rate that any request brought
	waiting     atomic.Int64     // requests standing in this zone's queues
	tracked     atomic.Bool      // changes are marked for saving

	usersMu sync.Mutex
	users   map[*Zone]struct{}
}

// shard is a slice of a zone's keys under its own lock.
type shard struct {
	shardData
	_ [(128 - unsafe.Sizeof(shardData{})%128) % 128]byte // keeps neighbours off its cache lines
}

type shardData struct {
	sync.Mutex
	results [ResultCount]uint64
	table.Table
	delayed   clock.Duration // microseconds
	inFlight  algo.Cost      // limit_conn slots taken, or limit_window requests pending
	bans      int            // no fewer than the bans in force
	recounted clock.Time     // about the second in which bans was last made exact
	unsaved   bool
	undone    []table.Key // reset or freed from a ban since the last export
	queues    map[table.Key]*queue
}

var states atomic.Uint64

// NewState returns an empty state, with as many shards as suit the size.
func NewState(kind Kind, size int64) *State {
	// Smaller shards would fill unevenly, and leave a long log too little room.
	const smallest, fewest, most = 128 << 10, 4, 1024
	shards := 1 << (bits.Len64(uint64(min(max(size/smallest, fewest), most))) - 1)
	s := &State{Kind: kind, shards: make([]shard, shards), order: states.Add(1), users: map[*Zone]struct{}{}}
	s.slowest.Store(math.MaxInt64)
	return s
}

// Open must come before the zone's first claim. While several zones have a state open, as
// during a reload, it has the largest of their sizes, so a reload that fails loses nothing.
func (z *Zone) Open(now clock.Time) {
	z.usersMu.Lock()
	defer z.usersMu.Unlock()
	z.users[z] = struct{}{}
	z.resize(now)
}

// Close undoes Open. The zone stays usable, for requests that are still in flight.
func (z *Zone) Close(now clock.Time) {
	z.usersMu.Lock()
	defer z.usersMu.Unlock()
	delete(z.users, z)
	z.resize(now)
}

func (s *State) resize(now clock.Time) {
	var largest *Zone
	logs := true
	for z := range s.users {
		if largest == nil || z.Size > largest.Size {
			largest = z
		}
		logs = logs && s.Kind == Window && z.Window.Mode != algo.ModeFixed
	}
	if largest == nil {
		return
	}
	share := int(largest.Size/int64(len(s.shards))) - int(unsafe.Sizeof(shard{}))
	for sh := range s.lockedShards {
		sh.Resize(max(share, 2<<10), logs, largest.worth(sh, now))
	}
}

func (s *State) lockedShards(yield func(*shard) bool) {
	for i := range s.shards {
		sh := &s.shards[i]
		sh.Lock()
		more := yield(sh)
		sh.Unlock()
		if !more {
			return
		}
	}
}

// position is where a key's entries are.
type position struct {
	shard *shard
	hash  uint64
}

func (s *State) locate(key *table.Key) position {
	hash := key.Hash()
	return position{&s.shards[hash&uint64(len(s.shards)-1)], hash}
}

// entry finds or adds an entry. It returns nil if entries that cannot be dropped fill the shard.
func (z *Zone) entry(at position, key *table.Key, kind table.Kind, now clock.Time) *table.Entry {
	if e := at.shard.Find(at.hash, key, kind); e != nil {
		return e
	}
	if !z.hasRoom(at.shard, now) {
		return nil
	}
	return at.shard.Insert(at.hash, key, kind)
}

func (z *Zone) hasRoom(sh *shard, now clock.Time) bool {
	if !sh.Crowded() {
		return true
	}
	// Looking through a shard that only slots in use fill would find nothing.
	if z.Kind == Conn && sh.bans == 0 && sh.Len() >= sh.Cap() {
		return false
	}
	return sh.MakeRoom(z.worth(sh, now))
}

// worth ranks entries for a full zone. A key that has been refused outranks those that have not:
// with no burst, an abuser has used no more than each key of a flood.
func (z *Zone) worth(sh *shard, now clock.Time) table.Worth {
	const refusedBonus = 1 << 60
	return func(e *table.Entry) int64 {
		var worth int64
		switch {
		case e.Kind() == table.Ban && e.Until() > now, e.Kind() == table.Pending, e.Kind() == table.Use && z.Kind == Conn:
			return table.Pinned
		case e.Kind() == table.Use:
			worth = int64(z.used(sh, e, z.slowestRate(), now))
		}
		if worth > 0 && e.Has(table.Refused) {
			return worth + refusedBonus
		}
		if worth == 0 && e.Has(table.Unsaved) { // a reset that the saved file has yet to learn of
			return 1
		}
		return worth
	}
}

// slowestRate is a rate at which no key of the zone seems emptier than it is.
func (z *Zone) slowestRate() algo.Rate {
	if z.Rate != 0 {
		return z.Rate
	}
	if slowest := z.slowest.Load(); slowest != math.MaxInt64 {
		return algo.Rate(slowest)
	}
	return 1
}

// used reads a key's use.
func (z *Zone) used(sh *shard, e *table.Entry, rate algo.Rate, now clock.Time) algo.Level {
	switch z.Kind {
	case Req:
		return rate.Drain(e.Bucket(now))
	case Window:
		return z.Window.Used(sh.Log(e).Since(z.Window.Cutoff(now)), now).Level()
	default:
		return e.Count().Level()
	}
}

// touch marks an entry for saving.
func (s *State) touch(sh *shard, e *table.Entry) {
	if s.tracked.Load() && (s.Kind == Window || e.Kind() == table.Ban) {
		e.Set(table.Unsaved)
		sh.unsaved = true
	}
}
