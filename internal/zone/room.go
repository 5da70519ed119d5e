package zone

import (
	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// entry finds or adds an entry. It returns nil if entries that cannot be dropped fill the shard.
// Adding one may move or drop the shard's other entries.
func (z *Zone) entry(at position, key *table.Key, kind table.Kind, now clock.Time) *table.Entry {
	if e := at.find(key, kind); e != nil {
		return e
	}
	if !z.hasRoom(at.shard, now) {
		return nil
	}
	return at.shard.Insert(at.hash, key, kind)
}

// hasRoom makes room for another entry, and reports whether it could.
func (z *Zone) hasRoom(sh *shard, now clock.Time) bool {
	if !sh.Crowded() {
		return true
	}
	// Slots in use are never dropped, so a shard that holds nothing else need not be searched.
	if z.Kind == Conn && sh.bans == 0 && sh.Len() >= sh.Cap() {
		return false
	}
	made := sh.MakeRoom(z.worth(sh, now))
	z.fitNames(sh, now)
	return made
}

// A full zone drops entries in this order: remembered limits, counts, grants.
const (
	// A count's worth is its whole requests, then whether it was refused, then its fraction of a request.
	worthPerRequest = 1 << 22
	refusedWorth    = 1 << 21
	grantWorth      = 1 << 60
)

// worth ranks the entries of a shard.
func (z *Zone) worth(sh *shard, now clock.Time) table.Worth {
	return func(e *table.Entry) int64 {
		var worth int64
		switch e.Kind() {
		case table.Use:
			if z.Kind == Conn {
				return table.Pinned
			}
			used := z.used(sh, e, z.slowestRate(), now) + z.previousInLog(sh, e, now).Level()
			worth = worthOfUse(used, e.Has(table.Refused))
		case table.Pending:
			return table.Pinned
		case table.Ban:
			if e.Until() > now {
				return table.Pinned
			}
		case table.Previous:
			worth = worthOfUse(z.amount(e, now).Level(), false)
		case table.Grant:
			if z.amount(e, now) > 0 {
				return grantWorth
			}
		case table.Limit:
			worth = min(int64(z.amount(e, now)), worthPerRequest-1)
		}
		if worth == 0 && e.Has(table.Unsaved) { // the saved file has yet to learn that it is empty
			return 1
		}
		return worth
	}
}

// worthOfUse ranks keys by the requests that they have used, rounded up. Among equals a refused key
// stays longest: with no burst, an abuser has used no more than each key of a flood.
func worthOfUse(used algo.Level, refused bool) int64 {
	if used == 0 {
		return table.Drained
	}
	worth := int64((used-1).Requests()+1)*worthPerRequest + int64((used-1)%algo.Request)
	if refused {
		worth += refusedWorth
	}
	return worth
}
