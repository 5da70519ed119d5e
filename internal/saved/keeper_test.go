package saved

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func TestOnlyWhatIsLongMakesAFile(t *testing.T) {
	p := firstRun(t)
	short, rate := p.sliding("short", hour-1), p.rate("rate")
	h := p.hold(short, rate)
	p.charge(short, 1, 1)
	p.ban(rate, 1, 59*minute)
	must(t, h.Close())
	if _, err := os.Stat(filepath.Dir(p.path)); !errors.Is(err, fs.ErrNotExist) {
		t.Fatalf("the folder was made: %v", err)
	}

	batched := p.sliding("batched", hour)
	batched.Shared, batched.SyncEvery = true, clock.Second
	h = p.hold(batched)
	p.charge(batched, 1, 1)
	// The store's answer replaces a count that is not saved yet, and is saved in its place.
	batched.Import(noon, zone.Record{Key: key(1), Stamps: []algo.Stamp{algo.NewStamp(noon, 3)}})
	must(t, h.Close())
	p = p.restart(minute)
	p.expect(p.held(p.sliding("batched", hour)), 1, 3, 0)
}

func TestAnOperatorsBanStartsTheSaving(t *testing.T) {
	for _, kind := range []zone.Kind{zone.Req, zone.Window, zone.Conn} {
		p := firstRun(t)
		open := func() *zone.Zone { return p.held(p.newZone("z", kind, 1<<20, algo.Window{Length: 30 * minute})) }
		z := open()
		p.now.Add(day)
		p.flush()
		p.charge(z, 3, 1)
		p.ban(z, 1, hour)
		p.ban(z, 2, hour)
		p.now.Add(minute) // the next look is late, and less than an hour is left
		p.flush()
		p.ban(z, 2, 0)
		p.flush()

		for left := 49 * minute; left > 0; left -= 10 * minute {
			p = p.restart(10 * minute)
			z = open()
			p.expect(z, 1, 0, left)
			p.expect(z, 2, 0, 0)
			p.expect(z, 3, 0, 0)
			p.journals[z.ID].stale = true
			p.flush()
		}
		p = p.restart(10 * minute)
		p.expect(open(), 1, 0, 0)
		p.flush()
		if p.file != nil {
			t.Error("the file is held with nothing to save")
		}
	}
}

func TestASecondProcess(t *testing.T) {
	first := firstRun(t)
	z := first.rate("z")
	h, err := first.Open([]*zone.Zone{z}, true, first.log)
	must(t, err)
	first.ban(z, 1, day)
	first.ban(z, 2, day)
	first.flush()

	second := newProcess(t, first.path, noon)
	if _, err := second.tryOpen(second.quota("q")); !errors.Is(err, errInUse) || !strings.Contains(err.Error(), first.path) {
		t.Fatalf("a config with a quota got %v", err)
	}
	own := second.held(second.rate("z"))
	second.expectLogs("will not be loaded or saved", 1)
	second.ban(own, 2, 2*day)
	second.tick()
	second.expectLogs("cannot save", 1)

	// Once it has the file, it adds to what it could not load.
	must(t, h.Close())
	second.tick()
	second.expectLogs("saved again", 1)
	third := second.restart(0)
	z = third.held(third.rate("z"))
	third.expect(z, 1, 0, day)
	third.expect(z, 2, 0, 2*day)
}

func TestAReloadKeepsWhatIsInMemory(t *testing.T) {
	p := firstRun(t)
	z := p.quota("q")
	old := p.hold(z)
	p.charge(z, 1, 5)
	p.charge(z, 2, 5)
	p.flush()
	p.charge(z, 1, 1)
	p.reset(z, 2)
	next := p.reloaded(z, z.Window)
	h := p.hold(next, p.quota("added"))
	must(t, old.Close())
	p.expect(next, 1, 6, 0)
	p.expect(next, 2, 0, 0)
	p.charge(next, 1, 1)
	must(t, h.Close())

	p = p.restart(0)
	z = p.held(p.quota("q"))
	p.expect(z, 1, 7, 0)
	p.expect(z, 2, 0, 0)
}

func TestAReloadDoesNotWaitForAWrite(t *testing.T) {
	p := firstRun(t)
	z := p.held(p.quota("q"))
	p.mu.Lock()
	defer p.mu.Unlock()
	p.hold(p.reloaded(z, z.Window))
}

func TestAFailedReloadWithAShorterWindowLosesNothing(t *testing.T) {
	for _, length := range []clock.Duration{minute, hour} {
		p := firstRun(t)
		z := p.held(p.sliding("z", day))
		p.charge(z, 1, 5)
		p.now.Add(2 * hour)
		failed := p.hold(p.reloaded(z, algo.Window{Length: length}))
		p.flush()
		must(t, failed.Close())
		p = p.restart(0)
		p.expect(p.held(p.sliding("z", day)), 1, 5, 0)
	}
}

func TestAWindowThatBecomesLong(t *testing.T) {
	p := firstRun(t)
	z := p.held(p.sliding("z", day))
	p.charge(z, 1, 5)
	p.flush()

	// A slip in the config, mended by a reload, costs neither the saved counts nor the new ones.
	p = p.restart(hour)
	z = p.sliding("z", minute)
	old := p.hold(z)
	p.charge(z, 2, 3)
	p.flush()
	z = p.held(p.reloaded(z, algo.Window{Length: day}))
	p.expect(z, 1, 5, 0)
	must(t, old.Close())

	p = p.restart(hour)
	z = p.held(p.sliding("z", day))
	p.expect(z, 1, 5, 0)
	p.expect(z, 2, 3, 0)
}

func TestARemovedZoneComesBack(t *testing.T) {
	for _, diskFull := range []bool{false, true} {
		p := firstRun(t)
		z := p.quota("q")
		h := p.hold(z)
		p.charge(z, 0, 2)
		p.flush()
		makeRoom := func() {}
		if diskFull {
			makeRoom = p.fillDisk()
		}
		for n := range 5000 {
			p.charge(z, n, 1)
		}
		if err := h.Close(); (err != nil) != diskFull {
			t.Fatalf("with a full disk %v, Close returned %v", diskFull, err)
		}
		z = p.held(p.quota("q"))
		p.expect(z, 0, 3, 0)
		p.charge(z, 4999, 1)
		makeRoom()
		p.flush()

		p = p.restart(0)
		z = p.held(p.quota("q"))
		p.expect(z, 0, 3, 0)
		p.expect(z, 4999, 2, 0)
	}
}

func TestAnUnnamedZoneStaysUntilItExpires(t *testing.T) {
	for name, c := range map[string]struct {
		window func(*process) algo.Window
		ban    clock.Duration
		lasts  clock.Duration
	}{
		"log":     {func(*process) algo.Window { return algo.Window{Length: 5 * hour} }, 0, 5 * hour},
		"fixed":   {func(*process) algo.Window { return algo.Window{Mode: algo.ModeFixed, Length: day} }, 0, 12 * hour},
		"counter": {func(*process) algo.Window { return algo.Window{Mode: algo.ModeCounter, Length: day} }, 0, 36 * hour},
		"week":    {func(p *process) algo.Window { return p.calendar(algo.Week, 7) }, 0, 11*day + 12*hour},
		"ban":     {func(*process) algo.Window { return algo.Window{Length: hour} }, 9 * day, 9 * day},
	} {
		t.Run(name, func(t *testing.T) {
			p := firstRun(t)
			z := p.held(p.newZone("gone", zone.Window, 1<<20, c.window(p)))
			p.charge(z, 1, 1)
			p.ban(z, 1, c.ban)
			p.flush()

			p = p.restart(c.lasts - 1)
			p.hold(p.quota("other"))
			p.flush()
			if p.file.index[z.ID].empty() {
				t.Fatal("it went early")
			}
			p.now.Add(1)
			p.flush()
			if len(p.file.index) > 0 {
				t.Fatalf("the file still has %v", p.file.index)
			}
		})
	}
}

func TestAFailedWriteLosesNothing(t *testing.T) {
	p := firstRun(t)
	z := p.held(p.quota("q"))
	p.charge(z, -1, 9)
	p.flush()
	makeRoom := p.fillDisk()
	for range 3 {
		for n := range 5000 {
			p.charge(z, n, 1)
		}
		p.tick()
	}
	p.reset(z, -1)
	p.expectLogs("cannot save", 1)
	p.now.Add(minute)
	p.tick()
	p.expectLogs("cannot save", 2)
	makeRoom()
	p.tick()
	p.expectLogs("saved again", 1)

	p = p.restart(0)
	z = p.held(p.quota("q"))
	p.expect(z, -1, 0, 0)
	for n := range 5000 {
		p.expect(z, n, 3, 0)
	}
}

func TestSavingBesideRequestsAndReloads(t *testing.T) {
	p := firstRun(t)
	p.running, p.interval = false, time.Millisecond
	first := p.quota("q")
	h := p.hold(first)
	var clients sync.WaitGroup
	for range 4 {
		clients.Go(func() {
			for n := range 50_000 {
				p.charge(first, n%5000, 1)
			}
		})
	}
	for range 10 {
		old := h
		h = p.hold(p.reloaded(first, first.Window))
		must(t, old.Close())
	}
	clients.Wait()
	must(t, h.Close())

	p = newProcess(t, p.path, noon)
	z := p.held(p.quota("q"))
	for n := range 5000 {
		p.expect(z, n, 40, 0)
	}
}

func TestYieldingToASuccessor(t *testing.T) {
	for successor, want := range map[string]algo.Cost{"none": 6, "running": 105, "gone": 105} {
		old := firstRun(t)
		z := old.quota("q")
		h := old.hold(z)
		old.charge(z, 1, 5)
		must(t, h.Yield())
		old.charge(z, 1, 1)
		old.tick()

		next := newProcess(t, old.path, noon)
		if successor != "none" {
			next.charge(next.held(next.quota("q")), 1, 100)
			next.flush()
		}
		if successor == "gone" {
			next.kill()
		}
		must(t, h.Close())
		p := next.restart(0)
		p.expect(p.held(p.quota("q")), 1, want, 0)
	}
}
