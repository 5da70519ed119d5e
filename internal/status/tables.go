package status

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
)

// page is text made of lines and tables.
type page struct{ strings.Builder }

func (p *page) linef(format string, args ...any) { fmt.Fprintf(p, format+"\n", args...) }

// table writes rows in columns, under a heading whose cells are split at "|".
func (p *page) table(heading string, rows [][]string) {
	var text strings.Builder
	columns := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range slices.Insert(rows, 0, strings.Split(heading, "|")) {
		fmt.Fprintln(columns, strings.Join(row, "\t"))
	}
	columns.Flush()
	for line := range strings.Lines(text.String()) {
		p.linef("%s", strings.TrimRight(line, " \n"))
	}
}

func (l Limited) cells() []string {
	return []string{withDryRun(l.Delayed, l.DelayedDryRun), withDryRun(l.Rejected, l.RejectedDryRun)}
}

func withDryRun(enforced, dryRun uint64) string {
	if dryRun == 0 {
		return Number(enforced)
	}
	return Number(enforced) + " (+" + Number(dryRun) + " dry run)"
}

func (n Name) cell() string {
	if n.Cut {
		return n.Key + " " + n.Text + "..."
	}
	return n.Label()
}

// String writes the state for a terminal.
func (s Server) String() string {
	var p page
	p.zones(s.Zones)
	p.linef("\nDenied by access rules: %s\nWaiting now: %s", Number(s.Denied), Number(s.Waiting))
	p.blockCounts(s.Blocks)
	if closed := s.Connections; closed != (Connections{}) {
		p.linef("Connections closed: %s over total, %s over per_address", Number(closed.OverTotal), Number(closed.OverPerAddress))
	}
	if proxy := s.UndeclaredProxy; proxy != nil {
		p.linef("Warning: %s Requests so far: %s.", proxy.Advice(), Number(proxy.Requests))
	}
	if store := s.Store; store != nil {
		state := "DOWN"
		if store.Up {
			state = "up"
		}
		p.linef("Store: %s; %s calls, %s on average; %s errors; %s decisions made without it",
			state, Number(store.Calls), store.Latency(), Number(store.Errors), Number(store.Fallbacks))
	}
	if len(s.Lists) > 0 {
		p.lists(s.Lists)
	}
	if len(s.Upstreams) > 0 {
		p.upstreams(s.Upstreams)
	}
	return p.String()
}

func (p *page) zones(zones []Zone) {
	var rows [][]string
	for _, z := range zones {
		kind, limit := z.Type, z.Limit
		if z.Shared {
			kind += ", shared"
		}
		if z.Type == "conn" {
			limit = Number(z.InFlight) + " in progress, " + Number(z.Queued) + " queued"
		}
		rows = append(rows, slices.Concat([]string{z.Name, kind, limit, Number(z.Passed)}, z.cells(),
			[]string{Number(z.Keys), Bytes(z.Bytes) + " of " + Bytes(z.Size), Number(z.Evicted)}))
	}
	if len(rows) == 0 {
		p.linef("No zones.")
	} else {
		p.table("ZONE|TYPE|LIMIT|PASSED|DELAYED|REJECTED|KEYS|MEMORY|EVICTED", rows)
	}
}

func (p *page) lists(lists []List) {
	var rows [][]string
	for _, list := range lists {
		age := Span(list.AgeSeconds)
		if list.NotDownloaded {
			age = "not downloaded yet"
		}
		rows = append(rows, []string{list.File, Number(list.Entries), age})
	}
	p.linef("")
	p.table("LIST|ENTRIES|AGE", rows)
	for _, list := range lists {
		if trouble := list.Trouble(); trouble != "" {
			p.linef("Warning: %s: %s", list.File, trouble)
		}
	}
}

func (p *page) upstreams(upstreams []Upstream) {
	var rows [][]string
	for _, upstream := range upstreams {
		rows = append(rows, []string{upstream.Address, cmp.Or(upstream.Breaker, "none"), cmp.Or(upstream.Paused(), "none")})
	}
	p.linef("")
	p.table("UPSTREAM|BREAKER|PAUSES", rows)
}

// String writes the keys for a terminal.
func (t Top) String() string {
	var p page
	var rows [][]string
	for _, key := range t.Limited {
		rows = append(rows, append([]string{key.cell()}, key.cells()...))
	}
	if len(rows) == 0 {
		p.linef("Nobody was limited in the last %s.", t.Period)
	} else {
		p.linef("Limited most in the last %s:", t.Period)
		p.table("KEY|DELAYED|REJECTED", rows)
	}
	if t.Used.Total == 0 && t.Incomplete == "" {
		p.linef("\nNo key has anything in use.")
	}
	p.keys("Used most", t.Used)
	p.keys("Banned", t.Banned)
	if t.Incomplete != "" {
		p.linef("\nNot complete: %s", t.Incomplete)
	}
	return p.String()
}

func (p *page) keys(title string, ranking Ranking) {
	var rows [][]string
	for _, key := range ranking.Keys {
		rows = append(rows, []string{key.cell(), key.Usage(), key.State()})
	}
	if len(rows) > 0 {
		p.linef("\n%s (%d of %s):", title, len(rows), Number(ranking.Total))
		p.table("KEY|USED|STATE", rows)
	}
}

// String writes the key's state for a terminal.
func (d Detail) String() string {
	state := cmp.Or(d.State(), "within its limit")
	if d.Used == 0 && d.BanSeconds == 0 {
		state = "nothing in use"
	}
	var p page
	p.table("ZONE|KEY|USED|STATE|DELAYED, LAST HOUR|REJECTED, LAST HOUR", [][]string{append([]string{d.Zone, d.cell(), d.Usage(), state}, d.LastHour.cells()...)})
	if allowance := d.allowance(); allowance != "" {
		p.linef("\n%s", allowance)
	}
	if d.Note != "" {
		p.linef("\nNote: %s.", d.Note)
	}
	return p.String()
}
