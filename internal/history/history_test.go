package history

import (
	"testing"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/topkeys"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func TestStepsAndKeysComeAndGo(t *testing.T) {
	const start = clock.Time(1_000_000 * 30 * Minute)
	var totals topkeys.Counts
	h := New(start, func() topkeys.Counts { return totals })
	refuse := func(name string, times int) {
		for range times {
			totals[zone.Rejected]++
			h.Sketch().Add(table.TextKey([]byte(name), false), zone.Rejected, 1)
		}
	}
	// expect takes the refusals by how many steps ago they were.
	expect := func(minute clock.Duration, p Period, refusals map[int]uint64, top string) {
		t.Helper()
		steps, keys := h.Read(start.Add(minute*Minute), p)
		for i, step := range steps {
			ago := len(steps) - 1 - i
			if step.Counts.Rejected() != refusals[ago] || step.Start != start.Add((minute*Minute/p.Step()-clock.Duration(ago))*p.Step()) {
				t.Errorf("minute %d, %s, %d steps ago: %+v", minute, p, ago, step)
			}
		}
		got := ""
		for _, key := range keys {
			got += key.Key.String()
		}
		if got != top {
			t.Errorf("minute %d, %s: the keys are %q, not %q", minute, p, got, top)
		}
	}

	refuse("a", 5)
	expect(0, Hour, map[int]uint64{0: 5}, "a")
	refuse("a", 1)
	h.Advance(start.Add(Minute))
	h.Advance(start.Add(Minute).Add(-1)) // an old config's timer, a moment late
	refuse("b", 2)
	expect(2, Hour, map[int]uint64{2: 6, 1: 2}, "ab")
	expect(59, Hour, map[int]uint64{59: 6, 58: 2}, "ab")
	expect(60, Hour, map[int]uint64{59: 2}, "b")
	refuse("b", 7)
	expect(61, Hour, map[int]uint64{1: 7}, "b")
	expect(61, Day, map[int]uint64{2: 8, 0: 7}, "ba")
	expect(24*60, Day, map[int]uint64{46: 7}, "b")
	expect(72*60, Hour, nil, "")
	expect(72*60, Day, nil, "")
}
