package limits

import (
	"maps"
	"os"
	"slices"
	"time"

	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/topkeys"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// breakerStates are in order of gravity.
var breakerStates = []string{"closed", "half-open", "open"}

// status sums up a started app. It looks at no key and does not ask the store.
func (a *App) status() status.Server {
	server := status.Server{
		Zones: []status.Zone{}, Denied: denied.Load(), Waiting: waiting.Load(),
		Connections: status.Connections{OverTotal: overTotal.Load(), OverPerAddress: overPerAddress.Load()},
		Lists:       a.lists.status(), Upstreams: a.upstreamStates(),
	}
	for _, z := range a.observer.zones {
		server.Zones = append(server.Zones, z.status())
	}
	if a.store != nil {
		stats := a.store.ledger().Stats()
		server.Store = &status.Store{
			Up: stats.Up, Calls: stats.Commands, Errors: stats.Errors, Fallbacks: stats.Fallbacks,
			LatencySeconds: stats.LatencySum / float64(max(1, stats.LatencyCount)),
		}
	}
	return server
}

func (z *liveZone) status() status.Zone {
	stats, limit := z.Stats(), string(z.declared.Rate)
	if z.Kind == zone.Window {
		limit = string(z.declared.Limit) + " per " + z.declared.Window
	}
	return status.Zone{
		Name: z.Name, Type: z.Kind.String(), Key: z.declared.Key, Limit: limit, Shared: z.Shared,
		Counts: namedCounts(stats.Results), DelaySeconds: stats.Delayed.Seconds(),
		Keys: stats.Entries, Capacity: stats.Capacity, Bytes: stats.Bytes, Size: z.Size,
		Evicted: stats.Evicted, Coarsened: stats.Coarsened, InFlight: stats.InFlight, Queued: stats.Queued,
	}
}

func namedCounts(counts topkeys.Counts) status.Counts {
	return status.Counts{Passed: counts[zone.Passed], Limited: status.Limited{
		Delayed: counts[zone.Delayed], Rejected: counts[zone.Rejected],
		DelayedDryRun: counts[zone.DelayedDryRun], RejectedDryRun: counts[zone.RejectedDryRun],
	}}
}

func (f *accessFiles) status() []status.List {
	lists := []status.List{}
	for _, path := range slices.Sorted(maps.Keys(f.live)) {
		// Reading an old file again does not make it young, and neither does a version that was refused.
		written := f.live[path].LoadedAt()
		if info, err := os.Stat(path); err == nil && info.ModTime().Before(written) {
			written = info.ModTime()
		}
		lists = append(lists, status.List{File: path, Entries: f.live[path].Len(), AgeSeconds: time.Since(written).Seconds()})
	}
	return lists
}

// upstreamStates lists each upstream once, in the worst state that any transport sees it in.
func (a *App) upstreamStates() []status.Upstream {
	byAddress := map[string]status.Upstream{}
	for _, list := range a.upstreams {
		for _, seen := range list() {
			address := variables.Plain(seen.Address) // a client may have chosen it
			upstream := byAddress[address]
			upstream.Address, upstream.Pauses = address, max(upstream.Pauses, seen.Pauses) // each transport sees them all
			upstream.LongestPauseSeconds = max(upstream.LongestPauseSeconds, seen.LongestPause.Seconds())
			if slices.Index(breakerStates, seen.Breaker) > slices.Index(breakerStates, upstream.Breaker) {
				upstream.Breaker = seen.Breaker
			}
			byAddress[address] = upstream
		}
	}
	upstreams := []status.Upstream{}
	for _, address := range slices.Sorted(maps.Keys(byAddress)) {
		upstreams = append(upstreams, byAddress[address])
	}
	return upstreams
}
