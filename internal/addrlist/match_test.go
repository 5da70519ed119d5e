package addrlist

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestParseRange(t *testing.T) {
	for text, want := range map[string]string{
		"192.0.2.1":            "192.0.2.1/32 false",
		"192.0.2.1/24":         "192.0.2.0/24 true",
		"010.000.002.000/024":  "10.0.2.0/24 false",
		"0.0.0.0/0":            "0.0.0.0/0 false",
		"2001:DB8::1/32":       "2001:db8::/32 true",
		"::ffff:192.0.2.1":     "192.0.2.1/32 false",
		"::ffff:192.0.2.0/120": "192.0.2.0/24 false",
	} {
		prefix, hostBits, err := ParseRange(text)
		if got := fmt.Sprint(prefix, " ", hostBits); got != want || err != nil {
			t.Errorf("%s: got %s, %v", text, got, err)
		}
	}
	for _, text := range []string{
		"", "192.0.2.300", "192.0.2", "192.0.2.", "192..2.1", "1.2.3.4.5", "192.0.2.0/33", "192.0.2.0/", "192.0.2.0/+8",
		"::/129", "fe80::1%eth0", "[::1]", "192.0.2.1:80", "example.com", " 192.0.2.1",
	} {
		if _, _, err := ParseRange(text); err == nil || err.Error() != fmt.Sprintf("%q is not an address or CIDR range", text) {
			t.Errorf("%q: %v", text, err)
		}
	}
}

func FuzzParseRange(f *testing.F) {
	for _, seed := range []string{"192.0.2.1/24", "::ffff:1.2.3.4/97", "001.2.3.4"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		got, _, err := ParseRange(text)
		if want, stdErr := netip.ParsePrefix(text); stdErr == nil && (err != nil || got != unmapPrefix(want).Masked()) {
			t.Errorf("got %v, %v, want %v", got, err, want)
		}
		if err == nil && (!got.IsValid() || got != got.Masked()) {
			t.Errorf("got %v", got)
		}
	})
}

// crowded draws from few addresses, so that ranges meet, nest and reach both ends.
var crowded = rapid.Custom(func(t *rapid.T) netip.Addr {
	size := rapid.SampledFrom([]int{4, 4, 16}).Draw(t, "size")
	octets := slices.Repeat([]byte{rapid.SampledFrom([]byte{0, 0x7F, 0xFF}).Draw(t, "fill")}, size)
	for _, i := range []int{0, size - 1} {
		octets[i] = rapid.SampledFrom([]byte{0, 1, 2, 127, 128, 254, 255}).Draw(t, "octet")
	}
	addr, _ := netip.AddrFromSlice(octets)
	return addr
})

func TestOrderedAndSetAgainstAScan(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var ordered Ordered
		var builder setBuilder
		var prefixes []netip.Prefix
		for i, addr := range rapid.SliceOf(crowded).Draw(t, "addresses") {
			hostBits := rapid.SampledFrom([]int{0, 0, 0, 1, 2, 8, 25, addr.BitLen() - 1, addr.BitLen()}).Draw(t, "hostBits")
			p := netip.PrefixFrom(addr, addr.BitLen()-hostBits).Masked()
			prefixes = append(prefixes, p)
			ordered.Add(p, int32(i))
			if err := builder.add(p.Addr(), lastAddr(p)); err != nil {
				t.Fatal(err)
			}
		}
		set := builder.build()
		for _, addr := range append(rapid.SliceOfN(crowded, 30, 30).Draw(t, "clients"), netip.Addr{}) {
			want := slices.IndexFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(addr) })
			spellings := []netip.Addr{addr}
			if addr.IsValid() {
				spellings = append(spellings, netip.AddrFrom16(addr.As16()).WithZone("eth0"))
			}
			for _, client := range spellings {
				if id, ok := ordered.Match(client); ok != (want >= 0) || ok && int(id) != want || set.Contains(client) != ok {
					t.Fatalf("%v in %v: Match %d, %v, Contains %v, want %d", client, prefixes, id, ok, set.Contains(client), want)
				}
			}
		}
	})
}

// million returns random entries, of which every tenth is a /24 or an IPv6 /48.
func million() []netip.Prefix {
	random := rand.New(rand.NewPCG(1, 2))
	prefixes := make([]netip.Prefix, 1_000_000)
	for i := range prefixes {
		octets := [16]byte{0x20}
		for j := 1; j < 6; j++ {
			octets[j] = byte(random.Uint32())
		}
		switch addr := netip.AddrFrom4([4]byte(octets[1:5])); i % 20 {
		case 0:
			prefixes[i] = netip.PrefixFrom(netip.AddrFrom16(octets), 48)
		case 1:
			prefixes[i] = netip.PrefixFrom(addr, 24).Masked()
		default:
			prefixes[i] = netip.PrefixFrom(addr, 32)
		}
	}
	return prefixes
}

func BenchmarkMillion(b *testing.B) {
	prefixes := million()
	var text strings.Builder
	for _, p := range prefixes {
		text.WriteString(strings.TrimSuffix(p.String(), "/32") + "\n")
	}
	file := write(b, b.TempDir()+"/list", text.String())

	run := func(name string, build func() (contains func(netip.Addr) bool)) {
		var contains func(netip.Addr) bool
		b.Run(name+"/build", func(b *testing.B) {
			before := heapInUse()
			for b.Loop() {
				contains = build()
			}
			b.ReportMetric((heapInUse()-before)/1e6, "B/entry")
		})
		b.Run(name+"/find", func(b *testing.B) {
			contains = build()
			for i := 0; b.Loop(); i++ {
				if !contains(prefixes[i%len(prefixes)].Addr()) {
					b.Fatal("an entry is missing")
				}
			}
		})
	}
	run("file", func() func(netip.Addr) bool {
		list, err := Open(file, Options{})
		if err != nil {
			b.Fatal(err)
		}
		return list.Current().Contains
	})
	run("ordered", func() func(netip.Addr) bool {
		var ordered Ordered
		for i, p := range prefixes {
			ordered.Add(p, int32(i))
		}
		return func(a netip.Addr) bool {
			_, ok := ordered.Match(a)
			return ok
		}
	})
}

func heapInUse() float64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}
