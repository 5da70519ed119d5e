package zone

import (
	"errors"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// Besides its count, a key of a window zone may have a grant, the limit that it last met, and its
// count in the previous calendar window. Each is an entry with an amount and an end.

// The errors of Grant.
var (
	ErrNoWindow = errors.New("only a limit_window zone takes grants")
	ErrNoRoom   = errors.New("the zone is full; give it a larger size")
)

// amount reads an entry of one of those kinds. It is 0 for nil, and for an entry that is out of date.
func (z *Zone) amount(e *table.Entry, now clock.Time) algo.Cost {
	if e == nil {
		return 0
	}
	amount, until := e.Amount()
	current := now < until
	if e.Kind() == table.Previous {
		current = z.endsPreviousWindow(until, now)
	}
	if !current {
		return 0
	}
	return amount
}

// endsPreviousWindow allows for the boundary to have moved since, with the wall clock or with tz=.
func (z *Zone) endsPreviousWindow(until, now clock.Time) bool {
	if z.Window.Calendar == nil {
		return false
	}
	const halfADay = 12 * 3600 * clock.Second
	_, end := z.Window.Calendar.Previous(now)
	return max(until.Sub(end), end.Sub(until)) < halfADay
}

// setAmount reports whether there was room.
func (z *Zone) setAmount(at position, key *table.Key, kind table.Kind, amount algo.Cost, until, now clock.Time) bool {
	e := z.entry(at, key, kind, now)
	if e == nil {
		return false
	}
	e.SetAmount(amount, until)
	z.touch(at.shard, e)
	if kind == table.Grant {
		z.grantedUntil.Raise(until)
	}
	return true
}

func (z *Zone) granted(at position, key *table.Key, now clock.Time) algo.Cost {
	if now >= z.grantedUntil.Load() {
		return 0
	}
	return z.amount(at.find(key, table.Grant), now)
}

// Grant implements Ledger.
func (Local) Grant(now clock.Time, z *Zone, key table.Key, amount algo.Cost) error {
	if z.Kind != Window {
		return ErrNoWindow
	}
	until := now.Add(z.Window.Length)
	if z.Window.Mode != algo.ModeLog {
		_, until = z.Window.Bounds(now)
	}
	at := z.lock(&key)
	defer at.shard.Unlock()
	sum := min(max(z.granted(at, &key, now)+amount, 0), algo.MaxLimit)
	if !z.setAmount(at, &key, table.Grant, sum, until, now) {
		return ErrNoRoom
	}
	return nil
}

// noteLimit remembers the claim's limit for as long as its request can count. The entry is given
// twice that time, so that most requests need not change it.
func (c *Claim) noteLimit(now clock.Time) {
	z := c.Zone
	if e := c.position.find(&c.Key, table.Limit); e != nil {
		if limit, until := e.Amount(); limit == c.Limit && until >= now.Add(z.Window.Length) {
			return
		}
	}
	z.setAmount(c.position, &c.Key, table.Limit, c.Limit, now.Add(2*z.Window.Length), now)
}

// previousInLog returns what a key's entry of kind Use still holds of the previous calendar window.
// The count stays there until the key's first request of the new window.
func (z *Zone) previousInLog(sh *shard, e *table.Entry, now clock.Time) algo.Cost {
	if e == nil || z.Window.Calendar == nil {
		return 0
	}
	start, end := z.Window.Calendar.Previous(now)
	log := sh.Log(e).Since(start)
	return log.Total - log.Since(end).Total
}

// previous returns what the key used in the previous calendar window.
func (z *Zone) previous(at position, key *table.Key, now clock.Time) algo.Cost {
	return z.amount(at.find(key, table.Previous), now) + z.previousInLog(at.shard, at.find(key, table.Use), now)
}

// setPrevious stores the key's count in the previous calendar window.
func (z *Zone) setPrevious(at position, key *table.Key, count algo.Cost, now clock.Time) {
	_, end := z.Window.Calendar.Previous(now)
	z.setAmount(at, key, table.Previous, min(max(count, 0), algo.MaxCount), end, now)
}

// findUse returns the key's entry of kind Use, or nil. In a window zone it first takes out the
// requests that no longer count, and keeps those of the previous calendar window apart.
func (z *Zone) findUse(at position, key *table.Key, now clock.Time) *table.Entry {
	e := at.find(key, table.Use)
	if e == nil || z.Kind != Window {
		return e
	}
	if z.previousInLog(at.shard, e, now) > 0 {
		z.setPrevious(at, key, z.previous(at, key, now), now)
		if e = at.find(key, table.Use); e == nil {
			return nil
		}
		z.touch(at.shard, e)
	}
	at.shard.Expire(e, z.Window.Cutoff(now))
	return e
}
