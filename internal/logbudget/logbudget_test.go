package logbudget

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddylimits/caddy-limits/internal/clock"
)

func TestFloodIsBoundedAndCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reports := make(chan int64, 100)
		budget := Budget{Dropped: func(lines int64) { reports <- lines }}
		var written, dropped int64
		for range 10_000 { // for ten seconds
			if budget.Allow(clock.Time(time.Now().UnixMicro())) {
				written++
			}
			time.Sleep(time.Millisecond)
		}
		time.Sleep(2 * time.Second)
		for len(reports) > 0 {
			dropped += <-reports
		}
		if want := int64(Burst + 10*PerSecond - 1); written != want || written+dropped != 10_000 {
			t.Errorf("wrote %d, want %d; said that %d were dropped", written, want, dropped)
		}
	})
}
