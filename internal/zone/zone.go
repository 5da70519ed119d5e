// Package zone decides what a key may do. It joins the algorithms to the table, and owns the locking.
//
// A Zone is one configuration's view of a State, which outlives reloads. A request makes a Claim
// on each zone that limits it, and a Ledger judges the claims. The time is always a parameter.
package zone

import (
	"math"
	"sync"
	"sync/atomic"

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
	// SizeIsDefault is set if the config leaves the size to us.
	SizeIsDefault bool
	// Rate is a limit_req zone's rate, or 0 if each request brings its own.
	Rate   algo.Rate
	Window algo.Window
	// Limit is a limit_window zone's limit, or 0 if each request brings its own.
	Limit algo.Cost
	// Tiered zones remember the limit that each key last met.
	Tiered bool
	// Named zones remember the text behind keys that are digests, where that is no secret.
	Named bool
	// NearPercent is how much of its limit a key must use to be near it; 0 is never.
	NearPercent int64
	// Shared zones are judged by a store. SyncEvery is 0 where it judges every request.
	Shared    bool
	SyncEvery clock.Duration
	// SavingIsOptional is set if it is no fault that the saved file cannot be had.
	SavingIsOptional bool
	// OnLoss, if set, is told how many saved counts the zone has dropped for lack of room.
	OnLoss func(counts uint64)
}

// ShortestQuota is the shortest window whose counts are saved.
const ShortestQuota = 3600 * clock.Second

// IsQuota reports whether the zone's window is long enough for its counts to be saved.
func (z *Zone) IsQuota() bool { return z.Kind == Window && z.Window.Length >= ShortestQuota }

// State is what a zone remembers. It is safe for concurrent use.
type State struct {
	Kind Kind
	// shards is nil while a resize moves the keys to new ones.
	shards atomic.Pointer[shardList]

	// No ban or grant lasts longer than these, so most requests need not look for one.
	bannedUntil, grantedUntil clock.AtomicTime

	slowest atomic.Int64 // the lowest rate that any request brought
	waiting atomic.Int64 // requests in this zone's queues
	origin  atomic.Uint32
	tracked atomic.Bool // changes are marked for saving
	changed atomic.Bool // some shard has such a change

	// resizing guards the fields below. It is held for reading to add a shard or to go through
	// the shards, and must not be taken while a shard is locked.
	resizing sync.RWMutex
	users    map[*Zone]struct{}
	shape    shardShape
}

// NewState returns an empty state for a zone of the given size.
func NewState(kind Kind, size int64) *State {
	s := &State{Kind: kind, users: map[*Zone]struct{}{}}
	s.shards.Store(newShardList(shardCount(size)))
	s.slowest.Store(math.MaxInt64)
	return s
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

func (s *State) noteRate(rate algo.Rate) {
	for old := s.slowest.Load(); int64(rate) < old && !s.slowest.CompareAndSwap(old, int64(rate)); {
		old = s.slowest.Load()
	}
}

// used reads a key's entry of kind Use.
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
