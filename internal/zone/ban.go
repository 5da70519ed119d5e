package zone

import (
	"errors"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// ErrTooManyBans is the error of a ban that does not fit.
var ErrTooManyBans = errors.New("bans already take half of the zone; give it a larger size")

// banLeft returns how long the key's ban still lasts; 0 or less means that it has none.
func (s *State) banLeft(at position, key *table.Key, now clock.Time) clock.Duration {
	if now >= s.LastBanEnd() {
		return 0
	}
	if e := at.find(key, table.Ban); e != nil {
		return e.Until().Sub(now)
	}
	return 0
}

// ban sets when the key's ban ends, and reports whether there was room. Bans are never dropped,
// so they may take only half of a shard: a flood of them must not shut out new clients.
func (z *Zone) ban(at position, key *table.Key, now, until clock.Time) bool {
	sh := at.shard
	e := at.find(key, table.Ban)
	if e == nil && until <= now {
		return true
	}
	if e == nil || e.Until() <= now {
		if sh.bans >= sh.Cap()/2 && !sh.recountBans(now) {
			return false
		}
		if e = z.entry(at, key, table.Ban, now); e == nil {
			return false
		}
		sh.bans++
	}
	e.SetUntil(until)
	z.touch(sh, e)
	z.bannedUntil.Raise(until)
	return true
}

// recountBans forgets the bans that have ended, at most once a second, and reports whether
// that made room for another.
func (sh *shard) recountBans(now clock.Time) bool {
	if second := now.Truncate(clock.Second); second != sh.recounted {
		sh.recounted, sh.bans = second, 0
		for e := range sh.All() {
			if e.Kind() == table.Ban && e.Until() > now {
				sh.bans++
			}
		}
	}
	return sh.bans < sh.Cap()/2
}

// Ban implements Ledger.
func (Local) Ban(now clock.Time, z *Zone, key table.Key, duration clock.Duration) error {
	at := z.lock(&key)
	defer at.shard.Unlock()
	if duration == 0 && z.banLeft(at, &key, now) > 0 {
		z.noteUndone(at.shard, key)
	}
	if !z.ban(at, &key, now, now.Add(duration)) {
		return ErrTooManyBans
	}
	return nil
}
