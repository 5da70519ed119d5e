// Package history remembers the last hour and the last day of some counts: what became of requests
// in each step of time, and which keys were limited most. Times are the wall clock's, and always a parameter.
package history

import (
	"slices"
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
	steps clock.Duration
}{Hour: {"hour", Minute, 60}, Day: {"day", 30 * Minute, 48}}

func (p Period) String() string { return shapes[p].name }

// Step returns the length of the period's steps.
func (p Period) Step() clock.Duration { return shapes[p].step }

// Start returns the start of the oldest step of the period that ends now.
func (p Period) Start(now clock.Time) clock.Time {
	return now.Truncate(p.Step()).Add(-(shapes[p].steps - 1) * p.Step())
}

// ParsePeriod reads a period's name. No name means the hour.
func ParsePeriod(name string) (p Period, ok bool) {
	if name == Day.String() {
		return Day, true
	}
	return Hour, name == "" || name == Hour.String()
}

// Now returns the time that histories go by. Unlike the steady time, it means the same after a restart.
func Now() clock.Time { return clock.Now().Add(clock.Skew()) }

// Step is what happened in one step of time.
type Step struct {
	Start  clock.Time
	Counts topkeys.Counts
	// Keys are the most limited first. The list is never changed in place.
	Keys []topkeys.Entry
}

// Span is a time during which a history was kept.
type Span struct{ From, To clock.Time }

// mostSpans bounds the restarts of one day. Beyond it, a history claims to cover less than it does.
const mostSpans = 50

// past is all that a history has recorded. It has only the steps in which something happened, oldest first.
type past struct {
	steps [len(shapes)][]Step
	spans []Span
}

// History is safe for concurrent use.
type History struct {
	totals func() topkeys.Counts
	sketch atomic.Pointer[topkeys.Sketch]

	mu      sync.Mutex
	counted topkeys.Counts // the totals at the last Advance, which ended the last span
	past
}

// New returns a history of the counts that totals gives, which start at zero and never fall.
func New(now clock.Time, totals func() topkeys.Counts) *History {
	return &History{totals: totals, past: past{spans: []Span{{now, now}}}}
}

// Sketch returns where requests count their keys. A zone that limits nobody never gets one.
func (h *History) Sketch() *topkeys.Sketch {
	if h.sketch.Load() == nil {
		h.sketch.CompareAndSwap(nil, new(topkeys.Sketch))
	}
	return h.sketch.Load()
}

// Advance adds what has happened since the last call to the steps in which that call fell.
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
	h.counted = totals
	if added != (topkeys.Counts{}) || len(keys) > 0 {
		for p := range h.steps {
			h.addStep(Period(p), Step{h.end(), added, keys})
		}
	}
	h.moveTo(now)
}

func (p *past) end() clock.Time { return p.spans[len(p.spans)-1].To }

// addStep adds to the step that a time falls in. No earlier time may follow.
func (p *past) addStep(period Period, more Step) {
	steps, start := p.steps[period], more.Start.Truncate(period.Step())
	if len(steps) == 0 || steps[len(steps)-1].Start < start {
		steps = append(steps, Step{Start: start})
	}
	last := &steps[len(steps)-1]
	last.Counts.Add(more.Counts)
	if len(more.Keys) > 0 {
		last.Keys = topkeys.Merge(KeysPerStep, last.Keys, more.Keys)
	}
	p.steps[period] = steps
}

// moveTo makes now the end, and forgets what is too old.
func (p *past) moveTo(now clock.Time) {
	switch passed := now.Sub(p.end()); {
	case passed > 2*Minute: // the machine slept, or its clock was set
		p.spans = append(p.spans, Span{now, now})
	case passed < -Minute:
		p.shift(passed)
	case passed > 0:
		p.spans[len(p.spans)-1].To = now
	}
	for period, steps := range p.steps {
		oldest := Period(period).Start(p.end())
		p.steps[period] = slices.DeleteFunc(steps, func(s Step) bool { return s.Start < oldest })
	}
	p.spans = slices.DeleteFunc(p.spans, func(s Span) bool { return s.To < Day.Start(p.end()) })
	p.spans = p.spans[max(0, len(p.spans)-mostSpans):]
}

// shift moves everything with a clock that was set back, so that it stays as long ago as it was.
func (p *past) shift(by clock.Duration) {
	for period, steps := range p.steps {
		step := Period(period).Step()
		wholeSteps := p.end().Add(by).Truncate(step).Sub(p.end().Truncate(step))
		for i := range steps {
			steps[i].Start = steps[i].Start.Add(wholeSteps)
		}
	}
	for i, span := range p.spans {
		p.spans[i] = Span{span.From.Add(by), span.To.Add(by)}
	}
}

// Read returns all of a period's steps, oldest first, and its keys, the most limited first.
func (h *History) Read(now clock.Time, p Period) (steps []Step, keys []topkeys.Entry) {
	h.Advance(now)
	h.mu.Lock()
	steps = make([]Step, shapes[p].steps)
	start := p.Start(h.end())
	for i := range steps {
		steps[i].Start = start.Add(clock.Duration(i) * p.Step())
	}
	for _, step := range h.steps[p] {
		steps[step.Start.Sub(start)/p.Step()] = step
	}
	h.mu.Unlock()
	return steps, KeysOf(steps)
}

// KeysOf returns the keys of some steps, the most limited first.
func KeysOf(steps []Step) []topkeys.Entry {
	var lists [][]topkeys.Entry
	for _, step := range steps {
		if len(step.Keys) > 0 {
			lists = append(lists, step.Keys)
		}
	}
	return topkeys.Merge(KeysPerStep*len(lists), lists...)
}

// Covered returns the parts of the period, up to the last Advance, during which the history was kept.
func (h *History) Covered(p Period) (spans []Span) {
	h.mu.Lock()
	defer h.mu.Unlock()
	start := p.Start(h.end())
	for _, span := range h.spans {
		if span.To >= start {
			spans = append(spans, Span{max(span.From, start), span.To})
		}
	}
	return spans
}
