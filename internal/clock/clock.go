// Package clock is the time that limits run on: microseconds since 1970 as the wall clock
// had them when the process started, advancing steadily since. Setting the wall clock
// therefore neither frees nor locks out anyone.
package clock

import (
	"math"
	"sync/atomic"
	"time"
)

// Time is a moment on the steady clock, in microseconds.
type Time int64

// Duration is a length of time, in microseconds.
type Duration int64

const (
	// Second is one second.
	Second Duration = 1_000_000
	// Never is the wait of a request that no waiting helps.
	Never Duration = math.MaxInt64
)

var (
	started   = time.Now()
	startedAt = Time(started.UnixMicro())
)

// Now returns the steady time.
func Now() Time { return startedAt.Add(FromStd(time.Since(started))) }

// Skew returns what to add to a steady time to get the wall clock's. It is in whole seconds,
// so it stays the same until the wall clock is set.
func Skew() Duration {
	now := time.Now()
	return FromStd((now.Round(0).Sub(started) - now.Sub(started)).Round(time.Second))
}

// Add returns the time that is d later than t.
func (t Time) Add(d Duration) Time { return t + Time(d) }

// Sub returns how much later t is than earlier.
func (t Time) Sub(earlier Time) Duration { return Duration(t - earlier) }

// Truncate rounds t down to a multiple of d.
func (t Time) Truncate(d Duration) Time { return t - t%Time(d) }

// Std converts t as it stands. Add Skew first to get the wall clock's time.
func (t Time) Std() time.Time { return time.UnixMicro(int64(t)) }

// FromStd converts a standard duration.
func FromStd(d time.Duration) Duration { return Duration(d.Microseconds()) }

// Std converts d, stopping at a century instead of overflowing.
func (d Duration) Std() time.Duration {
	const century = 100 * 365 * 24 * 60 * 60 * Second
	return time.Duration(min(d, century)) * time.Microsecond
}

// Seconds returns d in seconds, with its fraction.
func (d Duration) Seconds() float64 { return float64(d) / float64(Second) }

// AtomicTime is a Time that is safe for concurrent use.
type AtomicTime struct{ micros atomic.Int64 }

// Load returns the time.
func (a *AtomicTime) Load() Time { return Time(a.micros.Load()) }

// Store sets the time.
func (a *AtomicTime) Store(t Time) { a.micros.Store(int64(t)) }

// Add moves the time by d.
func (a *AtomicTime) Add(d Duration) { a.micros.Add(int64(d)) }

// CompareAndSwap sets the time to next if it is old, and reports whether it was.
func (a *AtomicTime) CompareAndSwap(old, next Time) bool {
	return a.micros.CompareAndSwap(int64(old), int64(next))
}

// Raise sets the time to t if that is later.
func (a *AtomicTime) Raise(t Time) {
	for old := a.Load(); t > old && !a.CompareAndSwap(old, t); {
		old = a.Load()
	}
}
