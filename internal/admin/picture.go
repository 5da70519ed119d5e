package admin

import (
	"slices"

	"github.com/caddylimits/caddy-limits/internal/app"
	"github.com/caddylimits/caddy-limits/internal/blocklist"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/dashboard"
	"github.com/caddylimits/caddy-limits/internal/engine"
	"github.com/caddylimits/caddy-limits/internal/history"
	"github.com/caddylimits/caddy-limits/internal/status"
	"github.com/caddylimits/caddy-limits/internal/topkeys"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// pageID is all that a page depends on, besides the time.
type pageID struct {
	period history.Period
	focus  dashboard.Focus
}

// pictureOf gathers what a page shows.
func pictureOf(runtime *app.Runtime, inv *inventory, page pageID) dashboard.Picture {
	now, period, overview := history.Now(), page.period, runtime.Observer.Overview()
	picture := dashboard.Picture{At: now.Std(), Period: period.String(), Step: period.Step().Std(), Focus: page.focus, Server: serverStatus(runtime)}
	sumOf := func(h *history.History) topkeys.Counts {
		steps, _ := h.Read(now, period)
		return sum(steps)
	}
	picture.Requests, picture.Covered = namedCounts(sumOf(overview.Requests)), covered(overview.Requests, period)
	picture.Denied, picture.Closed = sumOf(overview.Denied)[zone.Rejected], sumOf(overview.Closed)[zone.Rejected]
	picture.ClosedRecently = sum(recentSteps(overview.Closed, now))[zone.Rejected]
	picture.Blocks = listBlocks(runtime, page.focus.Room())
	for i, z := range runtime.Engine.Zones() {
		if page.shows(z) {
			shown := dashboard.Zone{Zone: picture.Server.Zones[i], Rules: inv.rules[z], Quota: z.IsQuota(), ByClient: z.Key.IsClient()}
			inspect(runtime, z).fill(&shown, now, page)
			picture.Zones = append(picture.Zones, shown)
		}
	}
	return picture
}

func (page pageID) shows(z *engine.Zone) bool {
	switch page.focus.List {
	case dashboard.QuotaList:
		return z.IsQuota()
	case dashboard.BlockList:
		return false
	}
	return page.focus.Zone == "" || page.focus.Zone == z.Name
}

// fill gives a zone its keys and its past.
func (s zoneInspector) fill(shown *dashboard.Zone, now clock.Time, page pageID) {
	shown.Top = s.top(page.period, page.focus.Room())
	steps, keys := s.history.Read(now, page.period)
	for _, step := range steps {
		shown.Steps = append(shown.Steps, status.Step{Start: step.Start.Std(), Counts: namedCounts(step.Counts)})
	}
	shown.LimitedKeys = int64(len(slices.DeleteFunc(keys, func(key topkeys.Entry) bool { return key.Counts.Rejected()+key.Counts.Delayed() == 0 })))
	shown.Covered, shown.Recent = covered(s.history, page.period), s.recent(now)
}

func (s zoneInspector) recent(now clock.Time) (recent dashboard.Recent) {
	steps := recentSteps(s.history, now)
	recent.Limited = namedCounts(sum(steps)).Limited
	if recent.Rejected == 0 {
		return recent
	}
	if key, found := mostRefused(steps); found {
		usage := s.localUsage(key.Key)
		recent.Key, recent.KeyShutOut = status.LimitedKey{Name: s.name(usage), Limited: namedCounts(key.Counts).Limited}, usage.BanLeft > 0
		if address, isAddress := key.Key.Address(); isAddress && !recent.KeyShutOut {
			_, recent.KeyShutOut = s.runtime.Engine.BlockOf(address)
		}
	}
	if key, found := mostRefused(recentSteps(s.runtime.Observer.RefusedClients(s.zone), now)); found {
		address, _ := key.Key.Address()
		_, recent.ClientShutOut = s.runtime.Engine.BlockOf(address)
		recent.Client = status.LimitedKey{Name: status.Name{Key: blocklist.Spell(blocklist.NetworkOf(address))}, Limited: namedCounts(key.Counts).Limited}
	}
	return recent
}

func recentSteps(h *history.History, now clock.Time) []history.Step {
	steps, _ := h.Read(now, history.Hour)
	return steps[len(steps)-dashboard.RecentMinutes:]
}

// mostRefused leaves out what a dry run would have refused.
func mostRefused(steps []history.Step) (most topkeys.Entry, found bool) {
	for _, key := range history.KeysOf(steps) {
		if key.Counts[zone.Rejected] > most.Counts[zone.Rejected] {
			most, found = key, true
		}
	}
	return most, found
}

func sum(steps []history.Step) (counts topkeys.Counts) {
	for _, step := range steps {
		counts.Add(step.Counts)
	}
	return counts
}

func covered(h *history.History, period history.Period) (spans []dashboard.Span) {
	for _, span := range h.Covered(period) {
		spans = append(spans, dashboard.Span{From: span.From.Std(), To: span.To.Std()})
	}
	return spans
}
