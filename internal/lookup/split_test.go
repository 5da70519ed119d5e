package lookup

import (
	"math"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// The first two bounds are those of the example in nginx's manual.
func TestSplitBounds(t *testing.T) {
	var s Split
	for _, share := range []string{"0.5%", "2.0%", "*"} {
		if err := s.Add(share); err != nil {
			t.Fatal(err)
		}
	}
	if want := []uint64{21474836, 107374181, 1 << 32}; !slices.Equal(s.ends, want) {
		t.Errorf("got %d, want %d", s.ends, want)
	}
	text := []byte("192.0.2.1")
	if n := testing.AllocsPerRun(10, func() { s.Find(text) }); n != 0 {
		t.Errorf("Find allocates %v times", n)
	}
}

func FuzzSplit(f *testing.F) {
	for _, shares := range []string{"50% *", ".5% 5.% 0.01%", "100% 1%", "* * 1%", "1.234% 0% % -1% 1e1%", "99999999999999999999%"} {
		f.Add(shares, []byte("client"))
	}
	f.Fuzz(func(t *testing.T, shares string, text []byte) {
		var s Split
		var total float64
		for share := range strings.FieldsSeq(shares) {
			if s.Add(share) != nil {
				continue
			}
			percent, _ := strconv.ParseFloat(strings.TrimSuffix(share, "%"), 64)
			if total += percent; share == "*" {
				total = 100
			}
			if covered := 100 * float64(s.ends[len(s.ends)-1]) / (1 << 32); total > 100.001 || math.Abs(covered-total) > 0.001 {
				t.Fatalf("after %q the groups hold %v%%, want %v%%", share, covered, total)
			}
		}
		if group, found := s.Find(text); found && group >= len(s.ends) || !found && slices.Contains(s.ends, 1<<32) {
			t.Fatalf("got group %d, %v of %d", group, found, s.ends)
		}
	})
}
