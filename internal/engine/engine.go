// Package engine compiles rules and takes requests through them. There is one request path, which
// starts at Block.Enter. All that it needs from outside is an Env, so the same code serves a live
// site, explain and replay.
package engine

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddylimits/caddy-limits/internal/caddycompat"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// Engine holds what all of one config's rules share: zones, variables, lists and the global rules.
type Engine struct {
	Env
	Variables variables.Set
	Lists     AccessFiles
	// Servers has the hooks on Caddy's servers.
	Servers caddycompat.Servers
	// Global is the rules that every site inherits.
	Global *Scope
	// Tally is nil unless the config has a dashboard.
	Tally        *Tally
	NeverBlocked NeverBlocked
	// LongestBlock is the longest duration in any block=.
	LongestBlock clock.Duration

	// globalAccess is the global block's access lines, and warned has the warnings given so far.
	globalAccess []config.Rule
	warned       map[string]bool

	outboundScopes []*Scope
	families       Families
	logger         *zap.Logger
	zones          map[string]*Zone
	keys           map[keyID]*variables.Key
	floods         map[string]*zone.Zone // limit_flood's counts, by their IDs
	zoneStates     *caddy.UsagePool
	nearPercent    int64
	hasStore       bool
	// offersPlaceholders is set if the config may read {limits.NAME}. Offering them allocates.
	offersPlaceholders bool
	// recordsStatus is set if it may read $status that way, for which the response must be watched.
	recordsStatus bool
	// effectsAnywhere is worked out when a line first needs it.
	effectsAnywhere *caddycompat.Effects
}

// New returns an engine with no rules. zoneStates carries each zone's counts from one config to
// the next. Call Close whether or not the config loads.
func New(env Env, families Families, zoneStates *caddy.UsagePool, logger *zap.Logger) *Engine {
	return &Engine{
		Env: env, families: families, logger: logger, zoneStates: zoneStates,
		zones: map[string]*Zone{}, keys: map[keyID]*variables.Key{}, floods: map[string]*zone.Zone{},
	}
}

// CompileGlobal compiles the global block. It must come before any other rules.
func (e *Engine) CompileGlobal(ctx caddy.Context, global *config.Global) (err error) {
	e.nearPercent, e.hasStore = cmp.Or(global.NearPercent, 80), global.Store != nil
	if e.nearPercent < 1 || e.nearPercent > 100 {
		return errors.New("near_percent must be from 1 to 100")
	}
	e.offersPlaceholders = caddycompat.MayReadPlaceholders(ctx, placeholderPrefix)
	e.Variables = variables.Set{
		ServerName: new(caddycompat.SiteNames).Of,
		Now:        func() time.Time { return e.Now().Add(clock.Skew()).Std() },
	}
	lookups, err := e.openGeoIP2(global)
	if err != nil {
		return err
	}
	if err := e.Variables.Define(global.Geos, global.Maps, global.Splits, lookups...); err != nil {
		return err
	}
	e.recordsStatus = e.offersPlaceholders && (e.Variables.DefinitionsReadResponse() || caddycompat.MayReadPlaceholders(ctx, placeholderPrefix+"status"))
	if err := global.CheckZoneNames(); err != nil {
		return err
	}
	for _, declared := range global.Zones {
		if err := e.declareGlobal(declared); err != nil {
			return err
		}
	}
	c := e.Compiler(ctx)
	if e.Global, err = c.Scope(global.Rules, config.InGlobal, &Scope{Settings: defaultSettings}); err != nil {
		return err
	}
	e.globalAccess = accessLinesOf(global.Rules)
	c.warnOfLikelyMistakes(global.Rules, nil)
	return e.checkZonePlaceholders(caddycompat.HTTPConfig(ctx))
}

// Zones returns the config's zones, sorted by name.
func (e *Engine) Zones() []*Zone {
	return slices.SortedFunc(maps.Values(e.zones), func(a, b *Zone) int { return cmp.Compare(a.Name, b.Name) })
}

// Zone returns the zone with a name, or nil.
func (e *Engine) Zone(name string) *Zone { return e.zones[name] }

// everyZone returns the declared zones and those in which limit_flood counts.
func (e *Engine) everyZone() []*zone.Zone {
	all := slices.Collect(maps.Values(e.floods))
	for _, z := range e.zones {
		all = append(all, &z.Zone)
	}
	return all
}

// Open readies the zones. It must come after all rules are compiled, and before the first request.
func (e *Engine) Open() {
	for _, z := range e.everyZone() {
		z.Open(e.Now())
	}
}

// Close gives up the config's hold on its zones. They stay usable for requests still in flight.
func (e *Engine) Close() {
	for _, z := range e.everyZone() {
		z.Close(e.Now())
		_, _ = e.zoneStates.Delete(z.ID) // fails only where a destructor does, and a state has none
	}
}
