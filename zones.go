package limits

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/suggest"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// zoneStates carries each zone's *zone.State from one config to the next, by the zone's ID.
var zoneStates = caddy.NewUsagePool()

var zoneKinds = map[string]zone.Kind{"req": zone.Req, "window": zone.Window, "conn": zone.Conn}

// liveZone is a declared zone, ready for requests.
type liveZone struct {
	zone.Zone
	declared config.Zone
	global   bool
	key      *variables.Key
	// tier gives the rate or the limit, where that is a variable.
	tier     *variables.Template
	nameVar  any // the name, ready to be a Caddy variable
	reporter *reporter
	view     zoneView
}

func (a *App) declareGlobal(declared config.Zone) error {
	if earlier := a.zones[declared.Name]; earlier != nil {
		return declared.At.Errorf("zone %q is already declared at %s", declared.Name, earlier.declared.At)
	}
	z, err := a.declare(declared)
	if err != nil {
		return declared.At.Errorf("limit_%s_zone: %w", declared.Type, err)
	}
	z.global = true
	return nil
}

// declare returns the zone that a declaration stands for, making it unless an equal one has.
func (a *App) declare(declared config.Zone) (*liveZone, error) {
	if err := declared.Check(); err != nil {
		return nil, err
	}
	if declared.Key = variables.ExpandShorthands(declared.Key); declared.Key == "" {
		declared.Key = "$binary_remote_addr"
		declared.IPv6Prefix = cmp.Or(declared.IPv6Prefix, int64(variables.DefaultGrouping.IPv6))
	}
	declared.Rate = config.Value(variables.ExpandShorthands(string(declared.Rate)))
	declared.Limit = config.Value(variables.ExpandShorthands(string(declared.Limit)))
	if earlier := a.zones[declared.Name]; earlier != nil {
		if !earlier.declared.Equal(declared) {
			return nil, fmt.Errorf("zone %q is declared differently at %s; make the two equal, or give one another name "+
				"(a zone with no key= has ipv6_prefix=64)", declared.Name, earlier.declared.At)
		}
		return earlier, nil
	}
	if declared.Sync && a.Store == nil {
		return nil, fmt.Errorf("zone %q has sync, so the global limits block needs a line such as: store redis://127.0.0.1:6379", declared.Name)
	}
	z, err := a.compileZone(declared)
	if err != nil {
		return nil, err
	}
	state, _ := zoneStates.LoadOrStore(z.ID, zone.NewState(zoneKinds[declared.Type], z.Size))
	z.State = state.(*zone.State)
	a.zones[z.Name] = z
	return z, nil
}

func (a *App) compileZone(declared config.Zone) (_ *liveZone, err error) {
	z := &liveZone{declared: declared, nameVar: declared.Name, reporter: newReporter(a.logger.With(zap.String("zone", declared.Name))), Zone: zone.Zone{
		Name:        declared.Name,
		ID:          zoneID(declared),
		Size:        cmp.Or(declared.Size, config.DefaultZoneSize),
		NearPercent: a.NearPercent,
		Shared:      declared.Sync,
		SyncEvery:   clock.FromStd(time.Duration(declared.SyncEvery)),
	}}
	grouping := variables.Grouping{IPv4: int(declared.IPv4Prefix), IPv6: int(declared.IPv6Prefix)}
	if z.key, err = a.variables.CompileKey(declared.Key, grouping); err != nil {
		return nil, err
	}
	z.Rate, _ = config.Rate(declared.Rate)
	limit, _ := config.Whole(declared.Limit)
	z.Limit = algo.Cost(limit)
	if tier := cmp.Or(declared.Rate, declared.Limit); tier.Varies() {
		if z.tier, err = a.variables.Compile(string(tier)); err != nil {
			return nil, err
		}
	}
	if declared.Type == "window" {
		if z.Window, err = declared.Shape(); z.Window.Calendar != nil {
			z.Window.Calendar.Skew = clock.Skew
		}
	}
	return z, err
}

// zoneID is part of the format of saved quotas and of a store's keys: it must never change.
func zoneID(declared config.Zone) string {
	digest := sha256.Sum256(fmt.Appendf(nil, "%s/%d/%d", declared.Key, declared.IPv4Prefix, declared.IPv6Prefix))
	return fmt.Sprintf("%s:%s:%x", declared.Type, declared.Name, digest[:4])
}

// release gives up the config's hold on the zone's state, which stays usable.
func (z *liveZone) release(now clock.Time) {
	z.Close(now)
	_, _ = zoneStates.Delete(z.ID) // fails only where a destructor does, and a state has none
}

// zoneFor returns the zone that a line declares or names.
func (c *compiler) zoneFor(use config.Use, kind zone.Kind, at nginx.Position) (*liveZone, error) {
	if use.Declare != nil {
		declared := use.Declared(kind.String(), at)
		declared.Key = cmp.Or(declared.Key, c.defaultKey)
		return c.app.declare(declared)
	}
	z := c.app.zones[use.Zone]
	if z != nil && !z.global {
		return nil, fmt.Errorf("zone %q is declared in place at %s, which serves only lines that say the same; "+
			"repeat its parameters here, or give the global limits block a limit_%s_zone line", use.Zone, z.declared.At, kind)
	}
	if z == nil {
		example := [...]string{zone.Req: "rate=10r/s", zone.Window: "limit=600 window=1m", zone.Conn: "key=" + cmp.Or(c.defaultKey, "$binary_remote_addr")}[kind]
		names := slices.DeleteFunc(slices.Collect(maps.Keys(c.app.zones)), func(name string) bool { return !c.app.zones[name].global })
		return nil, fmt.Errorf("zone %q is not declared in the global limits block%s", use.Zone, cmp.Or(suggest.Hint(use.Zone, names),
			fmt.Sprintf("; add a limit_%s_zone line there, or declare it on this line with %s", kind, example)))
	}
	if z.Kind != kind {
		return nil, fmt.Errorf("zone %q is a limit_%s_zone, declared at %s", use.Zone, z.Kind, z.declared.At)
	}
	return z, nil
}
