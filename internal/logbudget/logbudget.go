// Package logbudget keeps a flood of requests from becoming a flood of log lines.
package logbudget

import (
	"sync/atomic"
	"time"

	"github.com/caddylimits/caddy-limits/internal/clock"
)

// A budget allows Burst lines at once, and PerSecond after that.
const (
	Burst     = 100
	PerSecond = 10

	interval = clock.Second / PerSecond
)

// Budget counts one source's log lines. It is safe for concurrent use.
type Budget struct {
	// Dropped is told, a second after lines start to be dropped, how many were.
	Dropped func(lines int64)

	spentUntil clock.AtomicTime
	dropped    atomic.Int64
}

// Allow reports whether a line may be written at the given time. If not, the line
// counts as dropped.
func (b *Budget) Allow(now clock.Time) bool {
	for {
		spent := b.spentUntil.Load()
		if spent.Sub(now) > (Burst-1)*interval {
			b.drop()
			return false
		}
		if b.spentUntil.CompareAndSwap(spent, max(spent, now).Add(interval)) {
			return true
		}
	}
}

func (b *Budget) drop() {
	if b.dropped.Add(1) == 1 {
		time.AfterFunc(time.Second, func() { b.Dropped(b.dropped.Swap(0)) })
	}
}
