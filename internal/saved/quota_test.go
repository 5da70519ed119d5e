package saved

import (
	"testing"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func TestAllThatABillNeedsOutlivesARestart(t *testing.T) {
	const name = "0b9e5c1e-7d0f-4a56-9c55-3f1f0c7f2a10"
	account := table.TextKey([]byte(name), false)
	for _, snapshot := range []bool{false, true} {
		p := firstRun(t)
		var z *zone.Zone
		open := func() {
			z = p.quota("q")
			z.Tiered, z.Named = true, true
			z.Open(p.now.Load())
			p.hold(z)
		}
		restart := func(later clock.Duration) {
			p.journals[z.ID].stale = snapshot
			p.flush()
			p = p.restart(later)
			open()
		}
		use := func(cost algo.Cost) {
			zone.Local{}.Decide(p.now.Load(), []zone.Claim{{Zone: z, Key: account, Limit: 100, Cost: cost, Charge: cost}})
		}
		expect := func(want zone.Usage) {
			t.Helper()
			got, _ := zone.Local{}.Inspect(p.now.Load(), z, account)
			got.Key, got.Reset = table.Key{}, 0
			if got != want {
				t.Fatalf("with snapshots %v: got %+v, want %+v", snapshot, got, want)
			}
		}
		open()
		use(92)
		zone.Local{}.Name(noon, z, account, name)
		must(t, zone.Local{}.Grant(noon, z, account, 50))
		restart(day)
		expect(zone.Usage{Name: name, Used: 92, Limit: 100, Granted: 50})

		restart(20 * day) // down while the month turns
		restart(day)
		expect(zone.Usage{Name: name, Previous: 92, Limit: 100})
		use(3)
		restart(day)
		restart(day)
		expect(zone.Usage{Name: name, Used: 3, Previous: 92, Limit: 100})

		restart(31 * day)
		expect(zone.Usage{Name: name, Previous: 3, Limit: 100})
		restart(62 * day)
		p.flush()
		expect(zone.Usage{})
		if len(p.file.index) > 0 {
			t.Errorf("the file still has %v", p.file.index)
		}
	}
}

func TestVersion1GivesItsLastMonthAsThePreviousWindow(t *testing.T) {
	p := withFile(t, version1(t))
	p.now.Add(20 * day)
	if got := p.usage(p.held(p.quota("quota")), 1); got.Used != 0 || got.Previous != 1007 {
		t.Errorf("got %+v", got)
	}
}

func TestALostCountIsAnErrorAndAnEvent(t *testing.T) {
	p := firstRun(t)
	z := p.newZone("q", zone.Window, 32<<10, p.calendar(algo.Month, 31))
	var told uint64
	z.OnLoss = func(counts uint64) { told += counts }
	p.hold(z)
	const keys = 3000
	for n := range keys {
		p.charge(z, n, 1)
		if n == 500 {
			p.flush()
			p.expectLogs("counts were lost", 0)
		} else if n%100 == 0 {
			p.flush()
		}
	}
	p.flush()
	p.expectLogs("counts were lost", 1)
	p.now.Add(minute)
	p.flush()
	if kept := z.Stats().Entries; int64(told)+kept != keys {
		t.Errorf("told of %d lost, with %d kept", told, kept)
	}
}

func TestASnapshotOutlastsAResize(t *testing.T) {
	const keys = 250_000
	for _, size := range []int64{10 << 20, 256 << 20} {
		p := firstRun(t)
		z := p.newZone("q", zone.Window, 128<<20, p.calendar(algo.Month, 31))
		old := p.hold(z)
		for n := range keys {
			p.charge(z, n, 1)
		}
		p.flush()
		p.flush()
		if p.journals[z.ID].snapshot == nil {
			t.Fatal("no snapshot is in progress")
		}
		next := *z
		next.Size = size
		next.Open(noon)
		p.hold(&next)
		must(t, old.Close())
		z.Close(noon)
		p.journals[z.ID].stale = true
		p.flush()
		z.Open(noon)
		next.Close(noon)
		p.flush()
		if p.journals[z.ID].snapshot != nil {
			t.Fatal("the snapshot has not ended")
		}
		p = p.restart(0)
		if got := p.held(p.newZone("q", zone.Window, 128<<20, z.Window)).Stats().Entries; got != keys {
			t.Errorf("%d keys were loaded", got)
		}
	}
}

func TestAMirrorIsSavedIfTheFileCanBeHad(t *testing.T) {
	mirror := func(p *process) *zone.Zone {
		z := p.quota("q")
		z.Shared = true
		return z
	}
	first := firstRun(t)
	z := first.held(mirror(first))
	z.SetOrigin(zone.Mirrored)
	first.charge(z, 1, 5)
	first.flush()

	second := newProcess(t, first.path, noon)
	h := second.hold(mirror(second))
	second.tick()
	must(t, h.Close())
	second.expectLogs("", 0)

	p := first.restart(0)
	z = p.held(p.quota("q"))
	p.expect(z, 1, 5, 0)
	if z.Origin() != zone.Mirrored {
		t.Errorf("the origin is %d", z.Origin())
	}
}
