// Package history remembers a zone's last hour and last day: what became of its requests in each
// step of time, and which keys were limited most. Times are microseconds, and always a parameter.
package history

import (
	"sync"
	"sync/atomic"

	"github.com/caddylimits/caddy-limits/internal/clock"
	"github.com/caddylimits/caddy-limits/internal/topkeys"
)

// Period is a stretch of time that ends now.
type Period uint8

// The periods.
const (
	Hour Period = iota
	Day
)

// Minute is the shortest step. Advance should be called just after each begins.
const Minute = 60 * clock.Second

// KeysPerStep is how many keys a step remembers.
const KeysPerStep = 40

var shapes = [...]struct {
	name  string
	step  clock.Duration
	steps int64
}{Hour: {"hour", Minute, 60}, Day: {"day", 30 * Minute, 48}}

func (p Period) String() string { return shapes[p].name }

// Step returns the length of the period's steps.
func (p Period) Step() clock.Duration { return shapes[p].step }

// ParsePeriod reads a period's name. No name means the hour.
func ParsePeriod(name string) (p Period, ok bool) {
	if name == Day.String() {
		return Day, true
	}
	return Hour, name == "" || name == Hour.String()
}

// Step is what happened in one step of time.
type Step struct {
	Start  clock.Time
	Counts topkeys.Counts
	keys   []topkeys.Entry
}

// History is safe for concurrent use.
type History struct {
	totals func() topkeys.Counts
	sketch atomic.Pointer[topkeys.Sketch]

	mu      sync.Mutex
	at      clock.Time     // of the last Advance
	counted topkeys.Counts // the totals then
	rings   [len(shapes)][]Step
}

// New returns a history of the counts that totals gives, which start at zero and never fall.
func New(now clock.Time, totals func() topkeys.Counts) *History {
	h := &History{totals: totals, at: now}
	for p, shape := range shapes {
		h.rings[p] = make([]Step, shape.steps)
	}
	return h
}

// Sketch returns where requests count their keys. A zone that limits nobody never gets one.
func (h *History) Sketch() *topkeys.Sketch {
	if h.sketch.Load() == nil {
		h.sketch.CompareAndSwap(nil, new(topkeys.Sketch))
	}
	return h.sketch.Load()
}

// Advance books what has happened since the last call to the steps in which that call fell.
func (h *History) Advance(now clock.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	var keys []topkeys.Entry
	if sketch := h.sketch.Load(); sketch != nil {
		keys = sketch.Drain()
	}
	totals, added := h.totals(), topkeys.Counts{}
	for result, total := range totals {
		added[result] = total - h.counted[result]
	}
	for p := range h.rings {
		step := h.step(Period(p), h.at)
		if step.Counts.Add(added); len(keys) > 0 {
			step.keys = topkeys.Merge(KeysPerStep, step.keys, keys)
		}
	}
	h.at, h.counted = max(h.at, now), totals
}

// step returns the step that a time falls in, in place of the one that its ring forgets for it.
func (h *History) step(p Period, at clock.Time) *Step {
	number := int64(at) / int64(p.Step())
	step := &h.rings[p][number%shapes[p].steps]
	if start := at.Truncate(p.Step()); step.Start != start {
		*step = Step{Start: start}
	}
	return step
}

// Read returns a period's steps, oldest first, and its keys, the most limited first.
func (h *History) Read(now clock.Time, p Period) (steps []Step, keys []topkeys.Entry) {
	h.Advance(now)
	h.mu.Lock()
	var lists [][]topkeys.Entry
	for back := shapes[p].steps - 1; back >= 0; back-- {
		step := h.step(p, h.at.Add(-clock.Duration(back)*p.Step()))
		steps, lists = append(steps, *step), append(lists, step.keys)
	}
	h.mu.Unlock()
	return steps, topkeys.Merge(KeysPerStep*len(lists), lists...)
}
