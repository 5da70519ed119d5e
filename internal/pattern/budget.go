package pattern

import (
	"errors"
	"time"

	"github.com/dlclark/regexp2/v2"
)

// ErrTimeout means that a match used up its time or memory. The answer is
// unknown, so the request must be refused.
var ErrTimeout = errors.New("regular expression took too long to match")

const (
	// timeLimit is how long all of one request's matches may take.
	timeLimit = 100 * time.Millisecond
	// tick is the period of the backtracking engine's clock. That engine stops up
	// to two ticks after its deadline.
	tick = 5 * time.Millisecond

	// The work of a linear match is its states times the length of its text. Up to
	// untimedWork it is too quick to be worth reading the clock, and up to
	// uninterruptedWork it ends within a few ticks.
	untimedWork       = 1 << 13
	uninterruptedWork = 1 << 19
)

// By default the engine's clock ticks every 100 ms, which would double the limit.
func init() { regexp2.SetTimeoutCheckPeriod(tick) }

// Budget counts the time that one request has spent on regexes. The zero value
// is a full budget, and so is nil. It is not safe for concurrent use.
type Budget struct {
	spent time.Duration
	// overrun is the time of the matches that began after the budget was used up.
	// A busy machine may pause any request for 100 ms in the middle of a quick
	// match, so more quick ones are still allowed.
	overrun time.Duration
}

// remaining returns how long the next match may take, or false if it may not start.
func (b *Budget) remaining() (time.Duration, bool) {
	if b == nil {
		return timeLimit - 2*tick, true
	}
	return max(timeLimit-2*tick-b.spent, tick), b.overrun < tick
}

// charge counts the time of a match.
func (b *Budget) charge(elapsed time.Duration, err error) {
	switch {
	case b == nil:
	case err != nil:
		b.overrun = tick
	case b.spent >= timeLimit-2*tick:
		b.overrun += elapsed
	default:
		b.spent += elapsed
	}
}
