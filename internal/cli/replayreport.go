package cli

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/caddylimits/caddy-limits/internal/accesslog"
	"github.com/caddylimits/caddy-limits/internal/replay"
	"github.com/caddylimits/caddy-limits/internal/variables"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func (r *replayer) report(summary accesslog.Summary) *replay.Report {
	report := &replay.Report{
		Counts: r.counts, Denied: r.denials, Zones: []replay.Zone{},
		Unreadable: summary.Unreadable, FirstUnreadable: summary.FirstUnreadable, Notes: r.notes(summary),
	}
	if r.counts.Requests > 0 {
		report.From, report.To = r.first.Std().UTC(), r.now.Std().UTC()
	}
	for _, z := range r.engine.Zones() {
		report.Zones = append(report.Zones, cmp.Or(r.tallies[z], replay.NewTally()).Report(&z.Zone, z.Key.Spell))
	}
	return report
}

// noteList is the notes of a report.
type noteList []string

func (n *noteList) addIf(applies bool, format string, args ...any) {
	if applies {
		*n = append(*n, fmt.Sprintf(format, args...))
	}
}

func (r *replayer) notes(summary accesslog.Summary) []string {
	notes := noteList{}
	note := notes.addIf
	note(r.untrusted.count > 0, "%d requests were counted under the address that they came from, such as %s, and not under their X-Forwarded-For. "+
		"If that is your balancer, list it in trusted_proxies static.", r.untrusted.count, r.untrusted.first)
	note(r.unforwarded.count > 0, "%d requests were counted under a trusted proxy's own address, such as %s, as the log has no forwarded address for them.",
		r.unforwarded.count, r.unforwarded.first)
	note(summary.WholeSeconds, "The log has whole seconds, and tells no order within a second. "+
		"Each second's requests were taken to arrive at once, so rates above 1r/s may refuse and delay more here than they would.")
	note(summary.AssumedUnit != 0, "The log does not say the unit of its durations. By their sizes they were taken as %s; --duration-format says otherwise.",
		map[time.Duration]string{time.Millisecond: "milliseconds", time.Nanosecond: "nanoseconds"}[summary.AssumedUnit])
	for _, name := range slices.Sorted(maps.Keys(r.engine.Variables.Headers)) {
		note(!r.headersSeen[name], "The config reads the %s header, which the log does not have. Every request was replayed without it.", name)
	}
	for _, z := range r.engine.Zones() {
		name := z.Name
		note(z.Kind == zone.Conn && summary.NoDurations, "Zone %s saw no overlap among the requests that were logged with no duration.", name)
		note(z.Kind == zone.Conn && !summary.NoDurations && summary.WholeSeconds, "Zone %s saw durations rounded down to whole seconds, as the log's times are.", name)
		note(z.Key.Needs&variables.NeedsUpstream != 0, "Zone %s limits requests to upstreams, which are not replayed.", name)
		note(z.Shared, "Zone %s is shared; give the logs of all nodes together.", name)
		note(z.Stats().Coarsened > 0, "Zone %s merged logs for want of room, and may have refused early.", name)
		note(z.Stats().Evicted > 0, "Zone %s was full and dropped %d live keys.", name, z.Stats().Evicted)
	}
	note(r.blocksBegun > 0, "%d blocks would have begun. They shut out %d later requests, which count as rejected.", r.blocksBegun, r.blockedRequests)
	note(r.firstFault != "", "Some requests were refused because a limit could not be worked out. The first: %s", r.firstFault)
	note(r.late > 0, "%d requests were more than %d lines out of order, and were judged late.", r.late, accesslog.Window)
	return append(notes, r.leftOut(summary)...)
}

// leftOut tells of the lines that were read but not replayed.
func (r *replayer) leftOut(summary accesslog.Summary) (notes noteList) {
	notes.addIf(r.noSite.count > 0, "%d requests were left out, as no site of this config takes their host and scheme. The first was for %s.", r.noSite.count, r.noSite.first)
	notes.addIf(r.noPath.count > 0, "%d requests were left out, as they have no usable path. The first: %s", r.noPath.count, r.noPath.first)
	notes.addIf(summary.NoRequest > 0, "%d lines were left out, as they are not requests that a limit would see.", summary.NoRequest)
	return notes
}
