package saved

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

// A zone that is saved, killed and loaded at random must agree with one that never stops.
func TestRestartsChangeNothing(t *testing.T) {
	for name, window := range map[string]func(*process) algo.Window{
		"log":       func(*process) algo.Window { return algo.Window{Length: 3 * hour} },
		"precision": func(*process) algo.Window { return algo.Window{Length: 3 * hour, Precision: 10 * minute} },
		"counter":   func(*process) algo.Window { return algo.Window{Mode: algo.ModeCounter, Length: 2 * hour} },
		"fixed":     func(*process) algo.Window { return algo.Window{Mode: algo.ModeFixed, Length: 5 * hour} },
		"day":       func(p *process) algo.Window { return p.calendar(algo.Day, 1) },
	} {
		t.Run(name, func(t *testing.T) {
			const keys = 12
			random, p := rand.New(rand.NewPCG(1, 2)), firstRun(t)
			newZone := func() *zone.Zone { return p.newZone("z", zone.Window, 1<<20, window(p)) }
			model, z := newZone(), p.held(newZone())
			for range 1500 {
				p.now.Add(clock.Duration(random.Int64N(int64(5 * minute))))
				n, amount, action := random.IntN(keys), 1+random.Int64N(4), random.IntN(40)
				for _, each := range []*zone.Zone{model, z} {
					switch {
					case action == 0:
						p.reset(each, n)
					case action < 3:
						p.ban(each, n, clock.Duration(amount-1)*hour)
					case p.usage(each, n).BanLeft == 0:
						p.charge(each, n, algo.Cost(amount))
					}
				}
				if random.IntN(15) > 0 {
					continue
				}
				p.journals[z.ID].stale = random.IntN(5) == 0
				p.flush()
				if random.IntN(3) == 0 {
					p = p.restart(clock.Duration(random.Int64N(int64(hour))))
					z = p.held(newZone())
				}
				for n := range keys {
					want := p.usage(model, n)
					p.expect(z, n, algo.Cost(want.Used), want.BanLeft)
				}
			}
		})
	}
}

func TestAClockSetBetweenRuns(t *testing.T) {
	p := firstRun(t)
	quota, log := p.quota("q"), p.sliding("log", hour)
	p.hold(quota, log)
	p.charge(quota, 1, 5)
	p.charge(log, 1, 5)
	p.ban(quota, 2, 2*hour)
	p.flush()

	p = p.restart(-400 * day)
	quota, log = p.quota("q"), p.sliding("log", hour)
	p.hold(quota, log)
	p.expect(quota, 1, 5, 0)
	p.expect(log, 1, 5, 0)
	p.expect(quota, 2, 0, 2*hour)
	p.now.Add(hour)
	p.expect(log, 1, 0, 0)
	p.flush()

	// The run with the wrong clock has spoilt nothing.
	p = p.restart(400 * day)
	quota = p.held(p.quota("q"))
	p.expect(quota, 1, 5, 0)
	p.expect(quota, 2, 0, hour)
}

func TestAClockSetDuringARun(t *testing.T) {
	for _, step := range []clock.Duration{400 * day, -400 * day} {
		p := firstRun(t)
		z := p.held(p.sliding("z", hour))
		p.charge(z, 1, 5)
		p.ban(z, 2, 2*hour)
		p.flush()
		p.skew = step
		p.flush()

		p = p.restart(hour - 1)
		z = p.held(p.sliding("z", hour))
		p.expect(z, 1, 5, 0)
		p.now.Add(1)
		p.expect(z, 1, 0, 0)
		p.expect(z, 2, 0, hour)
	}
}

func TestALongLogIsExactAfterACrash(t *testing.T) {
	const requests = 6000
	for _, clean := range []bool{true, false} {
		p := firstRun(t)
		model, z := p.sliding("model", hour), p.sliding("z", hour)
		h := p.hold(z)
		p.file.db.NoSync = true
		for n := range requests {
			claims := []zone.Claim{{Zone: model, Key: key(1), Limit: 1e6, Cost: 3, Charge: 3}, {Zone: z, Key: key(1), Limit: 1e6, Cost: 3, Charge: 3}}
			zone.Local{}.Decide(p.now.Load(), claims)
			p.now.Add(clock.Second)
			if n%20 == 0 {
				before := p.file.index[z.ID]
				p.flush()
				if after := p.file.index[z.ID]; after.First == before.First && after.Size-before.Size > 10*longestWholeLog {
					t.Fatalf("a change took %d bytes", after.Size-before.Size)
				}
			}
			for i := range claims {
				zone.Local{}.Adjust(p.now.Load(), &claims[i], algo.Cost(min(n%7, 3)))
			}
		}
		p.flush()
		if clean {
			must(t, h.Close())
		}
		p = p.restart(10 * minute)
		z = p.held(p.sliding("z", hour))
		for range hour / clock.Second {
			p.expect(z, 1, algo.Cost(p.usage(model, 1).Used), 0)
			p.now.Add(clock.Second)
		}
	}
}

func TestACrashInTheMiddleOfASnapshot(t *testing.T) {
	const keys = 300_000
	p := firstRun(t)
	open := func() *zone.Zone { return p.held(p.newZone("q", zone.Window, 16<<20, p.calendar(algo.Month, 31))) }
	z := open()
	for n := range keys {
		p.charge(z, n, 1)
	}
	p.flush()
	for round := range int64(2) {
		for n := range 100 {
			p.charge(z, n, 1)
		}
		p.flush()
		if p.journals[z.ID].snapshot == nil {
			t.Fatal("no snapshot is in progress")
		}
		if round == 1 { // this one ends, with changes on both sides of where it had got to
			for n := range 100 {
				p.reset(z, 100+n)
			}
			p.flush()
			if p.journals[z.ID].snapshot != nil || p.file.index[z.ID].First == 0 {
				t.Fatal("the snapshot has not replaced anything")
			}
		}
		p = p.restart(0)
		z = open()
		for n := range keys {
			want := [...]int64{2 + round, 1 - round, 1}[min(n/100, 2)]
			if p.usage(z, n).Used != float64(want) {
				p.expect(z, n, algo.Cost(want), 0)
			}
		}
	}
}

func TestTheFileIsBoundedAsTheZoneIs(t *testing.T) {
	const size = 256 << 10
	p := firstRun(t)
	open := func() *zone.Zone { return p.held(p.newZone("q", zone.Window, size, p.calendar(algo.Day, 1))) }
	z := open()
	p.charge(z, -1, 100)
	for n := range 400_000 {
		p.charge(z, n, 1)
		if n%2000 == 0 {
			p.flush()
		}
	}
	if got := len(p.bytes()); got > 4*size+1<<20 {
		t.Errorf("the file has %d bytes", got)
	}
	p = p.restart(0)
	p.expect(open(), -1, 100, 0)
	p.now.Add(36 * hour)
	p.flush()
	if len(p.file.index) > 0 {
		t.Errorf("after the next day the file still has %v", p.file.index)
	}
}

func TestAFloodDoesNotUndoAReset(t *testing.T) {
	p := firstRun(t)
	open := func() *zone.Zone { return p.held(p.newZone("q", zone.Window, 32<<10, p.calendar(algo.Day, 1))) }
	z := open()
	p.charge(z, -1, 100)
	p.ban(z, -2, day)
	p.flush()
	p.reset(z, -1)
	p.ban(z, -2, 0)
	for n := range 5000 {
		p.charge(z, n, 2)
	}
	p.flush()
	p = p.restart(0)
	z = open()
	p.expect(z, -1, 0, 0)
	p.expect(z, -2, 0, 0)
}

func TestExpiredKeysLeaveAQuietZone(t *testing.T) {
	p := firstRun(t)
	z := p.held(p.sliding("z", hour))
	p.ban(z, -1, 30*day)
	for n := range 1000 {
		p.charge(z, n, 1)
	}
	p.flush()
	p.now.Add(day)
	p.flush()
	if p.file.index[z.ID].Size > 40 {
		t.Errorf("one ban takes %d bytes", p.file.index[z.ID].Size)
	}
}

func TestAZoneThatHasShrunkSaysSo(t *testing.T) {
	p := firstRun(t)
	z := p.held(p.quota("q"))
	for n := range 5000 {
		p.charge(z, n, 1)
	}
	p.charge(z, 7, 50)
	p.flush()
	p = p.restart(0)
	p.expect(p.held(p.newZone("q", zone.Window, 32<<10, p.calendar(algo.Month, 31))), 7, 51, 0)
	p.expectLogs("too small", 1)
}

func FuzzDecode(f *testing.F) {
	at := moment{now: noon, skew: hour}
	seed := encoder{at: at}
	seed.add(zone.Record{Kind: zone.BanRecord, Key: key(1), Until: noon.Add(day)})
	seed.add(zone.Record{Kind: zone.GrantRecord, Key: key(1), Until: noon.Add(day), Amount: 7})
	seed.add(zone.Record{Kind: zone.NameRecord, Key: key(1), Name: "acme"})
	seed.add(zone.Record{Key: key(2)})
	seed.add(zone.Record{Kind: zone.TailRecord, Key: key(1), Stamps: []algo.Stamp{algo.NewStamp(noon.Add(-minute), 70), algo.NewStamp(noon, 1)}})
	seed.add(zone.Record{Key: key(3), Stamps: []algo.Stamp{algo.NewStamp(noon.Add(-minute), 2), algo.NewStamp(noon, algo.MaxLimit)}})
	f.Add(seed.batches[0])
	f.Add(seed.batches[0][:30])
	f.Fuzz(func(t *testing.T, batch []byte) {
		z := firstRun(t).sliding("z", hour)
		read := func(batches ...[]byte) (records []string, again encoder, err error) {
			again.at = at
			for i := 0; i < len(batches) && err == nil; i++ {
				err = decode(batches[i], at, func(record zone.Record) {
					records = append(records, fmt.Sprint(record))
					again.add(record)
					z.Restore(noon, record)
				})
			}
			return records, again, err
		}
		first, again, _ := read(batch)
		if second, _, err := read(again.batches...); err != nil || !slices.Equal(first, second) {
			t.Fatalf("%v became %v: %v", first, second, err)
		}
	})
}

// BenchmarkMillionKeys saves, snapshots and loads a million keys. Each "wait" is the longest that
// a request took meanwhile, and idle-wait is the same with nothing being saved.
func BenchmarkMillionKeys(b *testing.B) {
	const keys = 1_000_000
	for b.Loop() {
		p := firstRun(b)
		newZone := func() *zone.Zone { return p.newZone("q", zone.Window, 40<<20, p.calendar(algo.Month, 31)) }
		z := newZone()
		h := p.hold(z)
		for n := range keys {
			p.charge(z, n, 1)
		}
		timed := func(name string, work func()) {
			began := time.Now()
			work()
			b.ReportMetric(time.Since(began).Seconds()*1000, name+"-ms")
		}
		besideRequests := func(name string, work func()) {
			stop, longest := make(chan struct{}), make(chan time.Duration)
			go func() { longest <- longestRequest(p, z, stop) }()
			timed(name, work)
			close(stop)
			b.ReportMetric((<-longest).Seconds()*1000, name+"-wait-ms")
		}
		reportSize := func(name string) {
			info, err := os.Stat(p.path)
			must(b, err)
			b.ReportMetric(float64(info.Size())/1e6, name+"-MB")
		}
		besideRequests("idle", func() { time.Sleep(300 * time.Millisecond) })
		besideRequests("save", p.flush)
		reportSize("file")
		besideRequests("snapshot", func() {
			for p.flush(); p.journals[z.ID].snapshot != nil; {
				p.flush()
			}
		})
		reportSize("file-after-snapshot")
		for n := range 10_000 {
			p.charge(z, n, 1)
		}
		timed("save-10k", p.flush)
		must(b, h.Close())

		z = newZone()
		timed("load", func() { p.hold(z) })
		if got := z.Stats().Entries; got != keys {
			b.Fatalf("%d keys were loaded", got)
		}
		p.kill()
	}
}

// longestRequest makes requests without a pause, each for one of enough keys to meet every lock.
func longestRequest(p *process, z *zone.Zone, stop <-chan struct{}) (longest time.Duration) {
	for {
		select {
		case <-stop:
			return longest
		default:
			began := time.Now()
			p.charge(z, rand.IntN(2000), 1)
			longest = max(longest, time.Since(began))
		}
	}
}
