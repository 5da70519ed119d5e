package engine

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/suggest"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

var zoneKinds = map[string]zone.Kind{"req": zone.Req, "window": zone.Window, "conn": zone.Conn}

// Zone is a declared zone, ready for requests.
type Zone struct {
	zone.Zone
	Declared config.Zone
	Key      *variables.Key
	// Index numbers the config's zones from 0, so that others can keep their own state for each.
	Index int
	// LongestBan is the longest ban= of the zone's lines.
	LongestBan clock.Duration

	global bool
	// tier gives the rate or the limit, where that is a variable.
	tier *variables.Template
	// tierOfKey gives the same from a key's text, where that is all that it depends on.
	tierOfKey func(string) (string, bool)
	lines     []*Line
	nameVar   any // the name, ready to be a Caddy variable
}

func (e *Engine) declareGlobal(declared config.Zone) error {
	// limit_req_zone and limit_conn_zone are nginx's lines, so they keep its meaning for an empty key.
	z, err := e.declare(declared, declared.Type == "window")
	if err != nil {
		return declared.At.Errorf("limit_%s_zone: %w", declared.Type, err)
	}
	z.global = true
	return nil
}

// declare returns the zone that a declaration stands for, making it unless an equal one has.
// With countsMissing, a request that leaves out its key is counted by address unless the zone has empty=skip.
func (e *Engine) declare(declared config.Zone, countsMissing bool) (*Zone, error) {
	if err := declared.Check(); err != nil {
		return nil, err
	}
	declared.Key = variables.ExpandShorthands(declared.Key)
	if declared.Key == "" {
		declared.Key = "$binary_remote_addr"
		declared.IPv6Prefix = cmp.Or(declared.IPv6Prefix, int64(variables.DefaultGrouping.IPv6))
	}
	declared.Rate = config.Value(variables.ExpandShorthands(string(declared.Rate)))
	declared.Limit = config.Value(variables.ExpandShorthands(string(declared.Limit)))
	if earlier := e.zones[declared.Name]; earlier != nil {
		if !earlier.Declared.Equal(declared) {
			return nil, &config.RedeclaredError{First: earlier.Declared.At, Second: declared.At, Message: fmt.Sprintf(
				"zone %q is declared differently at %s; make the two equal, or give one another name "+
					"(a zone with no key= has ipv6_prefix=64)", declared.Name, earlier.Declared.At)}
		}
		if declared.Size == 0 { // which counts as equal to size=10m, but gives a quota more
			earlier.setSize(0)
		}
		return earlier, nil
	}
	if declared.Sync && !e.hasStore {
		return nil, fmt.Errorf("zone %q has sync, so the global limits block needs a line such as: store redis://127.0.0.1:6379", declared.Name)
	}
	z, err := e.compileZone(declared, countsMissing && declared.Empty == "")
	if err != nil {
		return nil, err
	}
	state, _ := e.zoneStates.LoadOrStore(z.ID, zone.NewState(zoneKinds[declared.Type], z.Size))
	z.State = state.(*zone.State)
	e.zones[z.Name] = z
	return z, nil
}

// keyID is all that a compiled key depends on. Zones that agree in it share one, so that a request
// works it out once.
type keyID struct {
	text          string
	grouping      variables.Grouping
	countsMissing bool
}

func (e *Engine) compileZone(declared config.Zone, countsMissing bool) (_ *Zone, err error) {
	z := &Zone{Declared: declared, Index: len(e.zones), nameVar: declared.Name, Zone: zone.Zone{
		Name:        declared.Name,
		ID:          zoneID(declared),
		NearPercent: e.nearPercent,
		Shared:      declared.Sync,
		SyncEvery:   clock.FromStd(time.Duration(declared.SyncEvery)),
	}}
	grouping := variables.Grouping{IPv4: int(declared.IPv4Prefix), IPv6: int(declared.IPv6Prefix)}
	key := keyID{declared.Key, grouping, countsMissing}
	if e.keys[key] == nil {
		if e.keys[key], err = e.Variables.CompileKey(key.text, key.grouping); err != nil {
			return nil, err
		}
		if countsMissing {
			e.keys[key].CountMissingByAddress()
		}
	}
	z.Key = e.keys[key]
	z.Rate, _ = config.Rate(declared.Rate)
	limit, _ := config.Whole(declared.Limit)
	z.Limit = algo.Cost(limit)
	if declared.Type == "window" {
		z.Window, err = declared.Shape()
		if z.Window.Calendar != nil {
			z.Window.Calendar.Skew = clock.Skew
		}
	}
	z.setSize(declared.Size)
	z.Named = z.Window.Length >= zone.ShortestQuota && z.Key.MayHaveNames()
	return z, cmp.Or(err, e.compileTier(z))
}

// setSize takes the written size, or 0.
func (z *Zone) setSize(written int64) {
	z.Size, z.SizeIsDefault = cmp.Or(written, config.DefaultZoneSize), written == 0
	if z.Window.Length >= zone.ShortestQuota {
		z.Size = cmp.Or(written, config.DefaultQuotaSize)
	}
}

// zoneID is part of the format of saved quotas and of a store's keys: it must never change.
func zoneID(declared config.Zone) string {
	digest := sha256.Sum256(fmt.Appendf(nil, "%s/%d/%d", declared.Key, declared.IPv4Prefix, declared.IPv6Prefix))
	return fmt.Sprintf("%s:%s:%x", declared.Type, declared.Name, digest[:4])
}

// zoneFor returns the zone that a line declares or names.
func (c *Compiler) zoneFor(use config.Use, kind zone.Kind, at nginx.Position) (*Zone, error) {
	defaultKey := ""
	if c.outbound {
		defaultKey = UpstreamKey
	}
	if use.Declare != nil {
		declared := use.Declared(kind.String(), at)
		declared.Key = cmp.Or(declared.Key, defaultKey)
		return c.Engine.declare(declared, true)
	}
	z := c.Engine.zones[use.Zone]
	if z != nil && !z.global {
		return nil, fmt.Errorf("zone %q is declared in place at %s, which serves only lines that say the same; "+
			"repeat its parameters here, or give the global limits block a limit_%s_zone line", use.Zone, z.Declared.At, kind)
	}
	if z == nil {
		example := [...]string{zone.Req: "rate=10r/s", zone.Window: "limit=600 window=1m", zone.Conn: "key=" + cmp.Or(defaultKey, "$binary_remote_addr ipv6_prefix=64")}[kind]
		names := slices.DeleteFunc(slices.Collect(maps.Keys(c.Engine.zones)), func(name string) bool { return !c.Engine.zones[name].global })
		return nil, fmt.Errorf("zone %q is not declared in the global limits block%s", use.Zone, cmp.Or(suggest.Hint(use.Zone, names),
			fmt.Sprintf("; add a limit_%s_zone line there, or declare it on this line with %s", kind, example)))
	}
	if z.Kind != kind {
		return nil, fmt.Errorf("zone %q is a limit_%s_zone, declared at %s", use.Zone, z.Kind, z.Declared.At)
	}
	return z, nil
}
