package blocklist

import (
	"errors"
	"net/netip"
	"testing"

	"github.com/caddylimits/caddy-limits/internal/clock"
)

const (
	start = clock.Time(1_800_000_000 * clock.Second)
	hour  = 3600 * clock.Second
)

var (
	address = netip.MustParseAddr
	network = netip.MustParsePrefix
)

func isBlocked(l *List, now clock.Time, text string) bool {
	_, blocked := l.Find(now, address(text))
	return blocked
}

func TestBlocksGrowAndAreForgotten(t *testing.T) {
	var l List
	now, durations := start, []clock.Duration{clock.Second, 60 * clock.Second, hour}
	for i, step := range []struct{ pause, want clock.Duration }{
		{0, clock.Second}, {0, 60 * clock.Second}, {Memory - 1, hour}, {0, hour}, {Memory, clock.Second},
	} {
		now = now.Add(step.pause)
		b, begun := l.Punish(now, address("192.0.2.1"), durations, "rule")
		if !begun || b.Until.Sub(now) != step.want {
			t.Fatalf("offence %d: begun %t, for %d", i+1, begun, b.Until.Sub(now))
		}
		if _, again := l.Punish(now+1, address("192.0.2.1"), durations, "rule"); again {
			t.Fatal("a request that was in flight counted as another offence")
		}
		if now = b.Until; !isBlocked(&l, now-1, "192.0.2.1") || isBlocked(&l, now, "192.0.2.1") || !l.Idle() {
			t.Fatalf("offence %d: the block does not end when it should", i+1)
		}
	}
}

func TestWhatABlockCovers(t *testing.T) {
	var l List
	l.Punish(start, address("2001:db8:0:1::7"), []clock.Duration{hour}, "")
	l.Punish(start, address("::ffff:192.0.2.1"), []clock.Duration{hour}, "")
	l.Punish(start, address("198.51.100.9"), []clock.Duration{hour}, "")
	if _, err := l.Add(start, network("198.51.100.0/24"), hour); err != nil {
		t.Fatal(err)
	}
	for text, want := range map[string]bool{
		"2001:db8:0:1:ffff::": true, "2001:db8:0:2::7": false, "192.0.2.1": true, "192.0.2.2": false,
		"::ffff:198.51.100.200": true, "198.51.101.0": false,
	} {
		if isBlocked(&l, start, text) != want {
			t.Errorf("%s: blocked should be %t", text, want)
		}
	}
	if lifted := l.Lift(start, network("198.51.100.0/25")); len(lifted) != 1 || !isBlocked(&l, start, "198.51.100.9") {
		t.Errorf("lifting part of a range lifted %v", lifted)
	}
	l.Lift(start, network("198.51.0.0/16"))
	if b, _ := l.Punish(start, address("198.51.100.9"), []clock.Duration{hour}, ""); b.Offences != 1 || isBlocked(&l, start, "198.51.100.8") {
		t.Errorf("lifting left something behind: %+v", b)
	}
}

func numbered(n int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)})
}

func TestAFullListKeepsOperatorsAndLongBlocks(t *testing.T) {
	var l List
	_, _ = l.Add(start, network("192.0.2.0/24"), clock.Second)
	l.Punish(start, address("198.51.100.1"), []clock.Duration{hour}, "")
	for n := range Capacity + 20_000 {
		if _, begun := l.Punish(start, numbered(n), []clock.Duration{60 * clock.Second}, ""); !begun {
			t.Fatalf("block %d did not begin", n)
		}
	}
	if len(l.blocks) != Capacity || len(l.unsent) > Capacity || !isBlocked(&l, start, "192.0.2.1") || !isBlocked(&l, start, "198.51.100.1") {
		t.Errorf("the list has %d blocks, or lost one that it should keep", len(l.blocks))
	}

	var manual List
	for n := range Capacity {
		_, _ = manual.Add(start, NetworkOf(numbered(n)), hour)
	}
	if _, err := manual.Add(start, network("192.0.2.0/24"), hour); !errors.Is(err, ErrFull) {
		t.Errorf("got %v from a list full of operators' blocks", err)
	}
}

func TestArchiveGivesBackAFullList(t *testing.T) {
	archive := NewArchive(start)
	l := List{Changed: archive.Record}
	_, _ = l.Add(start, network("2001:db8::/32"), hour)
	_, _ = l.Add(start, network("192.0.2.0/24"), hour)
	l.Lift(start, network("192.0.2.0/24"))
	l.Punish(start-1, address("2a00::1"), []clock.Duration{1}, "")
	l.Punish(start, address("2a00::1"), []clock.Duration{hour}, "")
	for n := range Capacity - 3 {
		l.Punish(start, numbered(n), []clock.Duration{hour}, "")
	}
	var restored List
	archive.Restore(start, &restored)
	if len(restored.blocks) != Capacity-1 {
		t.Errorf("%d blocks came back", len(restored.blocks))
	}
	l.InForce(start, func(want Block) {
		if got := restored.blocks[want.Network]; got.Until != want.Until || got.Offences != want.Offences {
			t.Fatalf("got %+v, want %+v", got, want)
		}
	})
}

func TestAChangeIsNotLostToTheStore(t *testing.T) {
	var l List
	b, _ := l.Add(start, network("192.0.2.0/24"), hour)
	sending := l.Unsent(10)
	l.Lift(start+1, b.Network)
	l.Sent(sending)
	l.Adopt(start+2, b)
	if isBlocked(&l, start+2, "192.0.2.1") || len(l.Unsent(10)) != 1 {
		t.Error("the store's echo of a block undid its lifting")
	}
}
