package zone

import (
	"cmp"
	"context"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/table"
)

const (
	epoch  = clock.Time(1_800_000_000 * clock.Second)
	minute = 60 * clock.Second
)

var perMinute = algo.PerPeriod(1, 60)

func open(z *Zone, kind Kind) *Zone {
	z.Size = cmp.Or(z.Size, 1<<20)
	z.State = NewState(kind, z.Size)
	z.Open(epoch)
	return z
}

// ask judges one claim, filling in what a test leaves out.
func ask(now clock.Time, c Claim) Claim {
	c.Rate, c.Cost, c.DelayAbove = cmp.Or(c.Rate, c.Zone.Rate), cmp.Or(c.Cost, 1), cmp.Or(c.DelayAbove, c.Limit)
	c.Charge = c.Cost
	claims := []Claim{c}
	if c.Zone.Kind == Conn {
		Local{}.Acquire(now, &claims[0])
	} else {
		Local{}.Decide(now, claims)
	}
	return claims[0]
}

func ipv4(n int) table.Key {
	return table.AddressKey(netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)}))
}

func ipv6(n int) table.Key {
	return table.AddressKey(netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 13: byte(n >> 16), byte(n >> 8), byte(n)}))
}

func TestTimelineSeenOnNginx(t *testing.T) {
	z := open(&Zone{Rate: algo.PerPeriod(10, 1)}, Req)
	var got []int
	for second, offered := range []clock.Duration{15, 15, 10, 10, 7, 7, 10} {
		got = append(got, 0)
		for i := range offered {
			if ask(epoch.Add(clock.Duration(second)*clock.Second).Add(i*clock.Second/offered), Claim{Zone: z, Limit: 6}).Outcome == Admitted {
				got[second]++
			}
		}
	}
	if want := []int{15, 10, 10, 10, 7, 7, 10}; !slices.Equal(got, want) {
		t.Errorf("admitted %v, want %v", got, want)
	}
}

func TestOneMegabyteHoldsItsKeys(t *testing.T) {
	for name, key := range map[string]func(int) table.Key{"IPv4": ipv4, "IPv6": ipv6} {
		z := open(&Zone{Rate: perMinute}, Req)
		held := 0
		for ; ask(epoch, Claim{Zone: z, Key: key(held), Limit: 1}).Onset&Full == 0; held++ {
			if held == 32_000 {
				for i := range held {
					if ask(epoch, Claim{Zone: z, Key: key(i), Limit: 1}).Outcome != Refused {
						t.Fatalf("%s: key %d was lost", name, i)
					}
				}
			}
		}
		if stats := z.Stats(); held <= 32_000 || stats.Bytes > 1<<20 {
			t.Errorf("%s: held %d keys in %d bytes", name, held, stats.Bytes)
		}
		t.Logf("%s: %d keys before the first was dropped", name, held)
	}
}

func TestWindowMemoryFollowsRequests(t *testing.T) {
	z := open(&Zone{Size: 100 << 20, Window: algo.Window{Length: minute}}, Window)
	if bytes := z.Stats().Bytes; bytes != 0 {
		t.Errorf("an empty zone takes %d bytes", bytes)
	}
	var worst int64
	for keys := int64(1); keys <= 500_000; keys++ {
		ask(epoch, Claim{Zone: z, Key: ipv4(int(keys)), Limit: 1000})
		if keys%10_000 == 0 {
			worst = max(worst, z.Stats().Bytes/keys)
		}
	}
	t.Logf("at most %d bytes a key", worst)
	if worst > 64 {
		t.Errorf("%d bytes a key", worst)
	}
}

func TestFloodFreesNoAbuserAndLiftsNoBan(t *testing.T) {
	for _, z := range []*Zone{
		open(&Zone{Size: 32 << 10, Rate: perMinute}, Req),
		open(&Zone{Size: 32 << 10, Window: algo.Window{Length: minute}}, Window),
	} {
		refused, heavy, banned := Claim{Zone: z, Key: ipv6(1), Limit: 1}, Claim{Zone: z, Key: ipv6(2), Limit: 3}, Claim{Zone: z, Key: ipv6(3), Limit: 9}
		for _, c := range []Claim{refused, refused, heavy, heavy, heavy} {
			ask(epoch, c)
		}
		if err := (Local{}).Ban(epoch, z, banned.Key, minute); err != nil {
			t.Fatal(err)
		}
		now := epoch.Add(clock.Second)
		for i := range 100_000 {
			if ask(now, Claim{Zone: z, Key: ipv4(i), Limit: 1}).Outcome != Admitted {
				t.Fatalf("%s: a new key was refused", z.Kind)
			}
		}
		for name, c := range map[string]Claim{"refused": refused, "heavy": heavy, "banned": banned} {
			if ask(now, c).Outcome != Refused {
				t.Errorf("%s: the %s key was freed", z.Kind, name)
			}
		}
		if stats := z.Stats(); stats.Evicted < 90_000 || stats.Bytes > z.Size {
			t.Errorf("%s: %+v", z.Kind, stats)
		}
	}
}

func TestDrainedKeysGoBeforeLiveOnes(t *testing.T) {
	z := open(&Zone{Size: 32 << 10, Rate: algo.PerPeriod(1, 1)}, Req)
	for i := range 100_000 {
		ask(epoch.Add(clock.Duration(i)*clock.Second/100), Claim{Zone: z, Key: ipv4(i), Limit: 1})
	}
	if evicted := z.Stats().Evicted; evicted != 0 {
		t.Errorf("evicted %d keys with only 100 alive", evicted)
	}
}

func TestFloodOfBansLeavesRoomForNewClients(t *testing.T) {
	z := open(&Zone{Size: 32 << 10, Rate: perMinute}, Req)
	for i := range 20_000 {
		c := Claim{Zone: z, Key: ipv4(i), Limit: 1, Ban: minute}
		if ask(epoch, c).Outcome != Admitted || ask(epoch, c).Outcome != Refused {
			t.Fatalf("key %d was not admitted just once", i)
		}
	}
}

func TestLongLogIsCoarsenedNotDropped(t *testing.T) {
	const limit, step = 50_000, minute / 100_000
	z := open(&Zone{Size: 64 << 10, Window: algo.Window{Length: minute}}, Window)
	var times []clock.Time
	for now := epoch; now < epoch.Add(5*minute); now = now.Add(step) {
		if ask(now, Claim{Zone: z, Limit: limit}).Outcome == Admitted {
			if times = append(times, now); len(times) > limit && now.Sub(times[len(times)-1-limit]) < minute {
				t.Fatal("admitted more than the limit")
			}
		}
	}
	if stats := z.Stats(); len(times) < 5*limit*97/100 || stats.Coarsened == 0 || stats.Bytes > z.Size {
		t.Errorf("admitted %d of %d; %+v", len(times), 5*limit, stats)
	}
}

func TestFullConnZoneRefusesAndDropsNothing(t *testing.T) {
	z := open(&Zone{Size: 32 << 10}, Conn)
	var held []Claim
	for i := range 5000 {
		if c := ask(epoch, Claim{Zone: z, Key: ipv4(i), Limit: 1}); c.Outcome == Admitted {
			held = append(held, c)
		}
	}
	if stats := z.Stats(); int64(len(held)) != stats.Capacity || stats.InFlight != stats.Capacity {
		t.Fatalf("%d slots taken; %+v", len(held), stats)
	}
	for i := range held {
		if ask(epoch, Claim{Zone: z, Key: held[i].Key, Limit: 1}).Outcome != Refused {
			t.Fatal("a slot was dropped")
		}
		Local{}.Release(epoch, &held[i])
	}
	if stats := z.Stats(); stats.Entries != 0 || stats.InFlight != 0 {
		t.Errorf("%+v", stats)
	}
}

func TestBan(t *testing.T) {
	z := open(&Zone{Rate: algo.PerPeriod(1, 1)}, Req)
	dry := Claim{Zone: z, Key: ipv4(1), Limit: 1, Ban: minute, DryRun: true}
	c := Claim{Zone: z, Key: ipv4(2), Limit: 1, Ban: minute}
	for i, step := range []struct {
		claim Claim
		after clock.Duration
		want  Verdict
	}{
		{dry, 0, Verdict{}},
		{dry, 0, Verdict{Outcome: Refused, Wait: clock.Second, Onset: OverLimit}},
		{dry, clock.Second, Verdict{}},
		{c, 0, Verdict{}},
		{c, 0, Verdict{Outcome: Refused, Wait: minute, Onset: OverLimit | Banned}},
		{c, 1, Verdict{Outcome: Refused, Wait: minute - 1}},
		{c, minute - 1, Verdict{Outcome: Refused, Wait: 1}},
		{c, minute, Verdict{}},
	} {
		got := ask(epoch.Add(step.after), step.claim)
		if got.Outcome != step.want.Outcome || got.Wait != step.want.Wait || got.Onset != step.want.Onset {
			t.Errorf("step %d: got %+v, want %+v", i, got.Verdict, step.want)
		}
	}
}

func TestKeyKeepsItsUseAcrossTiersAndSizes(t *testing.T) {
	z := open(&Zone{}, Req)
	for range 3 {
		ask(epoch, Claim{Zone: z, Rate: perMinute, Limit: 3})
	}
	larger := &Zone{State: z.State, Size: 4 << 20}
	larger.Open(epoch)
	z.Close(epoch)
	fast := Claim{Zone: larger, Rate: algo.PerPeriod(10, 1), Limit: 3}
	if got := ask(epoch, fast); got.Outcome != Refused || got.Wait != clock.Second/10 {
		t.Errorf("got %+v", got.Verdict)
	}
	if capacity := larger.Stats().Capacity; capacity < 4*32_000 {
		t.Errorf("the larger zone holds %d keys", capacity)
	}
}

func TestPendingRequestsHoldTheirPlace(t *testing.T) {
	z := open(&Zone{Window: algo.Window{Length: minute}}, Window)
	c := Claim{Zone: z, Limit: 2, Tentative: true}
	expect := func(want Outcome) Claim {
		t.Helper()
		got := ask(epoch, c)
		if got.Outcome != want {
			t.Fatalf("got %+v, want outcome %d", got.Verdict, want)
		}
		return got
	}
	success, failure := expect(Admitted), expect(Admitted)
	expect(Undecided)
	Local{}.Confirm(epoch, &failure)
	expect(Undecided)
	Local{}.Release(epoch, &success)
	failure = expect(Admitted)
	Local{}.Confirm(epoch, &failure)
	expect(Refused)
}

// Goroutines name two zones in either order. A refusal by one must leave no trace in the other.
func TestConcurrentDecisionsAreWhole(t *testing.T) {
	const keys, limit = 20, 50
	wide, tight := open(&Zone{Rate: perMinute}, Req), open(&Zone{Window: algo.Window{Length: minute}}, Window)
	var passed atomic.Int64
	var group sync.WaitGroup
	for range 8 {
		group.Go(func() {
			for i := range 2000 {
				claims := []Claim{
					{Zone: wide, Rate: perMinute, Limit: 10_000, DelayAbove: 10_000, Cost: 1, Charge: 1},
					{Zone: tight, Key: ipv4(i % keys), Limit: limit, Cost: 1, Charge: 1},
				}
				if rand.IntN(2) == 0 {
					slices.Reverse(claims)
				}
				if (Local{}).Decide(epoch, claims) == Admitted {
					passed.Add(1)
				}
			}
		})
	}
	group.Wait()
	usage, _ := Local{}.Inspect(epoch, wide, table.Key{})
	if results := tight.Stats().Results; passed.Load() != keys*limit || usage.Used != keys*limit || results[Passed] != keys*limit || results[Rejected] != 16_000-keys*limit {
		t.Errorf("%d passed, %v charged, counted %v", passed.Load(), usage.Used, results)
	}
}

func TestQueueIsFirstInFirstOut(t *testing.T) {
	const waiters, leaver = 6, 2
	z := open(&Zone{}, Conn)
	first := ask(epoch, Claim{Zone: z, Limit: 1})
	leaving, leave := context.WithCancel(t.Context())
	order := make(chan int, waiters)
	var group sync.WaitGroup
	for i := range waiters {
		ctx := t.Context()
		if i == leaver {
			ctx = leaving
		}
		group.Go(func() {
			var c Claim
			if z.Queue(ctx, table.Key{}, QueueOptions{Length: waiters}, func() bool { c = ask(epoch, Claim{Zone: z, Limit: 1}); return c.Outcome == Admitted }) {
				order <- i
				Local{}.Release(epoch, &c)
			}
		})
		awaitQueued(z, i+1)
	}
	if z.Queue(t.Context(), table.Key{}, QueueOptions{Length: waiters}, func() bool { return true }) {
		t.Error("a full queue took another")
	}
	leave()
	awaitQueued(z, waiters-1)
	Local{}.Release(epoch, &first)
	group.Wait()
	close(order)
	var got []int
	for i := range order {
		got = append(got, i)
	}
	if want := []int{0, 1, 3, 4, 5}; !slices.Equal(got, want) || z.Queued(&table.Key{}) {
		t.Errorf("served %v, want %v", got, want)
	}
}

func awaitQueued(z *Zone, n int) {
	for z.Stats().Queued != int64(n) {
		time.Sleep(time.Millisecond)
	}
}

func TestDefaultZoneKeepsALongLogExact(t *testing.T) {
	z := open(&Zone{Size: 10 << 20, Window: algo.Window{Length: minute}}, Window)
	for now := epoch; now < epoch.Add(5*minute); now = now.Add(minute / 4000) {
		ask(now, Claim{Zone: z, Limit: 3500})
	}
	if stats := z.Stats(); stats.Coarsened != 0 || stats.Results[Passed] != 5*3500 {
		t.Errorf("%+v", stats)
	}
}

func TestCrowdedLogsRefuseNoModestClient(t *testing.T) {
	for _, keys := range []int{1000, 1500, 2000, 4000} {
		for _, each := range []algo.Cost{6, 60} { // requests a minute, against a limit two thirds higher
			z := open(&Zone{Size: 128 << 10, Window: algo.Window{Length: minute}}, Window)
			heavy := Claim{Zone: z, Key: ipv6(1), Limit: each * 5 / 3}
			var heavyAdmitted algo.Cost
			for now := epoch; now < epoch.Add(5*minute); now = now.Add(minute / clock.Duration(each)) {
				for i := range keys {
					if ask(now.Add(clock.Duration(i)), Claim{Zone: z, Key: ipv4(i), Limit: heavy.Limit}).Outcome != Admitted {
						t.Fatalf("%d keys, %d a minute: one was refused", keys, each)
					}
				}
				for ask(now.Add(clock.Duration(keys)), heavy).Outcome == Admitted {
					heavyAdmitted++
				}
			}
			if bytes := z.Stats().Bytes; heavyAdmitted > 5*heavy.Limit || bytes > z.Size {
				t.Errorf("%d keys: an abuser got %d through, in %d bytes", keys, heavyAdmitted, bytes)
			}
		}
	}
}

func TestLongerOfTwoBansHolds(t *testing.T) {
	z := open(&Zone{Rate: perMinute}, Req)
	long := ask(epoch, Claim{Zone: z, Limit: 1, Ban: 60 * minute})
	short := long
	short.Ban = minute
	Local{}.Decide(epoch, []Claim{long, short})
	if usage, _ := (Local{}).Inspect(epoch, z, table.Key{}); usage.BanLeft != long.Ban {
		t.Errorf("%+v", usage)
	}
}
