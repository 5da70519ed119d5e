package zone

import (
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddylimits/caddy-limits/internal/algo"
	"github.com/caddylimits/caddy-limits/internal/clock"
)

// BenchmarkDecide admits requests of random keys. Run it with -cpu 1,2 to see what a second core adds.
func BenchmarkDecide(b *testing.B) {
	for _, kind := range []Kind{Req, Window} {
		for _, keys := range []int{1000, 1_000_000} {
			b.Run(fmt.Sprint(kind, "/", keys), func(b *testing.B) {
				z := open(&Zone{Size: 64 << 20, Rate: perMinute, Limit: algo.MaxCapacity, NearPercent: 80, Window: algo.Window{Mode: algo.ModeFixed, Length: 60 * minute}}, kind)
				b.ReportAllocs()
				b.RunParallel(func(pb *testing.PB) {
					claims := []Claim{{Zone: z, Rate: z.Rate, Limit: z.Limit, DelayAbove: z.Limit, Cost: 1, Charge: 1}}
					for pb.Next() {
						claims[0].Key.SetIPv4(uint32(rand.IntN(keys)))
						if (Local{}).Decide(clock.Now(), claims) != Admitted {
							b.Error("refused")
						}
					}
				})
			})
		}
	}
}

// BenchmarkExport goes through a million keys. Its wait is the longest that a request took meanwhile.
func BenchmarkExport(b *testing.B) {
	const keys = 1_000_000
	z := open(daily(320<<20), Window)
	for i := range keys {
		ask(epoch, Claim{Zone: z, Key: ipv4(i), Limit: 1})
	}
	var done atomic.Bool
	longest := make(chan time.Duration)
	go func() {
		var wait time.Duration
		for !done.Load() {
			began := time.Now()
			ask(epoch, Claim{Zone: z, Key: ipv4(rand.IntN(keys)), Limit: 1})
			wait = max(wait, time.Since(began))
		}
		longest <- wait
	}()
	for b.Loop() {
		rows := 0
		for range z.Usages(epoch) {
			rows++
		}
		if rows != keys {
			b.Errorf("%d rows", rows)
		}
	}
	done.Store(true)
	b.ReportMetric((<-longest).Seconds()*1000, "wait-ms")
}
