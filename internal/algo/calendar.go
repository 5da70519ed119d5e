package algo

import (
	"sort"
	"sync/atomic"
	"time"

	"github.com/caddylimits/caddy-limits/internal/clock"
)

// Unit is a calendar window's length.
type Unit uint8

// The calendar windows. A week starts on Monday.
const (
	Day Unit = iota
	Week
	Month
)

// Calendar finds the day, week or month that holds a time. It is safe for concurrent use.
type Calendar struct {
	Unit     Unit
	Location *time.Location
	// Skew, if set, returns what to add to the times given here to get the wall clock's.
	Skew func() clock.Duration

	latest atomic.Pointer[period]
}

type period struct{ previous, start, end, recheck clock.Time }

// Bounds returns the start and end of the period that holds now.
func (c *Calendar) Bounds(now clock.Time) (start, end clock.Time) {
	p := c.find(now)
	return p.start, p.end
}

// Previous returns the start and end of the period before the one that holds now.
func (c *Calendar) Previous(now clock.Time) (start, end clock.Time) {
	p := c.find(now)
	return p.previous, p.start
}

func (c *Calendar) find(now clock.Time) *period {
	if p := c.latest.Load(); p != nil && p.start <= now && now < p.recheck {
		return p
	}
	var skew clock.Duration
	if c.Skew != nil {
		skew = c.Skew()
	}
	local := now.Add(skew).Std().In(c.Location)
	first, months, days := date(local), 0, 1
	switch c.Unit {
	case Week:
		first, days = first.AddDate(0, 0, -(int(local.Weekday())+6)%7), 7
	case Month:
		first, months, days = first.AddDate(0, 0, 1-local.Day()), 1, 0
	case Day:
	}
	begins := func(later int) clock.Time {
		return c.firstMoment(first.AddDate(0, later*months, later*days)).Add(-skew)
	}
	p := &period{previous: begins(-1), start: begins(0), end: begins(1)}
	p.recheck = min(p.end, now.Add(clock.Second)) // in case the wall clock is set
	c.latest.Store(p)
	return p
}

// firstMoment returns the first moment of a local date. It searches, because daylight saving skips
// or repeats midnight in some places.
func (c *Calendar) firstMoment(day time.Time) clock.Time {
	earliest := day.Unix() - secondsPerDay
	offset := sort.Search(2*secondsPerDay, func(i int) bool {
		return !date(time.Unix(earliest+int64(i), 0).In(c.Location)).Before(day)
	})
	return clock.Time(earliest+int64(offset)) * clock.Time(clock.Second)
}

// date returns t's local date as midnight in UTC, where every day has 24 hours.
func date(t time.Time) time.Time {
	year, month, day := t.Date()
	return time.Date(year, month, day, 0, 0, 0, 0, time.UTC)
}
