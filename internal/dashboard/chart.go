package dashboard

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/caddylimits/caddy-limits/internal/status"
)

// The chart's own units. The style sheet stretches it to fit.
const stepWidth, barWidth, chartHeight = 10, 8, 100

// The results as they are stacked, from the bottom.
const (
	passed = iota
	delayed
	delayedDryRun
	rejected
	rejectedDryRun
)

var series = [...]struct {
	class, words string
	count        func(status.Counts) uint64
}{
	passed:         {"passed", "within limit", func(c status.Counts) uint64 { return c.Passed }},
	delayed:        {"delayed", "delayed", func(c status.Counts) uint64 { return c.Delayed }},
	delayedDryRun:  {"delayed dry", "would be delayed", func(c status.Counts) uint64 { return c.DelayedDryRun }},
	rejected:       {"rejected", "rejected", func(c status.Counts) uint64 { return c.Rejected }},
	rejectedDryRun: {"rejected dry", "would be rejected", func(c status.Counts) uint64 { return c.RejectedDryRun }},
}

// totals has a count for each of series.
type totals [len(series)]uint64

func totalsOf(steps ...status.Step) (t totals) {
	for _, step := range steps {
		for i := range series {
			t[i] += series[i].count(step.Counts)
		}
	}
	return t
}

func (t totals) sum() (sum uint64) {
	for _, count := range t {
		sum += count
	}
	return sum
}

func (t totals) limited() uint64 { return t.sum() - t[passed] }

// figure is a result's count.
type figure struct{ Class, Words, Count string }

// Figures leaves out a dry run's results where there are none.
func (t totals) Figures() (figures []figure) {
	for i, count := range t {
		if count > 0 || !strings.HasSuffix(series[i].class, "dry") {
			figures = append(figures, figure{series[i].class, series[i].words, status.Number(count)})
		}
	}
	return figures
}

// chart is stacked bars, one for each step.
type chart struct {
	Width int
	// Top and Middle label the grid.
	Top, Middle string
	Layers      []layer
	Tips        []tip
}

// layer is one result's part of all bars.
type layer struct{ Class, Path string }

type tip struct {
	X    int
	Text string
}

func newChart(steps []status.Step, length time.Duration) chart {
	var highest uint64
	for _, step := range steps {
		highest = max(highest, totalsOf(step).sum())
	}
	top := roundUp(highest)
	c := chart{Width: len(steps) * stepWidth, Top: short(top), Middle: short(top / 2)}
	var paths [len(series)]strings.Builder
	for n, step := range steps {
		y, said := float64(chartHeight), []string{}
		for i, count := range totalsOf(step) {
			if count > 0 {
				const thinnest = 0.8 // one refusal among a million requests still shows
				height := max(float64(count)/float64(top)*chartHeight, thinnest)
				y -= height
				fmt.Fprintf(&paths[i], "M%d %.1fh%dv%.1fh-%[3]dz", n*stepWidth+1, y, barWidth, height)
				said = append(said, status.Number(count)+" "+series[i].words)
			}
		}
		if start := step.Start.UTC(); len(said) > 0 {
			when := start.Format("15:04") + " to " + start.Add(length).Format("15:04 MST")
			c.Tips = append(c.Tips, tip{n * stepWidth, when + "\n" + strings.Join(said, "\n")})
		}
	}
	for i := range paths {
		if paths[i].Len() > 0 {
			c.Layers = append(c.Layers, layer{series[i].class, paths[i].String()})
		}
	}
	return c
}

// roundUp returns a round number, no smaller than n, whose half is round too.
func roundUp(n uint64) uint64 {
	for scale := uint64(1); ; scale *= 10 {
		for _, round := range []uint64{2, 4, 6, 8, 10, 12, 16} {
			if round*scale >= n {
				return round * scale
			}
		}
	}
}

// short writes a round number in few characters, such as "1.2k".
func short(n uint64) string {
	value, units := float64(n), []string{"", "k", "M", "G", "T"}
	for value >= 1000 && len(units) > 1 {
		value, units = value/1000, units[1:]
	}
	return strconv.FormatFloat(math.Round(value*10)/10, 'f', -1, 64) + units[0]
}
