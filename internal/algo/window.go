package algo

import (
	"encoding/binary"
	"math/bits"

	"github.com/caddylimits/caddy-limits/internal/clock"
)

const (
	// MaxLimit is the highest limit of a window, and the largest grant.
	MaxLimit = 2_000_000_000
	// MaxCount is the most that a window counts for one key. It fits in a stamp.
	MaxCount Cost = 2 * MaxLimit
)

// Stamp is a number of requests and the time of the latest of them.
// It is bytes so that it packs without padding.
type Stamp [12]byte

// NewStamp returns a stamp of count requests.
func NewStamp(at clock.Time, count Cost) (s Stamp) {
	binary.LittleEndian.PutUint64(s[:], uint64(at))
	binary.LittleEndian.PutUint32(s[8:], uint32(count))
	return s
}

// At returns the stamp's time.
func (s *Stamp) At() clock.Time { return clock.Time(binary.LittleEndian.Uint64(s[:])) }

// Count returns the stamp's number of requests.
func (s *Stamp) Count() Cost { return Cost(binary.LittleEndian.Uint32(s[8:])) }

// Log is a key's stamps, oldest first, and the sum of their counts.
type Log struct {
	Stamps []Stamp
	Total  Cost
}

// Since returns the part of the log from cutoff on.
func (l Log) Since(cutoff clock.Time) Log {
	for len(l.Stamps) > 0 && l.Stamps[0].At() < cutoff {
		l.Total -= l.Stamps[0].Count()
		l.Stamps = l.Stamps[1:]
	}
	return l
}

// Without takes back count requests that were recorded at the given time, in place.
func (l Log) Without(at clock.Time, count Cost) Log {
	// They are in the oldest stamp that is no older than they are.
	i := len(l.Stamps)
	for i > 0 && l.Stamps[i-1].At() >= at {
		i--
	}
	if i == len(l.Stamps) {
		return l
	}
	count = min(count, l.Stamps[i].Count())
	l.Total -= count
	l.Stamps[i] = NewStamp(l.Stamps[i].At(), l.Stamps[i].Count()-count)
	if l.Stamps[i].Count() == 0 {
		l.Stamps = append(l.Stamps[:i], l.Stamps[i+1:]...)
	}
	return l
}

// WithoutLast takes count requests out of the newest stamp, in place.
func (l Log) WithoutLast(count Cost) Log {
	last := &l.Stamps[len(l.Stamps)-1]
	*last = NewStamp(last.At(), last.Count()-count)
	l.Total -= count
	if last.Count() == 0 {
		l.Stamps = l.Stamps[:len(l.Stamps)-1]
	}
	return l
}

// Coarsen merges neighbours in place until at most n stamps are left, n being 1 or more. Merged
// requests take the latest of their times, so they expire late, never early. Slots lie on a
// fixed grid, so that merging again and again does not keep pushing old requests forward.
func (l Log) Coarsen(n int) Log {
	if len(l.Stamps) <= n {
		return l
	}
	span := l.Stamps[len(l.Stamps)-1].At().Sub(l.Stamps[0].At())
	for shift := max(bits.Len64(uint64(span)/uint64(n))-1, 0); len(l.Stamps) > n; shift++ {
		merged := l.Stamps[:1]
		for _, stamp := range l.Stamps[1:] {
			if last := &merged[len(merged)-1]; uint64(last.At())>>shift == uint64(stamp.At())>>shift {
				*last = NewStamp(stamp.At(), last.Count()+stamp.Count())
			} else {
				merged = append(merged, stamp)
			}
		}
		l.Stamps = merged
	}
	return l
}

// Mode is how a window counts.
type Mode uint8

// The modes of limit_window.
const (
	ModeLog     Mode = iota // each request counts for exactly the window's length
	ModeCounter             // the previous fixed window fades out over the current one
	ModeFixed               // the count resets at each boundary
)

// Window is the shape of a limit_window zone. Its methods take a log that has been
// cut with Since(Cutoff(now)).
type Window struct {
	Mode      Mode
	Length    clock.Duration
	Precision clock.Duration // the width of a log's slots; 0 keeps every time
	Calendar  *Calendar      // if set, it gives a fixed window's boundaries
}

// Bounds returns the start and end of the fixed window that holds now.
func (w *Window) Bounds(now clock.Time) (start, end clock.Time) {
	if w.Calendar != nil {
		return w.Calendar.Bounds(now)
	}
	start = now.Truncate(w.Length)
	return start, start.Add(w.Length)
}

// Cutoff returns the earliest time whose requests still count.
func (w *Window) Cutoff(now clock.Time) clock.Time {
	if w.Mode == ModeLog {
		return now.Add(-w.Length).Add(1)
	}
	start, _ := w.Bounds(now)
	if w.Mode == ModeCounter {
		return start.Add(-w.Length)
	}
	return start
}

// Merges reports whether a request made now joins a stamp of the given time.
func (w *Window) Merges(at, now clock.Time) bool {
	switch {
	case now <= at || w.Mode == ModeFixed:
		return true
	case w.Mode == ModeCounter:
		return at.Truncate(w.Length) == now.Truncate(w.Length)
	}
	return w.Precision > 0 && at.Truncate(w.Precision) == now.Truncate(w.Precision)
}

// Used returns how much of its limit the log has used, rounded up.
func (w *Window) Used(log Log, now clock.Time) Cost {
	if w.Mode != ModeCounter {
		return log.Total
	}
	start, end := w.Bounds(now)
	current := log.Since(start).Total
	previous := log.Total - current
	return current + previous - scale(previous, now.Sub(start), end.Sub(start))
}

// Wait returns how long it takes until no more than room is used.
func (w *Window) Wait(log Log, now clock.Time, room Cost) clock.Duration {
	switch {
	case room < 0:
		return clock.Never
	case w.Used(log, now) <= room:
		return 0
	case w.Mode == ModeLog:
		i := 0
		for left := log.Total; left > room; i++ {
			left -= log.Stamps[i].Count()
		}
		return log.Stamps[i-1].At().Add(w.Length).Sub(now)
	}
	start, end := w.Bounds(now)
	if w.Mode == ModeFixed {
		return end.Sub(now)
	}
	current := log.Since(start).Total
	if current <= room {
		return end.Add(-scale(w.Length, room-current, log.Total-current)).Sub(now)
	}
	return end.Add(w.Length).Add(-scale(w.Length, room, current)).Sub(now)
}

// scale returns n × part / whole, rounded down, for part ≤ whole.
func scale[N, P ~int64](n N, part, whole P) N {
	high, low := bits.Mul64(uint64(n), uint64(part))
	quotient, _ := bits.Div64(high, low, uint64(whole))
	return N(quotient)
}
