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

// maxKeys bounds each of a zone's two tables of keys.
const maxKeys = 100_000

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
	switch result {
	case zone.Delayed:
		c.Delayed++
	case zone.Rejected:
		c.Rejected++
	case zone.DelayedDryRun:
		c.DelayedDryRun++
	case zone.RejectedDryRun:
		c.RejectedDryRun++
	}
}

// Tally is one zone's part of a replay.
type Tally struct {
	Counts
	longestDelay clock.Duration
	limited      map[table.Key]Limited
	// demands has a sample of the keys: those whose hash has sampleBits low zero bits.
	demands    map[table.Key]*demand
	sampleBits uint
}

// Limited is a key that was delayed or refused, in dry run or not.
type Limited struct {
	Key      string `json:"key"`
	Delayed  int64  `json:"delayed"`
	Rejected int64  `json:"rejected"`
}

// demand is a key's bucket as it would be if nothing were refused, and the highest it has been.
type demand struct {
	used algo.Level
	at   clock.Time
	peak algo.Level
}

// NewTally returns an empty tally.
func NewTally() *Tally {
	return &Tally{limited: map[table.Key]Limited{}, demands: map[table.Key]*demand{}}
}

// Add counts one request by its most severe claim on the zone.
func (t *Tally) Add(c *zone.Claim, result zone.Result) {
	t.Counts.Add(result)
	if c.Zone.Kind == zone.Req {
		t.trackDemand(c)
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
	if len(t.limited) > maxKeys {
		for _, key := range t.mostLimited()[maxKeys/2:] {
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

// trackDemand adds a request to its key's demand, if the key is in the sample.
func (t *Tally) trackDemand(c *zone.Claim) {
	if t.sampleBits > 0 && !t.sampled(c.Key) {
		return
	}
	n := t.demands[c.Key]
	if n == nil {
		n = &demand{}
		t.demands[c.Key] = n
	}
	n.used = min(c.Rate.Drain(n.used, c.At.Sub(n.at))+c.Cost.Level(), algo.MaxCapacity*algo.Request)
	n.at, n.peak = c.At, max(n.peak, n.used)
	if len(t.demands) > maxKeys {
		t.sampleBits++
		maps.DeleteFunc(t.demands, func(key table.Key, _ *demand) bool { return !t.sampled(key) })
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
	if len(t.demands) == 0 {
		return report
	}
	var bursts []int64
	for _, n := range t.demands {
		bursts = append(bursts, int64((n.peak - 1).Requests())) // the peak less one request, rounded up
	}
	slices.Sort(bursts)
	enoughFor := func(perMille int) int64 { return bursts[(len(bursts)*perMille+999)/1000-1] }
	report.Bursts = &Bursts{For99: enoughFor(990), For999: enoughFor(999), Clients: int64(len(bursts)) << t.sampleBits, Estimate: t.sampleBits > 0}
	return report
}
