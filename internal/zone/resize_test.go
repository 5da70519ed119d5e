package zone

import (
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/algo"
)

// resized does what a reload does.
func resized(z *Zone, size int64) *Zone {
	next := *z
	next.Size = size
	next.Open(epoch)
	z.Close(epoch)
	return &next
}

func TestASmallerSizeIsKeptTo(t *testing.T) {
	z := open(&Zone{Size: 256 << 20, Rate: perMinute}, Req)
	heavy := ask(epoch, Claim{Zone: z, Key: ipv6(1), Limit: 5, Cost: 5})
	if err := (Local{}).Ban(epoch, z, ipv6(2), minute); err != nil {
		t.Fatal(err)
	}
	flood := func(from int) {
		for i := range 50_000 {
			ask(epoch, Claim{Zone: z, Key: ipv4(from + i), Limit: 1})
		}
	}
	flood(0)
	z = resized(z, 64<<10)
	flood(50_000)
	fresh := open(&Zone{Size: z.Size, Rate: perMinute}, Req)
	if stats := z.Stats(); stats.Bytes > z.Size || stats.Capacity != fresh.Stats().Capacity || stats.Results[Passed] != 100_001 {
		t.Errorf("%+v", stats)
	}
	if usageOf(epoch, z, heavy.Key).Used != 5 || usageOf(epoch, z, ipv6(2)).BanLeft != minute {
		t.Error("the heavy key or the ban was lost")
	}
}

func TestAResizedZoneKeepsALongLogExact(t *testing.T) {
	for _, before := range []int64{32 << 10, 256 << 20, 2<<30 - 1} {
		z := resized(open(&Zone{Size: before, Window: algo.Window{Length: minute}}, Window), 10<<20)
		for now := epoch; now < epoch.Add(5*minute); now = now.Add(minute / 4000) {
			ask(now, Claim{Zone: z, Limit: 3500})
			if now == epoch.Add(minute/2) {
				z = resized(resized(z, 64<<20+1<<30), 10<<20)
			}
		}
		if stats := z.Stats(); stats.Coarsened != 0 || stats.Results[Passed] != 5*3500 {
			t.Errorf("from %d: %+v", before, stats)
		}
	}
}

func TestResizingBesideRequestsLosesNothing(t *testing.T) {
	const clients, requests, keys = 4, 5000, 100
	window, slots := open(daily(1<<20), Window), open(&Zone{}, Conn)
	var group sync.WaitGroup
	for range clients {
		group.Go(func() {
			for i := range requests {
				slot := ask(epoch, Claim{Zone: slots, Key: ipv4(i % keys), Limit: clients})
				pending := ask(epoch, Claim{Zone: window, Key: slot.Key, Limit: algo.MaxLimit, Tentative: true})
				Local{}.Confirm(epoch, &pending)
				Local{}.Release(epoch, &slot)
			}
		})
	}
	for i, a, b := 0, window, slots; i < 100; i++ {
		size := int64(128<<10) << (i * 5 % 11)
		a, b = resized(a, size), resized(b, size)
		runtime.Gosched()
	}
	group.Wait()
	usages := slices.Collect(window.Usages(epoch))
	if len(usages) != keys || slices.ContainsFunc(usages, func(u Usage) bool { return u.Used != clients*requests/keys }) {
		t.Errorf("%+v", usages)
	}
	for _, z := range []*Zone{window, slots} {
		if stats := z.Stats(); stats.InFlight != 0 || stats.Results[Passed] != clients*requests {
			t.Errorf("%s: %+v", z.Kind, stats)
		}
	}
}

func TestUsagesListsEachKeyOnceThroughAResize(t *testing.T) {
	const keys = 2000
	for _, size := range []int64{128 << 10, 256 << 20} {
		z := open(daily(4<<20), Window)
		for i := range keys {
			ask(epoch, Claim{Zone: z, Key: ipv4(i), Limit: 1})
		}
		seen, listed := map[string]bool{}, 0
		for usage := range z.Usages(epoch) {
			seen[usage.Key.String()] = true
			listed++
			if listed == keys/2 {
				resized(z, size)
			}
		}
		if len(seen) != keys || listed != keys {
			t.Errorf("listed %d keys in %d rows", len(seen), listed)
		}
	}
}

func TestAQuietZoneIsSmallWhateverItsSize(t *testing.T) {
	const zones = 100
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range zones {
		ask(epoch, Claim{Zone: open(daily(320<<20), Window), Limit: 1})
	}
	runtime.ReadMemStats(&after)
	if each := (after.TotalAlloc - before.TotalAlloc) / zones; each > 8<<10 {
		t.Errorf("a zone with one key takes %d bytes", each)
	}
}
