package config

import (
	"math"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
)

// expectUnit checks that read gives each of the good texts its value, and refuses the bad ones.
func expectUnit[T comparable](t *testing.T, read func(string) (T, bool), good map[string]T, bad ...string) {
	t.Helper()
	for text, want := range good {
		if got, ok := read(text); !ok || got != want {
			t.Errorf("%q: got %v, %t; want %v", text, got, ok, want)
		}
	}
	for _, text := range bad {
		if got, ok := read(text); ok {
			t.Errorf("%q is read as %v", text, got)
		}
	}
}

func TestWholeNumbers(t *testing.T) {
	expectUnit(t, Whole[string], map[string]int64{"0": 0, "007": 7, "1000000": 1e6, "99999999999999999999": math.MaxInt64},
		"", "-1", "+1", "1.0", "1,000", "1e3", " 1")
}

func TestSizes(t *testing.T) {
	expectUnit(t, Size[string], map[string]int64{"512": 512, "32k": 32 << 10, "10M": 10 << 20, "2g": 2 << 30, "99999999999999g": math.MaxInt64 >> 30 << 30},
		"", "k", "1kb", "1.5m", "-1k", "1t")
}

func TestRates(t *testing.T) {
	expectUnit(t, Rate[string], map[string]algo.Rate{
		"10r/s": algo.PerPeriod(10, 1), "10": algo.PerPeriod(10, 1), "30r/m": algo.PerPeriod(30, 60),
		"5r/h": algo.PerPeriod(5, 3600), "1r/d": algo.PerPeriod(1, 86400), "1000000000r/s": algo.PerPeriod(MaxRate, 1),
	}, "", "r/s", "0r/s", "0.5r/s", "10/s", "10r/w", "10r/min", "1000000001r/s")
}

func TestDurations(t *testing.T) {
	read := func(text string) (time.Duration, bool) {
		d, err := Duration(text)
		return d, err == nil
	}
	expectUnit(t, read, map[string]time.Duration{"90": 90 * time.Second, "1ms": time.Millisecond, "1h30m": 90 * time.Minute, "7d": 168 * time.Hour},
		"", "0", "-1s", "999us", "3661d", "1 h", "soon")
}

func TestZonesAreEqualHoweverTheyAreSpelled(t *testing.T) {
	for _, c := range []struct {
		a, b  Zone
		equal bool
	}{
		{Zone{Rate: "1r/s"}, Zone{Rate: "60r/m", Size: DefaultZoneSize}, true},
		{Zone{Rate: "1r/s"}, Zone{Rate: "1r/m"}, false},
		{Zone{Rate: "1r/s"}, Zone{Rate: "1r/s", Key: "$host"}, false},
		{Zone{Window: "60"}, Zone{Window: "1m", Mode: "log"}, true},
		{Zone{Window: "day"}, Zone{Window: "day", Mode: "fixed", TZ: "UTC"}, true},
		{Zone{Window: "day"}, Zone{Window: "24h", Mode: "fixed"}, false},
		{Zone{Window: "day"}, Zone{Window: "day", TZ: "Asia/Tokyo"}, false},
	} {
		if c.a.Equal(c.b) != c.equal {
			t.Errorf("%+v and %+v: want equal to be %t", c.a, c.b, c.equal)
		}
	}
}
