package zone

import (
	"slices"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

// A shared zone's state is this node's mirror of what the store knows. The node limits by it
// between reconciliations and while the store is down, and restores a store that has lost data from it.

// Declarations returns the open zones that have this state, with and without sync. During a reload
// there are two.
func (s *State) Declarations() (shared, local []*Zone) {
	s.resizing.RLock()
	defer s.resizing.RUnlock()
	for z := range s.users {
		if z.Shared {
			shared = append(shared, z)
		} else {
			local = append(local, z)
		}
	}
	return shared, local
}

// SlowestRate returns the lowest rate that the zone's requests have brought, rate among them
// unless it is 0.
func (z *Zone) SlowestRate(rate algo.Rate) algo.Rate {
	if z.Rate == 0 && rate != 0 {
		z.noteRate(rate)
	}
	return z.slowestRate()
}

// CountIn is Count for a claim in a decision with this outcome. earlier are the claims before it.
func (c *Claim) CountIn(earlier []Claim, outcome Outcome) {
	if (outcome == Admitted || c.Outcome == Refused) && !repeats(c, earlier, outcome) {
		c.Count()
	}
}

// StoreUsage is what a store had for a key when it judged a claim.
type StoreUsage struct {
	Used algo.Level
	// Latest is the time of a log's newest request.
	Latest    clock.Time
	BanLeft   clock.Duration
	Granted   algo.Cost
	GrantEnds clock.Time
	// Stale is set if the zone may know of later requests. Such an answer never lowers a count.
	Stale bool
}

// Mirror records a claim that a store judged, in a decision with this outcome. It sets the
// claim's onsets, and Held if Local must hear of the claim's end.
func (c *Claim) Mirror(now clock.Time, seen StoreUsage, earlier []Claim, outcome Outcome) {
	z := c.Zone
	c.position = z.lock(&c.Key)
	sh := c.position.shard
	defer sh.Unlock()

	if seen.BanLeft > 0 || (!seen.Stale && z.banLeft(c.position, &c.Key, now) > 0) {
		z.ban(c.position, &c.Key, now, now.Add(seen.BanLeft))
	}
	z.setGrant(c.position, &c.Key, seen.Granted, seen.GrantEnds, now)
	if e := c.position.find(&c.Key, table.Use); e != nil && seen.Stale {
		known := z.used(sh, e, c.Rate, now)
		if outcome == Admitted && !c.Tentative { // a later answer included this charge
			known -= c.Charge.Level()
		}
		seen.Used = max(seen.Used, known)
	}
	first := true
	for i := range earlier {
		first = first && (earlier[i].Covered || !c.SameKey(&earlier[i]))
	}
	if first && z.Kind != Conn {
		z.setUse(c.position, &c.Key, seen.Used, seen.Latest, now)
	}
	fits := outcome == Admitted && z.hasRoom(sh, now)
	c.entry = c.position.find(&c.Key, table.Use)
	switch ban, reset := c.Ban, c.Reset; {
	case fits:
		c.admit(now)
		c.Reset = reset
	case c.Outcome == Refused:
		c.Ban = 0 // the store has seen to it
		c.refuse(now)
		c.Ban = ban
	}
}

// ChargeUnjudged admits a claim whatever its key has used, and reports whether it now holds anything.
func (c *Claim) ChargeUnjudged(now clock.Time) bool {
	z := c.Zone
	c.position = z.lock(&c.Key)
	defer c.position.shard.Unlock()
	z.findUse(c.position, &c.Key, now) // this takes out the requests that no longer count
	if z.hasRoom(c.position.shard, now) {
		c.entry = c.position.find(&c.Key, table.Use)
		c.admit(now)
	}
	return c.Held
}

// setUse brings a key's use to what a store has. Requests that a log did not know of count from
// the latest one's time, so they expire late, never early.
func (z *Zone) setUse(at position, key *table.Key, used algo.Level, latest, now clock.Time) {
	sh, e := at.shard, z.findUse(at, key, now)
	if e == nil && used > 0 {
		e = z.entry(at, key, table.Use, now)
	}
	if e == nil {
		return
	}
	if z.Kind == Req {
		e.SetBucket(min(max(used, 0), algo.MaxCapacity*algo.Request), now)
		return
	}
	log := sh.Log(e)
	missing := used.Requests() - z.Window.Used(log, now)
	if missing > 0 {
		if z.Window.Mode != algo.ModeLog || latest < z.Window.Cutoff(now) {
			latest = now
		}
		others := Claim{Zone: z, Key: *key, position: at, entry: e}
		others.record(missing, min(latest, now))
	}
	for missing < 0 && log.Total > 0 {
		z.touch(sh, e)
		oldest := log.Stamps[0]
		missing += oldest.Count()
		if missing > 0 {
			sh.Update(e, log.Without(oldest.At(), oldest.Count()-missing))
		} else {
			log = sh.Expire(e, oldest.At().Add(1))
		}
	}
}

// SetGrant gives a key the grant that a store has.
func (z *Zone) SetGrant(now clock.Time, key table.Key, amount algo.Cost, until clock.Time) {
	at := z.lock(&key)
	defer at.shard.Unlock()
	z.setGrant(at, &key, amount, until, now)
}

func (z *Zone) setGrant(at position, key *table.Key, amount algo.Cost, until, now clock.Time) {
	if amount != z.granted(at, key, now) {
		z.setAmount(at, key, table.Grant, amount, until, now)
	}
}

// KeyState is all that a node or a store knows of a key.
type KeyState struct {
	// Level is what the key has used, and Stamps are a window's requests.
	Level  algo.Level
	Stamps []algo.Stamp
	// ChargedAt is about when the node last learnt of a request.
	ChargedAt, BannedUntil, GrantEnds clock.Time
	Previous, Granted, Limit          algo.Cost
	Name                              string
}

// Keys returns the keys that the zone has any entry for, some more than once.
func (s *State) Keys() (keys []table.Key) {
	s.eachShard(func(sh *shard) {
		for e := range sh.All() {
			if e.Kind() != table.Limit {
				keys = append(keys, e.Key)
			}
		}
	})
	return keys
}

// KeyState returns a copy of what the zone knows of a key.
func (z *Zone) KeyState(now clock.Time, key table.Key) KeyState {
	at := z.lock(&key)
	defer at.shard.Unlock()
	return z.keyState(at, &key, now)
}

func (z *Zone) keyState(at position, key *table.Key, now clock.Time) KeyState {
	usage := z.usage(at, key, now)
	state := KeyState{Previous: usage.Previous, Granted: usage.Granted, Limit: usage.Limit, Name: usage.Name}
	if usage.BanLeft > 0 {
		state.BannedUntil = now.Add(usage.BanLeft)
	}
	if usage.Granted > 0 {
		_, state.GrantEnds = at.find(key, table.Grant).Amount()
	}
	e := at.find(key, table.Use)
	if e == nil || z.Kind == Conn {
		return state
	}
	state.Level = z.used(at.shard, e, z.slowestRate(), now)
	if z.Kind == Req {
		_, age := e.Bucket(now)
		state.ChargedAt = now.Add(-age)
	} else if log := at.shard.Log(e); log.Total > 0 {
		state.ChargedAt = log.Stamps[len(log.Stamps)-1].At()
		state.Stamps = slices.Clone(log.Since(z.Window.Cutoff(now)).Stamps)
	}
	return state
}

// SetMirror replaces a key's count and grant with a store's.
func (z *Zone) SetMirror(now clock.Time, key table.Key, state KeyState) {
	at := z.lock(&key)
	defer at.shard.Unlock()
	z.setMirror(at, &key, &state, now)
}

func (z *Zone) setMirror(at position, key *table.Key, state *KeyState, now clock.Time) {
	if z.Kind == Req {
		z.setUse(at, key, state.Level, now, now)
		return
	}
	z.findUse(at, key, now) // this keeps the count of a window that has just ended
	current := algo.Log{Stamps: state.Stamps}.Since(z.Window.Cutoff(now))
	z.putStamps(at, &Record{Key: *key, Stamps: current.Stamps}, now)
	z.setGrant(at, key, state.Granted, state.GrantEnds, now)
}

// AddCopy gives a zone that has lost sync what a store has for a key. known is what the key had used
// here when the copying began, so what it has used since stays on top.
func (z *Zone) AddCopy(now clock.Time, key table.Key, known algo.Level, state KeyState) {
	at := z.lock(&key)
	here := z.keyState(at, &key, now)
	if z.Kind != Conn && state.Level > known {
		since := max(0, here.Level-known)
		state.Level += since
		state.Stamps = append(state.Stamps, algo.NewStamp(now, since.Requests()))
		z.setMirror(at, &key, &state, now)
	}
	if state.Granted > here.Granted {
		z.setGrant(at, &key, state.Granted, state.GrantEnds, now)
	}
	if state.Previous > here.Previous {
		z.findUse(at, &key, now)
		z.setPrevious(at, &key, state.Previous, now)
	}
	if z.Tiered && here.Limit == 0 && state.Limit > 0 {
		z.setAmount(at, &key, table.Limit, state.Limit, now.Add(2*z.Window.Length), now)
	}
	if state.BannedUntil > max(now, here.BannedUntil) {
		z.ban(at, &key, now, state.BannedUntil)
	}
	at.shard.Unlock()
	Local{}.Name(now, z, key, state.Name)
}
