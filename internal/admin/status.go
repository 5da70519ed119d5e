package admin

import (
	"maps"
	"os"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/topkeys"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// breakerStates are in order of severity.
var breakerStates = []string{"closed", "half-open", "open"}

// serverStatus sums up a started config. It looks at no key and does not ask the store.
func serverStatus(runtime *app.Runtime) status.Server {
	process := runtime.Process
	server := status.Server{
		Zones: []status.Zone{}, Denied: process.Records.Denied.Load(), Waiting: int64(process.Waiting.Len()),
		Connections: status.Connections{OverTotal: process.Connections.OverTotal.Load(), OverPerAddress: process.Connections.OverPerAddress.Load()},
		Lists:       listStatuses(&runtime.Engine.Lists), Upstreams: mergeUpstreams(runtime.Upstreams()), Blocks: blockCounts(process),
	}
	server.UndeclaredProxy = runtime.Observer.UndeclaredProxy()
	for _, z := range runtime.Engine.Zones() {
		server.Zones = append(server.Zones, zoneStatus(runtime, z))
	}
	if runtime.Store != nil {
		stats := runtime.Store.Stats()
		server.Store = &status.Store{
			Up: stats.Up, Calls: stats.Commands, Errors: stats.Errors, Fallbacks: stats.Fallbacks,
			LatencySeconds: stats.LatencySum / float64(max(1, stats.LatencyCount)),
		}
	}
	return server
}

func zoneStatus(runtime *app.Runtime, z *engine.Zone) status.Zone {
	stats, limit := z.Stats(), string(z.Declared.Rate)
	if z.Kind == zone.Window {
		limit = string(z.Declared.Limit) + " per " + z.Declared.Window
	}
	if z.Shared {
		stats.Evicted += runtime.Store.Evicted(&z.Zone)
	}
	return status.Zone{
		Name: z.Name, Type: z.Kind.String(), Key: z.Declared.Key, Limit: limit, Shared: z.Shared,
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

func listStatuses(f *engine.AccessFiles) []status.List {
	lists := []status.List{}
	for _, list := range f.All() {
		if len(lists) > 0 && lists[len(lists)-1].File == list.Name {
			continue // a name labels a metric, so it appears once
		}
		// Reading an old file again does not make it young, and neither does a version that was refused.
		written := list.LoadedAt()
		if info, err := os.Stat(list.Path); err == nil && info.ModTime().Before(written) {
			written = info.ModTime()
		}
		shown := status.List{File: list.Name, Entries: list.Current().Len(), NotDownloaded: written.IsZero()}
		if !shown.NotDownloaded {
			shown.AgeSeconds = time.Since(written).Seconds()
		}
		if err := list.Failure(); err != nil {
			// It may quote a download, which must not steer a terminal.
			shown.Error = strings.Join(strings.FieldsFunc(strings.TrimPrefix(err.Error(), list.Name+": "), func(r rune) bool { return !unicode.IsPrint(r) }), " ")
		}
		lists = append(lists, shown)
	}
	return lists
}

// mergeUpstreams lists each upstream once, in the worst state that any transport sees it in.
func mergeUpstreams(all []status.Upstream) []status.Upstream {
	byAddress := map[string]status.Upstream{}
	for _, seen := range all {
		address := variables.Plain(seen.Address) // a client may have chosen it
		upstream := byAddress[address]
		upstream.Address, upstream.Pauses = address, max(upstream.Pauses, seen.Pauses) // each transport sees them all
		upstream.LongestPauseSeconds = max(upstream.LongestPauseSeconds, seen.LongestPauseSeconds)
		if slices.Index(breakerStates, seen.Breaker) > slices.Index(breakerStates, upstream.Breaker) {
			upstream.Breaker = seen.Breaker
		}
		byAddress[address] = upstream
	}
	upstreams := []status.Upstream{}
	for _, address := range slices.Sorted(maps.Keys(byAddress)) {
		upstreams = append(upstreams, byAddress[address])
	}
	return upstreams
}
