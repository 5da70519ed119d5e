package history

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"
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

// refusals is a history that a test refuses keys in.
type refusals struct {
	*History
	totals topkeys.Counts
}

const noon = clock.Time(1_000_000 * 30 * Minute)

func newRefusals(now clock.Time) *refusals {
	r := new(refusals)
	r.History = New(now, func() topkeys.Counts { return r.totals })
	return r
}

func (r *refusals) refuse(text string, secret bool, times int) {
	key := table.TextKey([]byte(text), secret)
	for range times {
		r.totals[zone.Rejected]++
		r.Sketch().Add(key, zone.Rejected, 1)
	}
	if !secret && key.IsDigest() {
		r.Sketch().Name(key, []byte(text))
	}
}

func (r *refusals) runFor(minutes int) {
	for range minutes {
		r.Advance(r.end().Add(Minute))
	}
}

func (r *refusals) summary(now clock.Time, p Period) string {
	steps, keys := r.Read(now, p)
	var parts []string
	for i, step := range steps {
		if n := step.Counts.Rejected(); n > 0 {
			parts = append(parts, fmt.Sprintf("%d ago: %d", len(steps)-1-i, n))
		}
	}
	for _, key := range keys {
		parts = append(parts, fmt.Sprintf("%.8q: %d", cmp.Or(key.Text, key.Key.String()), key.Counts.Rejected()))
	}
	for _, span := range r.Covered(p) {
		parts = append(parts, fmt.Sprint(span.To.Sub(span.From).Std()))
	}
	return strings.Join(parts, ", ")
}

func TestHistoryOutlivesARestart(t *testing.T) {
	path := filepath.Join(t.TempDir(), "folder", "history.json")
	before := newRefusals(noon)
	before.refuse("/\xff/a/path/too/long/for/a/key", false, 3)
	before.refuse("sk_live_1", true, 2)
	before.runFor(10)
	if err := Save(path, map[string]*History{"a": before.History}); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		later  clock.Duration
		period Period
		want   string
	}{
		{15, Hour, `15 ago: 5, 0 ago: 1, "/\xff/a/pat": 3, "sha256:c": 2, "new": 1, 10m0s, 0s`},
		{65, Hour, `0 ago: 1, "new": 1, 4m0s, 0s`},
		{65, Day, `2 ago: 5, 0 ago: 1, "/\xff/a/pat": 3, "sha256:c": 2, "new": 1, 10m0s, 0s`},
		{25 * 60, Day, `0 ago: 1, "new": 1, 0s`},
		{-600, Hour, `10 ago: 5, 0 ago: 1, "/\xff/a/pat": 3, "sha256:c": 2, "new": 1, 10m0s, 0s`}, // the clock was set back
	} {
		now := noon.Add(c.later * Minute)
		after := newRefusals(now)
		after.refuse("new", false, 1)
		after.Advance(now)
		if err := Load(path, map[string]*History{"a": after.History, "b": newRefusals(now).History}); err != nil {
			t.Fatal(err)
		}
		want := strings.ReplaceAll(c.want, "sha256:c", table.TextKey([]byte("sk_live_1"), true).String()[:8])
		if got := after.summary(now, c.period); got != want {
			t.Errorf("%d minutes later, the %s is\n%s, want\n%s", c.later, c.period, got, want)
		}
	}
}

func TestAClockThatIsSetBackLosesNothing(t *testing.T) {
	r := newRefusals(noon)
	r.refuse("a", false, 4)
	r.runFor(3)
	earlier := noon.Add(-40 * 24 * 60 * Minute)
	r.Advance(earlier)
	r.refuse("a", false, 1)
	if got, want := r.summary(earlier.Add(Minute), Hour), `4 ago: 4, 1 ago: 1, "a": 5, 4m0s`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestTheFileIsBounded(t *testing.T) {
	full := newRefusals(noon)
	for step := range 48 + 60 {
		for key := range KeysPerStep {
			full.refuse(fmt.Sprintf("%0200d", step*KeysPerStep+key), false, 1)
		}
		full.runFor(1 + 29*min(1, max(0, 48-step)))
	}
	histories := map[string]*History{}
	for i := range 600 {
		histories[fmt.Sprint(i)] = full.History
	}
	for _, some := range []map[string]*History{{"0": full.History}, histories} {
		path, after := filepath.Join(t.TempDir(), "history.json"), newRefusals(full.end())
		if err := cmp.Or(Save(path, some), Load(path, map[string]*History{"0": after.History})); err != nil {
			t.Fatal(err)
		}
		steps, _ := after.Read(full.end(), Day)
		if info, _ := os.Stat(path); info.Size() > largestFile/2 || steps[0].Counts.Rejected() != KeysPerStep {
			t.Errorf("%d histories take %d bytes, and a step has %v", len(some), info.Size(), steps[0].Counts)
		}
	}
}

// FuzzFile checks that whatever is accepted can be read.
func FuzzFile(f *testing.F) {
	const good = `{"version":1,"histories":{"a":{"spans":[[1799999000000000,1799999900000000]],` +
		`"hour":[{"start":1799999040000000,"counts":[1,0,2,0,0],"keys":[{"key":"/wFhAAAAAAAAAAAAAAAAAA==","counts":[0,0,2,0,0]}]}]}}}`
	for text, want := range map[string]string{good: "<nil>", good[:90]: "damaged", "": "damaged", `{"version":2,"histories":[]}`: "of version 2"} {
		if _, err := decode(strings.NewReader(text)); !strings.Contains(fmt.Sprint(err), want) {
			f.Errorf("%s gives %v", text, err)
		}
		f.Add(text)
	}
	f.Fuzz(func(_ *testing.T, text string) {
		pasts, _ := decode(strings.NewReader(text))
		for _, earlier := range pasts {
			r := newRefusals(noon)
			r.prepend(earlier)
			r.summary(noon, Hour)
			r.summary(noon, Day)
		}
	})
}
