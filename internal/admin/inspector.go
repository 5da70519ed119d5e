package admin

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/history"
	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/topkeys"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// mostSharedKeys bounds how many of a shared zone's keys one inspector reads from the store.
const mostSharedKeys = 20_000

var errTooManySharedKeys = errors.New("the store holds more keys than are read at once")

// zoneInspector looks at the keys of one zone.
type zoneInspector struct {
	runtime *app.Runtime
	zone    *engine.Zone
	history *history.History
	// inHistory has the keys that were limited or near their limit in the last day, with their texts and limits.
	inHistory map[table.Key]topkeys.Entry
	// fixedLimit is the limit that all of the zone's lines give, or 0.
	fixedLimit algo.Cost
	// listedLimits are the present limits of the secret keys that a map lists. Only top needs them.
	listedLimits map[table.Key]algo.Cost
}

func inspect(runtime *app.Runtime, z *engine.Zone) zoneInspector {
	s := zoneInspector{runtime: runtime, zone: z, history: runtime.Observer.History(z), inHistory: map[table.Key]topkeys.Entry{}, fixedLimit: z.FixedLimit()}
	for _, period := range []history.Period{history.Day, history.Hour} {
		_, entries := s.history.Read(history.Now(), period)
		for _, entry := range entries {
			s.inHistory[entry.Key] = entry
		}
	}
	return s
}

// each passes on the keys that have used something or are banned. take must be quick. An error says
// why some were left out.
func (s zoneInspector) each(take func(zone.Usage)) error {
	if s.zone.Shared {
		return s.eachShared(take)
	}
	for usage := range s.zone.Usages(clock.Now()) {
		take(usage)
	}
	return nil
}

func (s zoneInspector) eachShared(take func(zone.Usage)) error {
	seen := map[table.Key]bool{}
	complete, err := s.runtime.Store.Usages(clock.Now(), &s.zone.Zone, mostSharedKeys, func(usage zone.Usage) {
		seen[usage.Key] = true
		take(usage)
	})
	if complete {
		return nil
	}
	// The store gives keys in no order, but those that matter most have probably come to this node too.
	for usage := range s.zone.Usages(clock.Now()) {
		if !seen[usage.Key] {
			take(usage)
		}
	}
	return fmt.Errorf("%w; the rest are as this node last saw them", cmp.Or(err, errTooManySharedKeys))
}

// localUsage returns what this node knows of a key, without asking a store.
func (s zoneInspector) localUsage(key table.Key) zone.Usage {
	usage, _ := zone.Local{}.Inspect(clock.Now(), &s.zone.Zone, key) // only a store can fail
	return usage
}

// textOf returns the whole text of a key that is no address, or "" if that is secret or unknown.
func (s zoneInspector) textOf(usage zone.Usage) string {
	if _, isAddress := usage.Key.Address(); !isAddress && !usage.Key.IsDigest() {
		return usage.Key.String()
	}
	if entry := s.inHistory[usage.Key]; usage.Name == "" && !entry.Cut {
		return entry.Text
	}
	return usage.Name
}

func (s zoneInspector) name(usage zone.Usage) status.Name {
	name := status.Name{Key: s.zone.Key.Spell(usage.Key)}
	if usage.Name != "" {
		name.Text = variables.Plain(usage.Name)
	} else if entry := s.inHistory[usage.Key]; entry.Text != "" {
		name.Text, name.Cut = variables.Plain(entry.Text), entry.Cut
	}
	return name
}

// limit returns the key's limit with its grant, or 0 if that is unknown. Where the limit depends on
// more than the key, it is the one that the key last met.
func (s zoneInspector) limit(usage zone.Usage) int64 {
	limit := cmp.Or(s.zone.Limit, usage.Limit, s.fixedLimit)
	if limit == 0 {
		limit = s.inHistory[usage.Key].Limit
	}
	if s.zone.Tiered {
		if text := s.textOf(usage); text != "" {
			if present, known := s.zone.LimitOfKey(text); known {
				return int64(present + usage.Granted)
			}
		} else if present, known := s.listedLimits[usage.Key]; known {
			return int64(present + usage.Granted)
		}
	}
	if limit == 0 {
		return 0
	}
	return int64(limit + usage.Granted)
}

// nearness returns how much of a window's limit the key has used, or 0 if it is not near it.
func (s zoneInspector) nearness(usage zone.Usage) float64 {
	return s.nearnessTo(s.limit(usage), usage.Used)
}

func (s zoneInspector) nearnessTo(limit int64, used float64) float64 {
	if s.zone.Kind != zone.Window || limit == 0 || used*100 < float64(limit*s.zone.NearPercent) {
		return 0
	}
	return used / float64(limit)
}

func (s zoneInspector) describe(usage zone.Usage, limit int64) status.Key {
	key := status.Key{
		Name: s.name(usage), Used: usage.Used, Limit: limit, Granted: int64(usage.Granted), Previous: int64(usage.Previous),
		ResetSeconds: math.Ceil(usage.Reset.Seconds()), BanSeconds: math.Ceil(usage.BanLeft.Seconds()),
		Near: s.nearnessTo(limit, usage.Used) > 0, Over: usage.Refused,
	}
	if limit > 0 {
		key.Remaining = new(max(0, limit-int64(math.Ceil(usage.Used))))
		// A grant or a larger plan ends the refusals at once, though the key is still near its limit.
		if s.zone.Kind == zone.Window && *key.Remaining > 0 && (usage.Granted > 0 || limit > int64(usage.Limit) && s.zone.Tiered) {
			key.Over = false
		}
	}
	return key
}

// detail returns all that is known of a key.
func (s zoneInspector) detail(target subject) (status.Detail, error) {
	key := target.key
	usage, err := s.runtime.Engine.Ledger.Inspect(clock.Now(), &s.zone.Zone, key)
	usage.Key = key
	limit := s.limit(usage)
	if target.hasLimit {
		limit = int64(target.limit + usage.Granted)
	}
	detail := status.Detail{Zone: s.zone.Name, Key: s.describe(usage, limit)}
	_, entries := s.history.Read(history.Now(), history.Hour)
	if i := slices.IndexFunc(entries, func(entry topkeys.Entry) bool { return entry.Key == key }); i >= 0 {
		detail.LastHour = namedCounts(entries[i].Counts).Limited
	}
	return detail, err
}

// choose returns the first of the keys that the zone knows, or else the first.
func (s zoneInspector) choose(keys []table.Key) table.Key {
	if len(keys) == 1 {
		return keys[0]
	}
	return keys[max(0, slices.IndexFunc(keys, s.knows))]
}

func (s zoneInspector) knows(key table.Key) bool {
	if _, inHistory := s.inHistory[key]; inHistory {
		return true
	}
	_, isAddress := key.Address()
	if s.zone.Shared && s.zone.Key.Needs&variables.NeedsSecrecy != 0 && !isAddress && !key.IsDigest() {
		// To ask for this key by name would be to tell the store what may be a secret.
		held, _ := s.holds(key) // what cannot be read is not known
		return held
	}
	usage, err := s.runtime.Engine.Ledger.Inspect(clock.Now(), &s.zone.Zone, key)
	return err == nil && !usage.IsEmpty()
}

// holds looks for a text key in a shared zone without naming it to the store.
func (s zoneInspector) holds(key table.Key) (held bool, err error) {
	local := s.localUsage(key)
	if _, inHistory := s.inHistory[key]; inHistory || !local.IsEmpty() {
		return true, nil
	}
	if needs := s.zone.Key.Needs; needs&variables.NeedsSecrecy != 0 && needs&variables.NeedsLookup == 0 {
		return false, nil // all of its text is digested
	}
	err = s.each(func(usage zone.Usage) { held = held || usage.Key == key })
	return held, err
}
