package zone

import (
	"cmp"
	"slices"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

const (
	// One part in so many of a named zone is kept for names. They may also use what the counts do not.
	namesShare = 8
	// nameOverhead is about what a map spends on an element, in bytes.
	nameOverhead = 80
)

// names holds the text behind a shard's digests.
type names struct {
	byKey map[table.Key]string
	bytes int
	share int         // the shard's size, for its table and its names together
	added []table.Key // since the changes were last saved
}

func (n *names) put(key table.Key, name string) {
	if n.byKey == nil {
		n.byKey = map[table.Key]string{}
	}
	if n.byKey[key] == "" {
		n.byKey[key] = name
		n.bytes += len(name) + nameOverhead
	}
}

// Name implements Ledger.
func (Local) Name(now clock.Time, z *Zone, key table.Key, name string) {
	at := z.lock(&key)
	defer at.shard.Unlock()
	if z.addName(at.shard, key, name, now) && z.tracked.Load() {
		at.shard.names.added = append(at.shard.names.added, key)
		z.markChanged(at.shard)
	}
}

// addName reports whether the name was new.
func (z *Zone) addName(sh *shard, key table.Key, name string, now clock.Time) bool {
	if !z.Named || name == "" || sh.names.byKey[key] != "" {
		return false
	}
	sh.names.put(key, name)
	z.fitNames(sh, now)
	return true
}

// fitNames drops names if the shard is above its size. It frees a quarter of their room, which pays for the pass.
func (z *Zone) fitNames(sh *shard, now clock.Time) {
	if room := sh.names.share - sh.Bytes(); sh.names.bytes > max(room, 0) {
		z.keepNames(sh, room*3/4, now)
	}
}

// keepNames keeps the names of the keys that are worth most, as far as room allows.
func (z *Zone) keepNames(sh *shard, room int, now clock.Time) {
	type ranked struct {
		key   table.Key
		name  string
		worth int64
	}
	all, worth := make([]ranked, 0, len(sh.names.byKey)), z.worth(sh, now)
	for key, name := range sh.names.byKey {
		at, r := position{sh, key.Hash()}, ranked{key: key, name: name}
		for _, kind := range [...]table.Kind{table.Use, table.Pending, table.Ban, table.Previous, table.Grant} {
			if e := at.find(&key, kind); e != nil {
				r.worth = max(r.worth, worth(e))
			}
		}
		all = append(all, r)
	}
	slices.SortFunc(all, func(a, b ranked) int { return cmp.Or(cmp.Compare(b.worth, a.worth), len(a.name)-len(b.name)) })
	sh.names.byKey, sh.names.bytes = nil, 0
	for _, r := range all {
		if r.worth != table.Drained && sh.names.bytes+len(r.name)+nameOverhead <= room {
			sh.names.put(r.key, r.name)
		} else if e := sh.Find(r.key.Hash(), &r.key, table.Use); e != nil {
			e.Clear(table.Named) // so that its next request brings the name again
		}
	}
}
