// Package algo holds the arithmetic of the limits. The time is always a parameter.
//
// A bucket (limit_req) remembers how much a key has used and when. Use drains at the rate, and
// each admitted request adds its cost. nginx's excess is one request less than that level; a
// token bucket's tokens are the capacity less that level.
//
// A window (limit_window) remembers stamps: how many requests were admitted, and when.
// Its modes differ only in which stamps merge, when they expire and what they weigh.
package algo

import (
	"math/bits"

	"github.com/caddylimits/caddy-limits/internal/clock"
)

const (
	// Request is the level of one request.
	Request Level = 1_000_000
	// MaxCapacity is the most requests that a bucket can hold.
	MaxCapacity = 200_000_000

	secondsPerDay = 24 * 60 * 60
)

// Rate is requests per day, which holds a rate per second, minute or hour without rounding.
type Rate int64

// PerPeriod returns the rate of count requests every so many seconds, a divisor of a day.
func PerPeriod(count, seconds int64) Rate { return Rate(count * (secondsPerDay / seconds)) }

// Drain returns what is left of used after the elapsed time.
func (r Rate) Drain(used Level, elapsed clock.Duration) Level {
	high, low := bits.Mul64(uint64(max(elapsed, 0)), uint64(r))
	if high != 0 { // more than MaxCapacity has drained
		return 0
	}
	return max(0, used-Level(low/secondsPerDay))
}

// Wait returns how long amount takes to drain, rounded up.
func (r Rate) Wait(amount Level) clock.Duration {
	if amount <= 0 {
		return 0
	}
	return clock.Duration(min((uint64(amount)*secondsPerDay+uint64(r)-1)/uint64(r), uint64(clock.Never-1)))
}
