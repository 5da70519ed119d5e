package zone

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/config"
	"github.com/caddylimits/caddy-limits/internal/table"
)

const day = 24 * 60 * minute

func daily(size int64) *Zone {
	return &Zone{Size: size, Window: algo.Window{Mode: algo.ModeFixed, Length: day, Calendar: &algo.Calendar{Location: time.UTC}}}
}

var midnight = epoch.Truncate(day).Add(day)

func usageOf(now clock.Time, z *Zone, key table.Key) Usage {
	usage, _ := Local{}.Inspect(now, z, key)
	return usage
}

func TestInventedKeysEraseNoCustomer(t *testing.T) {
	for _, z := range []*Zone{daily(64 << 10), {Size: 64 << 10, Window: algo.Window{Length: day}}} {
		z.Tiered = true
		open(z, Window)
		for customer := range 60 {
			for i := range clock.Duration(2) {
				ask(epoch.Add(i), Claim{Zone: z, Key: ipv6(customer), Limit: 10_000})
			}
		}
		for i := range 50_000 {
			c := Claim{Zone: z, Key: ipv4(i), Limit: 1}
			ask(epoch.Add(2), c)
			ask(epoch.Add(2), c)
		}
		for customer := range 60 {
			if got := usageOf(epoch.Add(2), z, ipv6(customer)); got.Used != 2 {
				t.Fatalf("customer %d: %+v", customer, got)
			}
		}
	}
}

func TestAQuotaShortOfRoomForLogsKeepsEveryCount(t *testing.T) {
	const keys, each = 1500, 9
	z := open(&Zone{Size: 128 << 10, Window: algo.Window{Length: day}}, Window)
	now := epoch
	for range each {
		now = now.Add(minute)
		for i := range keys {
			ask(now, Claim{Zone: z, Key: ipv4(i), Limit: 100})
		}
	}
	for i := range keys {
		if got := usageOf(now, z, ipv4(i)).Used; got != each {
			t.Fatalf("key %d has used %v", i, got)
		}
	}
	if stats := z.Stats(); stats.Coarsened == 0 || stats.Bytes > z.Size {
		t.Errorf("%+v", stats)
	}
}

func TestAdjust(t *testing.T) {
	for name, z := range map[string]*Zone{
		"bucket":  open(&Zone{Rate: perMinute}, Req),
		"log":     open(&Zone{Window: algo.Window{Length: minute}}, Window),
		"counter": open(&Zone{Window: algo.Window{Mode: algo.ModeCounter, Length: minute}}, Window),
		"day":     open(daily(0), Window),
	} {
		line := Claim{Zone: z, Limit: 1000, Cost: 100}
		var want float64
		for _, charge := range []algo.Cost{10, 0, 100, 5000} {
			c := ask(epoch, line)
			Local{}.Adjust(epoch, &c, charge)
			Local{}.Release(epoch, &c) // it holds nothing any more
			want += float64(charge)
			if got := usageOf(epoch, z, c.Key).Used; got != want {
				t.Fatalf("%s: used %v, want %v", name, got, want)
			}
		}
		refused := ask(epoch, line)
		if refused.Outcome != Refused || ask(epoch.Add(refused.Wait-1), line).Outcome != Refused {
			t.Errorf("%s: overdrawn, got %+v", name, refused.Verdict)
		}
		free := []Claim{{Zone: z, Rate: z.Rate, Limit: 1000}}
		if (Local{}).Decide(epoch, free) != Admitted || free[0].Wait != 0 || free[0].Remaining() != 0 {
			t.Errorf("%s: a free request got %+v", name, free[0].Verdict)
		}
		if ask(epoch.Add(refused.Wait), line).Outcome != Admitted {
			t.Errorf("%s: refused after its wait", name)
		}
	}
}

func TestHugeChargesDoNotWrapAround(t *testing.T) {
	for _, z := range []*Zone{open(&Zone{Rate: perMinute}, Req), open(daily(0), Window)} {
		line := Claim{Zone: z, Limit: 10}
		for _, c := range []Claim{ask(epoch, line), ask(epoch, line), ask(epoch, line)} {
			Local{}.Adjust(epoch, &c, algo.MaxLimit)
		}
		if got, want := usageOf(epoch, z, line.Key).Used, [...]float64{Req: algo.MaxCapacity, Window: float64(algo.MaxCount)}[z.Kind]; got != want {
			t.Errorf("%s: used %v", z.Kind, got)
		}
	}
}

func TestThePreviousWindow(t *testing.T) {
	z := open(daily(0), Window)
	line := Claim{Zone: z, Limit: 1000, Cost: 100}
	expect := func(now clock.Time, used float64, previous algo.Cost) {
		t.Helper()
		got := slices.Collect(z.Usages(now))
		if len(got) != 1 || got[0].Used != used || got[0].Previous != previous {
			t.Fatalf("got %+v, want %v used and %d before", got, used, previous)
		}
	}
	cheap, dear := ask(midnight.Add(-1), line), ask(midnight.Add(-1), line)
	expect(midnight.Add(-1), 200, 0)
	expect(midnight, 0, 200)
	Local{}.Adjust(midnight, &cheap, 30)
	expect(midnight, 0, 130)
	ask(midnight.Add(-1), line) // it read the clock early and got the lock late
	expect(midnight, 0, 230)
	Local{}.Adjust(midnight, &dear, 150)
	expect(midnight, 50, 230)
	if err := (Local{}).Reset(midnight.Add(day), z, line.Key); err != nil {
		t.Fatal(err)
	}
	expect(midnight.Add(day), 0, 50)
	if got := slices.Collect(z.Usages(midnight.Add(2 * day))); len(got) > 0 {
		t.Errorf("two days later: %+v", got)
	}
}

func TestAGrantLastsForItsWindowAndLeavesTheCountTrue(t *testing.T) {
	for ends, z := range map[clock.Time]*Zone{midnight: daily(0), epoch.Add(day): {Window: algo.Window{Length: day}}} {
		line := Claim{Zone: open(z, Window), Limit: 2}
		admits := func(now clock.Time) (n int) {
			for ask(now, line).Outcome == Admitted {
				n++
			}
			return n
		}
		admits(epoch)
		for _, amount := range []algo.Cost{-9, 2, 5, -4} {
			if err := (Local{}).Grant(epoch, z, line.Key, amount); err != nil {
				t.Fatal(err)
			}
		}
		if got := ask(epoch, line); got.Remaining() != 2 || got.Allowance() != 5 || admits(epoch) != 2 {
			t.Errorf("got %+v", got.Verdict)
		}
		if got := usageOf(ends.Add(-1), z, line.Key); got.Used != 5 || got.Granted != 3 || got.Reset != 1 {
			t.Errorf("got %+v", got)
		}
		if got := admits(ends); got != 2 {
			t.Errorf("the next window admitted %d", got)
		}
	}
}

func TestNamesStayWithinTheSizeAndWithTheHeaviestKeys(t *testing.T) {
	z := daily(256 << 10)
	z.Named = true
	open(z, Window)
	asked := 0
	use := func(name string, cost algo.Cost) table.Key {
		c := ask(epoch, Claim{Zone: z, Key: table.TextKey([]byte(name), false), Limit: 100, Cost: cost})
		if c.WantsName {
			asked++
			Local{}.Name(epoch, z, c.Key, name)
		}
		return c.Key
	}
	long := strings.Repeat("customer ", 200)
	use(long, 1)
	customer := use(long, 1)
	if asked != 1 {
		t.Errorf("asked %d times for one name", asked)
	}
	for i := range 30_000 {
		use(fmt.Sprintf("%040d", i), 1)
		if bytes := z.Stats().Bytes; bytes > z.Size {
			t.Fatalf("%d bytes", bytes)
		}
	}
	if got := usageOf(epoch, z, customer).Name; got != long {
		t.Errorf("the name is %q", got)
	}
}

func TestTwoMillionInventedKeysFitInTheDefaultQuotaZone(t *testing.T) {
	// A sixty-fourth of the keys in a sixty-fourth of the size, in the mode that has least room for keys.
	const keys, size = 2_000_000 / 64, config.DefaultQuotaSize / 64
	z := open(&Zone{Size: size, Tiered: true, Named: true, Window: algo.Window{Length: day}}, Window)
	for i := range keys {
		for request := range clock.Duration(3) {
			ask(epoch.Add(request), Claim{Zone: z, Key: ipv4(i), Limit: 2, Ban: day})
		}
	}
	if stats := z.Stats(); stats.Evicted > 0 || stats.Bytes > size {
		t.Errorf("%+v", stats)
	}
}
