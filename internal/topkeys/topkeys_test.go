package topkeys

import (
	"fmt"
	"strings"
	"sync"
	"testing"

	"pgregory.net/rapid"

	"github.com/caddylimits/caddy-limits/internal/table"
	"github.com/caddylimits/caddy-limits/internal/zone"
)

func key(n int) table.Key { return table.TextKey(fmt.Append(nil, n), false) }

func TestCountsAreNeverTooHighAndHeavyKeysAreKept(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var sketch Sketch
		exact, inGroup := map[table.Key]uint64{}, [groups]uint64{}
		for _, n := range rapid.SliceOfN(rapid.IntRange(0, 2000), 1000, 3000).Draw(t, "keys") {
			k := key(n)
			sketch.Add(k, zone.Rejected, 1)
			exact[k]++
			inGroup[k.Hash()%groups]++
		}
		kept := map[table.Key]bool{}
		for _, entry := range sketch.Drain() {
			kept[entry.Key] = true
			if entry.Counts.Rejected() > exact[entry.Key] {
				t.Fatalf("%s: counted %d of %d", entry.Key, entry.Counts.Rejected(), exact[entry.Key])
			}
		}
		for k, count := range exact {
			if count*ways > inGroup[k.Hash()%groups] && !kept[k] {
				t.Fatalf("%s, with %d requests, was lost", k, count)
			}
		}
		if left := sketch.Drain(); len(left) > 0 {
			t.Fatalf("a drained sketch holds %v", left)
		}
	})
}

func TestAFloodOfKeysHidesNoAbuser(t *testing.T) {
	var sketch Sketch
	for n := range 200_000 {
		sketch.Add(key(n+10), zone.Rejected, 1)
		if n >= 100_000 && n%20 == 0 { // it starts late
			sketch.Add(key(1), zone.Rejected, 1)
		}
	}
	if top := Merge(1, sketch.Drain())[0]; top.Key != key(1) || top.Counts.Rejected() < 4900 {
		t.Errorf("the top is %s with %d of 5000", top.Key, top.Counts.Rejected())
	}
}

func TestDrainingMeanwhileLosesNothing(t *testing.T) {
	var sketch Sketch
	var adders sync.WaitGroup
	for range 4 {
		adders.Go(func() {
			for n := range 10_000 {
				sketch.Add(key(n%4), zone.Delayed, 1)
			}
		})
	}
	var merged []Entry
	for range 100 {
		merged = Merge(10, merged, sketch.Drain())
	}
	adders.Wait()
	merged = Merge(10, merged, sketch.Drain())
	for _, entry := range merged {
		if len(merged) != 4 || entry.Counts.Delayed() != 10_000 {
			t.Errorf("%d keys; %s has %d", len(merged), entry.Key, entry.Counts.Delayed())
		}
	}
}

func TestMergeKeepsTextsAndTheLatestLimit(t *testing.T) {
	var sketch Sketch
	sketch.Add(key(1), zone.Delayed, 5)
	sketch.Add(key(1), zone.Delayed, 5)
	sketch.Name(key(1), []byte(strings.Repeat("x", 500)))
	sketch.Name(key(3), []byte("never added"))
	earlier := sketch.Drain()
	sketch.Add(key(1), zone.Delayed, 7)
	sketch.Add(key(2), zone.RejectedDryRun, 9)
	want := [2]Entry{
		{Key: key(2), Counts: Counts{zone.RejectedDryRun: 1}, Limit: 9},
		{Key: key(1), Counts: Counts{zone.Delayed: 3}, Limit: 7, Text: strings.Repeat("x", LongestText), Cut: true},
	}
	if got := Merge(10, earlier, sketch.Drain()); len(got) != 2 || [2]Entry(got) != want {
		t.Errorf("got %+v", got)
	}
}
