// Package replay adds up what limits would have done to a log's requests, in bounded memory.
package replay

import (
	"cmp"
	"maps"
	"slices"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// mostKeys bounds each of a zone's two tables of keys.
const mostKeys = 100_000

// Counts are requests by what became of them.
type Counts struct {
	Requests       int64 `json:"requests"`
	Delayed        int64 `json:"delayed"`
	Rejected       int64 `json:"rejected"`
	DelayedDryRun  int64 `json:"delayed_dry_run,omitempty"`
	RejectedDryRun int64 `json:"rejected_dry_run,omitempty"`
}

// Add counts a request.
func (c *Counts) Add(result zone.Result) {
	c.Requests++
	if count := [...]*int64{
		zone.Delayed: &c.Delayed, zone.Rejected: &c.Rejected, zone.DelayedDryRun: &c.DelayedDryRun, zone.RejectedDryRun: &c.RejectedDryRun,
	}[result]; count != nil {
		*count++
	}
}

// Tally is one zone's part of a replay.
type Tally struct {
	Counts
	longestDelay clock.Duration
	limited      map[table.Key]Limited
	// needs follows a sample of the keys: those whose hash has sampleBits low zero bits.
	needs      map[table.Key]*need
	sampleBits uint
}

// Limited is a key that was delayed or refused, in dry run or not.
type Limited struct {
	Key      string `json:"key"`
	Delayed  int64  `json:"delayed"`
	Rejected int64  `json:"rejected"`
}

// need is a key's bucket as it would be if nothing were refused, and the highest it has been.
type need struct {
	used algo.Level
	at   clock.Time
	peak algo.Level
}

// NewTally returns an empty tally.
func NewTally() *Tally {
	return &Tally{limited: map[table.Key]Limited{}, needs: map[table.Key]*need{}}
}

// Add counts one request by its gravest claim on the zone.
func (t *Tally) Add(c *zone.Claim, result zone.Result) {
	t.Counts.Add(result)
	if c.Zone.Kind == zone.Req {
		t.follow(c)
	}
	if result == zone.Passed {
		return
	}
	limited := t.limited[c.Key]
	if c.Outcome == zone.Admitted {
		limited.Delayed++
		t.longestDelay = max(t.longestDelay, c.Wait)
	} else {
		limited.Rejected++
	}
	t.limited[c.Key] = limited
	if len(t.limited) > mostKeys {
		for _, key := range t.mostLimited()[mostKeys/2:] {
			delete(t.limited, key)
		}
	}
}

func (t *Tally) mostLimited() []table.Key {
	type ranked struct {
		key table.Key
		Limited
	}
	all := make([]ranked, 0, len(t.limited))
	for key, limited := range t.limited {
		all = append(all, ranked{key, limited})
	}
	slices.SortFunc(all, func(a, b ranked) int {
		if order := cmp.Or(cmp.Compare(b.Rejected, a.Rejected), cmp.Compare(b.Delayed, a.Delayed)); order != 0 {
			return order
		}
		return slices.Compare(a.key[:], b.key[:])
	})
	keys := make([]table.Key, len(all))
	for i := range all {
		keys[i] = all[i].key
	}
	return keys
}

func (t *Tally) sampled(key table.Key) bool { return key.Hash()&(1<<t.sampleBits-1) == 0 }

func (t *Tally) follow(c *zone.Claim) {
	if t.sampleBits > 0 && !t.sampled(c.Key) {
		return
	}
	n := t.needs[c.Key]
	if n == nil {
		n = &need{}
		t.needs[c.Key] = n
	}
	n.used = min(c.Rate.Drain(n.used, c.At.Sub(n.at))+c.Cost.Level(), algo.MaxCapacity*algo.Request)
	n.at, n.peak = c.At, max(n.peak, n.used)
	if len(t.needs) > mostKeys {
		t.sampleBits++
		maps.DeleteFunc(t.needs, func(key table.Key, _ *need) bool { return !t.sampled(key) })
	}
}

// Zone is a zone's part of the report.
type Zone struct {
	Name string `json:"name"`
	Type string `json:"type"`
	Counts
	LongestDelay float64   `json:"longest_delay_seconds,omitempty"`
	MostLimited  []Limited `json:"most_limited"`
	Bursts       *Bursts   `json:"suggested_burst,omitempty"`
}

// Bursts are the smallest bursts that would have refused nothing to a share of a zone's clients.
type Bursts struct {
	For99    int64 `json:"99"`
	For999   int64 `json:"99.9"`
	Clients  int64 `json:"clients"`
	Estimate bool  `json:"estimate,omitempty"`
}

// Report sums up the tally. spell writes a key as text that is safe to print.
func (t *Tally) Report(z *zone.Zone, spell func(table.Key) string) Zone {
	const shown = 10
	report := Zone{Name: z.Name, Type: z.Kind.String(), Counts: t.Counts, LongestDelay: t.longestDelay.Seconds(), MostLimited: []Limited{}}
	for _, key := range t.mostLimited()[:min(shown, len(t.limited))] {
		limited := t.limited[key]
		limited.Key = spell(key)
		report.MostLimited = append(report.MostLimited, limited)
	}
	if len(t.needs) == 0 {
		return report
	}
	var bursts []int64
	for _, n := range t.needs {
		bursts = append(bursts, int64((n.peak - 1).Requests())) // the peak less one request, rounded up
	}
	slices.Sort(bursts)
	enoughFor := func(perMille int) int64 { return bursts[(len(bursts)*perMille+999)/1000-1] }
	report.Bursts = &Bursts{For99: enoughFor(990), For999: enoughFor(999), Clients: int64(len(bursts)) << t.sampleBits, Estimate: t.sampleBits > 0}
	return report
}
