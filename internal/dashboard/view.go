package dashboard

import (
	"cmp"
	"fmt"
	"math"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/caddylimits/caddy-limits/internal/status"
)

// So many alerts are shown at once, so many zones are open, and so many more open in place.
const alertsShown, zonesOpen, zonesDrawn = 4, 4, 60

// view is a picture in the shapes that the template draws.
type view struct {
	Picture
	Alerts, MoreAlerts []alert
	Tiles              []tile
	Coverage           string
	Cards              []card
	Panels             []list
	StepName           string
	// Axis labels a chart's start and middle.
	Axis [2]string
}

type tile struct{ Class, Title, Value, Note, Link string }

// card is a zone.
type card struct {
	Zone
	Totals totals
	// Open cards show all of the zone. Any other is one row, which opens in place if Drawn is set.
	Open, Drawn bool
	Link        string
	Chart       chart
	Coverage    string
	Lists       []list
	// Fill is how full the zone is, in percent.
	Fill float64
}

// list is the first rows of Total. Link opens it in full, and Command gives what even that leaves out.
type list struct {
	ID, Title, When, Empty string
	Rows                   []row
	Total                  int64
	Link, Command, Note    string
}

// More returns how many rows are left out.
func (l list) More() int64 { return max(0, l.Total-int64(len(l.Rows))) }

// row is a key with a value, what stands out about it and, unless Percent is 0, a bar.
type row struct {
	status.Name
	Zone, Value, Note, Class string
	Percent                  float64
	rank                     float64
}

func newView(p Picture) view {
	v := view{Picture: p, StepName: "minute", Axis: [2]string{"60 min ago", "30 min ago"}}
	if p.Period == "day" {
		v.StepName, v.Axis = "half hour", [2]string{"24 h ago", "12 h ago"}
	}
	v.Coverage = v.coverage(p.Covered)
	for _, z := range p.Zones {
		v.Cards = append(v.Cards, card{Zone: z, Totals: totalsOf(z.Steps...), Link: v.link(Focus{Zone: z.Name})})
	}
	slices.SortFunc(v.Cards, byTrouble)
	quotas, bans, blocks := v.quotas(), v.bans(), v.blocks()
	if p.Focus.List != "" {
		v.Cards, v.Panels = nil, slices.DeleteFunc([]list{quotas, bans, blocks}, func(l list) bool { return l.ID != p.Focus.List })
	} else if p.Focus.Zone == "" {
		all := alerts(p, v.Cards)
		v.Alerts, v.MoreAlerts = all[:min(len(all), alertsShown)], all[min(len(all), alertsShown):]
		v.Tiles, v.Panels = v.tiles(quotas, bans, blocks), []list{quotas, bans, blocks}
	}
	for i := range v.Cards[:min(len(v.Cards), zonesDrawn)] {
		c := &v.Cards[i]
		c.Open = p.Focus.Zone != "" || i < zonesOpen && (c.Totals.limited() > 0 || c.Queued > 0)
		v.draw(c)
	}
	return v
}

// IsFront reports whether this is the front page.
func (v view) IsFront() bool { return v.Focus == Focus{} }

// LinkTo returns the address of this page for a period.
func (v view) LinkTo(period string) string { return linkTo(period, v.Focus) }

func (v *view) link(focus Focus) string { return linkTo(v.Period, focus) }

func linkTo(period string, focus Focus) string {
	query := url.Values{"period": {period}}
	if focus.Zone != "" {
		query.Set("zone", focus.Zone)
	} else if focus.List != "" {
		query.Set("list", focus.List)
	}
	return "?" + query.Encode()
}

// coverage says how much of the period some counts cover, or nothing if that is all of it.
func (v *view) coverage(spans []Span) string {
	whole := time.Hour
	if v.Period == "day" {
		whole = 24 * time.Hour
	}
	var covered time.Duration
	for _, span := range spans {
		covered += span.To.Sub(span.From)
	}
	// The last step has only begun, so the steps reach back a little less than the whole period.
	if len(spans) == 0 || covered >= whole-v.Step+v.At.Sub(v.At.Truncate(v.Step))-time.Second {
		return ""
	}
	note := fmt.Sprintf("Counts cover only %s of the last %s, since %s", status.Span(covered.Seconds()), v.Period, moment(spans[0].From, v.At))
	if len(spans) > 1 {
		note += ", with " + counted(uint64(len(spans)-1), "gap")
	}
	return note + "."
}

// moment writes a time, with its date if that is not today's.
func moment(t, now time.Time) string {
	t = t.UTC()
	if t.Format(time.DateOnly) == now.UTC().Format(time.DateOnly) {
		return t.Format("15:04:05 MST")
	}
	return t.Format("2 Jan 2006 15:04 MST")
}

func after(now time.Time, seconds float64) string {
	return moment(now.Add(time.Duration(seconds*float64(time.Second))), now)
}

func (v *view) tiles(quotas, bans, blocks list) []tile {
	r := v.Requests
	// What a dry run would have limited did pass.
	untouched := r.Passed + r.DelayedDryRun + r.RejectedDryRun
	all := untouched + r.Delayed + r.Rejected + v.Denied
	result := func(title, class string, count, dryRun uint64) tile {
		t := tile{Class: class, Title: title, Value: status.Number(count), Note: share(count, all) + " of requests"}
		if dryRun > 0 {
			t.Note = status.Number(dryRun) + " more would be, but for a dry run"
		}
		return t
	}
	now := func(title string, l list, note string) tile {
		return tile{Title: title, Value: status.Number(l.Total), Note: cmp.Or(l.Note, note), Link: v.link(Focus{List: l.ID})}
	}
	return []tile{
		result("Passed", "passed", untouched, 0), result("Delayed", "delayed", r.Delayed, r.DelayedDryRun),
		result("Rejected", "rejected", r.Rejected, r.RejectedDryRun), result("Denied by rules", "", v.Denied, 0),
		{Title: "Connections closed", Value: status.Number(v.Closed), Note: "by limit_connections"},
		now("Near their quota", quotas, "keys, right now"), now("Bans", bans, "in force"), now("Blocks", blocks, "in force"),
	}
}

func share(part, whole uint64) string {
	tenths := math.Round(float64(part) / float64(max(whole, 1)) * 1000)
	switch {
	case tenths == 0 && part > 0:
		return "under 0.1%"
	case tenths == 1000 && part < whole:
		return "over 99.9%"
	}
	return fmt.Sprintf("%g%%", tenths/10)
}

// percent returns a bar's length. Anything at all is long enough to see.
func percent(part, whole float64) float64 {
	if part <= 0 || whole <= 0 {
		return 0
	}
	return min(max(math.Round(part/whole*1000)/10, 1), 100)
}

// draw gives a card all that it shows when it is open.
func (v *view) draw(c *card) {
	c.Drawn, c.Chart = true, newChart(c.Steps, v.Step)
	c.Fill = percent(float64(c.Top.Used.Total+c.Top.Banned.Total), float64(c.Capacity))
	if len(c.Covered) > 0 && len(v.Covered) > 0 && c.Covered[0].From.Sub(v.Covered[0].From).Abs() > 10*time.Second || !v.IsFront() {
		c.Coverage = v.coverage(c.Covered)
	}
	c.Lists = []list{v.limitedMost(c), v.usedMost(c)}
	if c.Top.Banned.Total > 0 && (!v.IsFront() || !c.Rules.Enforced()) {
		c.Lists = append(c.Lists, v.bannedIn(c))
	}
}

// Summary returns what a card's row says of the period.
func (c card) Summary() (figures []figure) {
	return slices.DeleteFunc(c.Totals.Figures(), func(f figure) bool { return f.Count == "0" })
}

// someOf writes a list that may be long.
func someOf(words []string) string {
	const most = 3
	if len(words) > most+1 {
		return fmt.Sprintf("%s and %d more", strings.Join(words[:most], "; "), len(words)-most)
	}
	return strings.Join(words, "; ")
}
