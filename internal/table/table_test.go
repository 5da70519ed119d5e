package table

import (
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
)

func numbered(n int) (key Key) {
	binary.BigEndian.PutUint32(key[12:], uint32(n))
	return key
}

// seeded gives even choices: rapid favours small ones, which would never fill a table.
func seeded(t *rapid.T) *rand.Rand { return rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0)) }

func byNumber(e *Entry) int64 { return int64(e.Count()) }

func TestTableAgreesWithAMap(t *testing.T) {
	type name struct {
		key  Key
		kind Kind
	}
	rapid.Check(t, func(t *rapid.T) {
		var table Table
		size := rapid.IntRange(2<<10, 8<<10).Draw(t, "size")
		table.Resize(Shape{Size: size}, byNumber)
		model, random := map[name]int64{}, seeded(t)
		// Whatever making room removes must be worth no more than anything that it keeps.
		reconcile := func() {
			var mostDropped, leastKept int64 = 0, Pinned
			for n, worth := range model {
				if table.Find(n.key.Hash(), &n.key, n.kind) == nil {
					mostDropped = max(mostDropped, worth)
					delete(model, n)
				} else {
					leastKept = min(leastKept, worth)
				}
			}
			if mostDropped > leastKept || (mostDropped > 0 && table.Evicted == 0) {
				t.Fatalf("dropped one worth %d, kept one worth %d, counted %d", mostDropped, leastKept, table.Evicted)
			}
		}
		for range 2000 {
			n := name{numbered(random.IntN(200)), Kind(1 + random.IntN(3))}
			e := table.Find(n.key.Hash(), &n.key, n.kind)
			if worth, held := model[n]; held != (e != nil) || (held && int64(e.Count()) != worth) {
				t.Fatalf("found %v, want %d (held: %t)", e, worth, held)
			}
			switch action := random.IntN(201); {
			case action == 200:
				size = rapid.IntRange(2<<10, 8<<10).Draw(t, "size")
				table.Resize(Shape{Size: size}, byNumber)
				reconcile()
			case e != nil && action < 60:
				table.Delete(e)
				delete(model, n)
			case e == nil:
				if table.Crowded() {
					if !table.MakeRoom(byNumber) {
						t.Fatal("no room, with nothing pinned")
					}
					reconcile()
				}
				model[n] = int64(action % 20)
				table.Insert(n.key.Hash(), &n.key, n.kind).SetCount(algo.Cost(model[n]))
			}
			if table.Len() != len(model) || table.Bytes() > size {
				t.Fatalf("%d entries for %d, in %d bytes of %d", table.Len(), len(model), table.Bytes(), size)
			}
		}
	})
}

func TestPinnedEntriesAreNeverDropped(t *testing.T) {
	var table Table
	pinned := func(*Entry) int64 { return Pinned }
	table.Resize(Shape{Size: 8 << 10}, pinned)
	n := 0
	for ; !table.Crowded() || table.MakeRoom(pinned); n++ {
		key := numbered(n)
		table.Insert(key.Hash(), &key, Use)
	}
	if n != table.Cap() {
		t.Fatalf("held %d of %d", n, table.Cap())
	}
	table.Resize(Shape{Size: 2 << 10}, pinned)
	for i := range n {
		if key := numbered(i); table.Find(key.Hash(), &key, Use) == nil {
			t.Fatalf("entry %d is gone", i)
		}
	}
}

// However short of room the logs are, each that is not evicted holds all its requests, and none earlier than it was made.
func TestLogsLoseNoRequest(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var table Table
		size := rapid.IntRange(2<<10, 16<<10).Draw(t, "size")
		keep := func(*Entry) int64 { return 1 }
		table.Resize(Shape{Size: size, Logs: true}, keep)
		made, random := map[Key][]clock.Time{}, seeded(t)
		keys, length := 1+random.IntN(30), clock.Duration(1+random.Int64N(50_000))
		now := clock.Time(1_000_000)
		for range 2000 {
			now = now.Add(clock.Duration(1 + random.Int64N(50)))
			key := numbered(random.IntN(keys))
			e := table.Find(key.Hash(), &key, Use)
			if e == nil {
				if table.Crowded() {
					table.MakeRoom(keep)
				}
				e = table.Insert(key.Hash(), &key, Use)
			}
			cutoff := now.Add(-length)
			table.Expire(e, cutoff)
			table.Append(e, now, 1, cutoff)
			made[key] = append(made[key], now)
			for other := range made {
				if table.Evicted > 0 && table.Log(table.Find(other.Hash(), &other, Use)).Total == 0 {
					delete(made, other)
				}
			}

			log, wanted := table.Log(e), made[key]
			for wanted[0] < cutoff {
				wanted = wanted[1:]
			}
			if sum := (algo.Log{Stamps: log.Stamps}).Since(now.Add(1)).Total; -sum != log.Total {
				t.Fatalf("the stamps add up to %d, not %d", -sum, log.Total)
			}
			if table.Coarsened+table.Evicted == 0 && len(log.Stamps) != len(wanted) {
				t.Fatalf("%d stamps for %d requests", len(log.Stamps), len(wanted))
			}
			for i, at := range wanted {
				if log = log.Since(at); log.Total < algo.Cost(len(wanted)-i) {
					t.Fatalf("%d requests since %d, want %d", log.Total, at, len(wanted)-i)
				}
			}
			if table.Bytes() > size {
				t.Fatalf("%d bytes of %d", table.Bytes(), size)
			}
		}
	})
}

func TestKeysShowNoSecretAndStayTheSame(t *testing.T) {
	for want, key := range map[string]Key{
		"192.0.2.1":   AddressKey(netip.MustParseAddr("::ffff:192.0.2.1")),
		"2001:db8::1": AddressKey(netip.MustParseAddr("2001:db8::1")),
		"shop":        TextKey([]byte("shop"), false),
		// The start of the SHA-256 of "abc". Saved quotas depend on it.
		"sha256:ba7816bf8f01cfea414140de5dae": TextKey([]byte("abc"), true),
	} {
		if key.String() != want {
			t.Errorf("got %s, want %s", key, want)
		}
		if parsed, ok := ParseDigest(want); ok != strings.HasPrefix(want, "sha256:") || (ok && parsed != key) {
			t.Errorf("%s parses as %s", want, parsed)
		}
	}
	shop := TextKey([]byte("shop"), false)
	if AddressKey(netip.AddrFrom16(shop)) == shop {
		t.Error("an address can pose as text")
	}
}
