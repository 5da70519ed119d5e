package engine

import (
	"fmt"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/nginx"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// One page may bring hundreds of images and scripts at once, so the refusal of such a part counts
// for less. A flood that poses as one is still blocked, a moment later.
const (
	wholeRefusal algo.Cost = 10
	partOfAPage  algo.Cost = 1
)

// Flood is a compiled limit_flood line.
type Flood struct {
	Refusals int64
	Within   time.Duration
	// Block is nil for "limit_flood off".
	Block *Penalty
	At    nginx.Position
	// counts has each client's recent refusals on this node.
	counts *zone.Zone
}

// IsOn reports whether there is a line, and it is not "limit_flood off".
func (f *Flood) IsOn() bool { return f != nil && f.Block != nil }

// NewFlood returns a line that blocks a client once it has been refused so often within a time.
func (c *Compiler) NewFlood(refusals int64, within time.Duration, block *Penalty, at nginx.Position) *Flood {
	return &Flood{Refusals: refusals, Within: within, Block: block, At: at, counts: c.Engine.floodCounts(refusals, clock.FromStd(within))}
}

// floodCounts returns the zone of all limit_flood lines that have the same refusals=.
func (e *Engine) floodCounts(refusals int64, within clock.Duration) *zone.Zone {
	const slots = 20
	id := fmt.Sprintf("flood:%d/%d", refusals, within)
	if z := e.floods[id]; z != nil {
		return z
	}
	state, _ := e.zoneStates.LoadOrStore(id, zone.NewState(zone.Window, config.DefaultZoneSize))
	z := &zone.Zone{
		State: state.(*zone.State), ID: id, Size: config.DefaultZoneSize,
		Limit:  algo.Cost(refusals)*wholeRefusal - 1, // the refusal that does not fit completes the flood
		Window: algo.Window{Mode: algo.ModeLog, Length: within, Precision: within / slots},
	}
	e.floods[id] = z
	return z
}

// count counts the refusal of a request, and reports whether it completes a flood.
func (f *Flood) count(s *RequestState) bool {
	cost := wholeRefusal
	if use := s.HTTP.Header["Sec-Fetch-Dest"]; len(use) > 0 && use[0] != "document" {
		cost = partOfAPage
	}
	now, key := s.engine.Now(), table.AddressKey(blocklist.NetworkOf(s.Client()).Addr())
	s.floodClaim[0] = zone.Claim{Zone: f.counts, Key: key, Limit: f.counts.Limit, Cost: cost, Charge: cost}
	zone.Local{}.Decide(now, s.floodClaim[:])
	// A full zone refuses too, but with a level that is within the limit.
	flooded := s.floodClaim[0].Level > f.counts.Limit.Level()
	s.floodClaim[0] = zone.Claim{}
	if flooded {
		_ = zone.Local{}.Reset(now, f.counts, key) // only a store can fail
	}
	return flooded
}
