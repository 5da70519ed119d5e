package dashboard

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/caddylimits/caddy-limits/internal/status"
)

const notComplete = "not complete"

// acrossZones merges some keys of each zone into one list.
func (v *view) acrossZones(l list, keysOf func(Zone) (status.Ranking, bool), rowOf func(Zone, status.Key) row) list {
	for _, z := range v.Zones {
		ranking, wanted := keysOf(z)
		if !wanted {
			continue
		}
		for _, key := range ranking.Keys {
			r := rowOf(z, key)
			r.Zone = z.Name
			l.Rows = append(l.Rows, r)
		}
		l.Total += ranking.Total
		if z.Top.Incomplete != "" {
			l.Note, l.Empty = notComplete, "Not known"
		}
	}
	slices.SortStableFunc(l.Rows, func(a, b row) int { return cmp.Compare(b.rank, a.rank) })
	l.Rows = l.Rows[:min(len(l.Rows), v.Focus.Room())]
	return v.opens(l, Focus{List: l.ID}, commandLine("export", "ZONE"))
}

// opens says where the rest of a list is: on a page of its own or, from there, in a command's output.
func (v *view) opens(l list, focus Focus, command string) list {
	if v.IsFront() {
		l.Link = v.link(focus)
	} else {
		l.Command = command
	}
	return l
}

func (v *view) quotas() list {
	return v.acrossZones(list{ID: QuotaList, Title: "Quotas near their end", Empty: "None is near its end"},
		func(z Zone) (status.Ranking, bool) { return z.Top.Near, z.Quota && len(z.Rules) > 0 },
		func(z Zone, key status.Key) row {
			r := usedRow(z, key, 0)
			if key.ResetSeconds > 0 {
				r.Note += "; more in " + status.Span(key.ResetSeconds)
			}
			return r
		})
}

func (v *view) bans() list {
	return v.acrossZones(list{ID: BanList, Title: "Bans", Empty: "Nobody is banned"},
		func(z Zone) (status.Ranking, bool) { return z.Top.Banned, z.Rules.Enforced() }, banRow)
}

func banRow(_ Zone, key status.Key) row {
	return row{Name: key.Name, Value: status.Span(key.BanSeconds) + " left", rank: key.BanSeconds}
}

func (v *view) blocks() list {
	l := list{ID: BlockList, Title: "Blocks", Empty: "Nobody is blocked", Total: int64(v.Blocks.Total)}
	for _, b := range v.Blocks.Blocks {
		l.Rows = append(l.Rows, row{Name: status.Name{Key: b.Address}, Value: status.Span(b.SecondsLeft) + " left", Note: "by " + b.Cause()})
	}
	return v.opens(l, Focus{List: BlockList}, "caddy limits blocks -n "+strconv.FormatInt(l.Total, 10))
}

func (v *view) limitedMost(c *card) list {
	l := list{ID: "limited", Title: "Limited most", When: "last " + v.Period, Empty: "Nobody was limited", Total: c.LimitedKeys}
	if c.Totals.limited() > 0 {
		l.Empty = "Not known"
	} else if v.coverage(c.Covered) != "" {
		l.Empty = "Nobody was limited in the time covered"
	}
	var most float64
	for _, key := range c.Top.Limited {
		r := limitedRow(key)
		l.Rows, most = append(l.Rows, r), max(most, r.rank)
	}
	for i := range l.Rows {
		l.Rows[i].Percent = percent(l.Rows[i].rank, most)
	}
	return v.opens(l, Focus{Zone: c.Name}, commandLine("top", c.Name))
}

func (v *view) usedMost(c *card) list {
	l := list{ID: "used", Title: "Used most", When: "now", Empty: "Nothing in use", Total: c.Top.Used.Total}
	if c.Top.Incomplete != "" {
		l.Empty, l.Note = "Not known", notComplete+": "+c.Top.Incomplete
	}
	for _, key := range c.Top.Used.Keys {
		l.Rows = append(l.Rows, usedRow(c.Zone, key, c.Top.Used.Keys[0].Used))
	}
	return v.opens(l, Focus{Zone: c.Name}, commandLine("export", c.Name))
}

func (v *view) bannedIn(c *card) list {
	l := list{ID: "banned", Title: "Banned", Total: c.Top.Banned.Total}
	if !c.Rules.Enforced() {
		l.Title, l.When = "Would be banned", c.Rules.Mode()
	}
	for _, key := range c.Top.Banned.Keys {
		l.Rows = append(l.Rows, banRow(c.Zone, key))
	}
	return v.opens(l, Focus{Zone: c.Name}, commandLine("export", c.Name))
}

// limitedRow shows the most severe thing that really happened to the key, and notes the rest.
func limitedRow(key status.LimitedKey) row {
	r := row{Name: key.Name}
	counts := totalsOf(status.Step{Counts: status.Counts{Limited: key.Limited}})
	var notes []string
	for _, i := range [...]int{rejected, delayed, rejectedDryRun, delayedDryRun} {
		if words := status.Number(counts[i]) + " " + series[i].words; counts[i] > 0 && r.Value == "" {
			r.Class, r.Value, r.rank = series[i].class, words, float64(counts[i])
		} else if counts[i] > 0 {
			notes = append(notes, words)
		}
	}
	r.Note = strings.Join(notes, ", ")
	return r
}

// usedRow measures the key against its limit or, if that is not known, against the most used.
func usedRow(z Zone, key status.Key, most float64) row {
	r := row{Name: key.Name, Value: key.Usage(), Class: "passed"}
	r.Percent = percent(key.Used, cmp.Or(float64(key.Limit), most))
	r.rank = key.Used / float64(max(key.Limit, 1))
	if words, class := stateOf(key, z.Rules); class != "passed" {
		r.Note, r.Class = words, class
	}
	return r
}

// stateOf puts a key's state in words, and gives the class that shows it.
func stateOf(key status.Key, rules Rules) (words, class string) {
	switch {
	case key.BanSeconds > 0:
		words, class = "banned", "rejected"
	case key.Remaining != nil && *key.Remaining == 0:
		words, class = "at its limit", "rejected"
	case key.Near:
		return "near its limit", "delayed"
	case key.Over:
		words, class = "was over its limit", "delayed"
	case key.Limit == 0 && key.Used > 0:
		return "in use", "passed"
	default:
		return "within its limit", "passed"
	}
	if !rules.Enforced() {
		return words + ", but not refused", class + " dry"
	}
	return words, class
}
